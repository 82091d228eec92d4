//! The `sync` strategy. In each step every learner takes the gradient of its part of the batch, and
//! then applies the sum of all gradients to its part of the parameters. Learner 0 commits the step.
//!
//! Both phases read the committed snapshot and write elsewhere. So a replacement does the phase
//! that its predecessor had not marked as done, with the same result, while the others wait.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;

use super::bookkeeping::{Bookkeeper, HeldOut, TrainContext};
use super::contribution::{BatchPart, Contribution, Contributor, Outbox, outboxes, update};
use super::position::{MeanScore, Position};
use super::trainer::BoxedDataset;
use crate::error::Result;
use crate::model::Model;
use crate::process::Affinity;
use crate::shm::{Segment, SnapshotWriter};

/// Each mark has two cache lines of its own.
const MARK_BYTES: usize = 128;
/// Parts of the parameters start on cache lines.
const LINE: usize = 16;

#[derive(Clone, Copy)]
enum StepPhase {
    Gradient,
    Update,
}

/// What the learners share. They are the processes from 1 on.
pub(super) struct SyncShared {
    outboxes: Vec<Outbox>,
    /// The last version of the snapshot for which each learner has done each phase.
    marks: Segment,
}

struct Learner<'a> {
    shared: &'a SyncShared,
    context: TrainContext<'a>,
    rank: usize,
    model: &'a mut dyn Model,
    contributor: Contributor<'a>,
    writer: SnapshotWriter<'a, Position>,
    affinity: Option<Affinity>,
}

impl SyncShared {
    pub fn create(learners: usize, parameters: usize) -> Result<Self> {
        Ok(Self {
            outboxes: outboxes(learners, parameters)?,
            marks: Segment::create("marks", 2 * learners * MARK_BYTES)?,
        })
    }

    fn mark(&self, learner: usize, phase: StepPhase) -> &AtomicU64 {
        self.marks.get((2 * learner + phase as usize) * MARK_BYTES)
    }

    /// The loads pair with the store in `Learner::finish`.
    fn have_done(&self, mut learners: impl Iterator<Item = usize>, phase: StepPhase, version: u64) -> bool {
        learners.all(|learner| self.mark(learner, phase).load(Acquire) == version)
    }

    /// Trains until the last epoch or the stop event.
    pub fn learn(
        &self,
        context: TrainContext<'_>,
        model: &mut dyn Model,
        train: BoxedDataset,
        held_out: HeldOut,
    ) -> Result<()> {
        let rank = context.process.index() - 1;
        // SAFETY: only this learner writes its outbox, and its part of the snapshot. Learner 0 commits only
        // when all have marked their update as done, and they touch no values from then until that commit.
        let (outbox, writer) = unsafe { (self.outboxes[rank].writer(), context.snapshot.writer()) };
        let contributor =
            Contributor { context, reader: context.options.loader.direct_reader(train)?, outbox };
        let affinity = Affinity::of(rank, self.outboxes.len());
        let mut learner = Learner { shared: self, context, rank, model, contributor, writer, affinity };
        if rank == 0 {
            learner.lead(Bookkeeper::new(context, context.read(&mut [])?, held_out)?)
        } else {
            learner.follow()
        }
    }
}

