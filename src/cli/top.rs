//! `ringfeed top`.

use std::io::IsTerminal;
use std::path::Path;

use super::print;
use crate::error::{Error, Result};
use crate::observe::top::{show, snapshots};
use crate::observe::{View, Watcher, follow, owners};
use crate::process::{Signals, is_alive};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A run's folder, or the process id of any program that uses ringfeed [default: list them]
    run: Option<String>,
    /// Print one snapshot as JSON, after watching for a second
    #[arg(long, conflicts_with_all = ["trace", "metrics_port"])]
    json: bool,
    #[command(flatten)]
    watch: super::watch::Flags,
}

pub(super) fn run(arguments: &Arguments) -> Result<()> {
    let owner = arguments.run.as_deref().map(find).transpose()?;
    if arguments.watch.are_given() {
        let live = owners();
        let owner = owner.or(live.first().copied().filter(|_| live.len() == 1));
        let owner = owner.ok_or_else(|| {
            Error::invalid(format_args!("{} runs are live; name one by its folder or process id", live.len()))
        })?;
        let (signals, (trace, listener)) = (Signals::listen()?, arguments.watch.open()?);
        say!("following process {owner} until it ends, or until Ctrl+C");
        return follow(owner, trace, listener, |limit| {
            std::thread::sleep(limit);
            signals.stop().is_none()
        });
    }
    if !arguments.json && std::io::stdout().is_terminal() {
        return show(owner);
    }
    let views = snapshots(owner.map_or_else(owners, |owner| [owner].into()));
    match (owner, arguments.json) {
        (Some(owner), _) if views[0].kind.is_none() => Err(Error::invalid(format_args!(
            "process {owner} has no run, pool or loader with workers at the moment"
        ))),
        (Some(_), true) => print(serde_json::to_string(&views[0]).map_err(Error::invalid)?),
        (None, true) => print(serde_json::json!({"runs": views})),
        (Some(_), false) => print(&views[0]),
        (None, false) => print(View::list(&views)),
    }
}

fn find(run: &str) -> Result<u32> {
    let folder = Path::new(run).canonicalize().ok().map(|folder| folder.to_string_lossy().into_owned());
    let by_folder = folder.and_then(|folder| {
        owners().into_iter().find(|&owner| Watcher::new(owner).look().folder.as_ref() == Some(&folder))
    });
    let found = by_folder.or(run.parse().ok().filter(|&pid| is_alive(pid)));
    found.ok_or_else(|| {
        Error::invalid(format_args!(
            "no live run of yours has the folder or process id `{run}`; `ringfeed top` lists them"
        ))
    })
}
