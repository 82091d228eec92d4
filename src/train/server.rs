//! The `async` strategy: a parameter server, which any learner can become.
//!
//! The server gives each learner a *ticket* for a batch, and the learner answers with a gradient.
//! The record of which batches are done is the loader's state in the snapshot, so one store commits it with
//! the parameters and the optimiser's state. Tickets and answers outlive their writers, and a batch that is
//! done is refused, so a new server or learner only has to read them again.
#![allow(unsafe_code)]

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::bookkeeping::{Bookkeeper, HeldOut, TrainContext};
use super::contribution::{BatchPart, Contribution, Contributor, Outbox, outboxes, update};
use super::position::Position;
use super::trainer::BoxedDataset;
use crate::error::Result;
use crate::formats::Mixing;
use crate::log::LogSender;
use crate::model::Model;
use crate::process::{Election, RoleKind};
use crate::shm::{Snapshot, SnapshotWriter};

/// How often a learner that waits for the server tries to take its place.
const ELECTION_POLL: Duration = Duration::from_millis(10);
/// The server's timeout is at least this many of the learners' gradients, since it evaluates too.
const SLOW_MODEL: f64 = 10.0;

/// Options for training with a parameter server, which applies each gradient as it arrives.
///
/// Every batch counts exactly once an epoch, and no committed update is lost, whoever is killed.
/// The order of the updates depends on timing.
///
/// ```
/// let strategy = ringfeed::Strategy::from(ringfeed::ParameterServer::new(4).max_staleness(8));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ParameterServer {
    pub(super) learners: usize,
    max_staleness: u64,
    pub(super) patience: Duration,
}

impl ParameterServer {
    /// A server with this many learners, up to 256.
    pub fn new(learners: usize) -> Self {
        Self {
            learners,
            max_staleness: (learners as u64).saturating_mul(4),
            patience: Duration::from_secs(5),
        }
    }

    /// Refuses a gradient if more updates than this were applied while it was computed. Its batch is
    /// handed out again. Default: four for each learner.
    pub fn max_staleness(mut self, updates: u64) -> Self {
        self.max_staleness = updates;
        self
    }

    /// Kills a server that does nothing for this long, so that another is elected. Default: 5 s.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.patience = limit;
        self
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Ticket {
    epoch: u64,
    number: u64,
    /// How the epoch is shuffled. A slow learner may find the snapshot in the next epoch, and could not tell.
    mixing: Mixing,
}

/// What the server and the learners share. They are the processes from 1 on, and any may be the server.
pub(super) struct AsyncShared {
    options: ParameterServer,
    election: Election,
    tickets: Vec<Snapshot<Ticket>>,
    outboxes: Vec<Outbox>,
}

impl AsyncShared {
    pub fn create(options: ParameterServer, parameters: usize) -> Result<Self> {
        let peers = options.learners + 1;
        let tickets = (0..peers).map(|_| Snapshot::create(32, 0)).collect::<Result<_>>()?;
        Ok(Self { options, election: Election::create()?, tickets, outboxes: outboxes(peers, parameters)? })
    }

    /// Learns until it is elected, and serves from then on. The server logs on the log's last ring,
    /// so that its metrics stay in order whoever sends them.
    pub fn join(
        &self,
        context: TrainContext<'_>,

        model: &mut dyn Model,
        train: BoxedDataset,
        held_out: HeldOut,
    ) -> Result<()> {
        let (process, candidacy) = (context.process, self.election.stand()?);
        let (own, outbox) = (&self.tickets[process.index() - 1], &self.outboxes[process.index() - 1]);
        let reader = context.options.loader.direct_reader(train)?;
        // SAFETY: only this process writes its outbox.
        let mut contributor = Contributor { context, reader, outbox: unsafe { outbox.writer() } };
        let mut parameters = vec![0.0; model.parameter_count()];
        let mut answered = outbox.read(&mut [])?.map_or(0, |last| last.answers);
        // The first server is the last peer, so that the learners start out numbered from 0.
        let may_stand = || process.index() == self.tickets.len() || self.tickets[0].version() > 0;
        while !process.should_stop() {
            if may_stand() && candidacy.wins() {
                process.take_role(RoleKind::Server);
                let log = &LogSender::connect(context.shared_log, context.shared_log.senders() - 1);
                // SAFETY: only the server writes the snapshot, and the election allows one at a time.
                let writer = unsafe { context.snapshot.writer() };
                return Server::new(self, TrainContext { log, ..context }, writer, held_out)?.serve(model);
            }
            let version = own.version();
            let Some(Ticket { epoch, number, mixing }) = own.read(&mut [])?.filter(|_| version != answered)
            else {
                process.wait_at_most(ELECTION_POLL, || own.version() != answered);
                continue;
            };
            process.begin(Some(epoch * context.options.batches + number + 1));
            let position = context.read(&mut parameters)?;
            let header =
                Contribution { answers: version, based_on: position.step, ..Contribution::default() };
            let task = BatchPart { epoch, number, mixing, part: (0, 1) };
            contributor.contribute(model, &parameters, task, header)?;
            answered = version;
            process.progress();
            for peer in 1..=self.tickets.len() {
                process.board().ring(peer);
            }
        }
        Ok(())
    }
}

struct Server<'a> {
    shared: &'a AsyncShared,
    context: TrainContext<'a>,
    bookkeeper: Bookkeeper<'a>,
    writer: SnapshotWriter<'a, Position>,
    /// Each peer's latest ticket, and the version of its outbox that was last looked at.
    tickets: Vec<Option<Ticket>>,
    seen: Vec<u64>,
}

