//! How a table's values become a model's inputs and targets. It is worked out from the training
//! data and stored with the model, so a change to these types needs a migration.

use std::cmp::Reverse;
use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::array::Array;
use super::cells::is_missing;
use super::features::Features;
use super::table::Values;
use super::{Hints, Media, Table};
use crate::error::{ReadError, Result};

pub(super) const MAX_CLASSES: usize = 100_000;
/// Up to this many different whole numbers are classes. More are, too, if they number the classes
/// consecutively from 0 or 1.
const FEW_CLASSES: usize = 30;

/// What the model predicts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// Names, one-hot rows and whole numbers that look like class numbers are classes
    #[default]
    Auto,
    /// A class, by cross-entropy
    Classification,
    /// One or more numbers, by mean squared error
    Regression,
}

/// Each column's mean and standard deviation. A constant column's is taken as 1.
#[derive(Clone, Serialize, Deserialize)]
pub struct Standard {
    pub mean: Vec<f64>,
    pub std: Vec<f64>,
}

impl Standard {
    fn of(array: &Features, rows: &[usize]) -> Result<Self, ReadError> {
        let (mut mean, mut squares) = (vec![0.0; array.width()], vec![0.0; array.width()]);
        let mut values = mean.clone();
        // Welford's method, which a large offset does not disturb.
        for (count, &row) in (1..).zip(rows) {
            array.read(row, &mut values)?;
            let share = 1.0 / count as f64;
            for ((mean, squares), value) in mean.iter_mut().zip(&mut squares).zip(&values) {
                let step = value - *mean;
                *mean += step * share;
                *squares += step * (value - *mean);
            }
        }
        let std = squares
            .iter()
            .map(|squares| if *squares > 0.0 { (squares / rows.len() as f64).sqrt() } else { 1.0 });
        Ok(Self { mean, std: std.collect() })
    }

    /// A row in its own units again.
    pub fn undo(&self, row: &[f32]) -> impl Iterator<Item = f64> {
        row.iter().zip(&self.std).zip(&self.mean).map(|((&value, std), mean)| f64::from(value) * std + mean)
    }

    fn has_width(&self, width: usize) -> bool {
        self.mean.len() == width && self.std.len() == width
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Scaling {
    #[serde(rename = "divide_by_255")]
    DivideBy255,
    Standardize(Standard),
    /// For one-hot tokens, and images whose transform has normalised them.
    None,
}

impl Scaling {
    #[inline]
    pub fn apply(&self, column: usize, value: f64) -> f32 {
        match self {
            Self::DivideBy255 => value as f32 / 255.0,
            Self::Standardize(Standard { mean, std }) => ((value - mean[column]) / std[column]) as f32,
            Self::None => value as f32,
        }
    }
}

/// What the model's outputs stand for.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// One logit for each of these.
    Classes(Vec<String>),
    /// Standardised numbers: the prediction is `output × std + mean`.
    Targets(Standard),
}

/// The way from a table to a model and back.
#[derive(Clone, Serialize, Deserialize)]
pub struct Encoding {
    pub inputs: usize,
    pub(super) scaling: Scaling,
    #[serde(flatten)]
    pub target: Target,
    pub columns: Option<Vec<String>>,
    label_column: Option<String>,
    ignore_columns: Vec<String>,
    #[serde(default, skip_serializing_if = "Media::is_empty")]
    pub media: Media,
}

impl Encoding {
    /// Takes the scaling from `rows` of `table`, and the classes from all of it.
    pub fn fit(table: &Table, rows: &[usize], task: Task, hints: &Hints) -> Result<Self> {
        let is_whole =
            |row: &usize| !table.unlabelled.contains_key(row) && !table.unreadable.contains_key(row);
        let rows = &Vec::from_iter(rows.iter().copied().filter(is_whole));
        let scaling = match &table.features {
            features if features.is_bytes() => Scaling::DivideBy255,
            Features::Image { .. } | Features::Tokens { .. } => Scaling::None,
            features => Scaling::Standardize(Standard::of(features, rows).map_err(ReadError::into_error)?),
        };
        let labels = table.labels.as_ref().ok_or_else(|| table.error("there are no labels"))?;
        Ok(Self {
            inputs: table.width(),
            scaling,
            target: fit_target(labels, table.has_fixed_classes, rows, task)
                .map_err(|problem| table.error(problem))?,
            media: table.media.clone(),
            columns: table.columns.clone(),
            label_column: table.label_column.clone(),
            ignore_columns: hints.ignore_columns.clone(),
        })
    }

    /// What is probably a mistake in the training data, though it may be meant.
    pub fn doubts(&self, table: &Table) -> Vec<String> {
        let is_id =
            |name: &&String| ["id", "index", "row_id"].iter().any(|known| name.eq_ignore_ascii_case(known));
        let ids = table.columns.iter().flatten().filter(is_id);
        let mut doubts: Vec<_> = ids
            .map(|name| format!("column `{name}` is used as a feature; --ignore-columns leaves it out"))
            .collect();
        if let (Some(Values::Names { names, codes }), Target::Classes(classes)) =
            (&table.labels, &self.target)
            && !table.has_fixed_classes
        {
            let slips = names.iter().zip(counts(names, codes)).filter_map(|(name, count)| {
                let doubt = match classes.binary_search(name) {
                    Err(_) => "is joined with a class that differs only in letter case",
                    Ok(_) if is_missing(name) => "may mean a missing value, but is taken as a class",
                    Ok(_) if count == 1 && codes.len() >= 10 * classes.len() => {
                        "occurs only once; is it a typo?"
                    }
                    Ok(_) => return None,
                };
                Some(format!("the label {name:?} {doubt}"))
            });
            doubts.extend(slips.take(5));
        }
        doubts
    }