impl Learner<'_> {
    fn all(&self) -> std::ops::Range<usize> {
        0..self.shared.outboxes.len()
    }

    fn ring_all(&self) {
        for learner in self.all() {
            self.context.process.board().ring(1 + learner);
        }
    }

    fn finish(&self, phase: StepPhase, version: u64) {
        self.shared.mark(self.rank, phase).store(version, Release);
        self.context.process.progress();
        // Of learners that finish at the same time, at least one sees that all have. Only then is anybody woken.
        fence(SeqCst);
        match phase {
            StepPhase::Gradient if self.shared.have_done(self.all(), phase, version) => self.ring_all(),
            StepPhase::Update if self.shared.have_done(self.all().skip(1), phase, version) => {
                self.context.process.board().ring(1)
            }
            _ => {}
        }
    }

    /// Returns all learners' contributions, or `None` after the stop event.
    fn exchange(
        &mut self,
        position: &Position,
        version: u64,
        rate: f64,
    ) -> Result<Option<Vec<Contribution>>> {
        self.context.process.begin(Some(position.step + 1));
        if let Some(affinity) = &self.affinity {
            affinity.go();
        }
        if !self.shared.have_done([self.rank].into_iter(), StepPhase::Gradient, version) {
            let (epoch, number) = (position.loader.epoch(), position.loader.first_due(0));
            let mixing = position.loader.mixing_in(epoch);
            let task = BatchPart { epoch, number, mixing, part: (self.rank, self.all().len()) };
            let header =
                Contribution { answers: version, based_on: position.step, rate, ..Contribution::default() };
            let parameters = &self.writer.newest()[..self.model.parameter_count()];
            self.contributor.contribute(self.model, parameters, task, header)?;
            self.finish(StepPhase::Gradient, version);
        }
        if !self.context.wait_for(|| self.shared.have_done(self.all(), StepPhase::Gradient, version)) {
            return Ok(None);
        }
        self.shared.outboxes.iter().map(|outbox| outbox.read(&mut [])).collect()
    }

    fn update(&mut self, contributions: &[Contribution]) -> Result<()> {
        let (count, rows) =
            (self.model.parameter_count(), contributions.iter().map(|part| part.rows).sum::<usize>());
        let parts = contributions.iter().zip(&self.shared.outboxes).filter(|(part, _)| part.rows > 0);
        // SAFETY: no learner writes its outbox again before the next commit, which waits for this update.
        let gradients: Vec<_> = parts
            .map(|(part, outbox)| (part.rows as f32 / rows as f32, unsafe { outbox.newest() }))
            .collect();
        let cut = |rank: usize| (count * rank / self.all().len()).next_multiple_of(LINE).min(count);
        let Contribution { based_on, rate, .. } = contributions[0];
        let part = cut(self.rank)..cut(self.rank + 1);
        update(self.context, &mut self.writer, (based_on + 1, rate), &gradients, part)
    }

    fn lead(&mut self, mut bookkeeper: Bookkeeper<'_>) -> Result<()> {
        let (context, count) = (self.context, self.model.parameter_count());
        while bookkeeper.has_work() {
            if bookkeeper.position.owes_metrics {
                bookkeeper.send_metrics(self.model, &self.writer.newest()[..count], Vec::new())?;
                continue;
            }
            let version = context.snapshot.version();
            let Some(mut contributions) = self.exchange(&bookkeeper.position, version, bookkeeper.rate())?
            else {
                break;
            };
            let seconds = bookkeeper.clock.lap();
            let data = seconds.min(contributions[0].data_seconds);
            bookkeeper.position.seconds.data += data;
            bookkeeper.position.seconds.gradient += seconds - data;
            let mut mean_score = MeanScore::default();
            for part in &mut contributions {
                bookkeeper.charge_skipped(std::mem::take(&mut part.failures))?;
                if let Some(score) = part.score {
                    mean_score.add(score, part.scored);
                }
            }
            self.update(&contributions)?;
            if !context.wait_for(|| self.shared.have_done(self.all().skip(1), StepPhase::Update, version)) {
                break;
            }
            let score = mean_score.mean().or(contributions[0].score).expect("the first part has rows");
            let rows = contributions.iter().map(|part| part.rows).sum();
            let scored = contributions.iter().map(|part| part.scored).sum();
            bookkeeper.count_batch(bookkeeper.position.loader.first_due(0), score, scored, rows);
            self.writer.commit(&bookkeeper.position)?;
            self.ring_all();
        }
        // Before the end, the others may still be writing the next version.
        if !bookkeeper.is_finished() {
            return Ok(());
        }
        bookkeeper.check_parameters(self.writer.newest())?;
        self.writer.republish(&bookkeeper.position)
    }

    fn follow(&mut self) -> Result<()> {
        let snapshot = self.context.snapshot;
        while !self.context.process.should_stop() {
            // The version moves on only after this learner's update, so without one these two agree.
            let (version, position) = (snapshot.version(), self.context.read(&mut [])?);
            let is_done = self.shared.have_done([self.rank].into_iter(), StepPhase::Update, version);
            if !is_done && position.loader.epoch() < self.context.options.epochs {
                let Some(contributions) = self.exchange(&position, version, 0.0)? else { break };
                self.update(&contributions)?;
                self.finish(StepPhase::Update, version);
            }
            self.context.wait_for(|| snapshot.version() != version);
        }
        Ok(())
    }
}
