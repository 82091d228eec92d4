//! What the names of a shard's members mean, and the columns that their extensions make.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::indexer::ReadBytes;
use crate::error::ReadError;
use crate::formats::ImageFormat;
use crate::formats::npy::NpyArray;
use crate::formats::store::{Column, ColumnKind};
use crate::storage::{Cell, is_junk};
use crate::tensor::DType;

/// The column of the samples' names.
pub(super) const KEY: usize = 0;
/// The most different extensions. More mean that the names do not follow the convention.
const MAX_EXTENSIONS: usize = 256;
/// The most members that are read to find an extension's kind. They are few, since a number among many class
/// names is a name too.
const PROBES: usize = 3;

/// The names of files that describe a data set, without their extensions.
const NOTES: [&str; 13] = [
    "README",
    "LICENSE",
    "LICENCE",
    "COPYING",
    "NOTICE",
    "AUTHORS",
    "CHANGELOG",
    "CITATION",
    "MANIFEST",
    "VERSION",
    "MD5SUMS",
    "SHA256SUMS",
    "_SUCCESS",
];
const NOTE_EXTENSIONS: [&str; 7] = ["txt", "md", "markdown", "rst", "html", "pdf", "cff"];

/// A member's name, in its parts.
pub(super) struct MemberName<'a> {
    /// The sample's name, which runs up to the file name's first dot.
    pub key: &'a [u8],
    /// What follows that dot.
    pub extension: Option<&'a [u8]>,
    /// The key without its folders.
    stem: &'a [u8],
}

impl<'a> MemberName<'a> {
    /// Splits a member's name. Returns `None` for junk, and for what WebDataset keeps for itself, such as
    /// `__meta__/`.
    pub fn of(name: &'a [u8]) -> Option<Self> {
        let parts = name.split(|&byte| byte == b'/');
        let base = parts.clone().next_back().filter(|base| !base.is_empty())?;
        let mut parts = parts.filter(|part| !matches!(*part, b"" | b"." | b".."));
        let top = parts.clone().next()?;
        let is_reserved = top.len() >= 4 && top.starts_with(b"__") && top.ends_with(b"__");
        if is_reserved || parts.any(|part| part == b"__meta__" || is_junk(OsStr::from_bytes(part))) {
            return None;
        }
        let dot = base.iter().position(|&byte| byte == b'.').unwrap_or(base.len());
        let key = &name[..name.len() - base.len() + dot];
        Some(Self { key, extension: base.get(dot + 1..), stem: &base[..dot] })
    }

    /// Whether the member is named like a README or a licence.
    pub fn may_be_note(&self) -> bool {
        let is = |text: &[u8], known: &str| text.eq_ignore_ascii_case(known.as_bytes());
        let title = self.stem.split(|&byte| byte == b'-').next().unwrap_or_default();
        let Some(&note) = NOTES.iter().find(|note| is(title, note)) else { return false };
        let Some(extension) = self.extension else { return true };
        // Among texts, `notice.txt` and `version-2.txt` are samples.
        let is_word = is(extension, "txt") && title != note.as_bytes() && note != "README";
        let is_numbered = self.stem[title.len()..].get(1).is_some_and(u8::is_ascii_digit);
        !is_word && !is_numbered && NOTE_EXTENSIONS.iter().any(|known| is(extension, known))
    }
}

/// The name of an extension's column. Images are one column whatever their format, and `cls` is the label.
pub fn column_name(extension: &str) -> &str {
    let (stem, last) = extension.rsplit_once('.').unwrap_or(("image", extension));
    match extension {
        "cls" => "label",
        _ if ImageFormat::is_extension(last.as_bytes()) => stem,
        _ => extension,
    }
}

/// The number in a `.cls` member.
pub(super) fn class(text: &[u8]) -> Option<i64> {
    str::from_utf8(text).ok()?.trim_start_matches('\u{feff}').trim().parse().ok()
}

struct Extension {
    /// The extension in lower case.
    text: String,
    kind: ColumnKind,
    /// How many more members are looked at in search of one that shows the kind.
    probes_left: usize,
    /// The first extension that asks for the same column name.
    family: usize,
}

impl Extension {
    fn last_part(&self) -> &str {
        self.text.rsplit('.').next().unwrap_or_default()
    }

    /// What a member that starts with `head` holds.
    fn kind_of(&self, head: &[u8]) -> ColumnKind {
        match self.last_part() {
            "cls" | "cls2" | "class" | "index" | "inx" | "id" if class(head).is_some() => {
                ColumnKind::Numbers(DType::I64)
            }
            "cls" | "cls2" | "class" | "index" | "inx" | "id" | "txt" | "text" | "json" | "jsn" => {
                ColumnKind::Text
            }
            "npy" => NpyArray::read(head).map_or_else(ColumnKind::Unreadable, |npy| npy.kind),
            last if ImageFormat::is_extension(last.as_bytes()) || ImageFormat::of(head).is_some() => {
                ColumnKind::Image
            }
            _ => ColumnKind::Bytes,
        }
    }

