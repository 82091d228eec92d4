//! One HTML page about finished or running runs. It needs no script and no other file.

mod chart;
mod record;
mod resumes;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::PathBuf;

use html_escape::encode_text as text;

pub(super) use self::chart::short;
use self::chart::{COLOURS, curves, timeline};
use self::record::RunRecord;
use crate::error::{Error, Result};

/// The most metrics that get a chart.
const MAX_CHARTS: usize = 200;
/// The metrics whose charts come first.
const LEADING: [&str; 7] = [
    "loss",
    "accuracy",
    "test_loss",
    "test_accuracy",
    "validation_loss",
    "validation_accuracy",
    "mean_return",
];
const PHASE: &str = "seconds/";

pub fn page(folders: &[PathBuf]) -> Result<String> {
    if folders.len() > COLOURS.len() {
        return Err(Error::invalid(format_args!("a report can tell {} runs apart", COLOURS.len())));
    }
    let runs = folders.iter().map(|folder| RunRecord::read(folder)).collect::<Result<Vec<_>>>()?;
    let mut page = String::new();
    write(&mut page, &runs).map(|()| page).map_err(Error::invalid)
}

fn write(page: &mut String, runs: &[RunRecord]) -> std::fmt::Result {
    let title = Vec::from_iter(runs.iter().map(|run| run.name.as_str())).join(", ");
    write!(
        page,
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>"
    )?;
    write!(
        page,
        "<title>ringfeed: {}</title><style>{}</style><h1>ringfeed report</h1>",
        text(&title),
        include_str!("style.css")
    )?;
    table(page, runs, RunRecord::summary)?;

    let names: BTreeSet<_> = runs.iter().flat_map(|run| run.series.keys().map(String::as_str)).collect();
    let mut names = Vec::from_iter(
        names.into_iter().filter(|name| !name.starts_with(PHASE) && !["epoch", "seconds"].contains(name)),
    );
    names.sort_by_key(|name| LEADING.iter().position(|leading| leading == name).unwrap_or(LEADING.len()));
    write!(page, "<h2>Curves</h2><div class=charts>")?;
    for name in names.iter().take(MAX_CHARTS) {
        write!(page, "<figure><figcaption>{}</figcaption>", text(name))?;
        let points =
            |run: &RunRecord| run.series.get(*name).map(|series| series.points()).unwrap_or_default();
        curves(page, &Vec::from_iter(runs.iter().map(points)))?;
        write!(page, "</figure>")?;
    }
    match names.len() {
        0 => write!(page, "</div><p>No metric has been logged."),
        count @ ..=MAX_CHARTS => write!(page, "</div><p>{count} metrics by step. Dense ones are averaged."),
        count => write!(page, "</div><p>The first {MAX_CHARTS} of {count} metrics, by step."),
    }?;

    write!(page, "<h2>Time per phase</h2>")?;
    phases(page, runs)?;
    write!(page, "<h2>Restarts</h2>")?;
    restarts(page, runs)?;
    write!(page, "<h2>Configuration</h2>")?;
    table(page, runs, |run| run.config.clone())?;
    write!(page, "<h2>Machine</h2>")?;
    table(page, runs, |run| run.machine.clone())
}

/// A column for each run. Rows that differ are marked.
fn table(
    page: &mut String,
    runs: &[RunRecord],
    entries: impl Fn(&RunRecord) -> Vec<(String, String)>,
) -> std::fmt::Result {
    let (columns, mut seen) = (Vec::from_iter(runs.iter().map(entries)), BTreeSet::new());
    if columns.iter().all(Vec::is_empty) {
        return write!(page, "<p>None is recorded.");
    }
    write!(page, "<div class=wide><table><tr><th>")?;
    for (run, colour) in runs.iter().zip(COLOURS) {
        write!(page, "<th><i style='background:{colour}'></i>{}", text(&run.name))?;
    }
    for (key, _) in columns.iter().flatten().filter(|(key, _)| seen.insert(key)) {
        let cells = Vec::from_iter(
            columns
                .iter()
                .map(|column| column.iter().find(|(own, _)| own == key).map_or("", |(_, value)| value)),
        );
        write!(
            page,
            "<tr{}><th>{}",
            if cells.iter().all(|cell| *cell == cells[0]) { "" } else { " class=differs" },
            text(key)
        )?;
        for cell in cells.iter() {
            write!(page, "<td>{}", text(cell))?;
        }
    }
    write!(page, "</table></div>")
}

fn phases(page: &mut String, runs: &[RunRecord]) -> std::fmt::Result {
    let of = |run: &RunRecord| {
        Vec::from_iter(
            run.series
                .iter()
                .filter_map(|(name, series)| Some((name.strip_prefix(PHASE)?.to_owned(), series.last))),
        )
    };
    let all = Vec::from_iter(runs.iter().map(of));
    let names: BTreeSet<_> = all.iter().flatten().map(|(name, _)| name).collect();
    let Some(longest) = all.iter().flatten().map(|(_, seconds)| *seconds).reduce(f64::max) else {
        return write!(page, "<p>None is recorded. Metrics called <code>{PHASE}NAME</code> are shown here.");
    };
    write!(page, "<table class=bars>")?;
    for name in names {
        write!(page, "<tr><th>{}<td>", text(name))?;
        for (phases, colour) in all.iter().zip(COLOURS) {
            if let Some((_, seconds)) = phases.iter().find(|(own, _)| own == name) {
                let width = 75.0 * seconds / longest;
                let share = 100.0 * seconds / phases.iter().map(|(_, seconds)| seconds).sum::<f64>();
                write!(
                    page,
                    "<div><i style='background:{colour};width:{width:.1}%'></i>{} s, {share:.0}%</div>",
                    short(*seconds)
                )?;
            }
        }
    }
    write!(page, "</table>")
}

fn restarts(page: &mut String, runs: &[RunRecord]) -> std::fmt::Result {
    timeline(page, runs)?;
    if runs.iter().all(|run| run.events.is_empty()) {
        return write!(page, "<p>No process was replaced, and no run was resumed.");
    }
    write!(page, "<details><summary>Every event</summary><table>")?;
    for run in runs {
        for event in &run.events {
            write!(page, "<tr><th>{}<td>{:.2} s<td>{}", text(&run.name), event.time, text(&event.text))?;
        }
    }
    write!(page, "</table></details>")
}
