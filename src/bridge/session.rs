//! The trainer's side of one run: its `rf:bridge`, its channels, and how it waits.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::options::BridgeBuilder;
use super::proto::Verdict;
use super::proto::message::Body;
use super::shared::{LINK, MAX_CHECKPOINTS, MAX_MESSAGES, PeerStatus, RunConfig, SharedState};
use super::wire::{Cursor, parse, stage};
use super::{Side, link};
use crate::error::{Error, ErrorKind, Result, attempt};
use crate::process::{Board, BoardKind, Call, OWNER, ProcessHandle, Remedy, Role, RoleKind, Supervisor};
use crate::shm::{ChannelReader, ChannelWriter};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const REMINDER: Duration = Duration::from_secs(10);
/// `rf:bridge` is replaced if it does nothing for this long.
const LINK_DEADLINE: Duration = Duration::from_secs(5);

pub(super) struct Session {
    /// The supervisor is dropped first, so that `rf:bridge` never finds the memory gone.
    supervisor: Supervisor,
    process: ProcessHandle,
    shared: SharedState,
    side: Side,
    outgoing: ChannelWriter,
    incoming: ChannelReader,
    queue_bytes: usize,
    /// The peer's limit on a tensor's bytes.
    pub max_bytes: usize,
    /// How far this party's own messages have got.
    pub cursor: Cursor,
    pub inbox: Inbox,
    pub peer_status: PeerStatus,
    /// The version of `peer_status`.
    seen: u64,
}

/// One wait.
pub(super) struct Wait<'a> {
    /// The words that follow "waiting for" in a message.
    pub goal: &'a dyn std::fmt::Display,
    pub limit: Option<Duration>,
    /// Whether only a message from the peer can end the wait.
    pub needs_message: bool,
}