    /// The extension's rank. Of those that ask for one column name, the lowest gets it. A PNG is often a mask.
    fn rank(&self) -> u8 {
        match self.last_part() {
            _ if column_name(&self.text) == self.text => 0,
            "jpg" | "jpeg" => 1,
            "png" => 3,
            _ => 2,
        }
    }
}

/// The extensions that some shards' members have, numbered as they first appear.
pub(super) struct Extensions {
    all: Vec<Extension>,
    by_spelling: HashMap<Vec<u8>, u32>,
    /// The pairs that ask for one column name and that some sample has both of, the lower first.
    clashes: HashSet<(usize, usize)>,
}

impl Extensions {
    pub fn new() -> Self {
        let key =
            Extension { text: "__key__".to_owned(), kind: ColumnKind::Text, probes_left: 0, family: KEY };
        Self { all: vec![key], by_spelling: HashMap::new(), clashes: HashSet::new() }
    }

    /// The number of the extension of the member that has `len` bytes at `start` in the shard.
    pub fn number(
        &mut self,
        spelling: &[u8],
        read: &ReadBytes<'_>,
        start: u64,
        len: u32,
    ) -> Result<u32, ReadError> {
        let number = match self.by_spelling.get(spelling) {
            Some(&number) => number,
            None => self.add(spelling)?,
        };
        let extension = &mut self.all[number as usize];
        // One damaged member must not make text of all labels, or hide all arrays.
        if extension.probes_left > 0 {
            let mut head = Cell::default();
            read(start, len.min(1 << 16).into(), &mut head)?;
            let kind = extension.kind_of(&head.bytes);
            let is_clear = matches!(kind, ColumnKind::Image | ColumnKind::Numbers(_) | ColumnKind::Flags);
            if is_clear || extension.probes_left == PROBES {
                extension.kind = kind;
            }
            extension.probes_left = if is_clear { 0 } else { extension.probes_left - 1 };
        }
        Ok(number)
    }

    fn add(&mut self, spelling: &[u8]) -> Result<u32, String> {
        let (text, next) = (String::from_utf8_lossy(spelling).to_lowercase(), self.all.len());
        let number = self.all.iter().position(|known| known.text == text).unwrap_or(next);
        if number == MAX_EXTENSIONS {
            return Err(format!(
                "there are over {MAX_EXTENSIONS} extensions; a sample's name ends at its first dot"
            ));
        }
        if number == next {
            let family = self.all.iter().position(|known| column_name(&known.text) == column_name(&text));
            self.all.push(Extension {
                text,
                kind: ColumnKind::Bytes,
                probes_left: PROBES,
                family: family.unwrap_or(next),
            });
        }
        self.by_spelling.insert(spelling.to_owned(), number as u32);
        Ok(number as u32)
    }

    /// Records that one sample has members with both of these extensions.
    pub fn note_together(&mut self, one: u32, other: u32) {
        let (low, high) = (one.min(other) as usize, one.max(other) as usize);
        if self.all[low].family == self.all[high].family {
            self.clashes.insert((low, high));
        }
    }

    /// The columns, whether each holds `.npy` files, and the column of each extension.
    ///
    /// Extensions share the column that they ask for, except one that a sample has beside another of
    /// that column. It gets a column of its own, under its own name.
    pub fn into_columns(self) -> (Vec<Column>, Vec<bool>, Vec<u32>) {
        let mut ranked = Vec::from_iter(0..self.all.len());
        ranked.sort_by_key(|&number| self.all[number].rank());
        let mut sharing: Vec<usize> = Vec::new();
        for number in ranked {
            if !sharing.iter().any(|&other| self.clashes.contains(&(other.min(number), other.max(number)))) {
                sharing.push(number);
            }
        }
        let (mut columns, mut is_npy, mut numbers) = (Vec::<Column>::new(), Vec::new(), Vec::new());
        for (number, extension) in self.all.iter().enumerate() {
            let name = if sharing.contains(&number) { column_name(&extension.text) } else { &extension.text };
            let column = columns.iter().position(|column| column.name == name).unwrap_or(columns.len());
            if column == columns.len() {
                columns.push(Column::new(name, extension.kind.clone()));
                is_npy.push(extension.last_part() == "npy");
            }
            numbers.push(column as u32);
        }
        (columns, is_npy, numbers)
    }
}
