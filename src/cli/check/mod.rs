//! `ringfeed check`: reads a whole data set, and says what it holds and what is wrong with it.

mod contact_sheet;
mod report;
mod scan;

use std::path::PathBuf;

use self::report::SplitReport;
use self::scan::Scan;
use super::data::{DataFlags, parts, transformed};
use super::print;
use crate::error::{Error, Result};
use crate::formats::{ColumnKind, StoreFormat};
use crate::process::cores;
use crate::tables::{self, Purpose};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Data as for `train`
    data: PathBuf,
    /// Write one shuffled batch of transformed images to this PNG file
    #[arg(long, value_name = "FILE")]
    contact_sheet: Option<PathBuf>,
    /// Decides which images the sheet shows, and their random transforms
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// The processes that read [default: the cores]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: DataFlags,
}

/// Returns the exit status, which is 1 if a sample is bad.
pub(super) fn run(arguments: &Arguments) -> Result<u8> {
    let mut config = arguments.flags.config(Some(arguments.data.clone()));
    let (hints, parts, mut reports) = (config.hints(), parts(&config)?, Vec::new());
    let has_images =
        |part: &&tables::Part| part.store.columns().iter().any(|column| column.kind == ColumnKind::Image);
    if let Some(path) = &arguments.contact_sheet {
        let no_images = || Error::in_file(&arguments.data, "a contact sheet needs a column of images");
        let part = parts.first().filter(has_images).ok_or_else(no_images)?;
        let mut shown = config.clone();
        shown.transform.get_or_insert_with(|| contact_sheet::DEFAULT_TRANSFORM.to_owned());
        contact_sheet::write(&transformed(&part.everything(&hints)?, &mut shown)?, arguments.seed, path)?;
    }
    config.transform.get_or_insert_with(|| "none".to_owned());
    for part in &parts {
        let (reader, label) =
            (transformed(&part.everything(&hints)?, &mut config)?, part.label_column(&hints)?);
        let label =
            reader.fields().iter().position(|field| label.is_some_and(|label| label.name == field.name));
        let mut report = SplitReport::new(part.split, &part.source, reader.rows());
        let fills_gaps = matches!(part.format, StoreFormat::Parquet) && !has_images(&part);
        let task = Scan { reader, label, fills_gaps, has_images: has_images(&part) };
        scan::scan(task, arguments.workers.unwrap_or(cores()), &mut report)?;
        reports.push(report);
    }
    if parts.is_empty() {
        let tables =
            tables::open(Some(&arguments.data), config.labels.as_deref(), &hints, Purpose::Checking)?;
        for (split, table) in tables.named() {
            reports.push(SplitReport::of_table(split, table, &hints)?);
        }
    }
    let bad: usize = reports.iter().map(SplitReport::bad_samples).sum();
    match arguments.json {
        true => print(serde_json::json!({"bad": bad, "splits": reports}))?,
        false => print(reports.iter().map(SplitReport::to_string).collect::<Vec<_>>().join("\n\n"))?,
    }
    Ok(u8::from(bad > 0))
}
