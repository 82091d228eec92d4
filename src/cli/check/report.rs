//! What `check` found in one split.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::Serialize;

use crate::error::Result;
use crate::storage::Split;
use crate::tables::{Hints, MemoryClaim, Table};

/// The shapes and the classes that are printed. JSON has them all.
const SHOWN_SHAPES: usize = 5;
const SHOWN_CLASSES: usize = 50;

type Counts = BTreeMap<String, u64>;

#[derive(Default, Serialize)]
pub(super) struct ColumnReport {
    pub name: String,
    /// A dtype, `image`, `text`, `nested` or `bytes`.
    #[serde(rename = "type")]
    pub kind: String,
    /// How often each shape occurs. An image's shape is its height and width.
    pub shapes: Counts,
    pub formats: Counts,
    /// The images with an EXIF tag that would turn them.
    pub exif_rotated: u64,
    /// The good samples that have no value for this column.
    pub gaps: u64,
    /// False for text, bytes and nested values, whose lengths are not counted.
    #[serde(skip)]
    pub has_shapes: bool,
}

#[derive(Serialize)]
pub(super) struct BadCell {
    pub index: u64,
    pub sample: String,
    pub problem: String,
}

#[derive(Serialize)]
pub(super) struct SplitReport {
    split: &'static str,
    source: String,
    samples: usize,
    pub columns: Vec<ColumnReport>,
    /// How often each class occurs among the good samples.
    pub classes: Counts,
    /// What training would do with a text table's text and gaps.
    rules: Vec<String>,
    /// An entry for each bad cell, in the order of the samples.
    bad: Vec<BadCell>,
    #[serde(skip)]
    claim: MemoryClaim,
}

pub(super) fn shape_name(shape: &[impl ToString]) -> String {
    if shape.is_empty() {
        "scalar".to_owned()
    } else {
        Vec::from_iter(shape.iter().map(ToString::to_string)).join("x")
    }
}

impl SplitReport {
    pub fn new(split: Split, source: &Path, samples: usize) -> Self {
        let source = source.display().to_string();
        Self {
            split: split.name(),
            source,
            samples,
            columns: Vec::new(),
            classes: Counts::new(),
            rules: Vec::new(),
            bad: Vec::new(),
            claim: MemoryClaim::default(),
        }
    }

    /// Lists a bad cell. Fails if memory is running out.
    pub fn add(&mut self, bad: BadCell) -> Result<()> {
        let bytes = 3 * (bad.sample.len() + bad.problem.len() + size_of::<BadCell>());
        self.claim.add(bytes, "the list of bad cells", &format!("one is {}: {}", bad.sample, bad.problem))?;
        self.bad.push(bad);
        Ok(())
    }

    /// The number of samples with a bad cell.
    pub fn bad_samples(&self) -> usize {
        self.bad.chunk_by(|one, next| one.index == next.index).count()
    }

    pub fn of_table(split: Split, table: &Table, hints: &Hints) -> Result<Self> {
        let mut report = Self::new(split, &table.source, table.rows());
        let shapes = Counts::from([(table.width().to_string(), table.rows() as u64)]);
        report.columns.push(ColumnReport {
            name: "features".into(),
            kind: if table.has_text() { "numbers and text" } else { "numbers" }.into(),
            shapes,
            ..ColumnReport::default()
        });
        (report.classes, report.rules) = (table.class_counts(hints).into_iter().collect(), table.rules());
        let source = report.source.clone();
        table.for_each_fault(|row, problem| {
            report.add(BadCell { index: row as u64, sample: source.clone(), problem })
        })?;
        report.bad.sort_by_key(|bad| bad.index);
        Ok(report)
    }
}

/// Lists names with their counts, the commonest first.
fn listing(counts: &Counts, shown: usize) -> String {
    let mut all: Vec<_> = counts.iter().collect();
    all.sort_by_key(|(_, count)| Reverse(**count));
    let mut parts: Vec<_> = all.iter().take(shown).map(|(name, count)| format!("{name} ({count})")).collect();
    if let [_, .., (name, count)] = all.get(shown - 1..).unwrap_or_default() {
        parts.push(format!("and {} more, down to {name} ({count})", all.len() - shown));
    }
    parts.join(", ")
}

impl fmt::Display for SplitReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} ({}): {} samples", self.source, self.split, self.samples)?;
        for ColumnReport { name, kind, shapes, formats, exif_rotated, gaps, .. } in &self.columns {
            let mut parts =
                vec![if formats.is_empty() { kind.clone() } else { listing(formats, SHOWN_SHAPES) }];
            if !shapes.is_empty() {
                parts.push(listing(shapes, SHOWN_SHAPES));
            }
            if *exif_rotated > 0 {
                parts.push(format!("{exif_rotated} with an EXIF rotation"));
            }
            if *gaps > 0 {
                parts.push(format!("{gaps} with no value"));
            }
            writeln!(f, "  {name}: {}", parts.join("; "))?;
        }
        for rule in &self.rules {
            writeln!(f, "  {rule}")?;
        }
        if !self.classes.is_empty() {
            writeln!(f, "  {} classes: {}", self.classes.len(), listing(&self.classes, SHOWN_CLASSES))?;
        }
        write!(f, "  bad samples: {}", self.bad_samples())?;
        if self.bad.len() > self.bad_samples() {
            write!(f, ", with {} bad cells", self.bad.len())?;
        }
        for BadCell { sample, problem, .. } in &self.bad {
            write!(f, "\n    {sample}: {problem}")?;
        }
        Ok(())
    }
}
