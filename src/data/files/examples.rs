//! Rows of a table as a `Dataset`.

use std::collections::HashMap;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::array::{Array, Number};
use super::cells::number;
use super::encoding::{Scaling, Standard, class_number};
use super::table::Values;
use super::{Encoding, Table, Target};
use crate::data::sampler::Permutation;
use crate::data::{Dataset, Purpose, random_stream};
use crate::error::{BoxError, Error, Result};
use crate::tensor::{Layout, Sample};

/// Larger values would overflow the sums of their squares.
const MAX_MAGNITUDE: f64 = 1e100;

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
struct Encoded {
    table: Arc<Table>,
    encoding: Arc<Encoding>,
    /// Each row's class, if there are labels and they are classes.
    classes: Vec<u32>,
    hash: u64,
}

/// Field `x` holds the scaled features. `y`, if there are labels, holds the class or the targets.
#[derive(Clone)]
pub struct Examples {
    whole: Arc<Encoded>,
    /// `None` for all rows.
    rows: Option<Arc<Vec<usize>>>,
}

impl Table {
    /// Fails on the first value that no model can learn from.
    pub fn check_values(&self) -> Result<()> {
        let labels = self.labels.iter().filter_map(|labels| match labels {
            Values::Numbers(array) => Some((array, "label")),
            Values::Names { .. } => None,
        });
        for (array, noun) in labels
            .chain([(&self.features, "feature")])
            .filter(|(array, _)| matches!(array.number(), Number::Float(_)))
        {
            let mut values = vec![0.0; array.width()];
            for row in 0..array.rows() {
                array.read(row, 0, &mut values);
                if let Some(at) =
                    values.iter().position(|value| !(-MAX_MAGNITUDE..MAX_MAGNITUDE).contains(value))
                {
                    let problem = format_args!("{noun} {at} of row {row} (both from 0) is {:e}", values[at]);
                    return Err(self.error(format_args!("{problem}; replace it, or remove the row")));
                }
            }
        }
        Ok(())
    }

    /// Forgets the labels, and returns whether there were any.
    pub fn drop_labels(&mut self) -> bool {
        self.labels.take().is_some()
    }

    /// Each row's place among `classes`. Letter case counts only where it tells classes apart.
    fn classify(&self, labels: &Values, classes: &[String]) -> Result<Vec<u32>> {
        let mut codes = HashMap::new();
        for (code, class) in (0..).zip(classes) {
            codes.entry(class.to_lowercase()).and_modify(|clash| *clash = None).or_insert(Some(code));
            codes.extend(number(class).map(|value| (value.to_string(), Some(code))));
        }
        codes.extend(classes.iter().cloned().zip((0..).map(Some)));
        let code_of = |name: &str| {
            let code = codes.get(name).or_else(|| codes.get(&name.to_lowercase())).copied().flatten();
            code.ok_or_else(|| {
                self.error(format_args!("the label `{name}` does not occur in the training data"))
            })
        };
        match labels {
            Values::Names { names, codes } => {
                let known = names.iter().map(|name| code_of(name)).collect::<Result<Vec<_>>>()?;
                Ok(codes.iter().map(|&code| known[code as usize]).collect())
            }
            Values::Numbers(array) => {
                let mut values = vec![0.0; array.width()];
                let code_at = |row| {
                    array.read(row, 0, &mut values);
                    let unclear =
                        || self.error(format_args!("the labels of row {row} (from 0) are not one-hot"));
                    code_of(&class_number(&values).ok_or_else(unclear)?.to_string())
                };
                (0..array.rows()).map(code_at).collect()
            }
        }
    }
}

impl Examples {
    /// All of `table`, if it suits `encoding`.
    pub fn new(table: &Arc<Table>, encoding: &Arc<Encoding>) -> Result<Self> {
        if table.width() != encoding.inputs {
            let (width, inputs) = (table.width(), encoding.inputs);
            return Err(
                table.error(format_args!("rows have {width} features, where the training data has {inputs}"))
            );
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
        table.hash_into(&mut hasher);
        let whole = Encoded {
            table: Arc::clone(table),
            encoding: Arc::clone(encoding),
            classes,
            hash: hasher.digest(),
        };
        Ok(Self { whole: Arc::new(whole), rows: None })
    }

    /// Only these rows of the table.
    pub fn only(&self, rows: Vec<usize>) -> Self {
        Self { whole: Arc::clone(&self.whole), rows: Some(Arc::new(rows)) }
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
        out.iter_mut()
            .zip(&values)
            .enumerate()
            .for_each(|(at, (out, &value))| *out = scale(start + at, value));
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
        let Encoded { table, encoding, .. } = &*self.whole;
        let layout = match (&encoding.scaling, table.features.byte_row(0)) {
            // A quarter of the bytes to move, and the model divides them as it reads them.
            (Scaling::DivideBy255, Some(_)) => Layout::new().field::<u8>("x", &[encoding.inputs]),
            _ => Layout::new().field::<f32>("x", &[encoding.inputs]),
        };
        match encoding.target {
            _ if !table.has_labels() => layout,
            Target::Classes(_) => layout.field::<i64>("y", &[]),
            Target::Targets(_) => layout.field::<f32>("y", &[encoding.outputs()]),
        }
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let (Encoded { table, encoding, classes, .. }, row) = (&*self.whole, self.row(index));
        match (&encoding.scaling, table.features.byte_row(row)) {
            (Scaling::DivideBy255, Some(bytes)) => sample.set("x", bytes)?,
            (Scaling::DivideBy255, None) => {
                convert(&table.features, row, sample.slice_mut("x")?, |_, value| value as f32 / 255.0);
            }
            (Scaling::Standardize(standard), _) => {
                standardize(&table.features, row, sample.slice_mut("x")?, standard)
            }
        }
        match (&table.labels, &encoding.target) {
            (Some(Values::Numbers(targets)), Target::Targets(standard)) => {
                standardize(targets, row, sample.slice_mut("y")?, standard)
            }
            (Some(_), _) => sample.set("y", &[i64::from(classes[row])])?,
            (None, _) => {}
        }
        Ok(())
    }

    fn describe(&self, index: usize) -> Option<String> {
        Some(format!("row {} of {}", self.row(index), self.whole.table.source.display()))
    }

    fn fingerprint(&self) -> u64 {
        let rows = self.rows.as_deref().map_or(&[][..], Vec::as_slice);
        xxhash_rust::xxh3::xxh3_64_with_seed(bytemuck::cast_slice(rows), self.whole.hash)
    }
}
