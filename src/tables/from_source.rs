//! A store's columns as features and labels.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::Hints;
use super::array::{Array, Header, MAX_WIDTH};
use super::choice::is_unreadable;
use super::contents::{Contents, Reading};
use super::detect::Part;
use super::encoding::MAX_CLASSES;
use super::features::{Features, for_each_token, read_numbers, token_names};
use super::input::bytes_of;
use super::table::{Table, TextLabels, Values};
use super::typed::{Typed, has_only_nulls, has_written_numbers};
use crate::error::{Error, Result, warn};
use crate::formats::{Column, ColumnKind, NumberType, StoreFormat};
use crate::loader::source::{Field, Reader};
use crate::shm::check_memory;

/// More windows of tokens than these take a noticeable time to read.
const MANY_WINDOWS: usize = 1 << 22;

impl Part {
    pub(super) fn table(&self, hints: &Hints) -> Result<Table> {
        if let StoreFormat::Tokens(_) = self.format {
            return self.token_table(hints);
        }
        let (label, is_label_a_guess) = self.choose_label(hints)?.unzip();
        let mut columns = self.feature_columns(label, hints)?;
        let (mut media, mut unreadable, mut contents) = (hints.media.clone(), BTreeMap::new(), None);
        let mut names: Vec<_> = columns.iter().map(|column| column.name.clone()).collect();
        let images: Vec<_> =
            columns.iter().copied().filter(|column| column.kind == ColumnKind::Image).collect();
        // One column of lists may stand for all of the training data's, whatever its name.
        let wanted = hints.known_columns().filter(|wanted| match &names[..] {
            [only] => wanted.contains(only) || wanted.iter().all(|name| self.column(name).is_ok()),
            _ => true,
        });
        let features = match images[..] {
            [] if matches!(self.format, StoreFormat::Parquet) && !hints.is_format_1 => {
                if let Some(wanted) = wanted {
                    names.clone_from(wanted);
                }
                let (features, found) = self.typed_features(&names, hints, &mut unreadable)?;
                contents = Some(found);
                features
            }
            [] => {
                if let Some(wanted) = wanted {
                    columns = wanted.iter().map(|name| self.column(name)).collect::<Result<_>>()?;
                    names = columns.iter().map(|column| column.name.clone()).collect();
                }
                Features::of_columns(self.numbers(&columns)?, &mut unreadable)?
            }
            [image] => {
                columns.retain(|column| *column != image);
                self.mention_unused(&columns, hints)?;
                self.images(media.apply(&self.reader([image])?)?)?
            }
            [first, second, ..] => {
                let names = format_args!("`{}` and `{}`", first.name, second.name);
                return Err(
                    self.error(format_args!("{names} both hold images; leave one out with --ignore-columns"))
                );
            }
        };
        let mut table = Table::of(&self.source, features);
        // Of an image folder only the names count, so that a run can go on once a damaged file is replaced.
        table.content_digest.take_if(|_| matches!(self.format, StoreFormat::Images));
        let is_named = images.is_empty() && (names.len() > 1 || matches!(self.format, StoreFormat::Parquet));
        (table.columns, table.contents) = (is_named.then_some(names), contents);
        table.label_column =
            label.filter(|_| !matches!(self.format, StoreFormat::Images)).map(|label| label.name.clone());
        table.is_label_a_guess = is_label_a_guess == Some(true);
        (table.media, table.unreadable, table.origin) = (media, unreadable, Some(self.reader([])?));
        if let Some(label) = label {
            self.read_labels(label, &mut table)?;
        }
        Ok(table)
    }

    /// The columns that may be features. A model that has its features already does without what cannot be read
    /// beside them.
    fn feature_columns(&self, label: Option<&Column>, hints: &Hints) -> Result<Vec<&Column>> {
        let mut columns = self.candidates(hints)?;
        columns.retain(|column| Some(*column) != label);
        if hints.has_known_features() && !columns.iter().copied().all(is_unreadable) {
            columns.retain(|column| !is_unreadable(column));
        }
        Ok(columns)
    }

    fn numbers(&self, columns: &[&Column]) -> Result<Reader> {
        match columns
            .iter()
            .find(|column| matches!(column.kind, ColumnKind::Text | ColumnKind::Bytes | ColumnKind::Nested))
        {
            Some(other) => Err(self.no_feature(other)),
            None => self.reader(columns.iter().copied()),
        }
    }

