//! One routine at work: its queues and its commits.

mod policy;

use std::time::Instant;

use super::registry::SpecError;
use super::state::{Commit, RoutineState};
use super::wiring::{Assignment, LinkEnd};
use super::{Item, Routine, Spec, Turn};
use crate::error::{Error, ErrorKind, Result, attempt};
use crate::process::{OWNER, ProcessHandle, clock};
use crate::shm::{Channel, ChannelReader, ChannelWriter, decode};

/// Stands for a flush where a step is identified.
const FLUSH: u64 = u64::MAX;

type Make<'a, 'b> = &'b dyn Fn(&Spec) -> Result<Box<dyn Routine + 'a>, SpecError>;

/// What a runner can do next.
pub(super) enum Action {
    /// Take a step, with an item of this input unless the routine is a source.
    Step(Option<usize>),
    Flush,
    Finish,
}

pub(super) struct Runner<'a> {
    assignment: Assignment,
    spec: Spec,
    process: &'a ProcessHandle,
    /// The routine, until it has been cleaned up.
    routine: Option<Box<dyn Routine + 'a>>,
    state: RoutineState,
    /// The next commit. It is ahead of the one in `state` while the routine holds items.
    commit: Commit,
    inputs: Vec<(LinkEnd, ChannelReader)>,
    outputs: Vec<(LinkEnd, ChannelWriter)>,
    hold: Option<Option<Instant>>,
    rest: Option<Instant>,
    /// When the oldest item since the last commit left its source.
    source_time: Option<u64>,
    scratch: Vec<u8>,
}

impl<'a> Runner<'a> {
    /// Goes on from the last commit.
    pub fn open(assignment: &Assignment, process: &'a ProcessHandle, make: Make<'a, '_>) -> Result<Self> {
        let state = RoutineState::attach(assignment.state)?;
        let commit = state.last()?;
        let mut outputs = Vec::new();
        for end in &assignment.outputs {
            outputs.push((*end, commit.open_output(end.link, &Channel::attach(end.address)?)?));
        }
        let mut runner = Self {
            assignment: assignment.clone(),
            spec: toml::from_str(&assignment.spec).map_err(Error::invalid)?,
            process,
            routine: None,
            state,
            commit,
            inputs: Vec::new(),
            outputs,
            hold: None,
            rest: None,
            source_time: None,
            scratch: Vec::new(),
        };
        runner.rewire(assignment)?;
        runner.count_crash()?;
        if !runner.commit.is_finished {
            runner.routine = Some(runner.build(&runner.spec, make)?);
        }
        Ok(runner)
    }

    pub fn id(&self) -> u64 {
        self.assignment.id
    }

