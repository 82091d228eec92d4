//! Reads every cell of a source in the loader's workers, which send back what they saw.

use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};

use super::report::{Bad, Column, Report, shape_name};
use crate::data::files::for_each_number;
use crate::data::image::{Encoded, Format, plan};
use crate::data::source::{Bulletin, Cell, Field, Kind, Reader};
use crate::data::{Dataset, Loader};
use crate::error::{BoxError, ReadError, Result};
use crate::shm::{decode_prefix, encode};
use crate::tensor::{Layout, Sample};

const BATCH: usize = 32;
/// In characters.
const MAX_TEXT: usize = 300;
/// With more different labels, they are no classes.
const MAX_CLASSES: usize = 100_000;

#[derive(Default, Serialize, Deserialize)]
struct Seen {
    shape: Vec<usize>,
    /// A place in `Format::ALL`.
    format: Option<usize>,
    is_turned: bool,
}

/// Each field, and the label.
type Finding = Result<(Vec<Seen>, Option<String>), String>;

/// Its samples are findings, encoded.
struct Scan {
    reader: Reader,
    label: Option<usize>,
}

fn shortened(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}

impl Scan {
    fn look(&self, field: &Field, cell: &Cell) -> Result<Seen, ReadError> {
        if field.kind != Kind::Image {
            let mut is_finite = true;
            if field.dtype.is_some() {
                for_each_number(field, cell, |number| is_finite &= number.is_finite());
            }
            let seen = Seen { shape: cell.shape.iter().take(8).copied().collect(), ..Seen::default() };
            return is_finite.then_some(seen).ok_or_else(|| {
                format!("its `{}` has a value that is missing or not finite", field.name).into()
            });
        }
        let (options, is_turned) = (self.reader.options(), Encoded::open(&cell.bytes, true)?.is_turned());
        let image = Encoded::open(&cell.bytes, options.follows_exif)?;
        let (size, format) = (image.size(), Some(image.format as usize));
        plan(&options.transform.steps, size, 0)?;
        image.decode(0..size.height)?;
        Ok(Seen { shape: vec![size.height, size.width], format, is_turned })
    }

    /// `None` for what is no class.
    fn class(&self, place: usize, cell: &Cell) -> Result<Option<String>, ReadError> {
        let (field, classes) = (&self.reader.fields()[place], self.reader.classes(place));
        if field.kind == Kind::Text {
            return Ok(Some(shortened(String::from_utf8_lossy(&cell.bytes).trim())));
        }
        let mut label = 0.0f64;
        for_each_number(field, cell, |number| label = number);
        match classes.get(label as usize) {
            _ if field.kind == Kind::Image || field.dtype.is_none() || !cell.shape.is_empty() => Ok(None),
            _ if classes.is_empty() => Ok((label.fract() == 0.0).then(|| label.to_string())),
            Some(name) if label >= 0.0 => Ok(Some(shortened(name))),
            _ => Err(format!("its label {label} is no class").into()),
        }
    }

    /// An error is a failure of the system.
    fn find(&self, row: usize) -> Result<Finding, ReadError> {
        let look = |(place, field)| self.reader.stored(row, place, |cell| self.look(field, cell));
        let seen = self.reader.fields().iter().enumerate().map(look).collect::<Result<_, _>>();
        let class = |place| self.reader.stored(row, place, |cell| self.class(place, cell));
        match seen.and_then(|seen| Ok((seen, self.label.map_or(Ok(None), class)?))) {
            Ok(found) => Ok(Ok(found)),
            Err(failure) => Ok(Err(shortened(&failure.damage()?))),
        }
    }

    /// A character has up to 4 bytes, and a field 8 extents of up to 5.
    fn finding_bytes(&self) -> usize {
        16 + 4 * MAX_TEXT + 48 * self.reader.fields().len()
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
        encode(&self.find(index)?, &mut bytes)?;
        sample.slice_mut("finding")?[..bytes.len()].copy_from_slice(&bytes);
        Ok(())
    }

    fn describe(&self, index: usize) -> Option<String> {
        Some(self.reader.describe(index))
    }
}

fn column_of(field: &Field) -> Column {
    let kind = match (&field.kind, field.dtype) {
        (Kind::Image, _) => "image".to_owned(),
        (Kind::Flags, _) => "bool".to_owned(),
        (Kind::Text, _) => "text".to_owned(),
        (_, dtype) => dtype.map_or("bytes".to_owned(), |dtype| dtype.to_string()),
    };
    Column { name: field.name.clone(), kind, ..Column::default() }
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

/// `label` is a field of `reader`.
pub(super) fn scan(reader: Reader, label: Option<usize>, workers: usize, report: &mut Report) -> Result<()> {
    let label = match label {
        Some(field) if is_unlabelled(&reader, field)? => None,
        label => label,
    };
    report.columns = reader.fields().iter().map(column_of).collect();
    report.classes =
        label.iter().flat_map(|&label| reader.classes(label)).map(|class| (shortened(class), 0)).collect();
    let scan = Scan { reader: reader.clone(), label };
    let (width, mut has_classes) = (scan.finding_bytes(), true);
    let options =
        Loader::builder().batch_size(BATCH).workers(workers).on_error(crate::data::OnError::Skip(usize::MAX));
    let (bar, mut bulletin) = (ProgressBar::new(reader.rows() as u64), Bulletin::new());
    let bad = |index: u64, problem| Bad { index, sample: reader.describe(index as usize), problem };
    // The loader leaves out a sample that keeps killing its worker.
    let crashed = |index| bad(index, "reading it crashes".to_owned());
    let mut row = 0;
    for batch in options.open(scan)?.epoch() {
        let batch = batch?;
        for (&index, bytes) in batch.indices().iter().zip(batch.slice::<u8>("finding")?.chunks_exact(width)) {
            report.bad.extend((row..index).map(crashed));
            match decode_prefix::<Finding>(bytes)?.0 {
                Err(problem) => report.bad.push(bad(index, problem)),
                Ok((seen, class)) => {
                    seen.into_iter().zip(&mut report.columns).for_each(|(seen, column)| column.add(seen));
                    has_classes &= class.is_some() && report.classes.len() <= MAX_CLASSES;
                    class
                        .filter(|_| has_classes)
                        .into_iter()
                        .for_each(|class| *report.classes.entry(class).or_default() += 1);
                }
            }
            row = index + 1;
        }
        bar.set_position(row);
        if bar.is_hidden() && bulletin.is_due() {
            say!("read {row} of {} samples", reader.rows());
        }
    }
    report.bad.extend((row..reader.rows() as u64).map(crashed));
    bar.finish_and_clear();
    for column in reader.store().columns() {
        if let Kind::Unreadable(what) = &column.kind {
            report.columns.push(Column {
                name: column.name.clone(),
                kind: format!("not read, since it is {what}"),
                ..Column::default()
            });
        }
    }
    report.classes.retain(|_, _| has_classes);
    Ok(())
}

impl Column {
    fn add(&mut self, Seen { shape, format, is_turned }: Seen) {
        if !["text", "bytes"].contains(&self.kind.as_str()) {
            *self.shapes.entry(shape_name(&shape)).or_default() += 1;
        }
        if let Some(format) = format {
            *self.formats.entry(Format::ALL[format].name().to_owned()).or_default() += 1;
        }
        self.exif_rotated += u64::from(is_turned);
    }
}
