//! Turns the path that a user gave into tables.

use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::columns::LabelPresence;
use super::contents::{Reading, Readings};
use super::folders::{entries, is_folder};
use super::input::{Input, TableFormat};
use super::naming::{self, Pair, is_table_file};
use super::table::{Table, Values};
use super::{ClassCase, Media, Part, delimited, idx, npy, parts};
use crate::error::{Error, Result, warn};
use crate::formats::StoreFormat;
use crate::storage::{Finder, PathKind, Split};

const DIGITS: &[u8] = include_bytes!("digits/digits.csv.gz");
const NAMING: &str = "name them like x_train, y_train, x_test and y_test, or give the files one by one";

/// What is known about the data beforehand.
#[derive(Clone, Default)]
pub struct Hints {
    /// The label's column: a header, `first`, `last`, or a number from 1.
    pub label_column: Option<String>,
    /// The columns that are left out, each given as `label_column` is.
    pub ignore_columns: Vec<String>,
    /// The columns that are categories even if they hold numbers, each given as `label_column` is.
    pub category_columns: Vec<String>,
    pub class_case: Option<ClassCase>,
    pub media: Media,
    /// The names of the training data's features.
    pub(super) columns: Option<Vec<String>>,
    /// The number of the training data's features.
    pub(super) width: Option<usize>,
    /// How the features are read that were not numbers in the training data.
    pub(super) readings: Readings,
    /// The names of the features that the model does without.
    pub(super) left_out: Vec<String>,
    /// Whether a text table's bad cells are listed, where otherwise the first is an error.
    pub(super) lists_bad_cells: bool,
    /// Whether a stored run goes on.
    pub(super) is_resumed: bool,
    /// Whether a run goes on whose model has no rules for columns. Its checkpoints count on the rows that
    /// it had: one with a null in Parquet is a bad sample, and one with a `#` at its start is a comment.
    pub(super) is_format_1: bool,
    /// The features of a resumed run of format 1. A store may show more columns than that run was shown.
    pub(super) resumed_columns: Option<Vec<String>>,
    /// Whether the model has no rules for columns. It takes Parquet's times in their stored unit, and no
    /// empty row for a sample.
    pub(super) has_no_rules: bool,
    /// Whether the labels are in a file of their own.
    pub has_label_file: bool,
}

impl Hints {
    /// What the user said about the training data.
    pub fn new(label_column: Option<String>, ignore_columns: Vec<String>) -> Self {
        Self { label_column, ignore_columns, ..Self::default() }
    }

    /// Whether the features were chosen before, for a model or from the training split.
    pub(super) fn has_known_features(&self) -> bool {
        self.width.is_some() || self.is_resumed
    }

    /// The names of the features that were chosen before, if they have any.
    pub(super) fn known_columns(&self) -> Option<&Vec<String>> {
        self.columns.as_ref().or(self.resumed_columns.as_ref())
    }

    /// The hints for reading more data like `table`.
    pub fn like(&self, table: &Table) -> Self {
        let label_column = table.label_column.clone().or(self.label_column.clone());
        let (columns, media) = (table.columns.clone(), table.media.clone());
        let texts = table.contents.iter().flat_map(|contents| contents.dictionaries.keys());
        let readings = texts.map(|&place| (place, Reading::Text)).collect();
        Self { label_column, columns, media, readings, width: Some(table.width()), ..self.clone() }
    }
}

/// What the data is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// All splits, with labels.
    Training,
    /// All splits, with or without labels.
    Checking,
    /// The test split if there are several, with labels.
    Testing,
    /// The test split if there are several, with or without labels.
    Predicting,
}

/// The table asked for and, for training, any others that came with it.
pub struct Tables {
    pub main: Table,
    pub validation: Option<Table>,
    pub test: Option<Table>,
}

impl Tables {
    /// The tables that are there.
    pub fn all(&self) -> impl Iterator<Item = &Table> {
        self.named().map(|(_, table)| table)
    }

    /// The tables that are there, each with its split.
    pub fn named(&self) -> impl Iterator<Item = (Split, &Table)> {
        let tables = [Some(&self.main), self.validation.as_ref(), self.test.as_ref()];
        Split::ALL.into_iter().zip(tables).filter_map(|(split, table)| Some((split, table?)))
    }
}

