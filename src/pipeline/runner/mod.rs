//! One routine at work: its queues and its commits.

mod policy;

use std::time::Instant;

use super::ledger::{Commit, Ledger};
use super::registry::Objection;
use super::wiring::{End, Post};
use super::{Item, Routine, Spec, Turn};
use crate::error::{Error, ErrorKind, Result, attempt};
use crate::process::{OWNER, ProcessHandle, clock};
use crate::shm::{Channel, ChannelReader, ChannelWriter, decode};

/// Stands for a flush where a step is identified.
const FLUSH: u64 = u64::MAX;

type Make<'a, 'b> = &'b dyn Fn(&Spec) -> Result<Box<dyn Routine + 'a>, Objection>;

/// What a runner can do next.
pub(super) enum Chore {
    /// With an item of this input, unless it is a source.
    Step(Option<usize>),
    Flush,
    Finish,
}

pub(super) struct Runner<'a> {
    post: Post,
    spec: Spec,
    process: &'a ProcessHandle,
    /// `None` once it has been cleaned up.
    routine: Option<Box<dyn Routine + 'a>>,
    ledger: Ledger,
    /// Ahead of the ledger while the routine holds items.
    commit: Commit,
    inputs: Vec<(End, ChannelReader)>,
    outputs: Vec<(End, ChannelWriter)>,
    hold: Option<Option<Instant>>,
    rest: Option<Instant>,
    /// When the oldest item since the last commit left its source.
    born: Option<u64>,
    scratch: Vec<u8>,
}

impl<'a> Runner<'a> {
    /// Goes on from the last commit.
    pub fn open(post: &Post, process: &'a ProcessHandle, make: Make<'a, '_>) -> Result<Self> {
        let (ledger, spec) =
            (Ledger::attach(post.ledger)?, toml::from_str(&post.spec).map_err(Error::invalid)?);
        let (commit, ends) = (ledger.last()?, post.inputs.iter().chain(&post.outputs));
        let channels =
            ends.map(|end| Ok((end.link, Channel::attach(end.address)?))).collect::<Result<Vec<_>>>()?;
        commit.apply(|link| channels.iter().find(|(own, _)| *own == link).map(|(_, channel)| channel));
        let outputs = post.outputs.iter().zip(&channels[post.inputs.len()..]);
        let outputs =
            outputs.map(|(end, (_, channel))| Ok((*end, channel.writer()?))).collect::<Result<_>>()?;
        let (routine, inputs, hold, rest, born, scratch) = Default::default();
        let mut runner = Self {
            post: post.clone(),
            spec,
            process,
            routine,
            ledger,
            commit,
            inputs,
            outputs,
            hold,
            rest,
            born,
            scratch,
        };
        runner.rewire(post)?;
        runner.hold_inquest()?;
        if !runner.commit.is_finished {
            runner.routine = Some(runner.build(&runner.spec, make)?);
        }
        Ok(runner)
    }

    pub fn id(&self) -> u64 {
        self.post.id
    }

