//! Checks a table's values, and matches its labels with classes.

use std::collections::{BTreeMap, HashMap};

use super::cells::number;
use super::encoding::class_number;
use super::features::Features;
use super::table::Values;
use super::{Encoding, Hints, Table, Target, Task};
use crate::data::SKIP_REMEDY;
use crate::error::{Error, ReadError, Result};

/// Larger values would overflow the sums of their squares.
const MAX_MAGNITUDE: f64 = 1e100;

impl Table {
    /// The rows with a value that no model can learn from, labels first, and what is wrong.
    /// An error is a failure of the system.
    pub fn bad_rows(&self) -> impl Iterator<Item = Result<(usize, String)>> {
        let labels = self.labels.iter().filter_map(|labels| match labels {
            Values::Numbers(array) => Some((Features::Array(array.clone()), "label")),
            Values::Names { .. } => None,
        });
        let arrays =
            labels.chain([(self.features.clone(), "feature")]).filter(|(array, _)| array.has_floats());
        arrays.flat_map(move |(array, noun)| {
            let mut values = vec![0.0; array.width()];
            (0..array.rows()).filter(|row| !self.unreadable.contains_key(row)).filter_map(move |row| {
                if let Err(failure) = array.read(row, &mut values) {
                    return Some(
                        failure.damage().map(|problem| (row, problem)).map_err(ReadError::into_error),
                    );
                }
                let at = values.iter().position(|value| !(-MAX_MAGNITUDE..MAX_MAGNITUDE).contains(value))?;
                Some(Ok((row, format!("{noun} {at} of row {row} (both from 0) is {:e}", values[at]))))
            })
        })
    }

    /// Fails on the first of them.
    pub fn check_values(&self) -> Result<()> {
        let fault = |(_, problem)| self.error(format_args!("{problem}; replace it, or remove the row"));
        self.bad_rows().next().transpose()?.map(fault).map_or(Ok(()), Err)
    }

    /// Fails on the first row whose label could not be read.
    pub fn check_labels(&self) -> Result<()> {
        self.refuse_first(&self.unlabelled)
    }

    /// Fails on the first row whose label or features could not be read.
    pub fn check_rows(&self) -> Result<()> {
        self.check_labels().and(self.refuse_first(&self.unreadable))
    }

    fn refuse_first(&self, rows: &BTreeMap<usize, String>) -> Result<()> {
        let fault = |(&row, problem): (&usize, &String)| {
            Error::invalid(format_args!("{}: {problem}; {SKIP_REMEDY}", self.describe(row)))
        };
        rows.first_key_value().map(fault).map_or(Ok(()), Err)
    }

    /// The rows of each class, if the labels look like classes.
    pub fn class_counts(&self) -> Vec<(String, u64)> {
        let fitted = Encoding::fit(self, &[], Task::Auto, &Hints::default()).map(|encoding| encoding.target);
        let (Ok(Target::Classes(classes)), Some(labels)) = (fitted, &self.labels) else { return Vec::new() };
        let mut counts = vec![0; classes.len()];
        self.classify(labels, &classes).into_iter().flatten().for_each(|class| counts[class as usize] += 1);
        classes.into_iter().zip(counts).collect()
    }

    /// False with no labels, or if its classes are folders such as `images`, which the training data lacks.
    pub(super) fn shares_labels_with(&self, training: &Self) -> bool {
        match (&self.labels, &training.labels) {
            (Some(Values::Names { names, .. }), Some(Values::Names { names: known, .. }))
                if self.has_fixed_classes =>
            {
                names.len() > 1 || known.contains(&names[0])
            }
            (labels, _) => labels.is_some(),
        }
    }

    /// Forgets the labels, and returns whether there were any.
    pub fn drop_labels(&mut self) -> bool {
        self.unlabelled.clear();
        self.labels.take().is_some()
    }

    /// Each row's place among `classes`. Letter case counts only where it tells classes apart.
    pub(super) fn classify(&self, labels: &Values, classes: &[String]) -> Result<Vec<u32>> {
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
