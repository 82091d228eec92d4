//! `ringfeed report`.

use std::path::PathBuf;

use super::print;
use crate::error::{Attempt, Result};
use crate::observe::report::page;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Folders of runs or of a Python `Logger`; several are overlaid
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// Where to write the page [default: report.html in the first folder]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub(super) fn run(Arguments { runs, out }: &Arguments) -> Result<()> {
    let path = out.clone().unwrap_or_else(|| runs[0].join("report.html"));
    // Not through the folder's one temporary file, which a live run may be using.
    std::fs::write(&path, page(runs)?).writing(&path)?;
    print(path.display())
}
