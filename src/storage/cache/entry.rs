//! The form of an entry of the cache: a body, a footer that describes it, and the footer's place and checksum.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use memmap2::{Mmap, MmapOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use super::Draft;
use crate::error::{Attempt, Result};

/// The body's length, the footer's length and the footer's checksum.
type Tail = [u64; 3];

/// What follows a body of `body_len` bytes.
pub fn footer_bytes(body_len: u64, footer: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_stdvec(footer).expect("it is plain data");
    let tail: Tail = [body_len, bytes.len() as u64, xxh3_64(&bytes)];
    bytes.extend(bytemuck::bytes_of(&tail));
    bytes
}

/// Ends `draft` with `footer`.
pub fn write_footer(draft: &mut Draft, footer: &impl Serialize) -> Result<()> {
    let body_len = draft.file.stream_position();
    draft.write(&footer_bytes(draft.checked(body_len)?, footer))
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
    /// Opens the entry at `path`, unless it is missing or cut short.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        match File::open(path).and_then(Self::of) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.cannot(format_args!("read {}", path.display())),
        }
    }

    /// Reads the footer of an open entry, unless it is cut short.
    pub fn of(file: File) -> io::Result<Option<Self>> {
        let (len, mut tail) = (file.metadata()?.len(), Tail::default());
        let Some(tail_start) = len.checked_sub(size_of::<Tail>() as u64) else { return Ok(None) };
        file.read_exact_at(bytemuck::bytes_of_mut(&mut tail), tail_start)?;
        let [body_len, footer_len, checksum] = tail;
        if body_len.checked_add(footer_len) != Some(tail_start) {
            return Ok(None);
        }
        let mut footer = vec![0; footer_len as usize];
        file.read_exact_at(&mut footer, body_len)?;
        if xxh3_64(&footer) != checksum {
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
