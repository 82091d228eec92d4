//! Features and labels as they were read, before any scaling.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::Media;
use super::array::{Array, Header};
use super::cells::{Notation, is_missing, number, shown};
use super::contents::Contents;
use super::features::Features;
use super::input::{MemoryClaim, bytes_of};
use super::validate::BadCells;
use crate::error::{Error, Result};
use crate::formats::NumberType;
use crate::loader::source::Reader;

/// An array of numbers, one name a row, or the last token of each window, which is read with the window.
pub(super) enum Values {
    Numbers(Array),
    Names { names: Vec<String>, codes: Vec<u32> },
    LastTokens { rows: usize, vocabulary: usize },
}

impl Values {
    pub fn rows(&self) -> usize {
        match self {
            Self::Numbers(array) => array.rows(),
            Self::Names { codes, .. } => codes.len(),
            Self::LastTokens { rows, .. } => *rows,
        }
    }
}

/// Collects labels that were written as text.
#[derive(Default)]
pub(super) struct TextLabels {
    /// Each name's code, and the place where it first stands.
    seen: HashMap<String, (u32, u64)>,
    codes: Vec<u32>,
    claim: MemoryClaim,
}

/// What is wrong with a label, if anything is.
fn problem_with(name: &str, is_numeric: bool) -> Option<String> {
    if name.is_empty() {
        return Some("the label is missing".to_owned());
    }
    let is_bad = is_numeric && number(name).is_none();
    is_bad.then(|| format!("the label is `{}`, where the others are numbers", shown(name)))
}

impl TextLabels {
    /// What a different name takes besides its bytes.
    const OVERHEAD: usize = 96;

    /// Adds the label of the row at `place`. Fails if memory is running out.
    pub fn push(&mut self, name: &str, place: u64) -> Result<(), String> {
        let next = self.seen.len() as u32;
        let code = self.seen.get(name).map_or(next, |&(code, _)| code);
        let bytes = size_of::<f64>() + if code == next { name.len() + Self::OVERHEAD } else { 0 };
        self.claim.add(bytes, "the labels", "is it the right column?").map_err(|cause| cause.to_string())?;
        if code == next {
            self.seen.insert(name.to_owned(), (code, place));
        }
        self.codes.push(code);
        Ok(())
    }

    fn is_numeric(&self) -> bool {
        let numeric = self.seen.keys().filter(|name| number(name).is_some()).count();
        let missing = self.seen.keys().filter(|name| is_missing(name)).count();
        // "NA" may be a class among names, and "x" among digits, but neither among measurements.
        numeric > 0 && numeric + missing == self.seen.len()
            || numeric > 20 && numeric * 10 > self.seen.len() * 9
    }

    /// Returns each row with a bad label and what is wrong, and gives it a good one as a stand-in. With no
    /// good one, the rows are taken to be unlabelled on purpose.
    pub fn replace_bad(&mut self) -> Vec<(usize, String)> {
        let (is_numeric, mut names) = (self.is_numeric(), Vec::from_iter(&self.seen));
        names.sort_unstable_by_key(|(_, (code, _))| *code);
        let problems: Vec<_> = names.iter().map(|(name, _)| problem_with(name, is_numeric)).collect();
        if problems.iter().all(Option::is_some) {
            return Vec::new();
        }
        let (mut seen, mut codes, mut bad) = (HashMap::new(), vec![0; names.len()], Vec::new());
        for (name, &(code, place)) in names {
            if problems[code as usize].is_none() {
                codes[code as usize] = seen.len() as u32;
                seen.insert(name.clone(), (codes[code as usize], place));
            }
        }
        for (row, code) in self.codes.iter_mut().enumerate() {
            if let Some(problem) = &problems[*code as usize] {
                bad.push((row, problem.clone()));
            }
            *code = codes[*code as usize];
        }
        self.seen = seen;
        bad
    }

