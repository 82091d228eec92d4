//! The socket between `ringfeed ctl` and a pipeline.
//!
//! Its name is abstract, so nothing is left after `kill -9`. Such a name has no permissions, so each side
//! asks the kernel who the other is, and talks only to its own user.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};

use crate::error::{Attempt, Error, Result};

const MAX_REQUEST: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Subcommand, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Show the components, the routines and the queues, with their metrics
    List {
        /// As one JSON object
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
        /// Its input, its output and its parameters, as in the file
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

fn own(stream: UnixStream) -> io::Result<UnixStream> {
    let is_own = rustix::net::sockopt::socket_peercred(&stream)?.uid == rustix::process::geteuid();
    is_own.then_some(stream).ok_or(io::ErrorKind::PermissionDenied.into())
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

/// Returns the pipeline's answer.
pub(crate) fn ask(pid: u32, request: &Request) -> Result<String> {
    let exchange = || -> io::Result<Result<String>> {
        let stream = own(UnixStream::connect_addr(&address(pid)?)?)?;
        (&stream).write_all(&serde_json::to_vec(request)?)?;
        stream.shutdown(Shutdown::Write)?;
        Ok(serde_json::from_reader(io::BufReader::new(stream))?)
    };
    exchange().cannot(format_args!("reach a pipeline of yours in process {pid}"))?
}

pub(super) struct Listener(UnixListener);

pub(super) struct Caller(UnixStream);

impl Listener {
    pub fn bind() -> Result<Self> {
        let listener = address(std::process::id()).and_then(|address| UnixListener::bind_addr(&address));
        listener
            .and_then(|listener| listener.set_nonblocking(true).map(|()| Self(listener)))
            .cannot("open the control socket")
    }

    /// Waits for a request, for at most `limit` or until a signal arrives.
    pub fn wait(&self, limit: Duration) -> Option<(Request, Caller)> {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], limit.as_millis() as u16).ok()?;
        let (stream, mut bytes) = (own(self.0.accept().ok()?.0).ok()?, Vec::new());
        stream.set_read_timeout(Some(PATIENCE)).and(stream.set_write_timeout(Some(PATIENCE))).ok()?;
        (&stream).take(MAX_REQUEST).read_to_end(&mut bytes).ok()?;
        match serde_json::from_slice(&bytes) {
            Ok(request) => return Some((request, Caller(stream))),
            Err(cause) => Caller(stream)
                .answer(Err(Error::invalid(format_args!("the request is not understood: {cause}")))),
        }
        None
    }
}

impl Caller {
    pub fn answer(self, answer: Result<String>) {
        let bytes = serde_json::to_vec(&answer).expect("its keys are strings");
        // A caller that has gone must not raise SIGPIPE in a program that has not ignored it.
        let mut rest = &bytes[..];
        while let Ok(sent @ 1..) = rustix::net::send(&self.0, rest, rustix::net::SendFlags::NOSIGNAL) {
            rest = &rest[sent..];
        }
    }
}