impl<'a> Server<'a> {
    fn new(
        shared: &'a AsyncShared,
        context: TrainContext<'a>,
        writer: SnapshotWriter<'a, Position>,
        held_out: HeldOut,
    ) -> Result<Self> {
        let bookkeeper = Bookkeeper::new(context, context.read(&mut [])?, held_out)?;
        tracing::info!("process {} is the server from step {}", std::process::id(), bookkeeper.position.step);
        let mut tickets: Vec<_> =
            shared.tickets.iter().map(|ticket| ticket.read(&mut [])).collect::<Result<_>>()?;
        tickets[context.process.index() - 1] = None;
        Ok(Self { shared, context, bookkeeper, writer, seen: vec![0; tickets.len()], tickets })
    }

    fn learners(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.context.process.index() - 1;
        (0..self.tickets.len()).filter(move |&peer| peer != own)
    }

    fn needs_attention(&self, learner: usize) -> bool {
        self.tickets[learner].is_none() || self.shared.outboxes[learner].version() != self.seen[learner]
    }

    fn serve(mut self, model: &mut dyn Model) -> Result<()> {
        let (process, count) = (self.context.process, model.parameter_count());
        let mut turns = self.learners().collect::<Vec<_>>().into_iter().cycle();
        while self.bookkeeper.has_work() {
            let (position, options) = (&self.bookkeeper.position, &self.shared.options);
            let gradient = position.seconds.gradient / position.step.max(1) as f64 * options.learners as f64;
            process.set_deadline(options.patience.max(Duration::from_secs_f64(SLOW_MODEL * gradient)));
            process.begin(Some(position.step + 1));
            if position.owes_metrics {
                let staleness = position.staleness.named();
                self.bookkeeper.send_metrics(model, &self.writer.newest()[..count], staleness)?;
            } else if let Some(learner) =
                turns.by_ref().take(options.learners).find(|&learner| self.needs_attention(learner))
            {
                self.take_answer(learner)?;
            } else {
                process.wait(|| self.learners().any(|learner| self.needs_attention(learner)));
            }
        }
        self.bookkeeper.check_parameters(self.writer.newest())?;
        self.writer.republish(&self.bookkeeper.position)
    }

    /// Takes a learner's answer, if it is to its latest ticket, and gives it the next.
    fn take_answer(&mut self, learner: usize) -> Result<()> {
        let (tickets, outbox) = (&self.shared.tickets[learner], &self.shared.outboxes[learner]);
        self.seen[learner] = outbox.version();
        if let Some(ticket) = self.tickets[learner] {
            let Some(answer) = outbox.read(&mut [])?.filter(|answer| answer.answers == tickets.version())
            else {
                return Ok(());
            };
            // SAFETY: the learner has answered its ticket, and writes nothing until it gets the next, below.
            self.apply(ticket, answer, unsafe { outbox.newest() })?;
        }
        self.tickets[learner] = None;
        let delivered = &self.bookkeeper.position.loader;
        if delivered.epoch() < self.context.options.epochs {
            let epoch = delivered.epoch();
            let ticket = |number| Ticket { epoch, number, mixing: delivered.mixing_in(epoch) };
            let due = std::iter::successors(Some(delivered.first_due(0)), |number| {
                Some(delivered.first_due(number + 1))
            });
            let mut due = due.take_while(|&number| number < self.context.options.batches).map(ticket);
            // With none free, it repeats the oldest, so that a slow learner cannot hold up the epoch.
            let next = due
                .find(|ticket| !self.tickets.contains(&Some(*ticket)))
                .unwrap_or(ticket(delivered.first_due(0)));
            tickets.publish(&next, &[])?;
            self.tickets[learner] = Some(next);
            self.context.process.board().ring(1 + learner);
        }
        Ok(())
    }

    fn apply(
        &mut self,
        Ticket { epoch, number, .. }: Ticket,
        answer: Contribution,
        gradient: &[f32],
    ) -> Result<()> {
        let (bookkeeper, options) = (&mut self.bookkeeper, &self.shared.options);
        let waited = bookkeeper.clock.lap();
        let data = waited.min(answer.data_seconds / options.learners as f64);
        bookkeeper.position.seconds.data += data;
        bookkeeper.position.seconds.gradient += waited - data;
        let delivered = &bookkeeper.position.loader;
        if epoch != delivered.epoch() || delivered.first_due(number) != number {
            return Ok(());
        }
        bookkeeper.charge_skipped(answer.failures)?;
        let staleness = bookkeeper.position.step - answer.based_on;
        let Some(score) = answer.score.filter(|_| staleness <= options.max_staleness) else {
            bookkeeper.position.staleness.refused += 1;
            return Ok(());
        };
        let step = (bookkeeper.position.step + 1, bookkeeper.rate());
        update(self.context, &mut self.writer, step, &[(1.0, gradient)], 0..gradient.len())?;
        bookkeeper.position.staleness.add(staleness);
        bookkeeper.count_batch(number, score, answer.scored, answer.rows);
        self.writer.commit(&bookkeeper.position)?;
        self.context.process.progress();
        Ok(())
    }
}
