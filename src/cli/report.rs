//! `ringfeed report`.

use std::path::PathBuf;

use super::print;
use crate::error::Result;
use crate::observe::report::page;
use crate::run::write_output;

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
    let page = page(runs)?;
    write_output(&path, |file| file.write_all(page.as_bytes()))?;
    print(path.display())
}
