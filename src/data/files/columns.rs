//! Which column of a text table is what.

use std::collections::HashMap;

use super::Hints;
use super::dialect::Dialect;
use super::input::Input;
use super::names::is_label_name;
use crate::error::Result;

/// Whether a file is expected to hold the labels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Labels {
    Required,
    IfPresent,
    Elsewhere,
}

pub(super) struct Sheet<'a> {
    pub input: &'a Input,
    pub dialect: Dialect,
    /// The columns by their header in lower case. Several may share one.
    by_name: HashMap<String, Vec<usize>>,
}

impl<'a> Sheet<'a> {
    pub fn open(input: &'a Input, hints: &Hints) -> Result<Self> {
        let dialect = Dialect::of(input, hints.label_column.as_deref())?;
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for (column, name) in dialect.header.iter().flatten().enumerate() {
            by_name.entry(name.to_lowercase()).or_default().push(column);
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
        let found = self.by_name.get(&name.trim().to_lowercase()).map_or(&[][..], Vec::as_slice);
        let exact: Vec<_> = found.iter().copied().filter(|&column| self.name(column) == Some(name)).collect();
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

    /// All but the margins of a spreadsheet, and the row numbers that pandas and R write first.
    pub fn columns(&self) -> impl Iterator<Item = usize> {
        (0..self.dialect.width).filter(|&column| match self.name(column) {
            Some("" | "Unnamed: 0") if column == 0 => false,
            None | Some("") => !self.dialect.is_blank[column],
            Some(_) => true,
        })
    }

    pub fn label_column(&self, hints: &Hints, candidates: &[usize], labels: Labels) -> Result<Option<usize>> {
        if let Some(selector) = &hints.label_column {
            let found = self.select(selector)?;
            if found.is_none() && labels == Labels::Required {
                return Err(self
                    .input
                    .error(format_args!("there is no label column `{selector}`; {}", self.listing())));
            }
            return Ok(found);
        }
        let those = |holds: &dyn Fn(usize) -> bool| {
            Vec::from_iter(candidates.iter().copied().filter(|&column| holds(column)))
        };
        let textual = those(&|column| !self.dialect.is_numeric[column]);
        let mut named = those(&|column| self.name(column).is_some_and(is_label_name));
        if named.len() > 1 || textual.len() == 1 {
            // Beside a better candidate, `y` is more likely a coordinate than the label.
            named.retain(|&column| !matches!(self.name(column), Some("y" | "Y")));
        }
        match (named.as_slice(), textual.as_slice(), candidates) {
            (&[column], ..) | ([], &[column], _) | ([], _, &[column]) => Ok(Some(column)),
            _ if labels == Labels::IfPresent => Ok(None),
            _ => Err(self.input.error(format_args!(
                "say which column holds the labels with --label-column; {}",
                self.listing()
            ))),
        }
    }

    /// The features' columns in the order that the model needs, and the label's.
    pub fn choose(&self, hints: &Hints, labels: Labels) -> Result<(Vec<usize>, Option<usize>)> {
        let mut features: Vec<_> = self.columns().collect();
        // With nothing to match by name, as many columns as the model has inputs are all features.
        if hints.width == Some(features.len())
            && (hints.columns.is_none() || self.dialect.header.is_none())
            && labels != Labels::Required
        {
            return Ok((features, None));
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
        let label =
            if labels == Labels::Elsewhere { None } else { self.label_column(hints, &features, labels)? };
        features.retain(|&column| Some(column) != label);
        let names = || features.iter().filter_map(|&column| self.name(column));
        if let Some(wanted) =
            hints.columns.as_ref().filter(|wanted| self.dialect.header.is_some() && !names().eq(*wanted))
        {
            let missing = |name| {
                self.input
                    .error(format_args!("the training data's column `{name}` is missing; {}", self.listing()))
            };
            features = wanted
                .iter()
                .map(|name| self.named(name)?.ok_or_else(|| missing(name)))
                .collect::<Result<_>>()?;
        }
        // A label that is named by a number, and absent, was taken for the feature in that place.
        let label = label.filter(|column| !features.contains(column));
        Ok((features, label))
    }
}
