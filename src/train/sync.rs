//! The `sync` strategy. In each step every learner takes the gradient of its part of the batch, and
//! then applies the sum of all gradients to its part of the parameters. Learner 0 commits the step.
//!
//! Both stages read the committed snapshot and write elsewhere. So a replacement does the stage
//! that its predecessor had not marked as done, with the same result, while the others wait.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::clerk::{Clerk, HeldOut, Post};
use super::contribution::{Assignment, Contribution, Contributor, Outbox, outboxes, update};
use super::position::{Position, Tally};
use super::trainer::BoxedDataset;
use crate::error::Result;
use crate::model::Model;
use crate::process::Affinity;
use crate::shm::Segment;

/// Each mark has two cache lines of its own.
const MARK_BYTES: usize = 128;
/// Parts of the parameters start on cache lines.
const LINE: usize = 16;

#[derive(Clone, Copy)]
enum Stage {
    Gradient,
    Update,
}

/// What the learners share. They sit in the seats from 1.
pub(super) struct Team {
    outboxes: Vec<Outbox>,
    /// For each learner and stage, the last version of the snapshot that it has done it for.
    marks: Segment,
}

struct Learner<'a> {
    team: &'a Team,
    post: Post<'a>,
    rank: usize,
    model: &'a mut dyn Model,
    contributor: Contributor<'a>,
    home: Option<Affinity>,
}

impl Team {
    pub fn create(learners: usize, parameters: usize) -> Result<Self> {
        Ok(Self {
            outboxes: outboxes(learners, parameters)?,
            marks: Segment::create("marks", 2 * learners * MARK_BYTES)?,
        })
    }

    fn mark(&self, learner: usize, stage: Stage) -> &AtomicU64 {
        self.marks.get((2 * learner + stage as usize) * MARK_BYTES)
    }

    /// The loads pair with the store in `Learner::finish`.
    fn have_done(&self, mut learners: impl Iterator<Item = usize>, stage: Stage, version: u64) -> bool {
        learners.all(|learner| self.mark(learner, stage).load(Acquire) == version)
    }

    /// Trains until the last epoch or the stop event.
    pub fn learn(
        &self,
        post: Post<'_>,
        model: &mut dyn Model,
        train: BoxedDataset,
        held_out: HeldOut,
    ) -> Result<()> {
        let rank = post.process.index() - 1;
        let contributor =
            Contributor { post, picker: post.recipe.loader.picker(train)?, outbox: &self.outboxes[rank] };
        let mut learner = Learner {
            team: self,
            post,
            rank,
            model,
            contributor,
            home: Affinity::of(rank, self.outboxes.len()),
        };
        if rank == 0 {
            learner.lead(Clerk::new(post, post.read(&mut [])?, held_out)?)
        } else {
            learner.follow()
        }
    }
}

impl Learner<'_> {
    fn all(&self) -> std::ops::Range<usize> {
        0..self.team.outboxes.len()
    }

    fn ring_all(&self) {
        self.all().for_each(|learner| self.post.process.board().ring(1 + learner));
    }

    fn finish(&self, stage: Stage, version: u64) {
        self.team.mark(self.rank, stage).store(version, Release);
        self.post.process.progress();
        self.ring_all();
    }

    /// Returns all learners' contributions, or `None` after the stop event.
    fn exchange(
        &mut self,
        position: &Position,
        version: u64,
        rate: f64,
    ) -> Result<Option<Vec<Contribution>>> {
        self.post.process.begin(Some(position.step + 1));
        self.home.iter().for_each(Affinity::go);
        if !self.team.have_done([self.rank].into_iter(), Stage::Gradient, version) {
            let (epoch, number) = (position.loader.epoch(), position.loader.first_due(0));
            let mixing = position.loader.mixing_in(epoch);
            let task = Assignment { epoch, number, mixing, part: (self.rank, self.all().len()) };
            let heading =
                Contribution { answers: version, based_on: position.step, rate, ..Contribution::default() };
            let parameters = &self.post.snapshot.newest()[..self.model.parameter_count()];
            self.contributor.contribute(self.model, parameters, task, heading)?;
            self.finish(Stage::Gradient, version);
        }
        if !self.post.wait_for(|| self.team.have_done(self.all(), Stage::Gradient, version)) {
            return Ok(None);
        }
        self.team.outboxes.iter().map(|outbox| outbox.read(&mut [])).collect()
    }

    fn update(&self, contributions: &[Contribution]) {
        let (count, rows) =
            (self.model.parameter_count(), contributions.iter().map(|part| part.rows).sum::<usize>());
        let parts = contributions.iter().zip(&self.team.outboxes).filter(|(part, _)| part.rows > 0);
        let gradients: Vec<_> =
            parts.map(|(part, outbox)| (part.rows as f32 / rows as f32, outbox.newest())).collect();
        let cut = |rank: usize| (count * rank / self.all().len()).next_multiple_of(LINE).min(count);
        let Contribution { based_on, rate, .. } = contributions[0];
        update(self.post, (based_on + 1, rate), &gradients, cut(self.rank)..cut(self.rank + 1));
    }

    fn lead(&mut self, mut clerk: Clerk<'_>) -> Result<()> {
        let (snapshot, count) = (self.post.snapshot, self.model.parameter_count());
        while clerk.has_work() {
            if clerk.position.owes_metrics {
                clerk.send_metrics(self.model, &snapshot.newest()[..count], Vec::new())?;
                continue;
            }
            let version = snapshot.version();
            let Some(mut contributions) = self.exchange(&clerk.position, version, clerk.rate())? else {
                break;
            };
            let seconds = clerk.lap();
            let data = seconds.min(contributions[0].data_seconds);
            clerk.position.seconds.data += data;
            clerk.position.seconds.gradient += seconds - data;
            let mut tally = Tally::default();
            for part in &mut contributions {
                clerk.excuse(std::mem::take(&mut part.failures))?;
                part.score.inspect(|&score| tally.add(score, part.scored));
            }
            self.update(&contributions);
            if !self.post.wait_for(|| self.team.have_done(self.all().skip(1), Stage::Update, version)) {
                break;
            }
            let score = tally.mean().or(contributions[0].score).expect("the first part has rows");
            let rows = contributions.iter().map(|part| part.rows).sum();
            let scored = contributions.iter().map(|part| part.scored).sum();
            clerk.enter_batch(clerk.position.loader.first_due(0), score, scored, rows);
            snapshot.commit(&clerk.position)?;
            self.ring_all();
        }
        // Before the end, the others may still be writing the next version.
        if clerk.is_finished() { clerk.close(snapshot.newest()) } else { Ok(()) }
    }

    fn follow(&mut self) -> Result<()> {
        let snapshot = self.post.snapshot;
        while !self.post.process.should_stop() {
            // The version moves on only after this learner's update, so without one these two agree.
            let (version, position) = (snapshot.version(), self.post.read(&mut [])?);
            let is_done = self.team.have_done([self.rank].into_iter(), Stage::Update, version);
            if !is_done && position.loader.epoch() < self.post.recipe.epochs {
                let Some(contributions) = self.exchange(&position, version, 0.0)? else { break };
                self.update(&contributions);
                self.finish(Stage::Update, version);
            }
            self.post.wait_for(|| snapshot.version() != version);
        }
        Ok(())
    }
}
