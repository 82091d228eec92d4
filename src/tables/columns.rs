//! Which column of a text table is what.

use std::collections::HashMap;

use super::Hints;
use super::contents::{Reading, Readings};
use super::dialect::Dialect;
use super::guess::{Candidate, Guess, guess_label};
use super::input::Input;
use super::spelling::{composed, folded};
use crate::error::Result;

/// Whether a file is expected to hold the labels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LabelPresence {
    Required,
    IfPresent,
    Elsewhere,
    /// The file holds labels and no features.
    Alone,
}

pub(super) struct TextTable<'a> {
    pub input: &'a Input,
    pub dialect: Dialect,
    /// The columns by their folded header. Several may share one.
    by_name: HashMap<String, Vec<usize>>,
}

impl<'a> TextTable<'a> {
    pub fn open(input: &'a Input, hints: &Hints, labels: LabelPresence) -> Result<Self> {
        let dialect = Dialect::of(input, hints, labels)?;
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for (column, name) in dialect.header.iter().flatten().enumerate() {
            by_name.entry(folded(name)).or_default().push(column);
        }
        Ok(Self { input, dialect, by_name })
    }

    pub fn name(&self, column: usize) -> Option<&str> {
        self.dialect.header.as_ref().map(|header| header[column].as_str())
    }

    pub fn describe(&self, column: usize) -> String {
        self.name(column)
            .filter(|name| !name.is_empty())
            .map_or(format!("column {}", column + 1), |name| format!("column `{name}`"))
    }

    fn listing(&self) -> String {
        match self.dialect.header.as_deref() {
            Some([first @ .., last]) if first.len() > 12 => {
                format!("the columns are {}, ..., {last}", first[..10].join(", "))
            }
            Some(header) => format!("the columns are {}", header.join(", ")),
            None => format!(
                "there is no header, so the columns are `first`, `last`, or 1 to {}",
                self.dialect.width
            ),
        }
    }

    /// The column with this header, preferring the same letter case.
    fn named(&self, name: &str) -> Result<Option<usize>> {
        let found = self.by_name.get(&folded(name.trim())).map_or(&[][..], Vec::as_slice);
        let is_exact = |column: &usize| self.name(*column).map(composed) == Some(composed(name));
        let exact: Vec<_> = found.iter().copied().filter(is_exact).collect();
        match if exact.is_empty() { found } else { &exact } {
            [] => Ok(None),
            &[column] => Ok(Some(column)),
            _ => Err(self.input.error(format_args!("several columns are named `{name}`; rename them"))),
        }
    }

    /// The column with this header or, failing that, this place.
    fn select(&self, selector: &str) -> Result<Option<usize>> {
        let width = self.dialect.width;
        Ok(self.named(selector)?.or(match selector {
            "first" => self.columns().next(),
            "last" => Some(width - 1),
            _ => selector
                .parse::<usize>()
                .ok()
                .filter(|place| (1..=width).contains(place))
                .map(|place| place - 1),
        }))
    }

    /// The table's columns, without the margins of a spreadsheet and the row numbers that pandas and R write
    /// first.
    pub fn columns(&self) -> impl Iterator<Item = usize> {
        (0..self.dialect.width).filter(|&column| match self.name(column) {
            Some("" | "Unnamed: 0") if column == 0 => false,
            None | Some("") => !self.dialect.is_blank[column],
            Some(_) => true,
        })
    }

