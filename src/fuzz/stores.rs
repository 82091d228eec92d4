//! The formats that a loader reads in place.

use std::path::{Path, PathBuf};

use super::saved;
use crate::error::{Error, Result};
use crate::formats::{StoreFormat, Windows, guard_decoder};
use crate::storage::{Cell, Finder, Storage};
use crate::tensor::DType;

const MOST_ROWS: usize = 64;

/// Reads the first rows, and then again backwards from a fresh opening, which has to seek for them.
fn read(format: StoreFormat, path: PathBuf, folder: &Path) -> Result<()> {
    let (paths, finder) = ([path], Finder::new(Storage::new().cache(folder.join("cache"))));
    let open = || format.open(&paths, (None, None), &finder, &mut |_| Ok(()));
    let (forwards, backwards) = (open()?, open()?);
    let (rows, columns) = (forwards.rows().min(MOST_ROWS), forwards.columns().len().min(16));
    let cell = |store: &dyn crate::formats::Store, (row, column)| {
        let mut cell = Cell::default();
        guard_decoder(|| match store.has(row, column)? {
            true => store.read(row, column, &mut cell).map(|()| Some((cell.shape, cell.bytes))),
            false => Ok(None),
        })
        .map_err(|failure| failure.about(store.describe(row)))
    };
    let places = Vec::from_iter((0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))));
    let firsts = Vec::from_iter(places.iter().map(|&place| cell(&**forwards, place)));
    for (&place, first) in places.iter().zip(&firsts).rev() {
        if let (Ok(first), Ok(second)) = (first, cell(&**backwards, place)) {
            assert_eq!(*first, second, "the cell at {place:?} depends on the order of reading");
        }
    }
    let all = Vec::from_iter(0..columns);
    forwards.blocks(&all);
    forwards.shards(&all, 2);
    firsts.into_iter().try_for_each(|first| first.map(drop).map_err(Error::invalid))
}

pub fn parquet(bytes: &[u8], folder: &Path) -> Result<()> {
    read(StoreFormat::Parquet, saved(folder, "data.parquet", bytes), folder)
}

pub fn safetensors(bytes: &[u8], folder: &Path) -> Result<()> {
    read(StoreFormat::Safetensors, saved(folder, "data.safetensors", bytes), folder)
}

/// Each header gets its right checksum, since hardly any change would get past that otherwise.
pub fn tar(bytes: &[u8], folder: &Path) -> Result<()> {
    let mut bytes = bytes.to_vec();
    for header in bytes.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[257..].starts_with(b"ustar"))
    {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    read(StoreFormat::Shards, saved(folder, "data.tar", &bytes), folder)
}

/// If Megatron's index is among the bytes, it and all after it become a file of their own.
pub fn tokens(bytes: &[u8], folder: &Path) -> Result<()> {
    let (tokens, index) = bytes.split_at(memchr::memmem::find(bytes, b"MMIDIDX").unwrap_or(bytes.len()));
    if !index.is_empty() {
        saved(folder, "data.idx", index);
    }
    let windows = Windows { dtype: Some(DType::U16), length: 3, stride: 2 };
    read(StoreFormat::Tokens(windows), saved(folder, "data.bin", tokens), folder)
}
