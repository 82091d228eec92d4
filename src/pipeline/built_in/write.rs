//! `write`: a row of CSV for each row of an item.

use std::fs::File;
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{Attempt, BoxError, warn};
use crate::pipeline::{Item, Routine, Turn, Value};
use crate::shm::{decode, encode};
use crate::tables::as_text;

#[derive(Deserialize)]
pub(super) struct Write {
    /// The file. `-` is standard output.
    path: PathBuf,
    /// The fields to write. By default, the first item's fields that are text or single numbers.
    columns: Option<Vec<String>>,
    /// Whether the parameters name the columns, so that other fields are meant to be left out.
    #[serde(skip)]
    has_chosen_columns: bool,
    #[serde(skip)]
    file: Option<File>,
    /// The bytes that count. Whatever follows them was written by a step that was never committed.
    #[serde(skip)]
    len: u64,
}

fn cell(item: &Item, value: &Value, row: usize) -> Option<String> {
    if item.is_batch() { value.cell(row) } else { value.text() }
}

impl Write {
    /// Adds to the file, which is opened only for the first row, so that a pipeline that fails before leaves an older file alone.
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.path == Path::new("-") {
            return io::stdout().write_all(bytes).and_then(|()| io::stdout().flush());
        }
        // After a failure it is opened again, which cuts off what was half written.
        let mut file = self.file.take().map_or_else(|| self.open(), Ok)?;
        file.write_all(bytes)?;
        self.file = Some(file);
        Ok(())
    }

    fn open(&self) -> io::Result<File> {
        let file = File::options().create(true).append(true).open(&self.path)?;
        if file.metadata().is_ok_and(|found| found.is_file() && found.len() > self.len) {
            file.set_len(self.len)?;
        }
        Ok(file)
    }
}

impl Routine for Write {
    fn set_up(&mut self, saved: &[u8]) -> Result<(), BoxError> {
        self.has_chosen_columns = self.columns.is_some();
        if let Ok((path, columns, len @ 1..)) = decode::<(PathBuf, Option<Vec<String>>, u64)>(saved)
            && path == self.path
        {
            if self.columns.is_some() && self.columns != columns {
                return Err("the file has its header already; change the path with the columns".into());
            }
            (self.columns, self.len) = (columns, len);
        }
        match self.path.parent().filter(|folder| !Path::new(".").join(folder).is_dir()) {
            Some(folder) => Err(format!("there is no folder {}", folder.display()).into()),
            None => Ok(()),
        }
    }

    fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        let (item, mut csv) = (turn.take()?, csv::Writer::from_writer(Vec::new()));
        let plain = || {
            item.fields()
                .filter(|(_, value)| cell(&item, value, 0).is_some())
                .map(|(name, _)| name.to_owned())
                .collect()
        };
        let columns = self.columns.clone().unwrap_or_else(plain);
        let values = columns.iter().map(|name| item.get(name)).collect::<Result<Vec<_>, _>>()?;
        let rows = if item.is_batch() {
            values.iter().filter_map(|value| value.rows()).max().unwrap_or(0)
        } else {
            1
        };
        if columns.is_empty() {
            return Err("it has no field that is text or one number".into());
        }
        let is_left_out = |(name, value): &(&str, &Value)| {
            columns.iter().all(|column| column != name) && cell(&item, value, 0).is_some()
        };
        if !self.has_chosen_columns
            && let Some((name, _)) = item.fields().find(is_left_out)
        {
            let remedy = "give every item the same fields, or set `columns`";
            return Err(
                format!("the file has no column `{name}`, since the first row had none; {remedy}").into()
            );
        }
        if self.len == 0 {
            csv.write_record(columns.iter().map(|name| as_text(name)))?;
        }
        for row in 0..rows {
            let cells = values.iter().zip(&columns).map(|(value, name)| {
                cell(&item, value, row)
                    .map(|text| as_text(&text))
                    .ok_or_else(|| format!("`{name}` is not text or one number in each row"))
            });
            csv.write_record(cells.collect::<Result<Vec<_>, _>>()?)?;
        }
        let bytes = csv.into_inner()?;
        self.append(&bytes).writing(&self.path)?;
        (self.columns, self.len) = (Some(columns), self.len + bytes.len() as u64);
        turn.emit(item);
        Ok(())
    }

    /// A whole stream with no rows replaces an older file too, or its rows would pass for this run's.
    fn flush(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        if turn.is_after_whole_stream && self.len == 0 {
            self.append(&[]).writing(&self.path)?;
        }
        Ok(())
    }

    fn save(&self) -> Vec<u8> {
        let mut saved = Vec::new();
        encode(&(&self.path, &self.columns, self.len), &mut saved).map(|()| saved).unwrap_or_default()
    }

    fn clean_up(&mut self) -> Result<(), BoxError> {
        if self.len == 0 && self.file.is_none() && self.path.is_file() {
            warn(&format!("no row was written, so {} is left as it was", self.path.display()));
        }
        if let Some(file) = self.file.take()
            && file.metadata().is_ok_and(|found| found.is_file())
        {
            file.sync_all().writing(&self.path)?;
        }
        Ok(())
    }
}
