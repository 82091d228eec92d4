//! Rows of a table as a `Dataset`.

use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::array::Array;
use super::contents::Contents;
use super::encoding::{Scaling, Standard};
use super::features::{Features, for_each_token, read_numbers};
use super::table::Values;
use super::typed::Typed;
use super::{Encoding, Table, Target};
use crate::error::{BoxError, Error, Result};
use crate::formats::Blocks;
use crate::loader::Dataset;
use crate::loader::source::Reader;
use crate::random::{Permutation, Purpose, random_stream};
use crate::tensor::{DType, Layout, Sample};

/// Moves a seeded random `share` of `rows`, at least one, to a new list. Both stay in order.
pub fn hold_out(rows: &mut Vec<usize>, share: f64, seed: u64) -> Result<Vec<usize>> {
    let count = ((rows.len() as f64 * share).round() as u64).max(1);
    if count >= rows.len() as u64 {
        return Err(Error::invalid(format_args!(
            "{} rows are too few to hold out a share of {share}",
            rows.len()
        )));
    }
    let order =
        Permutation::new(rows.len() as u64, random_stream(Purpose::Split, seed, 0, rows.len() as u64));
    let mut places = 0..;
    Ok(rows.extract_if(.., |_| places.next().is_some_and(|place| order.get(place) < count)).collect())
}

/// A whole table, checked against an encoding.
struct EncodedTable {
    table: Arc<Table>,
    encoding: Arc<Encoding>,
    /// What the table's values stand for, if they need more than scaling.
    contents: Option<Arc<Contents>>,
    /// Each row's class, if there are labels and they are classes.
    classes: Vec<u32>,
    hash: u64,
}

/// Rows of a table as a data set. The field `x` holds the scaled features, and `y`, if there are labels, the
/// class or the targets.
#[derive(Clone)]
pub struct Examples {
    whole: Arc<EncodedTable>,
    /// The rows of the table that are used, or `None` for all.
    rows: Option<Arc<Vec<usize>>>,
    /// What reads the table's images, if it has any.
    images: Option<Reader>,
}

impl Examples {
    /// Makes a data set of all rows of `table`. Fails unless the table suits `encoding`.
    pub fn new(table: &Arc<Table>, encoding: &Arc<Encoding>) -> Result<Self> {
        if table.width() != encoding.features() {
            let (width, inputs) = (table.width(), encoding.features());
            return Err(
                table.error(format_args!("rows have {width} features, where the training data has {inputs}"))
            );
        }
        let images =
            if let Features::Image { plain, .. } = &table.features { Some(plain.clone()) } else { None };
        let is_as_read =
            matches!(table.features, Features::Array(_) | Features::Columns(_) | Features::Typed(_));
        let contents = table.contents.clone().unwrap_or_default();
        encoding.check_gaps(&contents).map_err(|problem| table.error(problem))?;
        if !is_as_read
            && !matches!(
                (&encoding.scaling, table.features.is_bytes()),
                (Scaling::DivideBy255, true) | (Scaling::None, false)
            )
        {
            return Err(table.error("the training data was neither images nor tokens of this kind"));
        }
        let classes = match (&table.labels, &encoding.target) {
            (Some(labels), Target::Classes(classes)) => table.classify(labels, classes)?,
            (Some(Values::Numbers(array)), _) if array.width() == encoding.outputs() => Vec::new(),
            (Some(_), _) => {
                return Err(
                    table.error(format_args!("each row's label must be {} number(s)", encoding.outputs()))
                );
            }
            (None, _) => Vec::new(),
        };
        let mut hasher = Xxh3::new();
        table.hash_into(&mut hasher)?;
        let whole = EncodedTable {
            table: Arc::clone(table),
            encoding: Arc::clone(encoding),
            contents: Some(contents).filter(|contents| !contents.is_plain() || !encoding.rules().is_empty()),
            classes,
            hash: hasher.digest(),
        };
        Ok(Self { whole: Arc::new(whole), rows: None, images })
    }

    /// Makes a data set of only these rows of the table.
    pub fn only(&self, rows: Vec<usize>) -> Self {
        Self { rows: Some(Arc::new(rows)), ..self.clone() }
    }

    /// Turns on the random steps of the images' transform.
    pub fn augmented(mut self) -> Self {
        if let Features::Image { augmented, .. } = &self.whole.table.features {
            self.images = Some(augmented.clone());
        }
        self
    }

    /// Gives the images a cache of this many bytes.
    pub fn cached(mut self, bytes: usize) -> Result<Self> {
        let images = self.images.map(|images| images.with(|options| options.cache = bytes));
        self.images = images.transpose()?;
        Ok(self)
    }

    /// The whole table, whichever rows are used.
    pub fn table(&self) -> &Table {
        &self.whole.table
    }

    /// Whether `x` holds bytes. They are a quarter as much to move, and the model divides them as it reads them.
    fn has_bytes(&self) -> bool {
        let is_plain = match &self.whole.table.features {
            Features::Array(array) => array.byte_row(0).is_some(),
            features => features.is_bytes() && self.images.is_some(),
        };
        is_plain && matches!(self.whole.encoding.scaling, Scaling::DivideBy255)
    }