/// Reads a file or a folder, or with no path the built-in digits. `labels` is a separate file.
pub fn open(path: Option<&Path>, labels: Option<&Path>, hints: &Hints, purpose: Purpose) -> Result<Tables> {
    let alone = |main| Tables { main, validation: None, test: None };
    let (lists_bad_cells, has_label_file) = (purpose == Purpose::Checking, labels.is_some());
    let hints = &Hints { lists_bad_cells, has_label_file, ..hints.clone() };
    let Some(path) = path else {
        let digits = Input { path: "the built-in digits".into(), bytes: Bytes::from_owner(DIGITS) };
        return read_file(&digits, labels, &Hints::new(Some("last".into()), Vec::new()), purpose).map(alone);
    };
    let parts = parts(path, hints, purpose)?;
    let tables = if !parts.is_empty() {
        read_parts(&parts, labels.is_some(), hints, purpose)?
    } else if is_folder(path)? {
        let (folder, files) = list_folder(path)?;
        read_splits(path, &files, (hints, purpose), &mut |Pair { features, labels: own }, hints| {
            let own = own.map(|name| folder.join(name));
            read_file(&Input::open(&folder.join(features))?, own.as_deref(), hints, purpose)
        })?
    } else {
        let input = Input::open(path)?;
        match input.format()? {
            TableFormat::Npz => read_archive(&input, hints, purpose)?,
            _ => return labelled(alone(read_file(&input, labels, hints, purpose)?), purpose),
        }
    };
    labelled(Tables { main: attach_labels(tables.main, labels, hints)?, ..tables }, purpose)
}

fn read_parts(parts: &[Part], has_labels: bool, hints: &Hints, purpose: Purpose) -> Result<Tables> {
    let main = parts[0].table(hints)?;
    let problem = match parts[0].format {
        StoreFormat::Images if has_labels => {
            Some("an image's label is its folder's name, so a file of labels is of no use")
        }
        _ if has_labels || main.has_labels() || purpose == Purpose::Predicting => None,
        StoreFormat::Images => Some("there are no labels; put the images in a folder for each class"),
        _ => Some("there are no labels; say which column holds them with --label-column"),
    };
    if let Some(problem) = problem {
        return Err(main.error(problem));
    }
    let (hints, mut tables) = (hints.like(&main), Tables { main, validation: None, test: None });
    for part in &parts[1..] {
        // A competition's test split has no labels.
        let table = Some(part.table(&hints)?).filter(|table| table.shares_labels_with(&tables.main));
        if table.is_none() {
            warn(&format!(
                "the {} split of {} has no labels, so it is not used",
                part.split.name(),
                part.source.display()
            ));
        }
        if part.split == Split::Test {
            tables.test = table;
        } else {
            tables.validation = table;
        }
    }
    Ok(tables)
}

fn labelled(tables: Tables, purpose: Purpose) -> Result<Tables> {
    let unlabelled = tables.all().find(|table| !table.has_labels());
    match (unlabelled, purpose) {
        (Some(table), Purpose::Training) => {
            Err(table.error("there are no labels; give their file with --labels"))
        }
        (Some(table), Purpose::Testing) => {
            Err(table.error("there are no labels; give their file with --test-labels"))
        }
        _ => Ok(tables),
    }
}

