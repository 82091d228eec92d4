//! `--trace` and `--metrics-port`, which several commands take.

use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};

use crate::error::{Attempt, Result};
use crate::observe::{Trace, follow};
use crate::process::Helper;
use crate::shm::Descriptor;

#[derive(clap::Args)]
#[command(next_help_heading = "Watching")]
pub(super) struct Flags {
    /// Write a timeline of all processes, for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Serve Prometheus metrics at /metrics on this port; 0 takes any free one
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
    /// The address for that [default: 127.0.0.1]
    #[arg(long, value_name = "HOST", requires = "metrics_port")]
    metrics_host: Option<String>,
}

/// The process `rf:observer`. Dropping this has it finish the trace.
pub(super) struct Observer {
    helper: Option<Helper>,
    /// It ends when this closes.
    pipe: Descriptor,
}

impl Flags {
    pub fn are_given(&self) -> bool {
        self.trace.is_some() || self.metrics_port.is_some()
    }

    pub fn open(&self) -> Result<(Option<Trace>, Option<TcpListener>)> {
        let listen = |port| {
            let host = self.metrics_host.as_deref().unwrap_or("127.0.0.1");
            let listener = TcpListener::bind((host, port))
                .cannot(format_args!("serve metrics on {host}, port {port}"))?;
            listener.local_addr().iter().for_each(|address| say!("metrics at http://{address}/metrics"));
            Ok(listener)
        };
        let listener = self.metrics_port.map(listen).transpose()?;
        Ok((self.trace.as_deref().map(Trace::create).transpose()?, listener))
    }

    /// Has this process watched from outside, if the flags ask for it. It must have one thread.
    pub fn start(&self) -> Result<Option<Observer>> {
        if !self.are_given() {
            return Ok(None);
        }
        let ((trace, listener), (end, pipe)) = (self.open()?, std::io::pipe().cannot("open a pipe")?);
        let (owner, pipe) = (std::process::id(), Descriptor::new(OwnedFd::from(pipe)));
        let helper = Helper::start(move || {
            let _ = nix::sys::prctl::set_name(c"rf:observer");
            let pause = |limit: Duration| {
                poll(&mut [PollFd::new(end.as_fd(), PollFlags::POLLIN)], limit.as_millis() as u16) != Ok(1)
            };
            follow(owner, trace, listener, pause).unwrap_or_else(|error| say!("warning: {error}"));
        })?;
        Ok(Some(Observer { helper: Some(helper), pipe }))
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.pipe.close();
        self.helper.take().into_iter().for_each(|helper| helper.finish(Duration::from_secs(5)));
    }
}
