//! `ringfeed ctl`.

use super::print;
use crate::error::{Error, Result};
use crate::pipeline::control::{ControlRequest, ask, pipelines};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The process of `ringfeed run`, if you have several
    #[arg(long, global = true)]
    pid: Option<u32>,
    #[command(subcommand)]
    request: ControlRequest,
}

pub(super) fn run(Arguments { pid, request }: Arguments) -> Result<()> {
    let pid = match (pid, &pipelines()?[..]) {
        (Some(pid), _) | (None, &[pid]) => pid,
        (None, []) => return Err(Error::invalid("no pipeline of yours is running")),
        (None, pids) => {
            return Err(Error::invalid(format_args!(
                "pipelines run in the processes {pids:?}; choose one with --pid"
            )));
        }
    };
    let answer = ask(pid, &request)?;
    if answer.is_empty() { Ok(()) } else { print(answer.trim_end()) }
}
