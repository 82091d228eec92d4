//! `--trace` and `--metrics-port`, which several commands take.

use std::net::TcpListener;
use std::path::PathBuf;

use crate::error::{Attempt, Result};
use crate::observe::{Trace, follow};
use crate::process::{Board, ProcessHandle, Role, RoleKind, Supervisor};

#[derive(clap::Args)]
#[command(next_help_heading = "Watching")]
pub(super) struct Flags {
    /// Write a timeline of all processes, for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Serve Prometheus metrics at /metrics on this port; 0 takes any free one
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
    /// The address to serve the metrics on [default: 127.0.0.1]
    #[arg(long, value_name = "HOST", requires = "metrics_port")]
    metrics_host: Option<String>,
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
            if let Ok(address) = listener.local_addr() {
                say!("metrics at http://{address}/metrics");
            }
            Ok(listener)
        };
        let listener = self.metrics_port.map(listen).transpose()?;
        Ok((self.trace.as_deref().map(Trace::create).transpose()?, listener))
    }

    /// Has `rf:observer` watch this process, if the flags ask for it. The process must have one thread.
    /// Dropping the supervisor finishes the trace.
    pub fn start(&self) -> Result<Option<Supervisor>> {
        if !self.are_given() {
            return Ok(None);
        }
        let (owner, (mut trace, mut listener)) = (std::process::id(), self.open()?);
        let observe = move |process: &ProcessHandle| {
            if let Some(death) = process.predecessor() {
                say!("warning: observer {} and was replaced", death.cause);
            }
            let pause = |limit| {
                process.progress();
                !process.wait_at_most(limit, || false)
            };
            follow(owner, trace.take(), listener.take(), pause)
                .unwrap_or_else(|error| say!("warning: {error}"));
            Ok(())
        };
        let (board, roles) = (Board::unlisted(1, 0)?, vec![Role::new(RoleKind::Observer, "look", None)]);
        Supervisor::fork(&board, roles, Box::new(observe), "watch it with `ringfeed top`").map(Some)
    }
}
