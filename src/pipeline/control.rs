//! The socket between `ringfeed ctl` and a pipeline.
//!
//! The socket's name is abstract, so nothing is left after `kill -9`. Such a name has no permissions, so each side
//! asks the kernel who the other is, and talks only to its own user.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};

use crate::error::{Attempt, Error, Result};

const MAX_REQUEST: u64 = 1 << 20;
/// With more unfinished requests than this, the oldest is dropped.
const MAX_WAITING: usize = 32;
/// How long a caller has to send its request, and again to read the answer.
const CALLER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Subcommand, Serialize, Deserialize)]
pub(crate) enum ControlRequest {
    /// Show the components, the routines and the queues, with their metrics
    List {
        /// Print them as one JSON object
        #[arg(long)]
        json: bool,
    },
    /// End a component's process after its current step; its items wait
    Stop { component: String },
    /// Start a component that was stopped or has failed
    Start { component: String },
    /// Add a routine to a component
    Add {
        #[arg(value_name = "COMPONENT.ROUTINE")]
        routine: String,
        #[arg(value_name = "TYPE")]
        kind: String,
        /// The routine's input, output and parameters, as in the file
        #[arg(value_name = "KEY=VALUE")]
        settings: Vec<String>,
    },
    /// Flush a routine, and remove it; its queues stay
    Remove {
        #[arg(value_name = "COMPONENT.ROUTINE")]
        routine: String,
    },
    /// Add a queue
    AddQueue {
        queue: String,
        /// capacity and when_full
        #[arg(value_name = "KEY=VALUE")]
        settings: Vec<String>,
    },
    /// Remove an empty queue that no routine uses
    RemoveQueue { queue: String },
    /// Change a routine's parameters, or its on_error
    Set {
        #[arg(value_name = "COMPONENT.ROUTINE")]
        routine: String,
        #[arg(value_name = "KEY=VALUE", required = true)]
        settings: Vec<String>,
    },
    /// Print the present configuration, as a file that `ringfeed run` takes
    Export,
}

fn prefix() -> String {
    format!("ringfeed.pipeline.{}.", rustix::process::geteuid().as_raw())
}

fn address(pid: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("{}{pid}", prefix()))
}

fn require_own_user(stream: UnixStream) -> io::Result<UnixStream> {
    if rustix::net::sockopt::socket_peercred(&stream)?.uid != rustix::process::geteuid() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(stream)
}

/// The process ids of this user's pipelines.
pub(crate) fn pipelines() -> Result<Vec<u32>> {
    let (sockets, prefix) =
        (std::fs::read("/proc/net/unix").cannot("list sockets")?, format!("@{}", prefix()));
    let mut pids: Vec<_> = String::from_utf8_lossy(&sockets)
        .lines()
        .filter_map(|line| line.split_once(&prefix)?.1.parse().ok())
        .collect();
    pids.sort_unstable();
    pids.dedup();
    Ok(pids)
}

/// Sends a request to the pipeline in process `pid`, and returns its answer.
pub(crate) fn ask(pid: u32, request: &ControlRequest) -> Result<String> {
    let exchange = || -> io::Result<Result<String>> {
        let stream = require_own_user(UnixStream::connect_addr(&address(pid)?)?)?;
        (&stream).write_all(&serde_json::to_vec(request)?)?;
        stream.shutdown(Shutdown::Write)?;
        Ok(serde_json::from_reader(io::BufReader::new(stream))?)
    };
    exchange().cannot(format_args!("reach a pipeline of yours in process {pid}"))?
}

/// The pipeline's end of the socket. It never waits for one caller, so a silent one holds up neither the others nor the pipeline.
pub(super) struct ControlSocket {
    socket: UnixListener,
    /// The callers whose requests are not whole yet, oldest first.
    waiting: VecDeque<Caller>,
}

pub(super) struct Caller {
    stream: UnixStream,
    since: Instant,
    bytes: Vec<u8>,
}

impl ControlSocket {
    pub fn bind() -> Result<Self> {
        let action = "open the control socket, which one pipeline of a process can have at a time";
        let socket = UnixListener::bind_addr(&address(std::process::id()).cannot(action)?).cannot(action)?;
        socket.set_nonblocking(true).cannot(action)?;
        Ok(Self { socket, waiting: VecDeque::new() })
    }

    /// Waits for a request, for at most `limit` or until a signal arrives.
    pub fn wait(&mut self, limit: Duration) -> Option<(ControlRequest, Caller)> {
        let end = Instant::now() + limit;
        loop {
            let left = end.checked_duration_since(Instant::now())?;
            let streams = self.waiting.iter().map(|caller| caller.stream.as_fd());
            let mut watched: Vec<_> =
                streams.chain([self.socket.as_fd()]).map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            poll(&mut watched, left.as_millis() as u16 + 1).ok()?;
            if let Some(whole) = self.take_request() {
                return Some(whole);
            }
            self.waiting.retain(|caller| caller.since.elapsed() < CALLER_TIMEOUT);
            match self.socket.accept() {
                Ok((stream, _)) => self.waiting.extend(Caller::new(stream).ok()),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                // With no descriptor for the caller, `poll` would return at once again and again.
                Err(_) => std::thread::sleep(left),
            }
            if self.waiting.len() > MAX_WAITING {
                self.waiting.pop_front();
            }
        }
    }

    fn take_request(&mut self) -> Option<(ControlRequest, Caller)> {
        loop {
            let place = self.waiting.iter_mut().position(Caller::has_finished)?;
            let caller = self.waiting.remove(place)?;
            match serde_json::from_slice(&caller.bytes) {
                Ok(request) => return Some((request, caller)),
                Err(cause) => {
                    caller
                        .answer(Err(Error::invalid(format_args!("the request is not understood: {cause}"))));
                }
            }
        }
    }
}

impl Caller {
    fn new(stream: UnixStream) -> io::Result<Self> {
        let stream = require_own_user(stream)?;
        stream.set_nonblocking(true)?;
        Ok(Self { stream, since: Instant::now(), bytes: Vec::new() })
    }

    /// Reads what has arrived, and returns whether no more will.
    fn has_finished(&mut self) -> bool {
        let read = (&self.stream).take(MAX_REQUEST - self.bytes.len() as u64).read_to_end(&mut self.bytes);
        !read.is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock)
    }

    pub fn answer(self, answer: Result<String>) {
        let (bytes, end) =
            (serde_json::to_vec(&answer).expect("its keys are strings"), Instant::now() + CALLER_TIMEOUT);
        let mut rest = &bytes[..];
        while !rest.is_empty()
            && let Some(left) = end.checked_duration_since(Instant::now())
        {
            // A caller that has gone must not raise SIGPIPE in a program that has not ignored it.
            match rustix::net::send(&self.stream, rest, rustix::net::SendFlags::NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(rustix::io::Errno::AGAIN) => {
                    let _ = poll(
                        &mut [PollFd::new(self.stream.as_fd(), PollFlags::POLLOUT)],
                        left.as_millis() as u16,
                    );
                }
                Err(_) => return,
            }
        }
    }
}
