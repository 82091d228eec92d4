//! How the owner has the logger put everything on the disk, and learns that it has.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use ipc_channel::ipc::{self, IpcReceiver, IpcSender};
use serde::{Deserialize, Serialize};

use super::SharedLog;
use crate::error::{Attempt, Result};
use crate::process::Supervisor;

/// ipc-channel's `send` blocks once a few hundred messages are unread.
const MAX_UNANSWERED: u64 = 64;
const FLUSH_SLICE: Duration = Duration::from_millis(20);
/// A flush gives up on a stuck logger after this many slices, so that it cannot hold up a checkpoint.
const FLUSH_SLICES: u32 = 250;

/// Asks the logger to write everything sent so far, wait for the disk, and reply with this number.
#[derive(Serialize, Deserialize)]
pub(super) struct Flush(pub u64);

/// The owner's end of the channels to and from the logger.
#[derive(Serialize, Deserialize)]
pub(super) struct OwnerEnd {
    requests: IpcSender<Flush>,
    replies: IpcReceiver<u64>,
    /// The number in the latest reply.
    answered: Cell<u64>,
}

/// The logger's end of the channels.
pub(super) struct LoggerEnd {
    pub requests: IpcReceiver<Flush>,
    pub replies: IpcSender<u64>,
}

pub(super) fn channels() -> Result<(OwnerEnd, LoggerEnd)> {
    let requests = ipc::channel().cannot("open a channel to the logger")?;
    let replies = ipc::channel().cannot("open a channel from the logger")?;
    Ok((
        OwnerEnd { requests: requests.0, replies: replies.1, answered: Cell::new(0) },
        LoggerEnd { requests: requests.1, replies: replies.0 },
    ))
}

impl SharedLog {
    /// Whether the logger is running, or `supervisor` is going to replace it.
    pub fn is_served(&self, supervisor: Option<&Supervisor>) -> bool {
        supervisor.is_some_and(Supervisor::is_running) && !self.board.has_ended(self.layout.logger)
    }

    /// Waits until all that any process has sent is on the disk. Returns false if the logger is
    /// stuck, or is gone for good. Only the owner may call this.
    pub fn flush(&self, supervisor: Option<&Supervisor>) -> Result<bool> {
        let OwnerEnd { requests, replies, answered } = self.owner_end.as_ref().expect("this is the owner");
        let wanted = self.flush_requests().load(Acquire) + 1;
        let mut asked_at = None;
        for _ in 0..FLUSH_SLICES {
            // A logger that died may have taken the request with it.
            let (restarts, number) = (self.board.restarts(), self.flush_requests().load(Acquire) + 1);
            if asked_at != Some(restarts) && number - answered.get() <= MAX_UNANSWERED {
                let sent = requests.send(Flush(number));
                if sent.is_err() && !self.is_served(supervisor) {
                    break;
                }
                sent.cannot("reach the logger")?;
                self.flush_requests().store(number, Release);
                self.ring_logger();
                asked_at = Some(restarts);
            }
            match replies.try_recv_timeout(FLUSH_SLICE) {
                Ok(number) => answered.set(number),
                // A timeout, or a signal. The channel does not report the logger's death.
                Err(_) if self.is_served(supervisor) => {}
                Err(_) => break,
            }
            if answered.get() >= wanted {
                return match self.write_error() {
                    Some(error) => Err(error),
                    None => Ok(true),
                };
            }
        }
        Ok(false)
    }
}