    /// A reader of columns of numbers, of text, or of nothing but nulls.
    fn features(&self, columns: &[&Column]) -> Result<Reader> {
        let reader = self.reader(columns.iter().copied())?;
        for (place, column) in columns.iter().enumerate() {
            if matches!(column.kind, ColumnKind::Bytes | ColumnKind::Nested)
                && !has_only_nulls(&reader, place)?
            {
                return Err(self.no_feature(column));
            }
        }
        Ok(reader)
    }

    fn no_feature(&self, column: &Column) -> Error {
        let remedy = "name it in --ignore-columns, or in --label-column if it is the label";
        self.error(format_args!("column `{}` holds no numbers; {remedy}", column.name))
    }

    /// The columns with these names, of which those that the model does without need not be there.
    fn typed_features(
        &self,
        names: &[String],
        hints: &Hints,
        unreadable: &mut BTreeMap<usize, String>,
    ) -> Result<(Features, Arc<Contents>)> {
        let is_read: Vec<_> = names.iter().map(|name| !hints.left_out.contains(name)).collect();
        let read = names.iter().filter(|name| !hints.left_out.contains(name));
        let columns: Vec<_> = read.map(|name| self.column(name)).collect::<Result<_>>()?;
        let named = hints.category_columns.iter().filter(|_| hints.width.is_none());
        let categories: Vec<_> = named.map(|name| self.column(name)).collect::<Result<_>>()?;
        let (reader, mut texts) = (self.features(&columns)?, HashSet::new());
        for (place, column) in columns.iter().enumerate().filter(|_| hints.width.is_none()) {
            if categories.contains(column)
                || column.kind == ColumnKind::Text && !has_written_numbers(&reader, place)?
            {
                texts.insert(&column.name);
            }
        }
        let is_text = |field: &Field, place| match hints.width {
            Some(_) => hints.readings.get(&place) == Some(&Reading::Text),
            None => texts.contains(&field.name),
        };
        // Writers differ in the unit of a time, and a model must not depend on that.
        let in_seconds = |column: &&Column| {
            column.time_unit.filter(|_| !hints.has_no_rules).map_or(1.0, |unit| unit as f64 / 1e9)
        };
        let typed = Typed::new(reader, columns.iter().map(in_seconds).collect(), &is_read, is_text)?;
        if !(1..=MAX_WIDTH).contains(&typed.width) {
            return Err(self.error(format_args!(
                "rows have {} features, where 1 to {MAX_WIDTH} are needed",
                typed.width
            )));
        }
        typed.into_features(unreadable)
    }

    /// Warns of the columns beside images, which are no features. One that cannot even be read is an error.
    fn mention_unused(&self, columns: &[&Column], hints: &Hints) -> Result<()> {
        if columns.is_empty() || hints.has_known_features() {
            return Ok(());
        }
        self.reader(columns.iter().copied().filter(|column| is_unreadable(column)))?;
        let names: Vec<_> = columns.iter().map(|column| format!("`{}`", column.name)).collect();
        warn(&format!(
            "only the images of {} are features, and not {}",
            self.source.display(),
            names.join(", ")
        ));
        Ok(())
    }

    fn images(&self, augmented: Reader) -> Result<Features> {
        let plain = augmented.with(|options| options.transform = options.transform.without_chance())?;
        let width: usize = plain.fields()[0].shape.as_ref().map_err(Error::invalid)?.iter().product();
        if width > MAX_WIDTH {
            return Err(self.error(format_args!(
                "{width} values an image exceed the limit of {MAX_WIDTH}; resize them"
            )));
        }
        Ok(Features::Image { plain, augmented })
    }

