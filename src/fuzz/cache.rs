//! The cache's files: the stored indices and listings of shards, tokenised text and tables of packed rows.
//!
//! They have checksums, so the bytes say how to damage a sound cache. It must then give what it gave, or an error.

use std::fs;
use std::path::{Path, PathBuf};

use super::saved;
use crate::error::Result;
use crate::formats::{Packing, StoreFormat};
use crate::loader::{Loader, OnError, Pack, Text};
use crate::storage::{Cell, Finder, Storage};

const TOKENIZER: &str = r#"{"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2, "c": 3}, "unk_token": "?"}}"#;

/// All that the cache's tables decide. Damage to the ids of tokens cannot be noticed, so they are left out.
#[derive(Debug, Default, PartialEq)]
struct Contents {
    keys: Vec<String>,
    members: Vec<Vec<u8>>,
    lengths: Vec<usize>,
    positions: Vec<i64>,
}

fn read(folder: &Path) -> Result<Contents> {
    let (storage, mut contents) = (Storage::new().cache(folder.join("cache")), Contents::default());
    let finder = Finder::new(storage.clone());
    let shards =
        StoreFormat::Shards.open(&[folder.join("a.tar.gz")], (None, None), &finder, &mut |_| Ok(()))?;
    for row in 0..shards.rows() {
        contents.keys.push(shards.describe(row));
        for column in 0..shards.columns().len() {
            let mut cell = Cell::default();
            shards.read(row, column, &mut cell).map_err(|failure| failure.about(row))?;
            contents.members.push(cell.bytes);
        }
    }
    let text = Text::builder([folder.join("a.txt")], folder.join("tokenizer.json"));
    let text = text.storage(storage.clone()).open()?;
    for document in 0..text.len() {
        contents.lengths.push(text.document(document)?.len());
    }
    let pack = Pack::builder(4, Some(0)).packing(Packing::BestFit).storage(storage).text(&text)?;
    for batch in Loader::builder().workers(0).on_error(OnError::Fail).open(pack)?.epoch() {
        contents.positions.extend(batch?.slice::<i64>("position_ids")?);
    }
    Ok(contents)
}

/// Files and their cache, which are made once since that takes most of the time.
struct Sound {
    folder: tempfile::TempDir,
    entries: Vec<(PathBuf, Vec<u8>)>,
    contents: Contents,
}

impl Sound {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let shard = include_bytes!("../../tests/fixtures/fuzz/tar/shard.tar");
        let mut packed = Vec::new();
        std::io::copy(&mut flate2::read::GzEncoder::new(&shard[..], Default::default()), &mut packed)
            .unwrap();
        saved(folder.path(), "a.tar.gz", &packed);
        saved(folder.path(), "a.txt", b"a b c\nb\nc c a b b a\na a\n");
        saved(folder.path(), "tokenizer.json", TOKENIZER.as_bytes());
        let contents = read(folder.path()).unwrap();
        let found =
            walkdir::WalkDir::new(folder.path().join("cache")).into_iter().map(|entry| entry.unwrap());
        let files = found.filter(|entry| entry.file_type().is_file()).map(|entry| entry.into_path());
        let mut entries = Vec::from_iter(files.map(|path| (path.clone(), fs::read(path).unwrap())));
        // The names differ from one folder to the next, and an input should always mean the same entry.
        entries.sort_by_key(|(path, bytes)| {
            (path.with_file_name(""), path.extension().map(ToOwned::to_owned), bytes.len())
        });
        Self { folder, entries, contents }
    }
}

/// Each four bytes name an entry, a place in it, and the bits to flip there. With no bits, the entry ends there.
pub fn damaged(bytes: &[u8], _: &Path) -> Result<()> {
    thread_local!(static SOUND: Sound = Sound::new());
    SOUND.with(|sound| {
        let (mut entries, mut has_other_members) = (sound.entries.clone(), false);
        for &[entry, low, high, bits] in bytes.as_chunks().0.iter().take(8) {
            let (path, stored) = &mut entries[usize::from(entry) % sound.entries.len()];
            let Some(place) = usize::from(u16::from_le_bytes([low, high])).checked_rem(stored.len()) else {
                continue;
            };
            has_other_members |= bits != 0 && path.extension().is_some_and(|kind| kind == "unpacked");
            stored[place] ^= bits;
            stored.truncate(if bits == 0 { place } else { usize::MAX });
        }
        entries.iter().for_each(|(path, stored)| fs::write(path, stored).unwrap());
        let mut contents = read(sound.folder.path())?;
        if has_other_members {
            contents.members.clone_from(&sound.contents.members);
        }
        assert_eq!(contents, sound.contents);
        Ok(())
    })
}

#[test]
fn a_cache_with_any_byte_changed_gives_what_it_gave() {
    let folder = Path::new("");
    for entry in 0..8 {
        for place in (0..140).step_by(7) {
            if let Err(error) = damaged(&[entry, place, 0, 1], folder) {
                panic!("entry {entry}, byte {place}: {error}");
            }
        }
    }
}