    /// Finds the label's column among `candidates`. The result has the column's index in the table.
    pub fn label_column(
        &self,
        hints: &Hints,
        candidates: &[usize],
        labels: LabelPresence,
    ) -> Result<Option<Guess>> {
        if let Some(selector) = &hints.label_column {
            let found = self.select(selector)?;
            if found.is_none() && labels == LabelPresence::Required {
                return Err(self
                    .input
                    .error(format_args!("there is no label column `{selector}`; {}", self.listing())));
            }
            return Ok(found.map(Guess::Named));
        }
        let candidate = |&column: &usize| Candidate {
            name: self.name(column).unwrap_or_default(),
            is_text: !self.dialect.is_numeric[column] && !self.dialect.is_blank[column],
            is_list: false,
        };
        match guess_label(&Vec::from_iter(candidates.iter().map(candidate))) {
            Some(Guess::Named(place)) => Ok(Some(Guess::Named(candidates[place]))),
            Some(Guess::OnlyText(place)) => Ok(Some(Guess::OnlyText(candidates[place]))),
            None if candidates.len() == 1 => Ok(Some(Guess::Named(candidates[0]))),
            None if labels == LabelPresence::IfPresent => Ok(None),
            None => Err(self.input.error(format_args!(
                "it is not clear which column holds the labels, so name it with --label-column; {}",
                self.listing()
            ))),
        }
    }

    /// How the features are read, as far as the training data or the user says.
    pub fn readings(&self, hints: &Hints, features: &[Option<usize>]) -> Result<Readings> {
        let mut readings = hints.readings.clone();
        for selector in hints.category_columns.iter().filter(|_| hints.width.is_none()) {
            let column = self.select(selector)?;
            let Some(place) = features.iter().position(|feature| *feature == column) else {
                let problem = format_args!("--category-columns names `{selector}`, which is no feature");
                return Err(self.input.error(format_args!("{problem}; {}", self.listing())));
            };
            readings.insert(place, Reading::Text);
        }
        Ok(readings)
    }

    /// The features' columns in the order that the model needs, and the label's. A feature that the model
    /// does without may have no column.
    pub fn choose(
        &self,
        hints: &Hints,
        labels: LabelPresence,
    ) -> Result<(Vec<Option<usize>>, Option<Guess>)> {
        let mut features: Vec<_> = self.columns().collect();
        // Whether an unnamed column is empty in the first rows says nothing about the training data's.
        if let Some(width) =
            hints.width.filter(|&width| self.dialect.header.is_none() && features.len() < width)
        {
            features = (0..self.dialect.width.min(width + 1 + hints.ignore_columns.len())).collect();
        }
        // With nothing to match by name, as many columns as the model has inputs are all features.
        if hints.width == Some(features.len())
            && (hints.columns.is_none() || self.dialect.header.is_none())
            && labels != LabelPresence::Required
        {
            return Ok((features.into_iter().map(Some).collect(), None));
        }
        for selector in &hints.ignore_columns {
            match self.select(selector)? {
                Some(ignored) => features.retain(|&column| column != ignored),
                None if hints.width.is_some() => {}
                None => {
                    return Err(self.input.error(format_args!(
                        "there is no column `{selector}` to ignore; {}",
                        self.listing()
                    )));
                }
            }
        }
        let label = if labels == LabelPresence::Elsewhere {
            None
        } else {
            self.label_column(hints, &features, labels)?
        };
        features.retain(|&column| Some(column) != label.map(Guess::place));
        let names = features.iter().filter_map(|&column| self.name(column));
        let features = match &hints.columns {
            Some(wanted) if self.dialect.header.is_some() && !names.eq(wanted) => {
                self.matching(wanted, hints)?
            }
            _ => features.into_iter().map(Some).collect(),
        };
        // A label that is named by a number, and absent, was taken for the feature in that place.
        let label = label.filter(|label| !features.contains(&Some(label.place())));
        Ok((features, label))
    }

    fn matching(&self, wanted: &[String], hints: &Hints) -> Result<Vec<Option<usize>>> {
        let find = |(place, name): (usize, &String)| match self.named(name)? {
            None if hints.readings.get(&place) != Some(&Reading::Skipped) => Err(self
                .input
                .error(format_args!("the training data's column `{name}` is missing; {}", self.listing()))),
            found => Ok(found),
        };
        wanted.iter().enumerate().map(find).collect()
    }
}
