//! Groups the members of one shard after another into samples, and writes those to the index.

use std::io::Write;
use std::path::Path;

use super::archive::TarEntry;
use super::index::{Contents, Ends, Member, Samples, Shard};
use super::listing::Listing;
use super::members::{Extensions, KEY, MemberName, column_name};
use crate::error::{Attempt, Error, ReadError, Result};
use crate::formats::store::{Column, ColumnKind};
use crate::storage::{Access, Cache, Cell, EntryWriter, IndexedFile, keep_waiting};

/// The column of the members whose names have no dot.
const NO_EXTENSION: &str = "no_extension";

/// Fills a cell with so many bytes of the shard, from a start on.
pub(super) type ReadBytes<'a> = dyn Fn(u64, u64, &mut Cell) -> Result<(), ReadError> + 'a;

/// The samples of the shard that is being indexed.
#[derive(Default)]
struct Growing {
    ends: Vec<Ends>,
    members: Vec<Member>,
    keys: Vec<u8>,
}

impl Growing {
    fn samples(&self) -> Samples<'_> {
        Samples { ends: &self.ends, members: &self.members, keys: &self.keys }
    }

    /// The members of the last sample, if that has this `key`.
    fn last_with(&self, key: &[u8]) -> Option<&[Member]> {
        let (samples, last) = (self.samples(), self.ends.len().checked_sub(1)?);
        (samples.key(last) == key).then(|| samples.members(last))
    }
}

pub(super) struct Indexer<'a, 'c> {
    body: &'a mut EntryWriter<'c>,
    shards: Vec<Shard>,
    rows: usize,
    current: Growing,
    extensions: Extensions,
    /// The number of members with each extension.
    counts: Vec<usize>,
    /// The columns that have a member which cannot be read, and what that member is.
    unread: Vec<(String, String)>,
    /// Whether the user chose the columns, and so may have left those out.
    is_chosen: bool,
}

impl<'a, 'c> Indexer<'a, 'c> {
    pub fn new(body: &'a mut EntryWriter<'c>, is_chosen: bool) -> Self {
        let (shards, counts, unread) = Default::default();
        Self {
            body,
            shards,
            rows: 0,
            current: Growing::default(),
            extensions: Extensions::new(),
            counts,
            unread,
            is_chosen,
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn add_shard(&mut self, file: &IndexedFile, cache: &Cache, listing: Listing) -> Result<()> {
        keep_waiting().map_err(ReadError::into_error)?;
        let (path, Listing { entries, unpacked }) = (&file.location.path, listing);
        let read = |start, len, cell: &mut Cell| {
            let open = if unpacked.is_some() { file.unpacked(cache)? } else { file.open(Access::Exact)? };
            cell.fill(&open, start, len)
        };
        // `LICENSE.txt` is a note on the data, unless `LICENSE.jpg` comes next.
        let mut notes: Vec<(&TarEntry, MemberName<'_>)> = Vec::new();
        for entry in &entries {
            let Some(name) = MemberName::of(&entry.name) else { continue };
            notes.retain(|(_, note)| note.key == name.key);
            if name.may_be_note() && self.current.last_with(name.key).is_none() {
                notes.push((entry, name));
                continue;
            }
            for (entry, name) in notes.drain(..).chain([(entry, name)]) {
                self.add(entry, name, &read, path).map_err(|failure| {
                    failure.about(format_args!(
                        "{}: {}",
                        path.display(),
                        String::from_utf8_lossy(&entry.name)
                    ))
                })?;
            }
        }
        let done = std::mem::take(&mut self.current);
        let (start, rows) = (self.body.written() as usize / 8, done.ends.len());
        self.shards.push(Shard {
            start,
            rows,
            members: done.members.len(),
            key_bytes: done.keys.len(),
            unpacked,
        });
        self.rows += rows;
        self.body.write_all(&done.samples().bytes().concat()).cannot("write an index")
    }

    fn add(
        &mut self,
        entry: &TarEntry,
        name: MemberName<'_>,
        read: &ReadBytes<'_>,
        path: &Path,
    ) -> Result<(), ReadError> {
        let Some(extension) = name.extension else {
            self.note_unread(NO_EXTENSION, "a member with no extension to say what it holds", entry, path);
            return Ok(());
        };
        let (start, len) = match &entry.place {
            Ok(place) => *place,
            Err(what) if self.is_chosen => {
                let extension = String::from_utf8_lossy(extension).to_lowercase();
                self.note_unread(&extension, what, entry, path);
                return Ok(());
            }
            Err(what) => return Err(format!("it is {what}").into()),
        };
        let extension = self.extensions.number(extension, read, start, len)?;
        let mut others = self.current.last_with(name.key);
        if others.is_some_and(|others| others.iter().any(|other| other.extension == extension)) {
            if !entry.starts_archive {
                return Err("its sample has a member with this extension already".into());
            }
            others = None;
        }
        for other in others.unwrap_or_default() {
            self.extensions.note_together(other.extension, extension);
        }
        if others.is_some() {
            self.current.ends.pop();
        } else {
            self.current.keys.extend(name.key);
        }
        let Growing { ends, members, keys } = &mut self.current;
        members.push(Member { start, len, extension });
        ends.push([members.len() as u64, keys.len() as u64]);
        self.counts.resize(self.counts.len().max(extension as usize + 1), 0);
        self.counts[extension as usize] += 1;
        Ok(())
    }

    fn note_unread(&mut self, extension: &str, what: &str, entry: &TarEntry, path: &Path) {
        if self.unread.iter().all(|(known, _)| known != extension) {
            let name = String::from_utf8_lossy(&entry.name);
            self.unread.push((extension.to_owned(), format!("{what} ({name} in {})", path.display())));
        }
    }

    /// What has been written, and whether no column is in every sample, as when their members lie apart.
    pub fn finish(self) -> Result<(Contents, bool)> {
        let Self { shards, rows, extensions, unread, .. } = self;
        let (mut columns, mut is_npy, column_of_extension) = extensions.into_columns();
        let mut counts = vec![0; columns.len()];
        for (count, &column) in self.counts.iter().zip(&column_of_extension) {
            counts[column as usize] += count;
        }
        // An image or a number that most samples have is missed where it is not.
        for (column, &count) in columns.iter_mut().zip(&counts).skip(KEY + 1) {
            let is_extra = matches!(column.kind, ColumnKind::Text | ColumnKind::Bytes) || count <= rows / 2;
            column.is_optional = count < rows && is_extra;
        }
        // These columns come last, since the others' numbers are hashed.
        for (extension, what) in unread {
            let named = |name: &str| columns.iter().position(|column| column.name == name);
            match named(&extension).or_else(|| named(column_name(&extension))) {
                Some(column) => columns[column].kind = ColumnKind::Unreadable(what),
                None => columns.push(Column::new(column_name(&extension), ColumnKind::Unreadable(what))),
            }
        }
        is_npy.resize(columns.len(), false);
        if let (0, Some(Column { kind: ColumnKind::Unreadable(what), .. })) = (rows, columns.last()) {
            return Err(Error::invalid(format_args!("there are no samples, only {what}")));
        }
        Ok((Contents { shards, columns, is_npy, column_of_extension }, !counts.contains(&rows)))
    }
}
