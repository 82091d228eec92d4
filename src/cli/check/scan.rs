//! Reads every cell of a source in the loader's workers, which send back what they saw.

use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};

use super::report::{BadCell, ColumnReport, SplitReport, shape_name};
use crate::error::{BoxError, ReadError, Result};
use crate::formats::{ColumnKind, ImageFormat, ProgressTimer};
use crate::loader::source::{Field, Reader};
use crate::loader::{Dataset, Loader};
use crate::shm::{decode_prefix, encode};
use crate::storage::Cell;
use crate::tables::for_each_number;
use crate::tensor::{Layout, Sample};
use crate::transforms::{Encoded, ImagePlan, Region};

const BATCH: usize = 32;
/// The most characters of a label or a problem that are kept.
const MAX_TEXT: usize = 300;
/// The most different labels that still count as classes.
const MAX_CLASSES: usize = 100_000;

#[derive(Default, Serialize, Deserialize)]
struct CellSummary {
    shape: Vec<usize>,
    /// The image's format, as an index into `ImageFormat::ALL`.
    format: Option<usize>,
    is_turned: bool,
    is_gap: bool,
}

/// Each field and the label, or what is wrong with each bad cell.
type Finding = Result<(Vec<CellSummary>, Option<String>), Vec<String>>;
/// What a worker sends of a finding. Of the problems, it has room only for the first and their number.
type SentFinding = Result<(Vec<CellSummary>, Option<String>), (String, usize)>;

/// A data set whose samples are the findings about another's, encoded.
#[derive(Clone)]
pub(super) struct Scan {
    pub reader: Reader,
    /// The field of `reader` that holds the labels.
    pub label: Option<usize>,
    /// Whether training fills in a feature that a row has no value for.
    pub fills_gaps: bool,
    pub has_images: bool,
}

fn shortened(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}

impl Scan {
    fn summarise(&self, field: &Field, cell: &Cell, may_be_gap: bool) -> Result<CellSummary, ReadError> {
        if field.kind != ColumnKind::Image {
            let (mut is_finite, mut is_gap) = (true, false);
            if field.dtype.is_some() {
                for_each_number(field, cell, |number| {
                    is_gap = may_be_gap && number.is_nan() && cell.shape.is_empty();
                    is_finite &= number.is_finite() || is_gap;
                });
            }
            if !is_finite {
                return Err(format!("its `{}` has a value that is missing or not finite", field.name).into());
            }
            let shape = cell.shape.iter().take(8).copied().collect();
            return Ok(CellSummary { shape, is_gap, ..CellSummary::default() });
        }
        let (options, is_turned) = (self.reader.options(), Encoded::open(&cell.bytes, true)?.is_turned());
        let image = Encoded::open(&cell.bytes, field.follows_exif)?;
        let (size, format) = (image.size(), Some(image.format as usize));
        ImagePlan::of_steps(&options.transform.steps, size, 0)?;
        image.decode(&Region::whole(size))?;
        Ok(CellSummary { shape: vec![size.height, size.width], format, is_turned, is_gap: false })
    }

    /// The class that a label's cell names, or `None` if it is no class.
    fn class(&self, place: usize, cell: &Cell) -> Result<Option<String>, ReadError> {
        let (field, classes) = (&self.reader.fields()[place], self.reader.classes(place));
        if field.kind == ColumnKind::Text {
            let name = shortened(String::from_utf8_lossy(&cell.bytes).trim());
            return if name.is_empty() { Err("its label is empty".into()) } else { Ok(Some(name)) };
        }
        let mut label = 0.0f64;
        for_each_number(field, cell, |number| label = number);
        match classes.get(label as usize) {
            _ if field.kind == ColumnKind::Image || field.dtype.is_none() || !cell.shape.is_empty() => {
                Ok(None)
            }
            _ if classes.is_empty() => Ok((label.fract() == 0.0).then(|| label.to_string())),
            Some(name) if label >= 0.0 => Ok(Some(shortened(name))),
            _ => Err(format!("its label {label} is no class").into()),
        }
    }

    fn summarise_at(&self, row: usize, place: usize) -> Result<CellSummary, ReadError> {
        let field = &self.reader.fields()[place];
        let is_feature = self.label != Some(place) && field.kind != ColumnKind::Image;
        let is_single = field.shape.as_ref().map_or(true, Vec::is_empty);
        // Beside images, the other columns are not used.
        let may_be_gap = is_feature && (self.fills_gaps && is_single || self.has_images)
            || field.is_optional && self.label != Some(place);
        match self.reader.stored(row, place, |cell| self.summarise(field, cell, may_be_gap)) {
            Err(ReadError::Corrupt { .. }) if may_be_gap && self.reader.lacks(row, place)? => {
                Ok(CellSummary { is_gap: true, ..CellSummary::default() })
            }
            seen => seen,
        }
    }

    /// Reads every cell of a row. An error is a failure of the system, and not of the data.
    fn find(&self, row: usize) -> Result<Finding, ReadError> {
        let (mut seen, mut class, mut problems) = (Vec::new(), None, Vec::new());
        for place in 0..self.reader.fields().len() {
            let mut found = self.summarise_at(row, place).map(|found| seen.push(found));
            if found.is_ok() && self.label == Some(place) {
                found =
                    self.reader.stored(row, place, |cell| self.class(place, cell)).map(|name| class = name);
            }
            if let Err(failure) = found {
                problems.push(shortened(&failure.damage()?));
            }
        }
        Ok(if problems.is_empty() { Ok((seen, class)) } else { Err(problems) })
    }

