//! Tar shards in the WebDataset convention: neighbouring members whose names agree up to the first
//! dot of the file name are one sample, and the rest of each name says which column it is.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::archive::{self, TarEntry};
use super::members::{Extensions, KEY, MemberName, class, column_name};
use super::name_list::NameList;
use super::npy::NpyArray;
use super::progress::ProgressThrottle;
use super::store::{Column, ColumnKind, Store};
use crate::error::{Error, ReadError, Result};
use crate::storage::{Cell, Files, Stamp};

/// The column of the members whose names have no dot.
const NO_EXTENSION: &str = "no_extension";

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Member {
    start: u64,
    len: u32,
    /// The index of the member's column or, until all shards are indexed, the number of its extension.
    column: u32,
}

#[derive(Default)]
pub(super) struct Shards {
    files: Files,
    keys: NameList,
    /// Each sample's first member.
    starts: Vec<usize>,
    members: Vec<Member>,
    columns: Vec<Column>,
    /// Whether each column's members are `.npy` files.
    is_npy: Vec<bool>,
}

/// Shards that are being indexed.
struct Indexer {
    shards: Shards,
    extensions: Extensions,
    /// The columns that have a member which cannot be read, and what that member is.
    unread: Vec<(String, String)>,
    /// Whether the user chose the columns, and so may have left those out.
    is_chosen: bool,
}

impl Indexer {
    fn index(&mut self, path: &Path, progress: &mut ProgressThrottle<'_, '_>) -> Result<()> {
        let (file, stamp) = Stamp::open(path)?;
        // `LICENSE.txt` is a note on the data, unless `LICENSE.jpg` comes next.
        let mut notes: Vec<TarEntry> = Vec::new();
        archive::walk(path, &file, stamp.len, |entry| {
            let Some(name) = MemberName::of(&entry.name) else { return Ok(()) };
            notes.retain(|note| MemberName::of(&note.name).is_some_and(|note| note.key == name.key));
            if name.may_be_note() && !self.is_last_key(name.key) {
                notes.push(entry);
                return Ok(());
            }
            for entry in notes.drain(..).chain([entry]) {
                self.add(&entry, &file, path).map_err(|failure| {
                    failure.about(format_args!(
                        "{}: {}",
                        path.display(),
                        String::from_utf8_lossy(&entry.name)
                    ))
                })?;
            }
            progress.found(self.shards.rows())
        })?;
        self.shards.files.push(path, stamp, self.shards.rows() - self.shards.files.rows());
        Ok(())
    }

    /// Whether `key` is that of the last sample of the shard that is being indexed.
    fn is_last_key(&self, key: &[u8]) -> bool {
        let rows = self.shards.rows();
        rows > self.shards.files.rows() && self.shards.keys.get(rows - 1) == key
    }

    fn add(&mut self, entry: &TarEntry, file: &File, path: &Path) -> Result<(), ReadError> {
        let Some(MemberName { key, extension, .. }) = MemberName::of(&entry.name) else { return Ok(()) };
        let Some(extension) = extension else {
            self.note_unread(NO_EXTENSION, "a member with no extension to say what it holds", entry, path);
            return Ok(());
        };
        let (start, len) = match entry.place {
            Ok(place) => place,
            Err(what) if self.is_chosen => {
                let extension = String::from_utf8_lossy(extension).to_lowercase();
                self.note_unread(&extension, what, entry, path);
                return Ok(());
            }
            Err(what) => return Err(format!("it is {what}").into()),
        };
        let column = self.extensions.number(extension, file, start, len)?;
        let mut is_new = !self.is_last_key(key);
        if !is_new && self.shards.member(self.shards.rows() - 1, column as usize).is_some() {
            if !entry.starts_archive {
                return Err("its sample has a member with this extension already".into());
            }
            is_new = true;
        }
        let shards = &mut self.shards;
        if is_new {
            shards.keys.push(key);
            shards.starts.push(shards.members.len());
        }
        for other in shards.members(shards.rows() - 1) {
            self.extensions.note_together(other.column, column);
        }
        shards.members.push(Member { start, len, column });
        Ok(())
    }

    fn note_unread(&mut self, extension: &str, what: &str, entry: &TarEntry, path: &Path) {
        if self.unread.iter().all(|(known, _)| known != extension) {
            let name = String::from_utf8_lossy(&entry.name);
            self.unread.push((extension.to_owned(), format!("{what} ({name} in {})", path.display())));
        }
    }