impl Session {
    pub fn start(options: &BridgeBuilder, checkpoints: &[u64]) -> Result<Self> {
        let mut checkpoints = checkpoints.to_vec();
        checkpoints.sort_unstable();
        checkpoints.drain(..checkpoints.len().saturating_sub(MAX_CHECKPOINTS));
        // A forked program has its parent's keys.
        let id = format!(
            "{:016x}",
            RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()))
        );
        let run = RunConfig { settings: options.settings.clone(), id, checkpoints };
        // Both parties may be on this machine.
        let (board, shared) = (Board::create(1, 4)?, SharedState::create()?);
        board.describe(BoardKind::Bridge, None);
        board.offer((!run.settings.compresses).then_some(Remedy::Compress));
        let (roles, argument) =
            (vec![Role::new(RoleKind::Bridge, "", Some(LINK_DEADLINE))], (run.clone(), shared.address()));
        let supervisor = if options.forks {
            #[allow(unsafe_code)]
            // SAFETY: the caller of `hosted` has ruled out the locks. The link uses no inherited descriptor but
            // standard error.
            unsafe { Supervisor::fork_isolated(&board, roles, link::entry(argument)?, &[2]) }?
        } else {
            Supervisor::reexec(&board, roles, Call::new(link::entry, &argument)?)?
        };
        Ok(Self {
            supervisor,
            process: ProcessHandle::new(&board, OWNER),
            side: run.settings.side,
            outgoing: shared.outgoing.writer(0)?,
            incoming: shared.incoming.reader(0)?,
            shared,
            queue_bytes: run.settings.queue_bytes,
            max_bytes: usize::MAX,
            cursor: Cursor::default(),
            inbox: Inbox::default(),
            peer_status: PeerStatus::default(),
            seen: 0,
        })
    }

    /// Whether that much more fits in the queue, with a place left for a commit.
    pub fn has_room(&mut self, messages: usize, bytes: usize) -> bool {
        let held = self.shared.outgoing.held();
        held == 0 || held + messages < MAX_MESSAGES && self.outgoing.held_bytes() + bytes <= self.queue_bytes
    }

    pub fn is_acknowledged(&self) -> bool {
        self.shared.outgoing.held() == 0
    }

    /// Where this party's messages would be after this one. Fails if the peer would refuse it.
    pub fn check(&self, body: &Body, len: usize) -> Result<Cursor, String> {
        self.cursor.after(body, len, self.side, self.max_bytes)
    }

    /// Queues a message, whether or not there is room.
    pub fn push(&mut self, body: Body, data: &[u8]) -> Result<()> {
        let cursor = self.check(&body, data.len()).map_err(Error::invalid)?;
        stage(&mut self.outgoing, body, data)?;
        self.process.board().count(cursor.iteration - self.cursor.iteration);
        self.cursor = cursor;
        self.outgoing.publish();
        self.process.board().ring(LINK);
        Ok(())
    }

    /// Takes in the peer's next message. Returns false if there is none, or no room for it.
    pub fn take_message(&mut self, options: &mut BridgeBuilder) -> Result<bool> {
        if self.inbox.bytes > options.settings.max_bytes || !self.peer_status.has_answered {
            return Ok(false);
        }
        let Some(message) = self.incoming.try_read()? else { return Ok(false) };
        let (body, data) = parse(&message)?;
        let failed = |what: &str, problem| {
            Error::new(ErrorKind::Job, format_args!("the handler for {what} {problem}"))
        };
        let (mut outcome, mut answer) = (Ok(()), None);
        match body {
            // After its own terminate, this party asks for nothing more.
            Body::Part(_) | Body::Block(_) | Body::Prefetch(_) if self.cursor.is_terminated => {}
            Body::Part(part) => outcome = self.inbox.add_part(part, data, self.cursor.iteration),
            Body::Block(block) => {
                let decision = attempt(|| (options.on_block)(&block.id));
                answer = Some(Verdict { accepted: matches!(decision, Ok(true)) });
                match decision {
                    Ok(true) => self.inbox.add_block(block.id),
                    Ok(false) => {}
                    Err(problem) => outcome = Err(failed("blocks", problem)),
                }
            }
            Body::Prefetch(hint) => {
                outcome = attempt(|| (options.on_prefetch)(hint.iteration, &hint.sample_ids))
                    .map_err(|problem| failed("hints", problem));
            }
            Body::Commit(commit) => self.inbox.iteration = commit.iteration.saturating_add(1),
            Body::Verdict(decision) => self.inbox.decisions = (self.inbox.decisions.0 + 1, decision.accepted),
            Body::Terminate(_) => self.inbox.is_terminated = true,
        }
        drop(message);
        self.incoming.release();
        if let Some(answer) = answer {
            self.push(Body::Verdict(answer), &[])?;
        }
        outcome.map(|()| true)
    }

    /// Reads what `rf:bridge` says of the peer, and returns whether that is news.
    fn refresh_status(&mut self) -> Result<bool> {
        let is_news = std::mem::replace(&mut self.seen, self.shared.peer_status.version()) != self.seen;
        if is_news {
            self.peer_status = self.shared.peer_status()?;
        }
        Ok(is_news)
    }

    /// Fails if the run cannot go on.
    pub fn check_fatal_error(&mut self) -> Result<()> {
        self.refresh_status()?;
        self.peer_status.check()
    }

    /// Takes in the peer's messages until `outcome` has one. What came before the peer was lost still counts.
    pub fn wait<T>(
        &mut self,
        options: &mut BridgeBuilder,
        wait: Wait<'_>,
        mut outcome: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T> {
        let (mut polled, mut waited, mut reminder) = (Instant::now(), Duration::ZERO, REMINDER);
        loop {
            let held = self.shared.outgoing.held();
            if let Some(outcome) = outcome(self) {
                return Ok(outcome);
            }
            if !self.take_message(options)? && !self.refresh_status()? {
                self.peer_status.check()?;
                let SharedState { incoming, outgoing, peer_status, .. } = &self.shared;
                let limit = options.settings.max_bytes;
                if wait.needs_message && self.inbox.bytes > limit {
                    let problem = format!(
                        "the peer has sent over {limit} bytes that were not asked for, ahead of {}; \
                         take them with `receive` or `next_block`, or raise max_bytes",
                        wait.goal
                    );
                    return Err(Error::new(ErrorKind::Memory, problem));
                }
                let can_take = self.inbox.bytes <= limit && self.peer_status.has_answered;
                let is_ready = || {
                    can_take && incoming.depth() > 0
                        || !wait.needs_message && outgoing.held() != held
                        || peer_status.version() != self.seen
                };
                self.process.wait_at_most(POLL_INTERVAL, is_ready);
            }
            if polled.elapsed() >= POLL_INTERVAL {
                // A longer gap means that this process was suspended.
                waited += std::mem::replace(&mut polled, Instant::now()).elapsed().min(20 * POLL_INTERVAL);
                self.check_can_wait(options, &wait, waited)?;
                if waited >= reminder {
                    let problems = self.describe_problems(options);
                    (options.warn)(&format!("still waiting for {} after {reminder:?}{problems}", wait.goal));
                    reminder += REMINDER;
                }
            }
        }
    }

    fn check_can_wait(
        &mut self,
        options: &mut BridgeBuilder,
        Wait { goal, limit, .. }: &Wait<'_>,
        waited: Duration,
    ) -> Result<()> {
        while let Some(notice) = self.supervisor.notice() {
            (options.warn)(&notice);
        }
        self.supervisor.check()?;
        if (options.is_interrupted)() {
            return Err(Error::new(ErrorKind::Interrupted, format!("interrupted while waiting for {goal}")));
        }
        if limit.is_some_and(|limit| waited >= limit) {
            let problem =
                format!("the time ran out while waiting for {goal}{}", self.describe_problems(options));
            return Err(Error::new(ErrorKind::Timeout, problem));
        }
        Ok(())
    }

    fn describe_problems(&self, options: &BridgeBuilder) -> String {
        let mut problems = String::new();
        if let Some(error) = &self.peer_status.call_error {
            problems += &format!("; the last call failed: {error}");
        }
        if let PeerStatus { refusal: Some(refusal), has_answered: false, .. } = &self.peer_status {
            problems += &format!("; a caller was refused: {refusal}");
        }
        if self.inbox.bytes > options.settings.max_bytes {
            problems += "; this party has max_bytes that it has not received, so the peer may be waiting too";
        }
        problems
    }
}
