//! `ringfeed run`.

use std::path::PathBuf;

use super::print;
use crate::error::{Error, Result};
use crate::pipeline::Pipeline;
use crate::pipeline::registry::Host;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The pipeline's queues, components and routines, in TOML
    pipeline: PathBuf,
    /// Log the metrics into this folder, once a second
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print the summary as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    watch: super::watch::Flags,
}

pub(super) fn run(arguments: &Arguments, host: Option<&dyn Host>) -> Result<u8> {
    let mut pipeline = Pipeline::load(&arguments.pipeline)?.hosted(host);
    if let Some(folder) = &arguments.out {
        pipeline = pipeline.log_to(folder);
    }
    let _observer = arguments.watch.start()?;
    let report = pipeline.run()?;
    // A routine may be writing its rows to standard output.
    match arguments.json {
        true => print(serde_json::to_string(&report).map_err(Error::invalid)?)?,
        false => say!("{report}"),
    }
    Ok(report.signal.map_or(0, |signal| 128 + signal as u8))
}