    fn finish(self) -> Result<Shards> {
        let Self { mut shards, extensions, unread, .. } = self;
        let numbers;
        (shards.columns, shards.is_npy, numbers) = extensions.into_columns();
        let (rows, mut counts) = (shards.rows(), vec![0; shards.columns.len()]);
        for member in &mut shards.members {
            member.column = numbers[member.column as usize];
            counts[member.column as usize] += 1;
        }
        // An image or a number that most samples have is missed where it is not.
        for (column, &count) in shards.columns.iter_mut().zip(&counts).skip(KEY + 1) {
            let is_extra = matches!(column.kind, ColumnKind::Text | ColumnKind::Bytes) || count <= rows / 2;
            column.is_optional = count < rows && is_extra;
        }
        if !counts.contains(&rows) {
            shards.check_together()?;
        }
        // These columns come last, since the others' numbers are hashed.
        for (extension, what) in unread {
            let named = |name: &str| shards.columns.iter().position(|column| column.name == name);
            match named(&extension).or_else(|| named(column_name(&extension))) {
                Some(column) => shards.columns[column].kind = ColumnKind::Unreadable(what),
                None => {
                    shards.columns.push(Column::new(column_name(&extension), ColumnKind::Unreadable(what)))
                }
            }
        }
        shards.is_npy.resize(shards.columns.len(), false);
        if let (0, Some(Column { kind: ColumnKind::Unreadable(what), .. })) = (rows, shards.columns.last()) {
            return Err(Error::invalid(format_args!("there are no samples, only {what}")));
        }
        Ok(shards)
    }
}

impl Shards {
    /// Indexes the shards. A member that cannot be read is an error at once, unless the user chose `wanted`
    /// columns.
    pub fn open(
        paths: &[PathBuf],
        wanted: Option<&[String]>,
        progress: &mut ProgressThrottle<'_, '_>,
    ) -> Result<Self> {
        let mut indexer = Indexer {
            shards: Self::default(),
            extensions: Extensions::new(),
            unread: Vec::new(),
            is_chosen: wanted.is_some(),
        };
        for path in paths {
            indexer.index(path, progress)?;
        }
        indexer.finish()
    }

    /// Fails if a sample's members lie apart, so that it looks like several with no column in common.
    fn check_together(&self) -> Result<()> {
        let mut seen = HashMap::new();
        for row in 0..self.rows() {
            if self.files.find(row).1 == 0 {
                seen.clear();
            }
            let Some(earlier) = seen.insert(self.keys.get(row), row) else { continue };
            if self.members(row).iter().all(|member| self.member(earlier, member.column as usize).is_none()) {
                let remedy = "pack each sample's files together, as `tar --sort=name` does";
                let sample = self.describe(row);
                return Err(Error::invalid(format_args!("{sample}: its members lie apart; {remedy}")));
            }
        }
        Ok(())
    }

    fn members(&self, row: usize) -> &[Member] {
        &self.members[self.starts[row]..self.starts.get(row + 1).copied().unwrap_or(self.members.len())]
    }

    fn member(&self, row: usize, column: usize) -> Option<&Member> {
        self.members(row).iter().find(|member| member.column as usize == column)
    }
}

impl Store for Shards {
    fn rows(&self) -> usize {
        self.starts.len()
    }

    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError> {
        if column == KEY {
            cell.set(self.keys.get(row));
            return Ok(());
        }
        let Column { name, kind, .. } = &self.columns[column];
        let member = self.member(row, column).ok_or_else(|| format!("it has no member for `{name}`"))?;
        self.files.read(self.files.find(row).0, member.start, member.len.into(), cell)?;
        if self.is_npy[column] {
            let npy = NpyArray::read(&cell.bytes).map_err(|problem| format!("its `{name}` is {problem}"))?;
            if npy.kind != *kind || cell.bytes.len() != npy.header.len + npy.len {
                return Err(format!(
                    "its `{name}` is cut short, or has another type than the first sample's"
                )
                .into());
            }
            npy.unpack(cell)?;
        } else if let ColumnKind::Numbers(_) = kind {
            let class = class(&cell.bytes).ok_or_else(|| format!("its `{name}` is not a whole number"))?;
            cell.set(&class.to_ne_bytes());
        } else if *kind == ColumnKind::Text && archive::has_empty_block(&cell.bytes) {
            return Err(format!("its `{name}` has a hole: a block of it is all zeros").into());
        }
        Ok(())
    }

    fn has(&self, row: usize, column: usize) -> Result<bool, ReadError> {
        Ok(column == KEY || self.member(row, column).is_some())
    }

    fn describe(&self, row: usize) -> String {
        let (key, path) =
            (String::from_utf8_lossy(self.keys.get(row)), self.files.path(self.files.find(row).0));
        format!("{key} in {}", path.display())
    }

    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        for row in 0..self.rows() {
            hasher.update(self.keys.get(row));
        }
        hasher.update(bytemuck::cast_slice(&self.members));
        Ok(())
    }

    fn shards(&self, _: &[usize], _: u64) -> Option<super::ShardTable> {
        Some(super::ShardTable::of_files(self.files.sizes()))
    }

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_contents(hasher)
    }
}
