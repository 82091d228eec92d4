//! The files of a text, divided into units: one large file, or a run of small ones, which make one piece.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::lines::LineReader;
use super::table::TableReader;
use super::{DocumentKind, TextOptions};
use crate::error::{Error, Result};
use crate::formats::documents::{Origin, Place};
use crate::storage::{Access, ByteSource, FileSuffixes, Finder, Location, Stamp};

/// The size below which a file shares a unit with its neighbours.
const SMALL_FILE: u64 = 128 << 10;
/// The most bytes and files in a unit of small files.
const GROUP_BYTES: u64 = 2 << 20;
const GROUP_FILES: usize = 4096;
/// What would be misread as lines of text.
const REFUSED: [&str; 11] = ["7z", "arrow", "br", "bz2", "csv", "lz4", "lzma", "tar", "tsv", "xz", "zip"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    JsonLines,
    Parquet,
    Plain,
}

impl Format {
    fn of(path: &Path, options: &TextOptions) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let wants_records = options.column.is_some() || options.kind == DocumentKind::Conversation;
        let mut format = if wants_records { Self::JsonLines } else { Self::Plain };
        for extension in name.split('.').skip(1) {
            match extension {
                "json" | "jsonl" | "ndjson" => format = Self::JsonLines,
                "parquet" | "pq" => format = Self::Parquet,
                "txt" => format = Self::Plain,
                _ if REFUSED.contains(&extension) => {
                    let formats = "JSON Lines or text, plain or under gzip or zstd, or Parquet";
                    return Err(Error::in_file(
                        path,
                        format_args!(".{extension} is not read; give {formats}"),
                    ));
                }
                _ => {}
            }
        }
        match format {
            Self::Plain if wants_records => Err(Error::in_file(path, "a text file has no columns")),
            Self::JsonLines | Self::Parquet if options.kind == DocumentKind::File => {
                Err(Error::in_file(path, "only a text file can be one document"))
            }
            _ => Ok(format),
        }
    }
}

/// One of the user's files, as it was when it was listed.
pub(super) struct TextFile {
    pub location: Location,
    pub stamp: Stamp,
    pub format: Format,
}

impl TextFile {
    pub fn open(&self) -> Result<ByteSource> {
        Ok(self.location.open(Access::Blocks)?.0)
    }

    /// Fails if the file has changed since it was listed, so that what was read of it must not be kept.
    fn check(&self) -> Result<()> {
        if self.location.open(Access::Blocks)?.1.is_same(&self.stamp) {
            return Ok(());
        }
        Err(Error::in_file(&self.location.path, "the file changed while it was tokenised")
            .with_errno(Some(libc::ESTALE)))
    }
}

/// Files whose pieces are named and read together.
pub(super) struct Unit {
    pub files: Range<usize>,
    pub key: u128,
    pub bytes: u64,
    /// Whether the unit is a single piece.
    pub is_whole: bool,
}

/// Is given each line's or row's document, or what is wrong with it. `None` only lets it end a long wait.
pub(super) type Take<'a> = dyn FnMut(Option<(Place, Result<&str, String>)>) -> Result<()> + 'a;

/// How far a piece went.
pub(super) struct PieceEnd {
    pub lines: u64,
    /// The bytes of the file up to the piece's end, unless it is the last.
    pub next: Option<u64>,
}