    fn read_features(&self, row: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let scaling = &self.whole.encoding.scaling;
        match &self.whole.table.features {
            _ if let Some(images) = &self.images => {
                images.write(row, 0, sample.seed(), sample.bytes_mut("x")?)?
            }
            features if let Some(contents) = &self.whole.contents => {
                let mut values = vec![0.0; features.width()];
                features.read(row, &mut values)?;
                self.whole.encoding.encode(contents, &values, sample.overwrite("x")?);
            }
            Features::Array(array) => match (scaling, array.byte_row(row)) {
                (Scaling::DivideBy255, Some(bytes)) => sample.set("x", bytes)?,
                (Scaling::Standardize(standard), _) => {
                    standardize(array, row, sample.overwrite("x")?, standard)
                }
                _ => {
                    convert(array, row, sample.overwrite("x")?, |column, value| scaling.apply(column, value))
                }
            },
            Features::Tokens { reader, vocabulary } => {
                let out = sample.overwrite::<f32>("x")?;
                out.fill(0.0);
                let mut places = out.chunks_exact_mut(*vocabulary);
                let last = for_each_token(reader, row, *vocabulary, |token| {
                    if let Some(one_hot) = places.next() {
                        one_hot[token] = 1.0;
                    }
                })?;
                if let Some(Values::LastTokens { .. }) = self.whole.table.labels {
                    sample.set("y", &[i64::from(last)])?;
                }
            }
            Features::Columns(reader)
            | Features::Typed(Typed { reader, .. })
            | Features::Image { plain: reader, .. } => {
                let out = sample.overwrite::<f32>("x")?;
                let mut values = vec![0.0; out.len()];
                read_numbers(reader, row, &mut values)?;
                for (column, (out, value)) in out.iter_mut().zip(values).enumerate() {
                    *out = scaling.apply(column, value);
                }
            }
        }
        Ok(())
    }

    fn row(&self, index: usize) -> usize {
        self.rows.as_ref().map_or(index, |rows| rows[index])
    }
}

/// Fills `out` with `scale(column, value)` for each value of the row.
fn convert(array: &Array, row: usize, out: &mut [f32], scale: impl Fn(usize, f64) -> f32) {
    let mut values = [0.0; 128];
    for (start, out) in (0..).step_by(values.len()).zip(out.chunks_mut(values.len())) {
        array.read(row, start, &mut values[..out.len()]);
        for (at, (out, &value)) in out.iter_mut().zip(&values).enumerate() {
            *out = scale(start + at, value);
        }
    }
}

fn standardize(array: &Array, row: usize, out: &mut [f32], Standard { mean, std }: &Standard) {
    convert(array, row, out, |column, value| ((value - mean[column]) / std[column]) as f32);
}

impl Dataset for Examples {
    fn len(&self) -> usize {
        self.rows.as_ref().map_or(self.whole.table.rows(), |rows| rows.len())
    }

    fn layout(&self) -> Layout {
        let EncodedTable { table, encoding, .. } = &*self.whole;
        let dtype = if self.has_bytes() { DType::U8 } else { DType::F32 };
        let layout = Layout::new().field_of("x", dtype, &[encoding.inputs]);
        match encoding.target {
            _ if !table.has_labels() => layout,
            Target::Classes(_) => layout.field::<i64>("y", &[]),
            Target::Targets(_) => layout.field::<f32>("y", &[encoding.outputs()]),
        }
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let (EncodedTable { table, encoding, classes, .. }, row) = (&*self.whole, self.row(index));
        if let Some(problem) = table.unlabelled.get(&row).or(table.unreadable.get(&row)) {
            return Err(problem.as_str().into());
        }
        self.read_features(row, sample)?;
        match (&table.labels, &encoding.target) {
            (Some(Values::Numbers(targets)), Target::Targets(standard)) => {
                standardize(targets, row, sample.overwrite("y")?, standard)
            }
            // A window's last token is read with its features.
            (Some(Values::LastTokens { .. }) | None, _) => {}
            (Some(_), _) => sample.set("y", &[i64::from(classes[row])])?,
        }
        Ok(())
    }

    fn describe(&self, index: usize) -> Option<String> {
        Some(self.whole.table.describe(self.row(index)))
    }

    fn fingerprint(&self) -> u64 {
        let rows = self.rows.as_deref().map_or(&[][..], Vec::as_slice);
        xxhash_rust::xxh3::xxh3_64_with_seed(bytemuck::cast_slice(rows), self.whole.hash)
    }

    fn content_digest(&self) -> Option<u64> {
        self.whole.table.content_digest
    }

    fn blocks(&self) -> Option<Blocks> {
        let blocks = self.whole.table.features.reader()?.blocks()?;
        Some(self.rows.as_ref().map_or(blocks.clone(), |rows| blocks.of_rows(rows)))
    }
}
