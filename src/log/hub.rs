//! What senders, the logger and the owner share.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use ipc_channel::ipc::{self, IpcReceiver, IpcSender};
use serde::{Deserialize, Serialize};

use super::metrics::{Metrics, MetricsFiles};
use super::sink::Outlet;
use super::writer::Writer;
use super::{Exhibit, Sink};
use crate::error::{Attempt, Result};
use crate::process::{Board, Fitting, OWNER, Seat};
use crate::shm::{Ring, Segment, Snapshot};

/// A run logs only numbers and lines.
const RUN_RING_BYTES: usize = 256 << 10;
/// The ring of a program that logs images too.
pub const PROGRAM_RING_BYTES: usize = 32 << 20;
/// ipc-channel's `send` blocks once a few hundred messages are unread.
const MAX_UNANSWERED: u64 = 64;
const FLUSH_SLICE: Duration = Duration::from_millis(20);
/// A flush gives up on a stuck logger after this many slices, so that it cannot hold up a checkpoint.
const FLUSH_SLICES: u32 = 250;

/// What a sender sends.
#[derive(Serialize, Deserialize)]
pub enum Record {
    /// For the text log.
    Line(String),
    /// For `metrics.jsonl` and TensorBoard.
    Metrics(Metrics),
    /// For TensorBoard alone.
    Exhibit(Exhibit),
}

/// How far the logger has got.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Commit {
    pub positions: Vec<u64>,
    pub lengths: [u64; 2],
    pub steps: Steps,
}

/// Which steps' metrics are written.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) enum Steps {
    #[default]
    All,
    /// Only later ones, because a restarted learner sends its last steps again.
    After(Option<u64>),
}

impl Steps {
    pub fn admit(&mut self, step: u64) -> bool {
        match self {
            Self::All => true,
            Self::After(last) => std::mem::replace(last, Some(step).max(*last)) < Some(step),
        }
    }
}

#[derive(Serialize, Deserialize)]
enum Command {
    /// Write everything sent so far, wait for the disk, and reply with this number.
    Flush(u64),
}

/// Each sender's ring is followed by its count of dropped lines.
fn sender_bytes(ring_bytes: usize) -> usize {
    Ring::<Record>::footprint(ring_bytes) + 128
}

/// The senders' rings, as an observer maps them.
pub struct Rings(Vec<Ring<Record>>, usize);

impl Rings {
    /// Those of the run that has `board`, if it has a logger.
    pub fn of(board: &Board) -> Option<Self> {
        let (address, senders, bytes) = board.fitting(Fitting::Log)?;
        let segment = Arc::new(Segment::attach(address).ok()?);
        Some(Self(
            (0..senders).map(|seat| Ring::at(&segment, seat * sender_bytes(bytes), bytes)).collect(),
            bytes,
        ))
    }

    /// The bytes in the fullest, and its capacity.
    pub fn fullest(&self) -> (u64, u64) {
        (self.0.iter().map(Ring::span).map(|span| span.end - span.start).max().unwrap_or(0), self.1 as u64)
    }
}

/// Made by the owner before the supervisor is forked, and inherited by every process.
pub struct Hub {
    pub(super) folder: PathBuf,
    /// The senders' names, by seat. A role that moves between seats may follow them.
    pub(super) names: Vec<String>,
    pub(super) board: Board,
    /// The logger's seat.
    pub(super) logger: usize,
    pub(super) segment: Arc<Segment>,
    ring_bytes: usize,
    pub(super) commit: Snapshot<Commit>,
    commands: (IpcSender<Command>, IpcReceiver<Command>),
    replies: (IpcSender<u64>, IpcReceiver<u64>),
    answered: Cell<u64>,
}

impl Hub {
    /// Prepares to log into `folder`, dropping any metrics there that are later than `last_step`.
    pub fn create(
        folder: &Path,
        board: &Board,
        names: Vec<String>,
        logger: usize,
        last_step: u64,
    ) -> Result<Self> {
        let (lengths, last_step) = MetricsFiles::rewind(folder, last_step)?;
        let start = Commit { positions: vec![0; names.len()], lengths, steps: Steps::After(last_step) };
        Self::new(folder, board, names, logger, RUN_RING_BYTES, &start)
    }

    /// Prepares for the owner alone to add to the files in `folder`, at any steps. The logger is
    /// the board's only worker.
    pub fn append(folder: &Path, board: &Board) -> Result<Self> {
        let start = Commit { positions: vec![0], lengths: MetricsFiles::mend(folder)?, steps: Steps::All };
        Self::new(folder, board, vec!["owner".to_owned()], 1, PROGRAM_RING_BYTES, &start)
    }

