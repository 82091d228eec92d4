//! Which of a store's columns are read, and which of them holds the labels.

use super::Hints;
use super::detect::Part;
use super::guess::{Candidate, Guess, guess_label};
use super::naming::{find_labels, is_label_name};
use super::spelling::composed;
use crate::error::{Error, Result};
use crate::formats::{Column, ColumnKind, find_column};
use crate::loader::source::{ReadOptions, Reader};

pub(super) fn is_unreadable(column: &Column) -> bool {
    matches!(column.kind, ColumnKind::Unreadable(_))
}

impl Part {
    pub(super) fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::in_file(&self.source, problem)
    }

    pub(super) fn reader<'a>(&self, columns: impl IntoIterator<Item = &'a Column>) -> Result<Reader> {
        let columns = Some(columns.into_iter().map(|column| column.name.clone()).collect());
        let reader = Reader::new(self.store.clone(), ReadOptions { columns, ..ReadOptions::default() });
        reader.map_err(|error| match error {
            error if error.is_system_failure() => error,
            problem => self.error(format_args!("{problem}; --ignore-columns leaves it out")),
        })
    }

    pub(super) fn column(&self, name: &str) -> Result<&Column> {
        let columns = self.store.columns();
        let respelt = || columns.iter().position(|column| composed(&column.name) == composed(name));
        let place = find_column(columns, name).or_else(|problem| respelt().ok_or(problem));
        place.map(|place| &columns[place]).map_err(|problem| self.error(problem))
    }

    /// The nested column that `name` is a field of, as `messages.role` is of `messages`.
    fn holder(&self, name: &str) -> Option<&Column> {
        let mut outer = name.match_indices('.').filter_map(|(dot, _)| self.column(&name[..dot]).ok());
        outer.find(|column| column.kind == ColumnKind::Nested)
    }

    /// The store's columns, without those that are to be ignored and those that only say which sample or split
    /// a row is.
    pub(super) fn candidates(&self, hints: &Hints) -> Result<Vec<&Column>> {
        let is_excluded =
            |name: &str| self.excluded.iter().any(|known| known.eq_ignore_ascii_case(name.trim()));
        let is_data = |column: &&Column| column.name != "__key__" && !is_excluded(&column.name);
        let mut columns: Vec<_> = self.store.columns().iter().filter(is_data).collect();
        for name in hints.ignore_columns.iter().filter(|name| !is_excluded(name)) {
            match self.column(name).or_else(|problem| self.holder(name).ok_or(problem)) {
                Ok(ignored) => columns.retain(|column| *column != ignored),
                Err(problem) if !hints.has_known_features() => return Err(problem),
                Err(_) => {}
            }
        }
        Ok(columns)
    }

    /// A reader of every column that is not to be ignored, with no transform. With a model's `hints`, what
    /// cannot be read beside the images is left out, because the model does not take it.
    pub fn everything(&self, hints: &Hints) -> Result<Reader> {
        let mut columns = self.candidates(hints)?;
        if hints.has_known_features() && columns.iter().any(|column| column.kind == ColumnKind::Image) {
            columns.retain(|column| !is_unreadable(column));
        }
        self.reader(columns)
    }

    /// The column that is named, or else the only one that looks like labels.
    pub fn label_column(&self, hints: &Hints) -> Result<Option<&Column>> {
        Ok(self.choose_label(hints)?.map(|(column, _)| column))
    }

    /// The label's column, and whether nothing speaks for it but that it is the only column of text.
    pub(super) fn choose_label(&self, hints: &Hints) -> Result<Option<(&Column, bool)>> {
        let mut columns = self.candidates(hints)?;
        match hints.label_column.as_deref().map(|name| self.column(name)) {
            Some(Ok(column)) => return Ok(Some((column, false))),
            Some(Err(problem)) if hints.width.is_none() => return Err(problem),
            _ => {}
        }
        let count = columns.len();
        columns.retain(|column| hints.known_columns().is_none_or(|names| !names.contains(&column.name)));
        let only = |test: &dyn Fn(&Column) -> bool| {
            let mut found = columns.iter().copied().filter(|column| test(column));
            found.next().filter(|_| found.next().is_none()).map(|column| (column, false))
        };
        let is_y = |column: &Column| column.name.eq_ignore_ascii_case("y");
        let named = only(&|column| is_label_name(&column.name) && !is_y(column));
        let classes = only(&|column| !column.classes.is_empty());
        let names: Vec<_> = columns.iter().map(|column| column.name.clone()).collect();
        let worded = only(&|column| {
            count > 1 && find_labels(&names) == Some(&column.name) && (names.len() > 1 || is_y(column))
        });
        if hints.has_known_features() || hints.has_label_file {
            return Ok(named.or(classes).or(worded));
        }
        if classes.is_some() {
            return Ok(named.or(classes));
        }
        Ok(self.guess(&columns).or(worded.filter(|(column, _)| !is_label_name(&column.name))))
    }

    fn guess<'a>(&self, columns: &[&'a Column]) -> Option<(&'a Column, bool)> {
        let has_images = columns.iter().any(|column| column.kind == ColumnKind::Image);
        let is_list = |column: &Column| {
            let is_single = |reader: Reader| reader.fields()[0].shape.as_ref().is_ok_and(Vec::is_empty);
            column.name.eq_ignore_ascii_case("x") && !self.reader([column]).is_ok_and(is_single)
        };
        let candidate = |column: &&'a Column| Candidate {
            name: &column.name,
            is_text: column.kind == ColumnKind::Text && !has_images,
            is_list: is_list(column),
        };
        let guess = guess_label(&Vec::from_iter(columns.iter().map(candidate)))?;
        Some((columns[guess.place()], matches!(guess, Guess::OnlyText(_))))
    }
}
