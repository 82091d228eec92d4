//! What senders, the logger and the owner share.

use std::cell::Cell;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use ipc_channel::ipc::{self, IpcReceiver, IpcSender};
use serde::{Deserialize, Serialize};

use super::MediaRecord;
use super::metrics::{Metrics, MetricsFiles};
use super::resume::EarlierSteps;
use super::writer::Writer;
use crate::error::{Attempt, Error, Result};
use crate::process::{Attachment, Board, with_new_sockets};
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
/// Room for a message with a path of any length in it.
const ERROR_BYTES: usize = 16 << 10;

/// What a sender sends.
#[derive(Serialize, Deserialize)]
pub enum Record {
    /// For the text log.
    Line(String),
    /// For `metrics.jsonl` and TensorBoard.
    Metrics(Metrics),
    /// For TensorBoard alone.
    MediaRecord(MediaRecord),
}

/// How far the logger has got.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct LogCommit {
    pub positions: Vec<u64>,
    pub lengths: [u64; 2],
    pub steps: StepFilter,
}

/// Which steps' metrics are written.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) enum StepFilter {
    #[default]
    All,
    /// Only later ones, because a restarted learner sends its last steps again.
    After(Option<u64>),
}

impl StepFilter {
    pub fn admit(&mut self, step: u64) -> bool {
        match self {
            Self::All => true,
            Self::After(last) => std::mem::replace(last, Some(step).max(*last)) < Some(step),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum LogCommand {
    /// Write everything sent so far, wait for the disk, and reply with this number.
    Flush(u64),
}

/// Each sender's ring is followed by its count of dropped lines.
fn sender_bytes(ring_bytes: usize) -> usize {
    Ring::<Record>::footprint(ring_bytes) + 128
}

/// The senders' rings, as an observer maps them.
pub struct LogRings(Vec<Ring<Record>>, usize);

impl LogRings {
    /// Those of the run that has `board`, if it has a logger.
    pub fn of(board: &Board) -> Option<Self> {
        let (address, senders, bytes) = board.attachment(Attachment::Log)?;
        let segment = Arc::new(Segment::attach(address).ok()?);
        Some(Self(
            (0..senders).map(|process| Ring::at(&segment, process * sender_bytes(bytes), bytes)).collect(),
            bytes,
        ))
    }

    /// The bytes in the fullest, and its capacity.
    pub fn fullest(&self) -> (u64, u64) {
        (self.0.iter().map(Ring::span).map(|span| span.end - span.start).max().unwrap_or(0), self.1 as u64)
    }
}

/// Made by the owner before the supervisor is forked, and inherited by every process.
pub struct SharedLog {
    pub(super) folder: PathBuf,
    /// The senders' names, by seat. A role that moves between seats may follow them.
    pub(super) names: Vec<String>,
    pub(super) board: Board,
    /// The logger's seat.
    pub(super) logger: usize,
    pub(super) segment: Arc<Segment>,
    ring_bytes: usize,
    pub(super) commit: Snapshot<LogCommit>,
    pub(super) commands: (IpcSender<LogCommand>, IpcReceiver<LogCommand>),
    pub(super) replies: (IpcSender<u64>, IpcReceiver<u64>),
    /// The descriptors of `commands` and `replies`.
    sockets: Vec<RawFd>,
    answered: Cell<u64>,
    /// The length of the events that earlier programs wrote, if this one adds to them at any steps.
    earlier_bytes: Option<u64>,
    /// If write errors are outlasted: the latest, with an odd version while it lasts.
    pub(super) write_error: Option<Snapshot<Option<Error>>>,
}

impl SharedLog {
    /// Prepares to log into `folder`, dropping any metrics there that are later than `last_step`.
    pub fn create(
        folder: &Path,
        board: &Board,
        names: Vec<String>,
        logger: usize,
        last_step: u64,
    ) -> Result<Self> {
        let (lengths, last_step) = MetricsFiles::rewind(folder, last_step)?;
        let start =
            LogCommit { positions: vec![0; names.len()], lengths, steps: StepFilter::After(last_step) };
        Self::new(folder, board, names, logger, RUN_RING_BYTES, &start)
    }

    /// Prepares for the owner alone to add to the files in `folder`, at any steps. The logger is
    /// the board's first worker, and writes what it was sent even if the owner dies.
    pub fn append(folder: &Path, board: &Board) -> Result<Self> {
        let start =
            LogCommit { positions: vec![0], lengths: MetricsFiles::mend(folder)?, steps: StepFilter::All };
        let log = Self::new(folder, board, vec!["owner".to_owned()], 1, PROGRAM_RING_BYTES, &start)?;
        board.let_drain(log.logger);
        Ok(Self { earlier_bytes: Some(start.lengths[1]), ..log })
    }

    /// Has the logger keep what it cannot write and try again, instead of failing the run.
    pub fn outlasting_write_errors(self) -> Result<Self> {
        Ok(Self { write_error: Some(Snapshot::create(ERROR_BYTES, 0)?), ..self })
    }

    fn new(
        folder: &Path,
        board: &Board,
        names: Vec<String>,
        logger: usize,
        ring_bytes: usize,
        start: &LogCommit,
    ) -> Result<Self> {
        let commit = Snapshot::create(64 + 10 * names.len(), 0)?;
        commit.publish(start, &[])?;
        let segment = Arc::new(Segment::create("log", names.len() * sender_bytes(ring_bytes) + 16)?);
        board.set_attachment(Attachment::Log, &(segment.address(), names.len(), ring_bytes));
        let ((commands, replies), sockets) = with_new_sockets(|| {
            let commands = ipc::channel().cannot("open a channel to the logger")?;
            Ok((commands, ipc::channel().cannot("open a channel from the logger")?))
        })?;
        Ok(Self {
            folder: folder.to_owned(),
            board: board.clone(),
            logger,
            segment,
            ring_bytes,
            names,
            commit,
            commands,
            replies,
            sockets,
            answered: Cell::new(0),
            earlier_bytes: None,
            write_error: None,
        })
    }

    /// The descriptors that the logger has to inherit.
    pub fn descriptors(&self) -> &[RawFd] {
        &self.sockets
    }

    pub(super) fn earlier_steps(&self) -> Result<EarlierSteps> {
        match self.earlier_bytes {
            Some(bytes) => EarlierSteps::read(&self.folder, bytes),
            None => Ok(EarlierSteps::default()),
        }
    }

    /// Whether the logger's last attempt to write failed, and it is going to try again.
    pub fn is_failing(&self) -> bool {
        self.write_error.as_ref().is_some_and(|error| error.version() % 2 == 1)
    }

    /// Why the logger is failing, if it is.
    pub fn write_error(&self) -> Option<Error> {
        self.write_error.as_ref()?.read(&mut []).ok()??
    }

    /// The number of rings.
    pub fn senders(&self) -> usize {
        self.names.len()
    }

    /// The ring on which `process` sends.
    pub fn ring(&self, process: usize) -> Ring<Record> {
        Ring::at(&self.segment, process * sender_bytes(self.ring_bytes), self.ring_bytes)
    }

    /// The offset of a sender's count of dropped lines.
    pub(super) fn dropped(&self, process: usize) -> usize {
        process * sender_bytes(self.ring_bytes) + Ring::<Record>::footprint(self.ring_bytes)
    }

    /// The commands sent. ipc-channel has nothing that a sleeper could wait on, so this stands in.
    pub(super) fn sent(&self) -> &AtomicU64 {
        self.segment.get(self.names.len() * sender_bytes(self.ring_bytes))
    }

    /// 1 once the owner has asked for the sinks to be finished, and 2 once they are.
    pub(super) fn finale(&self) -> &AtomicU64 {
        self.segment.get(self.names.len() * sender_bytes(self.ring_bytes) + size_of::<u64>())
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
                self.commands.0.send(LogCommand::Flush(number)).cannot("reach the logger")?;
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
                return self.write_error().map_or(Ok(true), Err);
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
