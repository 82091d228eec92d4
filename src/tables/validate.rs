//! Checks a table's values, and matches its labels with classes.

use std::collections::{BTreeMap, HashSet};

use super::encoding::{class_number, fit_target};
use super::features::{Features, token_names};
use super::input::MemoryClaim;
use super::spelling::Matcher;
use super::table::Values;
use super::{ClassCase, Hints, Table, Target, Task, rules};
use crate::error::{Error, ReadError, Result};
use crate::loader::skip_remedy;

/// The limit for a value's magnitude. Larger values would overflow the sums of their squares.
const MAX_MAGNITUDE: f64 = 1e100;

/// Bad cells, each with its row and what is wrong.
#[derive(Default)]
pub(super) struct BadCells {
    pub found: Vec<(usize, String)>,
    claim: MemoryClaim,
}

impl BadCells {
    /// Adds a bad cell. Fails if memory is running out.
    pub fn add(&mut self, row: usize, problem: String) -> Result<()> {
        self.claim.add(problem.len() + 64, "the list of bad cells", &format!("one is: {problem}"))?;
        self.found.push((row, problem));
        Ok(())
    }
}

impl Table {
    /// Shows `take` each value that no model can learn from, labels first: its row, and what is wrong.
    pub fn for_each_fault(&self, mut take: impl FnMut(usize, String) -> Result<()>) -> Result<()> {
        for (row, problem) in &self.bad_cells.found {
            take(*row, problem.clone())?;
        }
        let labels = self.labels.iter().filter_map(|labels| match labels {
            Values::Numbers(array) => Some((Features::Array(array.clone()), "label", None)),
            Values::Names { .. } | Values::LastTokens { .. } => None,
        });
        let arrays = labels.chain([(self.features.clone(), "feature", self.contents.as_deref())]);
        for (array, noun, contents) in arrays.filter(|(array, ..)| array.has_floats()) {
            let mut values = vec![0.0; array.width()];
            for row in (0..array.rows()).filter(|row| !self.unreadable.contains_key(row)) {
                if let Err(failure) = array.read(row, &mut values) {
                    take(row, failure.damage().map_err(ReadError::into_error)?)?;
                    continue;
                }
                for (at, value) in values.iter().enumerate() {
                    let is_gap = || value.is_nan() && contents.is_some_and(|found| !found.is_in_list(at));
                    if !(-MAX_MAGNITUDE..MAX_MAGNITUDE).contains(value) && !is_gap() {
                        take(row, format!("{noun} {at} of row {row} (both from 0) is {value:e}"))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Fails on the first value that no model can learn from.
    pub fn check_values(&self) -> Result<()> {
        self.for_each_fault(|_, problem| {
            Err(self.error(format_args!("{problem}; replace it, or remove the row")))
        })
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
        let Some((&row, problem)) = rows.first_key_value() else { return Ok(()) };
        Err(Error::invalid(format_args!("{}: {problem}; {}", self.describe(row), skip_remedy())))
    }

    /// The good rows of each class, if the labels look like classes. Names that training would ask about
    /// are counted apart.
    pub fn class_counts(&self, hints: &Hints) -> Vec<(String, u64)> {
        let fit = |case| fit_target(self, &[], Task::Auto, case);
        let fitted = fit(hints.class_case).or_else(|_| fit(Some(ClassCase::Keep)));
        let (Ok(Target::Classes(classes)), Some(labels)) = (fitted, &self.labels) else { return Vec::new() };
        let bad: HashSet<_> = self.bad_cells.found.iter().map(|(row, _)| *row).collect();
        let mut counts = vec![0; classes.len()];
        for (row, class) in self.classify(labels, &classes).into_iter().flatten().enumerate() {
            counts[class as usize] += u64::from(!bad.contains(&row));
        }
        classes.into_iter().zip(counts).collect()
    }

    /// The rules for its columns that training on all rows would give, in words. A table with bad cells has none.
    pub fn rules(&self) -> Vec<String> {
        let Some(contents) = self.contents.as_ref().filter(|_| self.bad_cells.found.is_empty()) else {
            return Vec::new();
        };
        match rules::fit(self, contents, &Vec::from_iter(0..self.rows())) {
            Ok((rules, _)) => rules.iter().map(ToString::to_string).collect(),
            Err(problem) => vec![problem.to_string()],
        }
    }

    /// Whether the table has labels like those of `training`. Classes that are only a folder such as `images`
    /// do not count.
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

    /// Each row's place among `classes`. Spelling counts only where it tells classes apart.
    ///
    /// The list is empty for tokens that are not read yet. Each of those is its own place.
    pub(super) fn classify(&self, labels: &Values, classes: &[String]) -> Result<Vec<u32>> {
        let matcher = Matcher::new(classes);
        let code_of = |name: &str| {
            let code = matcher.find(name).map(|place| place as u32);
            code.ok_or_else(|| {
                self.error(format_args!("the label `{name}` does not occur in the training data"))
            })
        };
        match labels {
            Values::LastTokens { vocabulary, .. } if token_names(*vocabulary) == classes => Ok(Vec::new()),
            Values::LastTokens { .. } => Err(self.error("the training data's labels were not its tokens")),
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