/// Reads a file's pieces, in rising order.
pub(super) trait PieceReader {
    /// Reads the piece with this number or, with `None`, the whole file.
    fn read(&mut self, number: Option<u32>, take: &mut Take<'_>) -> Result<PieceEnd>;
}

pub(super) struct Units {
    pub files: Arc<[TextFile]>,
    pub units: Vec<Unit>,
    pub options: TextOptions,
}

impl Units {
    pub fn list(paths: &[PathBuf], options: TextOptions) -> Result<Self> {
        let mut files = Vec::new();
        let finder = Finder::new(options.storage.clone());
        for location in FileSuffixes::TEXT.expand(paths, options.split.as_deref(), &finder)? {
            let (format, stamp) = (Format::of(&location.path, &options)?, location.open(Access::Blocks)?.1);
            files.push(TextFile { location, stamp, format });
        }
        let plain = files.iter().find(|file| file.format == Format::Plain);
        if let (Some(plain), [_]) = (plain, paths)
            && files.iter().any(|file| file.format != Format::Plain)
        {
            let remedy = "give a pattern for each kind that is to be read";
            return Err(Error::in_file(
                &plain.location.path,
                format_args!("it lies among JSON or Parquet files; {remedy}"),
            ));
        }
        let (mut units, mut start) = (Vec::new(), 0);
        while start < files.len() {
            let (mut end, mut bytes) = (start + 1, files[start].stamp.len());
            let is_small = bytes < SMALL_FILE;
            while is_small
                && bytes < GROUP_BYTES
                && end - start < GROUP_FILES
                && let Some(next) = files.get(end).filter(|next| next.stamp.len() < SMALL_FILE)
            {
                (end, bytes) = (end + 1, bytes + next.stamp.len());
            }
            let is_whole = is_small || options.kind == DocumentKind::File;
            units.push(Unit { files: start..end, key: key_of(&files[start..end])?, bytes, is_whole });
            start = end;
        }
        Ok(Self { files: files.into(), units, options })
    }

    /// A hash of all the files' names and stamps.
    pub fn key(&self) -> u128 {
        let mut hasher = Xxh3::new();
        self.units.iter().for_each(|unit| hasher.update(&unit.key.to_le_bytes()));
        hasher.digest128()
    }

    pub fn bytes(&self) -> u64 {
        self.units.iter().map(|unit| unit.bytes).sum()
    }

    /// Waits until any further write to one of the files would change its stamp.
    pub fn settle(&self) {
        self.files.iter().for_each(|file| file.stamp.settle());
    }

    pub fn origin(&self) -> Origin {
        let (files, kind) = (Arc::clone(&self.files), self.options.kind);
        Origin(Arc::new(move |file, line| {
            let path = files[file].location.path.display();
            match files[file].format {
                _ if kind == DocumentKind::File => path.to_string(),
                Format::Parquet => format!("row {line} of {path}"),
                _ => format!("line {} of {path}", line + 1),
            }
        }))
    }

    fn open<'a>(&'a self, file: &'a TextFile) -> Result<Box<dyn PieceReader + 'a>> {
        Ok(match file.format {
            Format::Parquet => Box::new(TableReader::new(file, &self.options)),
            _ => Box::new(LineReader::open(file, &self.options)?),
        })
    }

    /// Reads one of a unit's pieces. `reader` is kept from the unit's earlier ones.
    pub fn read<'a>(
        &'a self,
        (unit, number): (&Unit, u32),
        reader: &mut Option<Box<dyn PieceReader + 'a>>,
        take: &mut Take<'_>,
    ) -> Result<PieceEnd> {
        let files = &self.files[unit.files.clone()];
        if !unit.is_whole {
            let reader = match reader {
                Some(reader) => reader,
                None => reader.insert(self.open(&files[0])?),
            };
            let end = reader.read(Some(number), take);
            files[0].check()?;
            return end;
        }
        for (file, number) in files.iter().zip(0..) {
            let end = self.open(file)?.read(None, &mut |line| {
                take(line.map(|(place, document)| (Place { file: number, ..place }, document)))
            });
            file.check()?;
            end?;
        }
        Ok(PieceEnd { lines: 0, next: None })
    }
}

fn key_of(files: &[TextFile]) -> Result<u128> {
    let mut hasher = Xxh3::new();
    for file in files {
        // The same file may be reached through links or `..`.
        let Location { path, .. } = &file.location;
        let real = if file.location.is_remote() { Ok(path.clone()) } else { path.canonicalize() };
        let path = real.map_err(|cause| Error::reading(path, cause))?;
        hasher.update(path.as_os_str().as_bytes());
        hasher.update(&[0, file.format as u8]);
        file.stamp.hash_into(&mut hasher);
    }
    Ok(hasher.digest128())
}
