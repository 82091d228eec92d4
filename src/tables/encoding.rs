//! How a table's values become a model's inputs and targets. It is worked out from the training
//! data and stored with the model, so a change to these types needs a migration.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::array::Array;
use super::cells::is_missing;
use super::contents::{Contents, Readings};
use super::features::{Features, token_names};
use super::naming::is_label_name;
use super::rules::{self, Rule};
use super::spelling::{class_names, composed};
use super::table::Values;
use super::{ClassCase, Hints, Media, Table};
use crate::error::{ReadError, Result};

pub(super) const MAX_CLASSES: usize = 100_000;
/// The most different whole numbers that are always taken for classes. More are, too, if they number the
/// classes consecutively from 0 or 1.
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
        Ok(Self::with_gaps(array, rows)?.0)
    }

    /// The means and standard deviations of the values that are there, and the number of gaps in each column.
    pub(super) fn with_gaps(array: &Features, rows: &[usize]) -> Result<(Self, Vec<usize>), ReadError> {
        let (mut mean, mut squares) = (vec![0.0; array.width()], vec![0.0; array.width()]);
        let (mut values, mut gaps) = (mean.clone(), vec![0; array.width()]);
        // Welford's method, which a large offset does not disturb.
        for (count, &row) in (1..).zip(rows) {
            array.read(row, &mut values)?;
            let usual_share = 1.0 / count as f64;
            for (((mean, squares), gaps), value) in
                mean.iter_mut().zip(&mut squares).zip(&mut gaps).zip(&values)
            {
                if value.is_nan() {
                    *gaps += 1;
                    continue;
                }
                let share = if *gaps == 0 { usual_share } else { 1.0 / (count - *gaps) as f64 };
                let step = value - *mean;
                *mean += step * share;
                *squares += step * (value - *mean);
            }
        }
        let std = squares.iter().zip(&gaps).map(|(squares, gaps)| {
            if *squares > 0.0 { (squares / (rows.len() - gaps) as f64).sqrt() } else { 1.0 }
        });
        Ok((Self { mean, std: std.collect() }, gaps))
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
    /// No scaling, as for one-hot tokens and for images whose transform has normalised them.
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

    /// Scales a row of plain numbers, with 0 for a gap. Each scaling has its own loop, to be vectorised.
    fn apply_to_all(&self, values: &[f64], out: &mut [f32]) {
        let or_gap = |value: f64, scaled: f32| if value.is_nan() { 0.0 } else { scaled };
        let cells = out.iter_mut().zip(values.iter().copied());
        match self {
            Self::DivideBy255 => cells.for_each(|(out, value)| *out = or_gap(value, value as f32 / 255.0)),
            Self::Standardize(Standard { mean, std }) => {
                for ((out, value), (mean, std)) in cells.zip(mean.iter().zip(std)) {
                    *out = or_gap(value, ((value - mean) / std) as f32);
                }
            }
            Self::None => cells.for_each(|(out, value)| *out = or_gap(value, value as f32)),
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
    /// The rules for the columns of a text table or of Parquet, in order. A model of format 1 has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rules: Option<Vec<Rule>>,
    #[serde(default, skip_serializing_if = "Media::is_empty")]
    pub media: Media,
}

impl Encoding {
    /// Takes the rules and the scaling from `rows` of `table`, and the classes from all of it.
    pub fn fit(table: &Table, rows: &[usize], task: Task, hints: &Hints) -> Result<Self> {
        let is_whole =
            |row: &usize| !table.unlabelled.contains_key(row) && !table.unreadable.contains_key(row);
        let rows = &Vec::from_iter(rows.iter().copied().filter(is_whole));
        let target =
            fit_target(table, rows, task, hints.class_case).map_err(|problem| table.error(problem))?;
        let (rules, scaling) = match (&table.features, &table.contents) {
            (features, contents) if features.is_bytes() => {
                (contents.as_ref().map(|_| Vec::new()), Scaling::DivideBy255)
            }
            (Features::Image { .. } | Features::Tokens { .. }, _) => (None, Scaling::None),
            (_, Some(contents)) => {
                let (rules, standard) = rules::fit(table, contents, rows)?;
                (Some(rules), Scaling::Standardize(standard))
            }
            (features, None) => {
                (None, Scaling::Standardize(Standard::of(features, rows).map_err(ReadError::into_error)?))
            }
        };
        Ok(Self {
            inputs: if let Scaling::Standardize(standard) = &scaling {
                standard.mean.len()
            } else {
                table.width()
            },
            scaling,
            target,
            rules,
            media: table.media.clone(),
            columns: table.columns.clone(),
            label_column: table.label_column.clone(),
            ignore_columns: hints.ignore_columns.clone(),
        })
    }

    /// `hints`, for reading the training data as it was read when this encoding was fitted.
    pub fn as_before(&self, hints: Hints) -> Hints {
        let label_column = hints.label_column.or(self.label_column.clone());
        let is_format_1 = self.rules.is_none();
        let resumed_columns = self.columns.clone().filter(|_| is_format_1);
        Hints { label_column, is_resumed: true, is_format_1, resumed_columns, ..hints }
    }

    /// Whether a run that stored this encoding can go on with it, given this training data and these settings.
    pub fn suits(&self, table: &Table, task: Task, hints: &Hints) -> bool {
        let fits_labels = match (&self.target, &table.labels) {
            (Target::Classes(classes), Some(labels)) => {
                task != Task::Regression && table.classify(labels, classes).is_ok()
            }
            (Target::Targets(_), Some(Values::Numbers(_))) => task != Task::Classification,
            _ => false,
        };
        let readings = self.readings();
        let mut texts = table.contents.iter().flat_map(|contents| contents.dictionaries.keys());
        fits_labels
            && texts.all(|place| readings.contains_key(place))
            && (table.width(), &table.columns, &table.media) == (self.features(), &self.columns, &self.media)
            && (&table.label_column, &hints.ignore_columns) == (&self.label_column, &self.ignore_columns)
    }

    /// The rules for the columns that are more than numbers.
    pub fn rules(&self) -> &[Rule] {
        self.rules.as_deref().unwrap_or_default()
    }

    /// How the columns are read that are not read as numbers.
    pub(super) fn readings(&self) -> Readings {
        self.rules().iter().filter_map(|rule| Some((rule.place, rule.reading()?))).collect()
    }

    /// The values in a row of a table, before the rules make inputs of them.
    pub(super) fn features(&self) -> usize {
        self.inputs + self.rules().len() - self.rules().iter().map(Rule::inputs).sum::<usize>()
    }

    /// Fails if rows with these contents have gaps, and there is no mean to fill them with.
    pub(super) fn check_gaps(&self, contents: &Contents) -> Result<(), String> {
        if contents.has_gaps && !matches!(self.scaling, Scaling::Standardize(_)) {
            return Err(
                "a value is missing, and a model of bytes, images or tokens has no rule for that".to_owned()
            );
        }
        Ok(())
    }

    /// Fills `out` with the model's inputs for a row's `values`.
    pub(super) fn encode(&self, contents: &Contents, values: &[f64], out: &mut [f32]) {
        match self.rules() {
            [] => self.scaling.apply_to_all(values, out),
            rules => rules::apply(rules, &self.scaling, contents, values, out),
        }
    }

    /// What is probably a mistake in the training data, though it may be meant.
    pub fn warnings(&self, table: &Table) -> Vec<String> {
        let is_id =
            |name: &&String| ["id", "index", "row_id"].iter().any(|known| name.eq_ignore_ascii_case(known));
        let has_rule = |name: &String| self.rules().iter().any(|rule| rule.column == *name);
        let ids = table.columns.iter().flatten().filter(is_id).filter(|name| !has_rule(name));
        let mut warnings: Vec<_> = ids
            .map(|name| format!("column `{name}` is used as a feature; --ignore-columns leaves it out"))
            .collect();
        if let (Some(Values::Names { names, codes }), Target::Classes(classes)) =
            (&table.labels, &self.target)
            && !table.has_fixed_classes
        {
            let known: HashSet<_> = classes.iter().map(|class| composed(class)).collect();
            let typos = names.iter().zip(counts(names, codes)).filter_map(|(name, count)| {
                let warning = match known.contains(&composed(name)) {
                    false => "is joined with a class that differs only in letter case",
                    true if is_missing(name) => "may mean a missing value, but is taken as a class",
                    true if count == 1 && classes.contains(name) && codes.len() >= 10 * classes.len() => {
                        "occurs only once; is it a typo?"
                    }
                    true => return None,
                };
                Some(format!("the label {name:?} {warning}"))
            });
            warnings.extend(typos.take(5));
        }
        warnings
    }

    /// Whether `table` seems to have been divided by 255 once before.
    pub fn finds_prescaled(&self, table: &Table) -> bool {
        let first_rows = Vec::from_iter(0..table.rows().min(100));
        matches!(self.scaling, Scaling::DivideBy255)
            && table.features.has_floats()
            && Standard::of(&table.features, &first_rows)
                .is_ok_and(|found| found.mean.iter().all(|mean| *mean <= 1.0))
    }

    /// The hints for reading more data like the training data.
    pub fn hints(&self) -> Hints {
        let mut hints = Hints::new(self.label_column.clone(), self.ignore_columns.clone());
        hints.has_no_rules = self.rules.is_none();
        let (columns, media) = (self.columns.clone(), self.media.clone());
        let left_out =
            self.rules().iter().filter(|rule| rule.inputs() == 0).map(|rule| rule.column.clone()).collect();
        Hints { columns, media, readings: self.readings(), left_out, width: Some(self.features()), ..hints }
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

    /// Whether the parts of a stored encoding fit together.
    pub fn is_consistent(&self) -> bool {
        let rules = self.rules();
        let are_rules_sound = rules.iter().map(Rule::inputs).sum::<usize>() <= self.inputs
            && rules.is_sorted_by(|earlier, later| earlier.place < later.place)
            && rules.last().is_none_or(|last| last.place < self.features() && self.media.window.is_none());
        are_rules_sound
            && !matches!(&self.scaling, Scaling::Standardize(standard) if !standard.has_width(self.inputs))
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
    for &code in codes {
        counts[code as usize] += 1;
    }
    counts
}

/// Works out what the model predicts from the labels of `rows`. A failure does not name the table.
pub(super) fn fit_target(
    table: &Table,
    rows: &[usize],
    task: Task,
    case: Option<ClassCase>,
) -> Result<Target, String> {
    let classes = match table.labels.as_ref().ok_or("there are no labels")? {
        Values::Names { names, .. } if task == Task::Regression => {
            return Err(format!("regression needs numbers, but there are labels such as `{}`", names[0]));
        }
        Values::LastTokens { .. } if task == Task::Regression => {
            return Err("regression needs numbers, but the labels are tokens".to_owned());
        }
        Values::LastTokens { vocabulary, .. } => token_names(*vocabulary),
        Values::Names { names, .. } if table.has_fixed_classes => names.clone(),
        Values::Names { names, codes }
            if names.len() == codes.len()
                && names.len() > FEW_CLASSES
                && table.label_column.as_deref().is_some_and(|name| !is_label_name(name)) =>
        {
            let problem =
                format!("every label is different, such as `{}`, so there is nothing to learn", names[0]);
            return Err(format!("{problem}; name the right column with --label-column"));
        }
        Values::Names { names, codes }
            if table.is_label_a_guess && names.len() > FEW_CLASSES && names.len() * 3 > codes.len() =>
        {
            let problem = format!("the only column of text has mostly rare texts, such as `{}`", names[0]);
            return Err(format!("{problem}; say which column holds the labels with --label-column"));
        }
        Values::Names { names, codes } => {
            class_names(names.iter().map(String::as_str).zip(counts(names, codes)), case)?
        }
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