    /// Reads the labels into `table`. A row whose label cannot be read gets the next good one as a stand-in,
    /// and fails when it is read.
    fn read_labels(&self, column: &Column, table: &mut Table) -> Result<()> {
        let reader = self.reader([column])?;
        let (Ok(shape), rows) = (&reader.fields()[0].shape, reader.rows()) else { return Ok(()) };
        if column.kind == ColumnKind::Nested && has_only_nulls(&reader, 0)? {
            return Ok(());
        }
        let mut values = vec![0.0; shape.iter().product()];
        if matches!(column.kind, ColumnKind::Image | ColumnKind::Bytes | ColumnKind::Nested)
            || values.is_empty()
        {
            return Err(self.error(format_args!("column `{}` cannot be labels", column.name)));
        }
        check_memory(rows * values.len() * size_of::<f64>(), "the labels", "is it the right column?")?;
        let classes = &column.classes;
        let has_classes = values.len() == 1
            && !classes.is_empty()
            && HashSet::<_>::from_iter(classes).len() == classes.len();
        let (mut names, mut numbers, mut text) = (TextLabels::default(), Vec::new(), String::new());
        let mut rows_without_label = 0;
        for row in 0..rows {
            let read = match column.kind {
                ColumnKind::Text => reader
                    .stored(row, 0, |cell| Ok(String::from_utf8_lossy(&cell.bytes).trim().to_owned()))
                    .map(|name| text = name),
                _ => read_numbers(&reader, row, &mut values),
            };
            // Hugging Face's mark for a row with no label is -1.
            let is_known = !has_classes || (0.0..classes.len() as f64).contains(&values[0]);
            rows_without_label += 1;
            if let Err(failure) = read {
                table.unlabelled.insert(row, failure.damage_in(reader.describe(row))?);
                continue;
            }
            if !is_known {
                table.unlabelled.insert(row, format!("its label {} is no class", values[0]));
                continue;
            }
            for _ in 0..std::mem::take(&mut rows_without_label) {
                match column.kind {
                    ColumnKind::Text => {
                        names.push(&text, row as u64).map_err(|problem| self.error(problem))?
                    }
                    _ => numbers.extend(&values),
                }
            }
        }
        if table.unlabelled.len() == rows {
            table.unlabelled.clear();
            return Ok(());
        }
        for _ in 0..rows_without_label {
            match column.kind {
                ColumnKind::Text => names.push(&text, rows as u64).map_err(|problem| self.error(problem))?,
                _ => numbers.extend_from_within(..values.len()),
            }
        }
        table.has_fixed_classes = has_classes;
        table.labels = Some(match column.kind {
            ColumnKind::Text => names.finish("row", None).map_err(|problem| self.error(problem))?,
            _ if has_classes => Values::Names {
                names: classes.clone(),
                codes: numbers.iter().map(|&code: &f64| code as u32).collect(),
            },
            _ => Values::Numbers(Array::new(
                Header::native(NumberType::F64, vec![rows, values.len()]),
                bytes_of(numbers),
            )),
        });
        Ok(())
    }

    /// Makes a table of windows of tokens. The classes are the tokens below the vocabulary. Unless the user has
    /// given that, every window is read to find the training data's highest token.
    fn token_table(&self, hints: &Hints) -> Result<Table> {
        let reader = self.reader(self.store.columns())?;
        let (window, rows) = (hints.media.window.unwrap_or(1) as usize, reader.rows());
        check_memory(rows * 3 * size_of::<usize>(), "the windows' labels", "use a longer --window")?;
        let (vocabulary, labels) = match hints.media.vocabulary.map(|given| given as usize) {
            Some(given) if given > MAX_CLASSES => {
                return Err(
                    self.error(format_args!("--vocabulary {given} exceeds the limit of {MAX_CLASSES}"))
                );
            }
            Some(vocabulary) => (vocabulary, Values::LastTokens { rows, vocabulary }),
            None => {
                let (vocabulary, codes) = read_last_tokens(&reader, hints.width.map(|width| width / window))?;
                (vocabulary, Values::Names { names: token_names(vocabulary), codes })
            }
        };
        if window * vocabulary > MAX_WIDTH {
            let problem = format_args!(
                "{window} one-hot tokens of {vocabulary} exceed the limit of {MAX_WIDTH} features"
            );
            return Err(self.error(format_args!("{problem}; use a shorter --window")));
        }
        let mut table = Table::of(&self.source, Features::Tokens { reader, vocabulary });
        (table.labels, table.has_fixed_classes, table.media) = (Some(labels), true, hints.media.clone());
        Ok(table)
    }
}

/// Reads every window. Returns the vocabulary, which is just large enough unless it is `known`, and each last token.
fn read_last_tokens(reader: &Reader, known: Option<usize>) -> Result<(usize, Vec<u32>)> {
    if known.is_none() && reader.rows() > MANY_WINDOWS {
        warn(&format!(
            "reading all {} windows to find the highest token; --vocabulary saves that",
            reader.rows()
        ));
    }
    let (mut codes, mut highest) = (Vec::with_capacity(reader.rows()), 0);
    for row in 0..reader.rows() {
        let last =
            for_each_token(reader, row, known.unwrap_or(MAX_CLASSES), |token| highest = highest.max(token));
        codes.push(last.map_err(|failure| reader.error(row, failure))?);
    }
    Ok((known.unwrap_or(highest + 1), codes))
}