    /// All of a row's problems, given the first and their number. Reading it did not crash the worker.
    fn problems(&self, row: usize, first: String, count: usize) -> Result<Vec<String>> {
        if count == 1 {
            return Ok(vec![first]);
        }
        let found = self.find(row).map_err(|failure| failure.about(self.reader.describe(row)))?;
        Ok(found.err().unwrap_or(vec![first]))
    }

    /// The room for one finding. A character has up to 4 bytes, and a field 8 extents of up to 5.
    fn finding_bytes(&self) -> usize {
        32 + 4 * MAX_TEXT + 48 * self.reader.fields().len()
    }
}

impl Dataset for Scan {
    fn len(&self) -> usize {
        self.reader.rows()
    }

    fn layout(&self) -> Layout {
        Layout::new().field::<u8>("finding", &[self.finding_bytes()])
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let mut bytes = Vec::new();
        let sent: SentFinding = self.find(index)?.map_err(|problems| (problems[0].clone(), problems.len()));
        encode(&sent, &mut bytes)?;
        sample.slice_mut("finding")?[..bytes.len()].copy_from_slice(&bytes);
        Ok(())
    }

    fn describe(&self, index: usize) -> Option<String> {
        Some(self.reader.describe(index))
    }
}

fn column_of(field: &Field) -> ColumnReport {
    let (kind, has_shapes) = match (&field.kind, field.dtype) {
        (ColumnKind::Image, _) => ("image".to_owned(), true),
        (ColumnKind::Flags, _) => ("bool".to_owned(), true),
        (ColumnKind::Text, _) => ("text".to_owned(), false),
        (ColumnKind::Nested, _) => ("nested".to_owned(), false),
        (_, None) => ("bytes".to_owned(), false),
        (_, Some(dtype)) => (dtype.to_string(), true),
    };
    ColumnReport { name: field.name.clone(), kind, has_shapes, ..ColumnReport::default() }
}

/// Whether every label is -1, as Hugging Face marks the rows of a test split.
fn is_unlabelled(reader: &Reader, label: usize) -> Result<bool> {
    if reader.classes(label).is_empty() {
        return Ok(false);
    }
    for row in 0..reader.rows() {
        match reader.stored(row, label, |cell| Ok(cell.bytes.iter().all(|&byte| byte == 0xFF))) {
            Ok(true) => {}
            Err(failure @ ReadError::Unavailable { .. }) => return Err(failure.about(reader.describe(row))),
            _ => return Ok(false),
        }
    }
    Ok(true)
}

/// Fills `report` with what the workers find.
pub(super) fn scan(mut scan: Scan, workers: usize, report: &mut SplitReport) -> Result<()> {
    let reader = scan.reader.clone();
    let label = match scan.label {
        Some(field) if is_unlabelled(&reader, field)? => None,
        label => label,
    };
    report.columns = reader.fields().iter().map(column_of).collect();
    report.classes =
        label.iter().flat_map(|&label| reader.classes(label)).map(|class| (shortened(class), 0)).collect();
    scan.label = label;
    let (width, mut has_classes) = (scan.finding_bytes(), true);
    let options = Loader::builder()
        .batch_size(BATCH)
        .workers(workers)
        .on_error(crate::loader::OnError::Skip(usize::MAX));
    let (bar, mut timer) = (ProgressBar::new(reader.rows() as u64), ProgressTimer::new());
    let bad = |index: u64, problem| BadCell { index, sample: reader.describe(index as usize), problem };
    // The loader leaves out a sample that keeps killing its worker.
    let crashed = |index| bad(index, "reading it crashes".to_owned());
    let mut row = 0;
    for batch in options.open(scan.clone())?.epoch() {
        let batch = batch?;
        for (&index, bytes) in batch.indices().iter().zip(batch.slice::<u8>("finding")?.chunks_exact(width)) {
            for index in row..index {
                report.add(crashed(index))?;
            }
            match decode_prefix::<SentFinding>(bytes)?.0 {
                Err((first, count)) => {
                    let problems = scan.problems(index as usize, first, count)?;
                    for problem in problems {
                        report.add(bad(index, problem))?;
                    }
                }
                Ok((seen, class)) => {
                    for (seen, column) in seen.into_iter().zip(&mut report.columns) {
                        column.add(seen);
                    }
                    has_classes &= class.is_some() && report.classes.len() <= MAX_CLASSES;
                    if has_classes && let Some(class) = class {
                        *report.classes.entry(class).or_default() += 1;
                    }
                }
            }
            row = index + 1;
        }
        bar.set_position(row);
        if bar.is_hidden() && timer.is_due() {
            say!("read {row} of {} samples", reader.rows());
        }
    }
    for index in row..reader.rows() as u64 {
        report.add(crashed(index))?;
    }
    bar.finish_and_clear();
    if !has_classes {
        report.classes.clear();
    }
    Ok(())
}

impl ColumnReport {
    fn add(&mut self, CellSummary { shape, format, is_turned, is_gap }: CellSummary) {
        self.gaps += u64::from(is_gap);
        if !is_gap && self.has_shapes {
            *self.shapes.entry(shape_name(&shape)).or_default() += 1;
        }
        if let Some(format) = format {
            *self.formats.entry(ImageFormat::ALL[format].name().to_owned()).or_default() += 1;
        }
        self.exif_rotated += u64::from(is_turned);
    }
}