fn read_splits(
    source: &Path,
    names: &[String],
    (hints, purpose): (&Hints, Purpose),
    read: &mut dyn FnMut(Pair<'_>, &Hints) -> Result<Table>,
) -> Result<Tables> {
    let mut load = |split, hints: &Hints| {
        let pair = naming::find(names, split)
            .map_err(|problem| Error::in_file(source, format_args!("{problem}; {NAMING}")))?;
        pair.map(|pair| read(pair, hints)).transpose()
    };
    let wants_all = matches!(purpose, Purpose::Training | Purpose::Checking);
    let test = if wants_all { None } else { load(Split::Test, hints)? };
    let main = if test.is_some() { test } else { load(Split::Train, hints)? };
    let main = main.ok_or_else(|| {
        Error::in_file(source, format_args!("none of {} is training data; {NAMING}", names.join(", ")))
    })?;
    let hints = hints.like(&main);
    let mut more = |split| if wants_all { load(split, &hints) } else { Ok(None) };
    // A competition's test file has no labels.
    let without = |cause| {
        Error::invalid(format_args!("{cause}\nto train without it, give only {}", main.source.display()))
    };
    let can_do_without = |cause: &Error| !cause.is_system_failure() && source.is_dir();
    let test =
        more(Split::Test).map_err(|cause| if can_do_without(&cause) { without(cause) } else { cause })?;
    Ok(Tables { validation: more(Split::Validation)?, test, main })
}

fn read_archive(input: &Input, hints: &Hints, purpose: Purpose) -> Result<Tables> {
    let mut archive = npy::Archive::open(input)?;
    read_splits(&input.path, &archive.names()?, (hints, purpose), &mut |Pair { features, labels }, _| {
        let source = PathBuf::from(format!("{} (array `{features}`)", input.path.display()));
        let table = Table::new(&source, archive.read(features)?)?;
        match labels {
            Some(name) => table.with_labels(archive.read(name)?, format_args!("array `{name}`")),
            None => Ok(table),
        }
    })
}

/// The data files of a folder, or of its `raw` subfolder, where torchvision puts them.
fn list_folder(path: &Path) -> Result<(PathBuf, Vec<String>)> {
    let raw = path.join("raw");
    let (folder, mut files) = (if is_folder(&raw)? { raw } else { path.to_owned() }, Vec::new());
    for path in entries(&folder)? {
        let path = path?;
        if let Some(name) = path.file_name().and_then(|name| name.to_str())
            && is_table_file(name)
            && Finder::of_command().kind(&path)? == Some(PathKind::File)
        {
            files.push(name.to_owned());
        }
    }
    files.sort();
    // A file that was unpacked beside its archive follows the archive's name without `.gz`.
    let key = |name: &String| name.to_lowercase().trim_end_matches(".gz").replace(".idx", "-idx");
    files.sort_by_key(|name| (key(name), name.len()));
    files.dedup_by_key(|name| key(name));
    if files.is_empty() {
        return Err(Error::in_file(
            &folder,
            "the folder holds no images, and no IDX, .npy, CSV, TSV, .tar, Parquet or safetensors files; \
                 token files need --window",
        ));
    }
    Ok((folder, files))
}

fn read_file(input: &Input, labels: Option<&Path>, hints: &Hints, purpose: Purpose) -> Result<Table> {
    let table = match input.format()? {
        TableFormat::Text if input.path.extension().is_some_and(|ending| ending == "bin") => {
            return Err(input.error("if it holds tokens, say how many make a sample with --window"));
        }
        TableFormat::Text if labels.is_some() => {
            delimited::read_table(input, hints, LabelPresence::Elsewhere)?
        }
        TableFormat::Text if matches!(purpose, Purpose::Predicting | Purpose::Checking) => {
            delimited::read_table(input, hints, LabelPresence::IfPresent)?
        }
        TableFormat::Text => delimited::read_table(input, hints, LabelPresence::Required)?,
        format => Table::new(&input.path, read_array(input, format)?)?,
    };
    attach_labels(table, labels, hints)
}

fn attach_labels(mut table: Table, labels: Option<&Path>, hints: &Hints) -> Result<Table> {
    let Some(path) = labels else { return Ok(table) };
    let input = Input::open(path)?;
    let labels = match input.format()? {
        TableFormat::Text => {
            let (labels, bad_cells) = delimited::read_labels(&input, hints, &table)?;
            for (row, problem) in bad_cells.found {
                table.bad_cells.add(row, format!("in {}, {problem}", path.display()))?;
            }
            labels
        }
        format => read_array(&input, format)?,
    };
    table.with_labels(labels, path.display())
}

/// A binary file's one array or, of an archive, its labels.
fn read_array(input: &Input, format: TableFormat) -> Result<Values> {
    match format {
        TableFormat::Idx => idx::read(input).map(Values::Numbers),
        TableFormat::Npz => {
            let mut archive = npy::Archive::open(input)?;
            let names = archive.names()?;
            let unclear =
                || input.error(format_args!("cannot tell which of {} holds the labels", names.join(", ")));
            archive.read(naming::find_labels(&names).ok_or_else(unclear)?)
        }
        _ => npy::read(input),
    }
}
