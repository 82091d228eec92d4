//! The form of an entry of the cache: a body, a footer that describes it, and their places and checksum.
//!
//! The checksum covers the footer and the body's tables, which say where samples are. A body may start with samples'
//! own bytes. Those are as large as the user's files, and are trusted as those are.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use memmap2::{Mmap, MmapOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::Xxh3;

use super::Draft;
use crate::error::{Attempt, Result};

/// The place of the body's tables, the body's length, the footer's length and the checksum.
type Tail = [u64; 4];

/// The checksum of the `tables` in `file`, and of the `footer` that follows them.
fn checksum(file: &File, tables: Range<u64>, footer: &[u8]) -> io::Result<u64> {
    const PIECE: u64 = 64 << 10;
    let (mut hasher, mut buffer) = (Xxh3::with_seed(tables.end), vec![0; PIECE as usize]);
    for start in tables.clone().step_by(PIECE as usize) {
        let piece = &mut buffer[..PIECE.min(tables.end - start) as usize];
        file.read_exact_at(piece, start)?;
        hasher.update(piece);
        crate::process::beat();
    }
    hasher.update(footer);
    Ok(hasher.digest())
}

/// What follows the body in `file`, which ends with `tables`.
pub(super) fn footer_bytes(file: &File, tables: Range<u64>, footer: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = postcard::to_stdvec(footer).expect("it is plain data");
    let tail: Tail = [tables.start, tables.end, bytes.len() as u64, checksum(file, tables, &bytes)?];
    bytes.extend(bytemuck::bytes_of(&tail));
    Ok(bytes)
}

/// Ends `draft`, whose tables start at `tables_start`, with `footer`.
pub fn write_footer(draft: &mut Draft, tables_start: u64, footer: &impl Serialize) -> Result<()> {
    let body_len = draft.file.flush().and_then(|()| draft.file.stream_position());
    let bytes = body_len.and_then(|end| footer_bytes(draft.file.get_ref(), tables_start..end, footer));
    draft.write(&draft.checked(bytes)?)
}

/// An entry of the cache, with its footer.
pub struct Entry<F> {
    pub file: File,
    /// The length of the file, and of the body with which it starts.
    pub len: u64,
    pub body_len: u64,
    pub footer: F,
}

impl<F: DeserializeOwned> Entry<F> {
    /// Opens the entry at `path`, unless it is missing or damaged.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        match File::open(path).and_then(Self::of) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.cannot(format_args!("read {}", path.display())),
        }
    }

    /// Reads the footer of an open entry, unless it is damaged.
    pub fn of(file: File) -> io::Result<Option<Self>> {
        let (len, mut tail) = (file.metadata()?.len(), Tail::default());
        let Some(tail_start) = len.checked_sub(size_of::<Tail>() as u64) else { return Ok(None) };
        file.read_exact_at(bytemuck::bytes_of_mut(&mut tail), tail_start)?;
        let [tables_start, body_len, footer_len, stored] = tail;
        if tables_start > body_len || body_len.checked_add(footer_len) != Some(tail_start) {
            return Ok(None);
        }
        let mut footer = vec![0; footer_len as usize];
        file.read_exact_at(&mut footer, body_len)?;
        if checksum(&file, tables_start..body_len, &footer)? != stored {
            return Ok(None);
        }
        Ok(postcard::from_bytes(&footer).ok().map(|footer| Self { file, len, body_len, footer }))
    }

    /// Maps a body of 64-bit numbers.
    pub fn map(&self) -> Result<MappedNumbers> {
        map_numbers(&self.file, self.body_len)
    }
}

/// Maps the first `len` bytes of an entry, which have been written.
#[allow(unsafe_code)]
pub fn map_numbers(entry: &File, len: u64) -> Result<MappedNumbers> {
    // SAFETY: an entry is replaced or removed, but what it holds is never written over.
    let map = unsafe { MmapOptions::new().len(len as usize / 8 * 8).map(entry) };
    map.map(MappedNumbers).cannot("map an index")
}

/// The numbers in the body of an entry. They take memory only while the system has no other use for it.
pub struct MappedNumbers(Mmap);

impl std::ops::Deref for MappedNumbers {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        bytemuck::cast_slice(&self.0)
    }
}