    fn failure(&self, problem: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Job, format_args!("routine `{}` {problem}", self.post.name))
    }

    fn build(&self, spec: &Spec, make: Make<'a, '_>) -> Result<Box<dyn Routine + 'a>> {
        self.process.begin(None);
        let mut routine =
            make(spec).map_err(|(_, problem)| self.failure(format_args!("cannot be made: {problem}")))?;
        attempt(|| routine.set_up(&self.commit.saved))
            .map_err(|problem| self.failure(format_args!("in its set-up {problem}")))?;
        Ok(routine)
    }

    fn rewire(&mut self, post: &Post) -> Result<()> {
        for end in &post.inputs {
            match self.inputs.iter_mut().find(|(known, _)| known.link == end.link) {
                Some((known, _)) => *known = *end,
                None => self.inputs.push((*end, Channel::attach(end.address)?.reader())),
            }
        }
        self.outputs.iter_mut().zip(&post.outputs).for_each(|((known, _), end)| *known = *end);
        Ok(())
    }

    /// Takes up a changed post. After the inner error, it has kept its old parameters.
    pub fn follow(&mut self, post: &Post, make: Make<'a, '_>) -> Result<Result<()>> {
        self.rewire(post)?;
        if post.spec == self.post.spec || self.routine.is_none() {
            return Ok(Ok(()));
        }
        self.flush()?;
        let spec: Spec = toml::from_str(&post.spec).map_err(Error::invalid)?;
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
        let set = set.map_err(|problem| self.failure(problem));
        match set.and_then(|is_set| (!is_set).then(|| self.build(&spec, make)).transpose()) {
            Ok(None) => {}
            Ok(rebuilt) => self.clean_up().map(|()| self.routine = rebuilt)?,
            Err(refusal) if taken == 0 => return Ok(Err(refusal)),
            Err(refusal) => {
                // Only making it again undoes the parameters that it has taken.
                self.clean_up()?;
                self.routine = Some(self.build(&self.spec, make)?);
                return Ok(Err(refusal));
            }
        }
        (self.spec, self.post, self.rest) = (spec, post.clone(), None);
        Ok(Ok(()))
    }

    /// The times at which it may have a chore without anybody ringing.
    pub fn alarms(&self) -> impl Iterator<Item = Instant> {
        self.rest.into_iter().chain(self.hold.flatten())
    }

    pub fn chore(&self, is_draining: bool) -> Option<Chore> {
        self.routine.as_ref()?;
        // The pills are read before the depths, so that nothing can come between.
        let mut writers = self.inputs.iter().filter(|(end, _)| end.peer != OWNER).peekable();
        let is_over = (is_draining || writers.peek().is_some())
            && writers.all(|(end, reader)| end.is_severed || reader.channel.is_closed());
        let turns =
            (0..self.inputs.len()).map(|turn| (self.commit.steps as usize + turn) % self.inputs.len());
        let ready = turns.into_iter().find(|&input| self.inputs[input].1.channel.depth() > 0);
        let has_room = |(end, writer): &(End, ChannelWriter)| {
            end.drops || end.is_severed || writer.channel.depth() < end.capacity
        };
        match ready {
            None if is_over => Some(Chore::Finish),
            _ if !self.outputs.iter().all(has_room) => None,
            _ if self.hold.flatten().is_some_and(|until| until <= Instant::now()) => Some(Chore::Flush),
            _ if !is_draining && self.rest.is_some_and(|until| until > Instant::now()) => None,
            _ => (ready.is_some() || self.spec.input.is_none()).then_some(Chore::Step(ready)),
        }
    }

    /// Does a chore, and returns whether there was one.
    pub fn advance(&mut self, is_draining: bool) -> Result<bool> {
        match self.chore(is_draining) {
            None => return Ok(false),
            Some(Chore::Step(input)) => self.step(input)?,
            Some(Chore::Flush) => self.flush()?,
            Some(Chore::Finish) => {
                self.finish(Turn { is_after_whole_stream: !is_draining, ..Turn::default() })?
            }
        }
        Ok(true)
    }

    fn step(&mut self, input: Option<usize>) -> Result<()> {
        let (mut turn, mut step) =
            (Turn { number: self.commit.steps, ..Turn::default() }, 1 + self.commit.steps);
        let mut born = clock();
        if let Some((end, reader)) = input.map(|input| &mut self.inputs[input]) {
            let read: Option<Result<(u64, Item)>> = match end.drops {
                true => reader.try_win()?.map(|bytes| decode(&bytes)),
                false => reader.try_read()?.map(decode),
            };
            let Some((time, item)) = read.transpose()? else { return Ok(()) };
            (step, born, turn.item) = (end.link << 48 ^ reader.position(), time, Some(item));
            // A sleeping writer is left alone until it can write several.
            if end.peer != OWNER && reader.channel.depth() <= end.capacity / 2 {
                self.process.board().ring(end.peer);
            }
        }
        self.born = Some(self.born.unwrap_or(born).min(born));
        self.process.begin(Some(turn.number));
        let has_worked = self.perform(step, &mut turn, |routine, turn| {
            routine
                .before_step(turn)
                .and_then(|()| routine.step(turn))
                .and_then(|()| routine.after_step(turn))
        })?;
        self.commit.steps += u64::from(!(has_worked && turn.is_idle && input.is_none()));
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
        self.empty(Turn::default()).and_then(|()| self.commit())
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
        let kept = self.inputs.iter().filter(|(end, _)| !end.drops);
        self.commit.read = kept.map(|(end, reader)| (end.link, reader.position())).collect();
        self.commit.written = self.outputs.iter().map(|(end, writer)| (end.link, writer.end())).collect();
        self.routine.iter().for_each(|routine| self.commit.saved = routine.save());
        self.ledger
            .commit
            .publish(&self.commit, &[])
            .map_err(|cause| self.failure(format_args!("cannot commit: {cause}")))?;
        let inputs = self.inputs.iter().map(|(end, reader)| (end, &reader.channel));
        let channels = inputs.chain(self.outputs.iter().map(|(end, writer)| (end, &writer.channel)));
        self.commit
            .apply(|link| channels.clone().find(|(end, _)| end.link == link).map(|(_, channel)| channel));
        for (end, writer) in &self.outputs {
            if end.drops {
                writer.keep_newest(end.capacity);
            }
            self.process.board().ring(end.peer);
        }
        self.born = None;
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
