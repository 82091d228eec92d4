//! What `check` found in one split.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::Serialize;

use crate::data::files::Table;
use crate::data::source::Split;
use crate::error::Result;

/// The shapes and the classes that are printed. JSON has them all.
const SHOWN_SHAPES: usize = 5;
const SHOWN_CLASSES: usize = 50;

type Counts = BTreeMap<String, u64>;

#[derive(Default, Serialize)]
pub(super) struct Column {
    pub name: String,
    /// A dtype, `image`, `text` or `bytes`.
    #[serde(rename = "type")]
    pub kind: String,
    /// An image's is its height and width.
    pub shapes: Counts,
    pub formats: Counts,
    /// The images with an EXIF tag that would turn them.
    pub exif_rotated: u64,
}

#[derive(Serialize)]
pub(super) struct Bad {
    pub index: u64,
    pub sample: String,
    pub problem: String,
}

#[derive(Serialize)]
pub(super) struct Report {
    split: &'static str,
    source: String,
    samples: usize,
    pub columns: Vec<Column>,
    /// Of the good samples.
    pub classes: Counts,
    pub bad: Vec<Bad>,
}

pub(super) fn shape_name(shape: &[impl ToString]) -> String {
    if shape.is_empty() {
        "scalar".to_owned()
    } else {
        Vec::from_iter(shape.iter().map(ToString::to_string)).join("x")
    }
}

impl Report {
    pub fn new(split: Split, source: &Path, samples: usize) -> Self {
        let source = source.display().to_string();
        Self {
            split: split.name(),
            source,
            samples,
            columns: Vec::new(),
            classes: Counts::new(),
            bad: Vec::new(),
        }
    }

    pub fn of_table(split: Split, table: &Table) -> Result<Self> {
        let mut report = Self::new(split, &table.source, table.rows());
        let shapes = Counts::from([(table.width().to_string(), table.rows() as u64)]);
        report.columns.push(Column {
            name: "features".into(),
            kind: "numbers".into(),
            shapes,
            ..Column::default()
        });
        report.classes = table.class_counts().into_iter().collect();
        let bad = |(row, problem): (usize, String)| Bad {
            index: row as u64,
            sample: report.source.clone(),
            problem,
        };
        report.bad = table.bad_rows().map(|row| row.map(bad)).collect::<Result<_>>()?;
        Ok(report)
    }
}

/// The commonest first.
fn listing(counts: &Counts, shown: usize) -> String {
    let mut all: Vec<_> = counts.iter().collect();
    all.sort_by_key(|(_, count)| Reverse(**count));
    let mut parts: Vec<_> = all.iter().take(shown).map(|(name, count)| format!("{name} ({count})")).collect();
    if let [_, .., (name, count)] = all.get(shown - 1..).unwrap_or_default() {
        parts.push(format!("and {} more, down to {name} ({count})", all.len() - shown));
    }
    parts.join(", ")
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} ({}): {} samples", self.source, self.split, self.samples)?;
        for Column { name, kind, shapes, formats, exif_rotated } in &self.columns {
            let mut parts =
                vec![if formats.is_empty() { kind.clone() } else { listing(formats, SHOWN_SHAPES) }];
            parts.extend((!shapes.is_empty()).then(|| listing(shapes, SHOWN_SHAPES)));
            parts.extend((*exif_rotated > 0).then(|| format!("{exif_rotated} with an EXIF rotation")));
            writeln!(f, "  {name}: {}", parts.join("; "))?;
        }
        if !self.classes.is_empty() {
            writeln!(f, "  {} classes: {}", self.classes.len(), listing(&self.classes, SHOWN_CLASSES))?;
        }
        write!(f, "  bad samples: {}", self.bad.len())?;
        self.bad.iter().try_for_each(|Bad { sample, problem, .. }| write!(f, "\n    {sample}: {problem}"))
    }
}
