//! Tar shards in the WebDataset convention: neighbouring members whose names agree up to the first
//! dot of the file name are one sample, and the rest of each name says which column it is.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::files::{Files, Stamp};
use super::names::Names;
use super::npy::Npy;
use super::paths::is_litter;
use super::store::{Cell, Column, Kind, Pace, Store};
use crate::data::image::Format;
use crate::error::{Error, ReadError, Result};
use crate::tensor::DType;

/// More different extensions mean that the names do not follow the convention.
const MAX_COLUMNS: usize = 256;
/// Few, since a number among many class names is a name too.
const PROBES: usize = 3;
const KEY: usize = 0;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Member {
    start: u64,
    len: u32,
    column: u32,
}

pub(super) struct Shards {
    files: Files,
    keys: Names,
    /// Each sample's first member.
    starts: Vec<usize>,
    members: Vec<Member>,
    columns: Vec<Column>,
    /// Each column's members are `.npy` files.
    is_npy: Vec<bool>,
    /// For each column, how many more members are looked at in search of one that shows its kind.
    doubts: Vec<usize>,
    by_extension: HashMap<Vec<u8>, u32>,
}

/// Images are one column whatever their format, and `cls` is the label.
pub(super) fn column_name(extension: &str) -> &str {
    let (stem, last) = extension.rsplit_once('.').unwrap_or(("image", extension));
    match extension {
        "cls" => "label",
        _ if Format::is_extension(last.as_bytes()) => stem,
        _ => extension,
    }
}

/// Keeps its buffer when the tar crate seeks past a small member.
struct Skipping {
    reader: BufReader<File>,
    position: u64,
}

impl Read for Skipping {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer).inspect(|&len| self.position += len as u64)
    }
}

impl Seek for Skipping {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Current(by) => {
                self.reader.seek_relative(by).map(|()| self.position.wrapping_add_signed(by))?
            }
            _ => self.reader.seek(to)?,
        };
        Ok(self.position)
    }
}

impl Shards {
    pub fn open(paths: &[PathBuf], _wanted: Option<&[String]>, pace: &mut Pace<'_, '_>) -> Result<Self> {
        let mut shards = Self {
            files: Files::default(),
            keys: Names::default(),
            starts: Vec::new(),
            members: Vec::new(),
            columns: vec![Column::new("__key__", Kind::Text)],
            is_npy: vec![false],
            doubts: vec![0],
            by_extension: HashMap::new(),
        };
        for path in paths {
            shards.index(path, pace)?;
            shards.files.push(
                path,
                Stamp::of(&File::open(path).map_err(|cause| Error::reading(path, cause))?)
                    .map_err(|cause| Error::reading(path, cause))?,
                shards.starts.len() - shards.files.rows(),
            );
        }
        // Samples whose members lie apart look like several, each with one member.
        let mut alone = (0..shards.starts.len()).filter(|&row| shards.members(row).len() == 1).take(100_000);
        let mut seen = HashMap::new();
        let is_apart = |&row: &usize| {
            let column = shards.members(row)[0].column;
            seen.insert((shards.files.find(row).0, shards.keys.get(row)), column)
                .is_some_and(|other| other != column)
        };
        if let Some(row) = alone.find(is_apart) {
            let remedy = "pack each sample's files together, as `tar --sort=name` does";
            return Err(Error::invalid(format_args!(
                "{}: its members lie apart; {remedy}",
                shards.describe(row)
            )));
        }
        drop(seen);
        Ok(shards)
    }

    fn index(&mut self, path: &Path, pace: &mut Pace<'_, '_>) -> Result<()> {
        let fault = |problem: &dyn std::fmt::Display| Error::in_file(path, problem);
        let unread = |cause: io::Error| Error::reading(path, cause);
        let damaged = |cause: io::Error, problem: &dyn std::fmt::Display| match unread(cause) {
            error if error.is_system_failure() => error,
            _ => fault(problem),
        };
        let file = File::open(path).map_err(unread)?;
        let (len, mut start) = (file.metadata().map_err(unread)?.len(), [0; 4]);
        file.read_exact_at(&mut start, 0).map_err(|cause| damaged(cause, &"the file is empty"))?;
        if matches!(start, [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd] | [0xfd, b'7', b'z', b'X']) {
            return Err(fault(&"a compressed shard cannot be read in any order; decompress it to a .tar"));
        }
        let reader = BufReader::with_capacity(4096, file.try_clone().map_err(unread)?);
        let mut archive = tar::Archive::new(Skipping { reader, position: 0 });
        let (first, mut end) = (self.starts.len(), 0);
        for entry in archive.entries_with_seek().map_err(unread)? {
            let entry = entry.map_err(|cause| match end {
                0 => damaged(cause, &"it is not a tar file"),
                _ => damaged(cause, &format_args!("the shard is damaged or cut short after byte {end}")),
            })?;
            let (start, size) = (entry.raw_file_position(), entry.size());
            let name = entry.path_bytes();
            let in_member =
                |problem: &str| fault(&format_args!("{}: {problem}", String::from_utf8_lossy(&name)));
            end = start
                .checked_add(size)
                .filter(|&end| end <= len)
                .ok_or_else(|| in_member("the shard is cut short"))?;
            let kind = entry.header().entry_type();
            if kind.is_hard_link() || kind.is_symlink() {
                return Err(in_member("it is a link; pack it with `tar --dereference --hard-dereference`"));
            }
            if kind.is_file() {
                let size = size.try_into().map_err(|_| in_member("it exceeds the limit of 4 GiB"))?;
                self.add(&name, (start, size), first, &file)
                    .map_err(|failure| in_member(&failure.to_string()).with_errno(failure.errno()))?;
            }
            pace.found(self.starts.len())?;
        }
        // An archive ends with empty blocks. Without them, the copy stopped between two members.
        if len < end.next_multiple_of(512) + 512 {
            return Err(fault(&"the shard is cut short"));
        }
        Ok(())
    }