    fn failure(&self, problem: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Job, format_args!("routine `{}` {problem}", self.assignment.name))
    }

    fn build(&self, spec: &Spec, make: Make<'a, '_>) -> Result<Box<dyn Routine + 'a>> {
        self.process.begin(None);
        let mut routine =
            make(spec).map_err(|(_, problem)| self.failure(format_args!("cannot be made: {problem}")))?;
        attempt(|| routine.set_up(&self.commit.saved))
            .map_err(|problem| self.failure(format_args!("in its set-up {problem}")))?;
        Ok(routine)
    }

    fn rewire(&mut self, assignment: &Assignment) -> Result<()> {
        for end in &assignment.inputs {
            match self.inputs.iter_mut().find(|(known, _)| known.link == end.link) {
                Some((known, _)) => *known = *end,
                None => self
                    .inputs
                    .push((*end, self.commit.open_input(end.link, &Channel::attach(end.address)?)?)),
            }
        }
        for ((known, _), end) in self.outputs.iter_mut().zip(&assignment.outputs) {
            *known = *end;
        }
        Ok(())
    }

    /// Takes up a changed assignment. After the inner error, the routine has kept its old parameters.
    pub fn follow(&mut self, assignment: &Assignment, make: Make<'a, '_>) -> Result<Result<()>> {
        self.rewire(assignment)?;
        if assignment.spec == self.assignment.spec || self.routine.is_none() {
            return Ok(Ok(()));
        }
        self.flush()?;
        let spec: Spec = toml::from_str(&assignment.spec).map_err(Error::invalid)?;
        let changes =
            spec.parameters.iter().filter(|(name, value)| self.spec.parameters.get(*name) != Some(value));
        let (routine, mut taken) = (self.routine.as_mut().expect("it has not finished"), 0);
        let set = attempt(|| {
            for (name, value) in changes {
                if !routine.set(name, &serde_json::to_value(value)?)? {
                    return Ok(false);
                }
                taken += 1;
            }
            Ok(true)
        });
        let rebuilt = match set {
            Ok(true) => Ok(None),
            Ok(false) => self.build(&spec, make).map(Some),
            Err(problem) => Err(self.failure(problem)),
        };
        match rebuilt {
            Ok(None) => {}
            Ok(rebuilt) => {
                self.clean_up()?;
                self.routine = rebuilt;
            }
            Err(refusal) if taken == 0 => return Ok(Err(refusal)),
            Err(refusal) => {
                // Only making it again undoes the parameters that it has taken.
                self.clean_up()?;
                self.routine = Some(self.build(&self.spec, make)?);
                return Ok(Err(refusal));
            }
        }
        (self.spec, self.assignment, self.rest) = (spec, assignment.clone(), None);
        Ok(Ok(()))
    }

    /// The times at which the runner may have something to do without anybody ringing.
    pub fn wake_times(&self) -> impl Iterator<Item = Instant> {
        self.rest.into_iter().chain(self.hold.flatten())
    }

    pub fn next_action(&self, is_draining: bool) -> Option<Action> {
        self.routine.as_ref()?;
        // Whether the inputs are closed is read before their depths, so that no item can come between.
        let mut writers = self.inputs.iter().filter(|(end, _)| end.peer != OWNER).peekable();
        let is_over = (is_draining || writers.peek().is_some())
            && writers.all(|(end, reader)| end.is_peer_stopped || reader.channel().is_closed());
        let mut turns =
            (0..self.inputs.len()).map(|turn| (self.commit.steps as usize + turn) % self.inputs.len());
        let ready = turns.find(|&input| self.inputs[input].1.channel().depth() > 0);
        let has_room = |(end, writer): &(LinkEnd, ChannelWriter)| {
            end.drops || end.is_peer_stopped || writer.channel().depth() < end.capacity
        };
        match ready {
            None if is_over => Some(Action::Finish),
            _ if !self.outputs.iter().all(has_room) => None,
            _ if self.hold.flatten().is_some_and(|until| until <= Instant::now()) => Some(Action::Flush),
            _ if !is_draining && self.rest.is_some_and(|until| until > Instant::now()) => None,
            _ => (ready.is_some() || self.spec.input.is_none()).then_some(Action::Step(ready)),
        }
    }

    /// Takes the next action, and returns whether there was one.
    pub fn advance(&mut self, is_draining: bool) -> Result<bool> {
        match self.next_action(is_draining) {
            None => return Ok(false),
            Some(Action::Step(input)) => self.step(input)?,
            Some(Action::Flush) => self.flush()?,
            Some(Action::Finish) => {
                self.finish(Turn { is_after_whole_stream: !is_draining, ..Turn::default() })?
            }
        }
        Ok(true)
    }

    fn step(&mut self, input: Option<usize>) -> Result<()> {
        let mut turn = Turn { number: self.commit.steps, ..Turn::default() };
        // This identifies the step after a crash: a source's by its number, and any other by its item.
        let mut step = 1 + self.commit.steps;
        let mut source_time = clock();
        if let Some((end, reader)) = input.map(|input| &mut self.inputs[input]) {
            let (time, item): (u64, Item) = match reader.try_read()? {
                Some(bytes) => decode(&bytes)?,
                None => return Ok(()),
            };
            (step, source_time, turn.item) = (end.link << 48 ^ reader.count(), time, Some(item));
            // A sleeping writer is left alone until it can write several.
            if end.peer != OWNER && reader.channel().depth() <= end.capacity / 2 {
                self.process.board().ring(end.peer);
            }
        }
        self.source_time = Some(self.source_time.unwrap_or(source_time).min(source_time));
        self.process.begin(Some(turn.number));
        let has_worked = self.perform(step, &mut turn, |routine, turn| {
            routine.before_step(turn)?;
            routine.step(turn)?;
            routine.after_step(turn)
        })?;
        if !(has_worked && turn.is_idle && input.is_none()) {
            self.commit.steps += 1;
        }
        if has_worked {
            (self.hold, self.rest) = (turn.hold, turn.rest);
        }
        match self.hold {
            _ if has_worked && turn.is_last && input.is_none() => self.finish(Turn::default()),
            Some(_) => Ok(()),
            None => self.commit(),
        }
    }

    /// Has the routine emit what it holds, and commits.
    pub fn flush(&mut self) -> Result<()> {
        self.empty(Turn::default())?;
        self.commit()
    }

    fn empty(&mut self, turn: Turn) -> Result<()> {
        if self.routine.is_some() {
            self.process.begin(None);
            self.perform(FLUSH, &mut Turn { number: self.commit.steps, ..turn }, |routine, turn| {
                routine.flush(turn)
            })?;
        }
        self.hold = None;
        Ok(())
    }

    /// Flushes the routine with `turn`, and ends it.
    fn finish(&mut self, turn: Turn) -> Result<()> {
        self.empty(turn)?;
        self.commit.is_finished = true;
        self.commit()?;
        self.process.board().ring(OWNER);
        self.clean_up()
    }

    fn commit(&mut self) -> Result<()> {
        self.commit.read = self.inputs.iter().map(|(end, reader)| (end.link, reader.count())).collect();
        self.commit.written = self.outputs.iter().map(|(end, writer)| (end.link, writer.count())).collect();
        if let Some(routine) = &self.routine {
            self.commit.saved = routine.save();
        }
        let published = self.state.commit.publish(&self.commit, &[]);
        published.map_err(|cause| self.failure(format_args!("cannot commit: {cause}")))?;
        for (_, reader) in &mut self.inputs {
            reader.release();
        }
        for (end, writer) in &mut self.outputs {
            writer.publish();
            if self.commit.is_finished {
                writer.close();
            }
            writer.keep_newest(end.capacity);
            self.process.board().ring(end.peer);
        }
        self.source_time = None;
        self.process.progress();
        Ok(())
    }

    pub fn clean_up(&mut self) -> Result<()> {
        let Some(mut routine) = self.routine.take() else { return Ok(()) };
        self.process.begin(None);
        attempt(|| routine.clean_up())
            .map_err(|problem| self.failure(format_args!("in its clean-up {problem}")))
    }
}
