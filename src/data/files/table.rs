//! Features and labels as they were read, before any scaling.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::Media;
use super::array::{Array, Header, Number};
use super::cells::{Notation, is_missing, number};
use super::features::Features;
use super::input::Bytes;
use crate::data::source::Reader;
use crate::error::{Error, Result};

/// An array of numbers, or one name a row.
pub(super) enum Values {
    Numbers(Array),
    Names { names: Vec<String>, codes: Vec<u32> },
}

impl Values {
    pub fn rows(&self) -> usize {
        match self {
            Self::Numbers(array) => array.rows(),
            Self::Names { codes, .. } => codes.len(),
        }
    }
}

/// Collects labels that were written as text.
#[derive(Default)]
pub(super) struct Names {
    /// Each name's code, and the place where it first stands.
    seen: HashMap<String, (u32, u64)>,
    codes: Vec<u32>,
}

impl Names {
    pub fn push(&mut self, name: &str, place: u64) {
        let next = self.seen.len() as u32;
        let code = self.seen.get(name).map_or(next, |&(code, _)| code);
        if code == next {
            self.seen.insert(name.to_owned(), (code, place));
        }
        self.codes.push(code);
    }

    /// Numbers, if all are written as numbers. `unit` is what a place is called, and `notation`
    /// is what the file's other cells showed.
    pub fn finish(self, unit: &str, notation: Option<Notation>) -> Result<Values, String> {
        let mut names: Vec<_> =
            self.seen.into_iter().map(|(name, (code, place))| (code, name, place)).collect();
        names.sort_unstable();
        let numeric = names.iter().filter(|(_, name, _)| number(name).is_some()).count();
        let missing = names.iter().filter(|(_, name, _)| is_missing(name)).count();
        // "NA" may be a class among names, and "x" among digits, but neither among measurements.
        let is_numeric =
            numeric > 0 && numeric + missing == names.len() || numeric > 20 && numeric * 10 > names.len() * 9;
        let mut notation = notation.unwrap_or_default();
        let mut values = Vec::new();
        for (_, name, place) in &names {
            match notation.parse(name, *place) {
                _ if name.is_empty() => return Err(format!("{unit} {place}: the label is missing")),
                None if is_numeric => {
                    return Err(format!(
                        "{unit} {place}: the label is `{name}`, where the others are numbers"
                    ));
                }
                value => values.extend(value),
            }
        }
        if !is_numeric {
            return Ok(Values::Names {
                names: names.into_iter().map(|(_, name, _)| name).collect(),
                codes: self.codes,
            });
        }
        notation.check()?;
        let values: Vec<f64> = self.codes.iter().map(|&code| values[code as usize]).collect();
        Ok(Values::Numbers(Array::new(
            Header::native(Number::Float(8), vec![values.len()]),
            Bytes::of(values),
        )))
    }
}

/// A text table's first column, by which two files can be seen to list the same rows.
pub(super) struct Ids {
    pub name: String,
    pub hash: u64,
}

/// Rows of features, with or without labels.
pub struct Table {
    /// Where the features came from, for messages.
    pub source: PathBuf,
    pub(super) features: Features,
    pub(super) labels: Option<Values>,
    /// The labels' names are the classes in their order, whether or not each occurs.
    pub(super) has_fixed_classes: bool,
    /// The rows whose label could not be read, and why.
    pub(super) unlabelled: BTreeMap<usize, String>,
    /// Likewise their features.
    pub(super) unreadable: BTreeMap<usize, String>,
    /// The reader that names its rows, if it came from one.
    pub(super) origin: Option<Reader>,
    /// That of the files, if the features are read from them as they are needed.
    pub(super) content_digest: Option<u64>,
    /// How its images or tokens are read.
    pub media: Media,
    pub(super) ids: Option<Ids>,
    /// The features' names, if they came from a file with a header.
    pub(super) columns: Option<Vec<String>>,
    /// What selects the label column in such a file.
    pub(super) label_column: Option<String>,
}

impl Table {
    pub(super) fn new(source: &Path, features: Values) -> Result<Self> {
        let Values::Numbers(features) = features else {
            return Err(Error::in_file(source, "it holds names, where features must be numbers"));
        };
        Ok(Self::of(source, Features::Array(features)))
    }

    pub(super) fn of(source: &Path, features: Features) -> Self {
        Self {
            source: source.to_owned(),
            origin: features.reader().cloned(),
            content_digest: features.reader().map(|reader| reader.store().content_digest()),
            features,
            unreadable: BTreeMap::new(),
            labels: None,
            has_fixed_classes: false,
            unlabelled: BTreeMap::new(),
            media: Media::default(),
            ids: None,
            columns: None,
            label_column: None,
        }
    }

    /// `origin` names the labels in a message.
    pub(super) fn with_labels(self, labels: Values, origin: impl std::fmt::Display) -> Result<Self> {
        if labels.rows() != self.rows() {
            let (rows, count) = (self.rows(), labels.rows());
            return Err(
                self.error(format_args!("there are {rows} rows of features, but {count} labels in {origin}"))
            );
        }
        Ok(Self { labels: Some(labels), has_fixed_classes: false, unlabelled: BTreeMap::new(), ..self })
    }

    pub(super) fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::in_file(&self.source, problem)
    }

    /// The number of samples.
    pub fn rows(&self) -> usize {
        self.features.rows()
    }

    /// The number of features.
    pub fn width(&self) -> usize {
        self.features.width()
    }

    /// Where a person finds a row.
    pub fn describe(&self, row: usize) -> String {
        let plain = || format!("row {row} of {}", self.source.display());
        self.origin.as_ref().map_or_else(plain, |reader| reader.describe(row))
    }

    /// Whether its features are images.
    pub fn has_images(&self) -> bool {
        matches!(self.features, Features::Image { .. })
    }

    /// Whether it has labels.
    pub fn has_labels(&self) -> bool {
        self.labels.is_some()
    }

    /// Checkpoints store the result, so what is hashed must never change.
    pub(super) fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        self.features.hash_into(hasher)?;
        match &self.labels {
            Some(Values::Numbers(array)) => array.hash_into(hasher),
            Some(Values::Names { names, codes }) => {
                hasher.update(names.join("\0").as_bytes());
                hasher.update(bytemuck::cast_slice(codes));
            }
            None => {}
        }
        Ok(())
    }
}
