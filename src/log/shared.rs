//! What senders, the logger and the owner share.

use std::os::fd::RawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use ipc_channel::ipc::{IpcOneShotServer, IpcSender};
use serde::{Deserialize, Serialize};

use super::Record;
use super::flush::{LoggerEnd, OwnerEnd, channels};
use super::metrics::MetricsFiles;
use super::writer::{LogCommit, StepFilter, Writer};
use crate::error::{Attempt, Error, Result};
use crate::process::{Attachment, Board, OWNER, ProcessIndex, RoleKind, Supervisor, with_new_sockets};
use crate::shm::{Address, Ring, Segment, Snapshot, SnapshotAddress};

/// A run logs only numbers and lines.
const RUN_RING_BYTES: usize = 256 << 10;
/// The ring of a program that logs images too.
pub(super) const PROGRAM_RING_BYTES: usize = 32 << 20;
/// Room for a message with a path of any length in it.
const ERROR_BYTES: usize = 16 << 10;
/// The words that follow the rings.
const WORDS: usize = 3;

/// How far the sinks are from their end.
#[derive(Clone, Copy)]
pub(super) enum SinksState {
    Running,
    /// The owner has asked for the sinks to be given all that is left.
    Finishing,
    Finished,
}

/// Each sender's ring is followed by its count of dropped lines.
fn sender_bytes(ring_bytes: usize) -> usize {
    Ring::<Record>::footprint(ring_bytes) + 128
}

/// The senders' rings, as an observer maps them.
pub struct LogRings {
    rings: Vec<Ring<Record>>,
    capacity: usize,
}

impl LogRings {
    /// The rings of the run that has `board`, if it has a logger.
    pub fn of(board: &Board) -> Option<Self> {
        let (address, senders, capacity) = board.attachment(Attachment::Log)?;
        let segment = Arc::new(Segment::attach(address).ok()?);
        let ring = |sender: usize| Ring::at(&segment, sender * sender_bytes(capacity), capacity);
        Some(Self { rings: (0..senders).map(ring).collect(), capacity })
    }

    /// The bytes in the fullest ring, and its capacity.
    pub fn fullest(&self) -> (u64, u64) {
        let bytes = self.rings.iter().map(Ring::span).map(|span| span.end - span.start);
        (bytes.max().unwrap_or(0), self.capacity as u64)
    }
}

/// Who sends, who writes, and how large the rings are.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct LogLayout {
    /// The senders' names, by process. A role that moves between processes may follow them.
    pub names: Vec<String>,
    pub logger: ProcessIndex,
    ring_bytes: usize,
}

/// What [`SharedLog::attach`] needs.
#[derive(Serialize, Deserialize)]
pub struct LogAddress {
    /// Bytes, since a path need not be UTF-8.
    folder: Vec<u8>,
    layout: LogLayout,
    rings: Address,
    commit: SnapshotAddress,
    earlier_bytes: Option<u64>,
    /// The socket at which the owner waits for its end of the channels.
    socket: String,
}

/// A log's rings and the logger's progress. The owner makes it, and every other process inherits or attaches it.
pub struct SharedLog {
    pub(super) folder: PathBuf,
    pub(super) layout: LogLayout,
    pub(super) board: Board,
    pub(super) segment: Arc<Segment>,
    pub(super) commit: Snapshot<LogCommit>,
    /// `None` in a process that has attached the log.
    pub(super) owner_end: Option<OwnerEnd>,
    pub(super) logger_end: LoggerEnd,
    /// The descriptors of both ends, which a forked logger has to keep.
    pub(super) sockets: Vec<RawFd>,
    /// The length of the events that earlier programs wrote, if this one adds to them at any steps.
    pub(super) earlier_bytes: Option<u64>,
    /// If the logger outlasts write errors: the latest one, with an odd version while it lasts.
    pub(super) write_error: Option<Snapshot<Option<Error>>>,
}

impl SharedLog {
    /// Prepares to log into `folder`, dropping any metrics there that are later than `last_step`.
    pub fn create(
        folder: &Path,
        board: &Board,
        names: Vec<String>,
        logger: ProcessIndex,
        last_step: u64,
    ) -> Result<Self> {
        let (lengths, last_step) = MetricsFiles::rewind(folder, last_step)?;
        let layout = LogLayout { names, logger, ring_bytes: RUN_RING_BYTES };
        Self::new(folder, board, layout, lengths, StepFilter::After(last_step))
    }

    /// Prepares for the owner alone to add to the files in `folder`, at any steps. The logger is
    /// the board's first worker, and writes what it was sent even if the owner dies.
    pub fn append(folder: &Path, board: &Board) -> Result<Self> {
        let names = vec![RoleKind::Owner.name().to_owned()];
        let layout = LogLayout { names, logger: OWNER + 1, ring_bytes: PROGRAM_RING_BYTES };
        let lengths = MetricsFiles::mend(folder)?;
        let log = Self::new(folder, board, layout, lengths, StepFilter::All)?;
        board.let_drain(log.layout.logger);
        Ok(Self { earlier_bytes: Some(lengths[1]), ..log })
    }

    /// Has the logger keep what it cannot write and try again, instead of failing the run.
    pub(super) fn outlasting_write_errors(self) -> Result<Self> {
        Ok(Self { write_error: Some(Snapshot::create(ERROR_BYTES, 0)?), ..self })
    }