    /// `first` is the shard's first sample.
    fn add(
        &mut self,
        name: &[u8],
        (start, len): (u64, u32),
        first: usize,
        file: &File,
    ) -> Result<(), ReadError> {
        let mut parts = name.split(|&byte| byte == b'/');
        let base = parts.clone().next_back().unwrap_or_default();
        let is_litter = parts.any(|part| !matches!(part, b"." | b"..") && is_litter(OsStr::from_bytes(part)));
        let Some(dot) = base.iter().position(|&byte| byte == b'.').filter(|_| !is_litter) else {
            return Ok(());
        };
        let (key, extension) = (&name[..name.len() - base.len() + dot], &base[dot + 1..]);
        let column = match self.by_extension.get(extension) {
            Some(&column) if self.doubts[column as usize] == 0 => column,
            _ => self.add_column(extension, (start, len), file)?,
        };
        let rows = self.starts.len();
        if rows == first || self.keys.get(rows - 1) != key {
            self.keys.push(key);
            self.starts.push(self.members.len());
        } else if self.members(rows - 1).iter().any(|member| member.column == column) {
            return Err(format!(
                "its sample has a member for `{}` already",
                self.columns[column as usize].name
            )
            .into());
        }
        self.members.push(Member { start, len, column });
        Ok(())
    }

    fn add_column(
        &mut self,
        spelling: &[u8],
        (start, len): (u64, u32),
        file: &File,
    ) -> Result<u32, ReadError> {
        let extension = String::from_utf8_lossy(spelling).to_lowercase();
        let (name, last) = (column_name(&extension), extension.rsplit('.').next().unwrap_or_default());
        let mut cell = Cell::default();
        cell.fill(file, start, len.min(1 << 16).into())?;
        let kind = match last {
            _ if Format::is_extension(last.as_bytes()) || Format::of(&cell.bytes).is_some() => Kind::Image,
            "cls" | "cls2" | "class" | "index" | "inx" | "id" if class(&cell.bytes).is_some() => {
                Kind::Numbers(DType::I64)
            }
            "cls" | "cls2" | "class" | "index" | "inx" | "id" | "txt" | "text" | "json" | "jsn" => Kind::Text,
            "npy" => Npy::read(&cell.bytes).map_or_else(Kind::Unreadable, |npy| npy.kind),
            _ => Kind::Bytes,
        };
        let column = self.columns.iter().position(|column| column.name == name).unwrap_or_else(|| {
            self.columns.push(Column::new(name, kind.clone()));
            self.doubts.push(PROBES);
            self.is_npy.push(last == "npy");
            self.columns.len() - 1
        });
        // One damaged member must not make text of all labels, or hide all arrays.
        if self.doubts[column] > 0 {
            let is_clear = matches!(kind, Kind::Image | Kind::Numbers(_) | Kind::Flags);
            self.doubts[column] = if is_clear { 0 } else { self.doubts[column] - 1 };
            if is_clear {
                self.columns[column].kind = kind;
            }
        }
        if self.columns.len() > MAX_COLUMNS {
            return Err(format!(
                "there are over {MAX_COLUMNS} extensions; a sample's name ends at its first dot"
            )
            .into());
        }
        self.by_extension.insert(spelling.to_owned(), column as u32);
        Ok(column as u32)
    }

    fn members(&self, row: usize) -> &[Member] {
        &self.members[self.starts[row]..self.starts.get(row + 1).copied().unwrap_or(self.members.len())]
    }
}

fn class(text: &[u8]) -> Option<i64> {
    str::from_utf8(text).ok()?.trim_start_matches('\u{feff}').trim().parse().ok()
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
        let member = self.members(row).iter().find(|member| member.column as usize == column);
        let member = member.ok_or_else(|| format!("it has no member for `{name}`"))?;
        self.files.read(self.files.find(row).0, member.start, member.len.into(), cell)?;
        if self.is_npy[column] {
            let npy = Npy::read(&cell.bytes).map_err(|problem| format!("its `{name}` is {problem}"))?;
            if npy.kind != *kind || cell.bytes.len() != npy.start + npy.len {
                return Err(format!(
                    "its `{name}` is cut short, or has another type than the first sample's"
                )
                .into());
            }
            cell.bytes.drain(..npy.start);
            cell.shape = npy.shape;
        } else if let Kind::Numbers(_) = kind {
            let class = class(&cell.bytes).ok_or_else(|| format!("its `{name}` is not a whole number"))?;
            cell.set(&class.to_ne_bytes());
        }
        Ok(())
    }

    fn describe(&self, row: usize) -> String {
        let (key, path) =
            (String::from_utf8_lossy(self.keys.get(row)), self.files.path(self.files.find(row).0));
        format!("{key} in {}", path.display())
    }

    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        (0..self.rows()).for_each(|row| hasher.update(self.keys.get(row)));
        hasher.update(bytemuck::cast_slice(&self.members));
        Ok(())
    }

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_contents(hasher)
    }
}