    fn new(
        folder: &Path,
        board: &Board,
        names: Vec<String>,
        logger: usize,
        ring_bytes: usize,
        start: &Commit,
    ) -> Result<Self> {
        let commit = Snapshot::create(64 + 10 * names.len(), 0)?;
        commit.publish(start, &[])?;
        let segment = Arc::new(Segment::create("log", names.len() * sender_bytes(ring_bytes) + 16)?);
        board.fit(Fitting::Log, &(segment.address(), names.len(), ring_bytes));
        Ok(Self {
            folder: folder.to_owned(),
            board: board.clone(),
            logger,
            segment,
            ring_bytes,
            names,
            commit,
            commands: ipc::channel().cannot("open a channel to the logger")?,
            replies: ipc::channel().cannot("open a channel from the logger")?,
            answered: Cell::new(0),
        })
    }

    /// The number of rings.
    pub fn senders(&self) -> usize {
        self.names.len()
    }

    /// The ring on which `seat` sends.
    pub fn ring(&self, seat: usize) -> Ring<Record> {
        Ring::at(&self.segment, seat * sender_bytes(self.ring_bytes), self.ring_bytes)
    }

    /// The offset of a sender's count of dropped lines.
    pub(super) fn dropped(&self, seat: usize) -> usize {
        seat * sender_bytes(self.ring_bytes) + Ring::<Record>::footprint(self.ring_bytes)
    }

    /// The commands sent. ipc-channel has nothing that a sleeper could wait on, so this stands in.
    fn sent(&self) -> &AtomicU64 {
        self.segment.get(self.names.len() * sender_bytes(self.ring_bytes))
    }

    /// 1 once the owner has asked for the sinks to be finished, and 2 once they are.
    fn finale(&self) -> &AtomicU64 {
        self.segment.get(self.names.len() * sender_bytes(self.ring_bytes) + size_of::<u64>())
    }

    /// The logger's body: writes until its stop event, and then what is left.
    pub fn serve(&self, seat: &Seat, sinks: &mut [Box<dyn Sink + '_>]) -> Result<()> {
        let sinks = if self.finale().load(Acquire) == 2 { &mut [] } else { sinks };
        let (mut writer, mut outlet) = (Writer::open(self)?, Outlet::new(sinks));
        loop {
            // These are read before draining, so that what was sent before them is written.
            let (sent, is_last) = (self.sent().load(Acquire), seat.should_stop());
            let is_finale = is_last || self.finale().load(Acquire) == 1;
            let flush = std::iter::from_fn(|| self.commands.1.try_recv().ok()).last();
            if flush.is_some() || is_finale || !outlet.is_behind() {
                writer.drain(|metrics| outlet.add(metrics))?;
                seat.progress();
            }
            if flush.is_some() || is_last {
                writer.sync()?;
            }
            if let Some(Command::Flush(number)) = flush {
                self.replies.0.send(number).cannot("answer the owner")?;
            }
            if is_finale {
                outlet.finish(seat);
                self.finale().store(2, Release);
                self.board.ring(OWNER);
            }
            if is_last {
                return Ok(());
            }
            if outlet.feed(seat) {
                seat.begin(None);
                seat.wait(|| {
                    self.sent().load(Acquire) != sent
                        || writer.is_filling()
                        || self.finale().load(Acquire) == 1
                });
            }
        }
    }

    /// Asks for the sinks to be given all that is left, and returns whether they have been.
    pub fn finish_sinks(&self) -> bool {
        let _ =
            self.finale().compare_exchange(0, 1, Release, Acquire).inspect(|_| self.board.ring(self.logger));
        self.finale().load(Acquire) == 2
    }

    /// Whether the logger is running or will be replaced.
    pub fn has_logger(&self) -> bool {
        !self.board.has_ended(self.logger)
    }

    /// Waits until all that any process has sent is on the disk. Returns false if the logger is
    /// stuck, or as soon as `is_served` does. Only the owner may call this.
    pub fn flush(&self, is_served: &dyn Fn() -> bool) -> Result<bool> {
        let wanted = self.sent().load(Acquire) + 1;
        let mut asked_at = None;
        for _ in 0..FLUSH_SLICES {
            // A logger that died may have taken the command with it.
            let (restarts, number) = (self.board.restarts(), self.sent().load(Acquire) + 1);
            if asked_at != Some(restarts) && number - self.answered.get() <= MAX_UNANSWERED {
                self.commands.0.send(Command::Flush(number)).cannot("reach the logger")?;
                self.sent().store(number, Release);
                self.board.ring(self.logger);
                asked_at = Some(restarts);
            }
            match self.replies.1.try_recv_timeout(FLUSH_SLICE) {
                Ok(number) => self.answered.set(number),
                // A timeout, or a signal. The channel never reports the logger's death.
                Err(_) if is_served() => {}
                Err(_) => break,
            }
            if self.answered.get() >= wanted {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Writes whatever the logger left, in this process. The logger must be gone for good.
    pub fn drain_here(&self) -> Result<()> {
        let mut writer = Writer::open(self)?;
        writer.drain(drop)?;
        writer.sync()
    }
}
