//! The logger process of a program that has its own training loop.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use super::{Record, SharedLog, lock_folder};
use crate::error::{Attempt, Error, ErrorKind, Result, lock};
use crate::process::{Board, BoardKind, OWNER, ProcessHandle, Role, RoleKind, Stage, Supervisor};
use crate::shm::{Descriptor, ForkGuard, Producer};

/// Sends one program's records to a logger process, which outlasts kills and a full disk.
///
/// Any thread may use it, but no process that the program forks.
pub struct ProgramLogger {
    board: Board,
    fork_guard: ForkGuard,
    /// `None` once the logger is finished.
    open: Mutex<Option<OpenLog>>,
}

impl ProgramLogger {
    /// Locks `folder`, and starts a logger that adds to the files there.
    ///
    /// # Safety
    ///
    /// The logger is forked, now and whenever its supervisor has died. So for as long as the result
    /// lives, no other thread may write logs with the libraries that the logger uses, and hold their locks.
    pub unsafe fn open(folder: &Path) -> Result<Self> {
        let open = OpenLog::new(folder)?;
        Ok(Self { board: open.board.unnamed(), fork_guard: ForkGuard::here(), open: Mutex::new(Some(open)) })
    }

    fn with<T>(&self, action: impl FnOnce(&mut OpenLog) -> Result<T>) -> Result<T> {
        if !self.fork_guard.is_here() {
            return Err(Error::new(ErrorKind::Process, "this logger belongs to the process that made it"));
        }
        action(lock(&self.open).as_mut().ok_or_else(|| Error::invalid("the logger is finished"))?)
    }

    /// Returns whether there was room for `record`, and any warning. Without room, it has waited briefly.
    pub fn try_send(&self, record: &Record) -> Result<(bool, Option<String>)> {
        if let Record::Metrics(metrics) = record
            && let Some((_, loss)) = metrics.values.iter().find(|(name, _)| is_training_loss(name))
        {
            self.board.set_loss(*loss);
        }
        self.with(|open| open.try_send(record))
    }

    /// Shows observers whether the program is waiting for its logs.
    pub fn set_blocked(&self, is_blocked: bool) {
        set_blocked(&self.board, is_blocked);
    }

    /// Waits until all that was sent is on the disk. Returns false if the logger did not answer in time.
    pub fn flush(&self) -> Result<bool> {
        self.with(OpenLog::flush)
    }

    /// The next warning: a process was replaced, or is stuck.
    pub fn notice(&self) -> Result<Option<String>> {
        self.with(|open| Ok(open.notice()))
    }

    /// Writes what is left, and unlocks the folder. If that fails, a logger goes on trying.
    pub fn finish(&self) -> Result<()> {
        if !self.fork_guard.is_here() {
            return Ok(());
        }
        let mut guard = lock(&self.open);
        if let Some(open) = guard.as_mut() {
            open.finish()?;
        }
        *guard = None;
        Ok(())
    }
}

fn set_blocked(board: &Board, is_blocked: bool) {
    board.stage_times(OWNER).enter(if is_blocked { Stage::Logger } else { Stage::Own });
}

/// Whether `name` is one such as `loss`, `train_loss` or `Loss/train`.
fn is_training_loss(name: &str) -> bool {
    let mut words = name
        .split(['/', '_', ' ', '.', '-'])
        .filter(|word| !["train", "training"].iter().any(|known| word.eq_ignore_ascii_case(known)));
    words.next().is_some_and(|word| word.eq_ignore_ascii_case("loss")) && words.next().is_none()
}

/// The program's side of a logger that has not been finished.
struct OpenLog {
    board: Board,
    log: SharedLog,
    ring: Producer<Record>,
    /// `None` if another could not be started.
    supervisor: Option<Supervisor>,
    folder_lock: Descriptor,
    /// The warning that the supervisor was replaced, until it is passed on.
    replacement: Option<String>,
    /// Whether the logger was failing to write at the last call.
    was_failing: bool,
}

impl OpenLog {
    fn new(folder: &Path) -> Result<Self> {
        let (folder_lock, board) = (Descriptor::new(lock_folder(folder)?), Board::create(1, 1)?);
        board.describe(BoardKind::Logger, Some(folder));
        let log = SharedLog::append(folder, &board)?.outlasting_write_errors()?;
        let ring = log.ring(OWNER).producer();
        let mut open =
            Self { board, log, ring, supervisor: None, folder_lock, replacement: None, was_failing: false };
        open.supervisor()?;
        Ok(open)
    }

    fn check(&self) -> Result<()> {
        match self.board.failure() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// The supervisor, which is started if none is running.
    fn supervisor(&mut self) -> Result<&Supervisor> {
        // Dropping a dead one ends its logger, so that there are never two.
        if self.supervisor.take_if(|supervisor| !supervisor.is_running()).is_some() {
            self.replacement = Some("the logger's supervisor was killed and was replaced".to_owned());
        }
        let supervisor = match self.supervisor.take() {
            Some(supervisor) => supervisor,
            None => self.start()?,
        };
        Ok(self.supervisor.insert(supervisor))
    }

    fn start(&self) -> Result<Supervisor> {
        self.check()?;
        // With this copy, the folder stays locked until the logger has written what a dead program left.
        let folder_lock =
            self.folder_lock.with(File::try_clone).cannot("give the logger its folder's lock")?;
        let kept = [&self.log.sockets[..], &[folder_lock.as_raw_fd()]].concat();
        let roles = vec![Role::new(RoleKind::Logger, "record", None)];
        let body = Box::new(|process: &ProcessHandle| self.log.serve(process, &mut []));
        // SAFETY: the caller of `ProgramLogger::open` has promised that no other thread holds the logger's
        // locks. The logger needs only the shared log, and the files that it opens itself.
        unsafe { Supervisor::fork_isolated(&self.board, roles, body, &kept) }
    }

    fn try_send(&mut self, record: &Record) -> Result<(bool, Option<String>)> {
        self.check()?;
        let is_sent = self.ring.try_push(record)?;
        // If the supervisor is alive after the push, its logger writes the record whoever dies next.
        self.supervisor()?;
        let is_failing = self.log.is_failing();
        if !is_failing && (!is_sent || self.ring.is_filling()) {
            self.log.ring_logger();
        }
        if !is_sent {
            set_blocked(&self.board, true);
            let waited = self.wait_for_room();
            set_blocked(&self.board, false);
            waited?;
            return Ok((false, self.notice()));
        }
        if std::mem::replace(&mut self.was_failing, is_failing) || !is_failing {
            return Ok((true, None));
        }
        let warning = |error| format!("{error}; the logger keeps what it is given, and tries again");
        Ok((true, self.log.write_error().map(warning)))
    }

    /// Waits briefly. It fails if the logger cannot write, since then no room may ever come.
    fn wait_for_room(&mut self) -> Result<()> {
        if self.log.is_failing() {
            self.flush()?;
        } else {
            let supervisor = self.supervisor()?;
            supervisor.nudge();
            supervisor.has_exited(Duration::from_millis(10));
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<bool> {
        self.supervisor()?.nudge();
        let is_done = self.log.flush(self.supervisor.as_ref())?;
        self.check()?;
        Ok(is_done)
    }

    fn notice(&mut self) -> Option<String> {
        self.replacement.take().or_else(|| self.supervisor.as_mut()?.notice())
    }

    fn finish(&mut self) -> Result<()> {
        self.supervisor = None;
        let drained = self.log.drain_here();
        if drained.is_err() {
            let _ = self.supervisor();
        }
        drained
    }
}