    fn new(
        folder: &Path,
        board: &Board,
        layout: LogLayout,
        lengths: [u64; 2],
        steps: StepFilter,
    ) -> Result<Self> {
        let (senders, ring_bytes) = (layout.names.len(), layout.ring_bytes);
        let commit = Snapshot::create(64 + 10 * senders, 0)?;
        commit.publish(&LogCommit { positions: vec![0; senders], lengths, steps }, &[])?;
        let segment = Segment::create("log", senders * sender_bytes(ring_bytes) + WORDS * size_of::<u64>())?;
        board.set_attachment(Attachment::Log, &(segment.address(), senders, ring_bytes));
        Self::assemble(folder.to_owned(), board, layout, segment, commit)
    }

    fn assemble(
        folder: PathBuf,
        board: &Board,
        layout: LogLayout,
        segment: Segment,
        commit: Snapshot<LogCommit>,
    ) -> Result<Self> {
        let ((owner_end, logger_end), sockets) = with_new_sockets(channels)?;
        Ok(Self {
            folder,
            layout,
            board: board.clone(),
            segment: Arc::new(segment),
            commit,
            owner_end: Some(owner_end),
            logger_end,
            sockets,
            earlier_bytes: None,
            write_error: None,
        })
    }

    /// Has `start` start a supervisor that inherits nothing, and waits until that has attached the log.
    pub fn hand_to(&mut self, start: impl FnOnce(LogAddress) -> Result<Supervisor>) -> Result<Supervisor> {
        let (server, socket) = IpcOneShotServer::new().cannot("open a socket in the temporary folder")?;
        let supervisor = start(LogAddress {
            folder: self.folder.clone().into_os_string().into_vec(),
            layout: self.layout.clone(),
            rings: self.segment.address(),
            commit: self.commit.address(),
            earlier_bytes: self.earlier_bytes,
            socket,
        })?;
        // `accept` would wait for ever for a supervisor that has died.
        while self.is_attached().load(Acquire) == 0 {
            supervisor.has_exited(Duration::from_millis(1));
            supervisor.check()?;
        }
        self.owner_end = Some(server.accept().cannot("connect to the logger")?.1);
        Ok(supervisor)
    }

    /// Maps a run's log in the supervisor that `hand_to` has started.
    pub fn attach(address: LogAddress, board: &Board) -> Result<Self> {
        let LogAddress { folder, layout, rings, commit, earlier_bytes, socket } = address;
        let folder = std::ffi::OsString::from_vec(folder).into();
        let mut log =
            Self::assemble(folder, board, layout, Segment::attach(rings)?, Snapshot::attach(commit)?)?;
        log.earlier_bytes = earlier_bytes;
        let owner_end = log.owner_end.take().expect("it has just been made");
        IpcSender::connect(socket).cannot("reach the owner")?.send(owner_end).cannot("reach the owner")?;
        log.is_attached().store(1, Release);
        Ok(log)
    }

    /// Whether the logger's last attempt to write failed, and it is going to try again.
    pub(super) fn is_failing(&self) -> bool {
        self.write_error.as_ref().is_some_and(|error| error.version() % 2 == 1)
    }

    /// Why the logger is failing, if it is.
    pub(super) fn write_error(&self) -> Option<Error> {
        self.write_error.as_ref()?.read(&mut []).ok()??
    }

    /// The number of rings.
    pub fn senders(&self) -> usize {
        self.layout.names.len()
    }

    /// The folder that the files are in.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The logger's process.
    pub fn logger(&self) -> ProcessIndex {
        self.layout.logger
    }

    pub(super) fn ring_logger(&self) {
        self.board.ring(self.layout.logger);
    }

    /// The ring on which `sender` sends.
    pub fn ring(&self, sender: usize) -> Ring<Record> {
        Ring::at(&self.segment, sender * sender_bytes(self.layout.ring_bytes), self.layout.ring_bytes)
    }

    /// The offset of a sender's count of dropped lines.
    pub(super) fn dropped(&self, sender: usize) -> usize {
        sender * sender_bytes(self.layout.ring_bytes) + Ring::<Record>::footprint(self.layout.ring_bytes)
    }

    fn words(&self) -> &[AtomicU64] {
        self.segment.slice(self.senders() * sender_bytes(self.layout.ring_bytes), WORDS)
    }

    /// The number of flushes asked for. ipc-channel has nothing that a sleeper could wait on, so this stands in.
    pub(super) fn flush_requests(&self) -> &AtomicU64 {
        &self.words()[0]
    }

    /// A [`SinksState`].
    pub(super) fn sinks_state(&self) -> &AtomicU64 {
        &self.words()[1]
    }

    /// 1 once a supervisor that has attached the log has sent the owner its end of the channels.
    fn is_attached(&self) -> &AtomicU64 {
        &self.words()[2]
    }

    pub(super) fn are_sinks(&self, state: SinksState) -> bool {
        self.sinks_state().load(Acquire) == state as u64
    }

    /// Asks for the sinks to be given all that is left, and returns whether they have been.
    pub fn finish_sinks(&self) -> bool {
        let (running, finishing) = (SinksState::Running as u64, SinksState::Finishing as u64);
        if self.sinks_state().compare_exchange(running, finishing, Release, Acquire).is_ok() {
            self.ring_logger();
        }
        self.are_sinks(SinksState::Finished)
    }

    /// Writes whatever the logger left, in this process. The logger must be gone for good.
    pub fn drain_here(&self) -> Result<()> {
        let mut writer = Writer::open(self)?;
        writer.drain(drop)?;
        writer.sync()
    }
}