    /// Whether `table` seems to have been divided by 255 once before.
    pub fn finds_prescaled(&self, table: &Table) -> bool {
        let first_rows = Vec::from_iter(0..table.rows().min(100));
        matches!(self.scaling, Scaling::DivideBy255)
            && table.features.has_floats()
            && Standard::of(&table.features, &first_rows)
                .is_ok_and(|found| found.mean.iter().all(|mean| *mean <= 1.0))
    }

    /// For reading more data like the training data.
    pub fn hints(&self) -> Hints {
        let hints = Hints::new(self.label_column.clone(), self.ignore_columns.clone());
        Hints { columns: self.columns.clone(), media: self.media.clone(), width: Some(self.inputs), ..hints }
    }

    /// What selected the labels in a text table.
    pub fn label_column(&self) -> Option<&str> {
        self.label_column.as_deref()
    }

    /// The width of the model's last layer.
    pub fn outputs(&self) -> usize {
        match &self.target {
            Target::Classes(classes) => classes.len(),
            Target::Targets(standard) => standard.mean.len(),
        }
    }

    /// False for a stored encoding whose parts do not fit together.
    pub fn is_consistent(&self) -> bool {
        !matches!(&self.scaling, Scaling::Standardize(standard) if !standard.has_width(self.inputs))
            && !matches!(&self.target, Target::Targets(standard) if !standard.has_width(self.outputs()))
    }
}

/// A row's label as a number: the value itself, or the place of the 1 in a one-hot row.
pub(super) fn class_number(row: &[f64]) -> Option<f64> {
    match row {
        // Adding zero turns -0 into 0.
        &[value] => Some(value + 0.0),
        _ if row.iter().filter(|&&value| value != 0.0).count() == 1 => {
            row.iter().position(|&value| value == 1.0).map(|at| at as f64)
        }
        _ => None,
    }
}

/// The different labels in rising order, unless they cannot be classes.
fn distinct_numbers(labels: &Array) -> Option<Vec<f64>> {
    let (mut seen, mut row) = (HashSet::new(), vec![0.0; labels.width()]);
    for index in 0..labels.rows() {
        labels.read(index, 0, &mut row);
        seen.insert(class_number(&row).filter(|_| seen.len() <= MAX_CLASSES)?.to_bits());
    }
    let mut numbers: Vec<_> = seen.into_iter().map(f64::from_bits).collect();
    numbers.sort_by(f64::total_cmp);
    Some(numbers)
}

fn counts(names: &[String], codes: &[u32]) -> Vec<usize> {
    let mut counts = vec![0; names.len()];
    codes.iter().for_each(|&code| counts[code as usize] += 1);
    counts
}

/// The names in order. Of words that differ only in letter case, the commonest stands for all;
/// single letters stay apart, since `a` and `A` are different classes of handwriting.
fn class_names(names: &[String], codes: &[u32]) -> Vec<String> {
    let key = |name: &String| if name.chars().count() > 1 { name.to_lowercase() } else { name.clone() };
    let mut ranked: Vec<_> = names
        .iter()
        .zip(counts(names, codes))
        .map(|(name, count)| (key(name), Reverse(count), name))
        .collect();
    ranked.sort();
    ranked.dedup_by(|later, earlier| later.0 == earlier.0);
    let mut classes: Vec<_> = ranked.into_iter().map(|(.., name)| name.clone()).collect();
    classes.sort();
    classes
}

fn fit_target(
    labels: &Values,
    has_fixed_classes: bool,
    rows: &[usize],
    task: Task,
) -> Result<Target, String> {
    let classes = match labels {
        Values::Names { names, .. } if task == Task::Regression => {
            return Err(format!("regression needs numbers, but there are labels such as `{}`", names[0]));
        }
        Values::Names { names, .. } if has_fixed_classes => names.clone(),
        Values::Names { names, codes } => class_names(names, codes),
        Values::Numbers(array) => {
            let looks_like_classes = |numbers: &Vec<f64>| {
                let is_consecutive = (0.0..=1.0).contains(&numbers[0])
                    && numbers[numbers.len() - 1] - numbers[0] < numbers.len() as f64;
                let is_whole = numbers.iter().all(|number| number.fract() == 0.0);
                array.width() > 1 || is_whole && (numbers.len() <= FEW_CLASSES || is_consecutive)
            };
            let numbers = (task != Task::Regression).then(|| distinct_numbers(array)).flatten();
            match numbers.filter(|numbers| task == Task::Classification || looks_like_classes(numbers)) {
                Some(numbers) => numbers.iter().map(f64::to_string).collect(),
                None if task == Task::Classification => {
                    return Err(format!(
                        "classification needs one label a row, or one-hot rows, in at most {MAX_CLASSES} classes"
                    ));
                }
                None => {
                    return Standard::of(&Features::Array(array.clone()), rows)
                        .map(Target::Targets)
                        .map_err(|failure| failure.to_string());
                }
            }
        }
    };
    match classes.len() {
        1 => Err(format!(
            "every label is `{}`, so there is nothing to learn; is it the right column?",
            classes[0]
        )),
        count if count > MAX_CLASSES => {
            Err(format!("{count} classes exceed the limit of {MAX_CLASSES}; is it the right column?"))
        }
        _ => Ok(Target::Classes(classes)),
    }
}