    /// Numbers, if all are written as numbers. `unit` is what a place is called, and `notation`
    /// is what the file's other cells showed.
    pub fn finish(self, unit: &str, notation: Option<Notation>) -> Result<Values, String> {
        let is_numeric = self.is_numeric();
        let mut names: Vec<_> =
            self.seen.into_iter().map(|(name, (code, place))| (code, name, place)).collect();
        names.sort_unstable();
        let (mut notation, mut values) = (notation.unwrap_or_default(), Vec::new());
        notation.refused = None;
        for (_, name, place) in &names {
            if let Some(problem) = problem_with(name, is_numeric) {
                return Err(format!("{unit} {place}: {problem}"));
            }
            values.extend(notation.parse(name, *place));
        }
        if !is_numeric {
            return Ok(Values::Names {
                names: names.into_iter().map(|(_, name, _)| name).collect(),
                codes: self.codes,
            });
        }
        notation.check()?;
        let values: Vec<f64> = self.codes.iter().map(|&code| values[code as usize]).collect();
        Ok(Values::Numbers(Array::new(Header::native(NumberType::F64, vec![values.len()]), bytes_of(values))))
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
    /// What the features' values stand for, if they came from a text table or from Parquet.
    pub(super) contents: Option<Arc<Contents>>,
    /// A text table's bad cells, if they were to be listed.
    pub(super) bad_cells: BadCells,
    pub(super) labels: Option<Values>,
    /// Whether the labels' names are the classes in their order, whether or not each occurs.
    pub(super) has_fixed_classes: bool,
    /// The rows whose label could not be read, and why.
    pub(super) unlabelled: BTreeMap<usize, String>,
    /// The rows whose features could not be read, and why.
    pub(super) unreadable: BTreeMap<usize, String>,
    /// The reader that names its rows, if it came from one.
    pub(super) origin: Option<Reader>,
    /// The digest of the files, if the features are read from them as they are needed.
    pub(super) content_digest: Option<u64>,
    /// How the table's images or tokens are read.
    pub media: Media,
    pub(super) ids: Option<Ids>,
    /// The features' names, if they came from a file with a header.
    pub(super) columns: Option<Vec<String>>,
    /// The features' columns from 1, if they came from a text table.
    pub(super) column_numbers: Vec<usize>,
    /// What selects the label's column in a text table.
    pub(super) label_column: Option<String>,
    /// Whether nothing speaks for the label's column but that it is the only one of text.
    pub is_label_a_guess: bool,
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
            contents: None,
            bad_cells: BadCells::default(),
            unreadable: BTreeMap::new(),
            labels: None,
            has_fixed_classes: false,
            unlabelled: BTreeMap::new(),
            media: Media::default(),
            ids: None,
            columns: None,
            column_numbers: Vec::new(),
            label_column: None,
            is_label_a_guess: false,
        }
    }

    /// Gives the table these labels. `origin` names them in a message.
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

    /// The name of the column that gives the value at `place` of a row, or else its number from 1.
    pub(super) fn name_at(&self, place: usize) -> String {
        let column = self.contents.as_ref().map_or(place, |contents| contents.column_at(place));
        let name = self.columns.as_ref().and_then(|names| names.get(column));
        name.map_or_else(
            || self.column_numbers.get(column).unwrap_or(&(column + 1)).to_string(),
            String::clone,
        )
    }

    /// Where a person finds a row.
    pub fn describe(&self, row: usize) -> String {
        let plain = || format!("row {row} of {}", self.source.display());
        self.origin.as_ref().map_or_else(plain, |reader| reader.describe(row))
    }

    /// Whether the table's features are images.
    pub fn has_images(&self) -> bool {
        matches!(self.features, Features::Image { .. })
    }

    /// Whether some of the table's features are text.
    pub fn has_text(&self) -> bool {
        self.contents.as_ref().is_some_and(|contents| !contents.dictionaries.is_empty())
    }

    /// Whether the table has labels.
    pub fn has_labels(&self) -> bool {
        self.labels.is_some()
    }

    /// Adds the table to a hash. Checkpoints store the result, so what is hashed must never change.
    pub(super) fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        self.features.hash_into(hasher)?;
        if let Some(contents) = &self.contents {
            contents.hash_into(hasher);
        }
        match &self.labels {
            Some(Values::Numbers(array)) => array.hash_into(hasher),
            Some(Values::Names { names, codes }) => {
                hasher.update(names.join("\0").as_bytes());
                hasher.update(bytemuck::cast_slice(codes));
            }
            Some(Values::LastTokens { vocabulary, .. }) => hasher.update(&(*vocabulary as u64).to_le_bytes()),
            None => {}
        }
        Ok(())
    }
}
