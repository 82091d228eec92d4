//! Opens the files of any format as a store, and takes the digests that tell its data from other data.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::folder::ImageFolder;
use super::listed::{ImageLabels, ImageList};
use super::progress::{ProgressCallback, ProgressThrottle};
use super::safetensors::Safetensors;
use super::shards::Shards;
use super::store::Store;
use super::tokens::{Tokens, Windows};
use crate::error::{Error, Result};
use crate::process::warn;
use crate::storage::{FileSuffixes, hash_names};

/// A way to store a data set in files.
#[derive(Clone, Copy, Debug)]
pub enum StoreFormat {
    Images,
    Shards,
    #[cfg(feature = "parquet")]
    Parquet,
    Safetensors,
    Tokens(Windows),
}

impl StoreFormat {
    /// How the format's files are named. An image folder has no one suffix.
    pub(crate) fn suffixes(self) -> Option<FileSuffixes> {
        match self {
            Self::Images => None,
            Self::Shards => Some(FileSuffixes::TAR),
            #[cfg(feature = "parquet")]
            Self::Parquet => Some(FileSuffixes::PARQUET),
            Self::Safetensors => Some(FileSuffixes::SAFETENSORS),
            Self::Tokens(_) => Some(FileSuffixes::TOKENS),
        }
    }

    /// Opens the files that `paths` stand for. The paths were found through `roots`, which decide what folders
    /// give columns.
    #[cfg_attr(not(feature = "parquet"), allow(unused_variables))]
    pub(crate) fn open(
        self,
        roots: &[PathBuf],
        paths: &[PathBuf],
        split: Option<&str>,
        columns: Option<&[String]>,
        callback: &mut ProgressCallback<'_>,
    ) -> Result<Arc<OpenStore>> {
        let files = match self.suffixes() {
            Some(suffixes) => suffixes.expand(paths, split)?,
            None => paths.to_vec(),
        };
        let progress = &mut ProgressThrottle::new(callback);
        let store: Box<dyn Store> = match self {
            Self::Images if split.is_some() => {
                return Err(Error::invalid("give an image folder's split as its root"));
            }
            Self::Images => Box::new(ImageFolder::open(&files[0], progress)?),
            Self::Shards => Box::new(Shards::open(&files, columns, progress)?),
            #[cfg(feature = "parquet")]
            Self::Parquet => Box::new(super::parquet::Parquet::open(roots, &files, columns, progress)?),
            Self::Safetensors => Box::new(Safetensors::open(&files, columns)?),
            Self::Tokens(windows) => Box::new(Tokens::open(&files, windows)?),
        };
        if store.rows() == 0 {
            return Err(Error::in_file(&files[0], "there are no samples"));
        }
        // The name of a lone file or image folder that the user gave only says where the data is.
        let is_lone = match (paths, &files[..]) {
            ([given], [found]) => given.file_name() == found.file_name(),
            _ => false,
        };
        OpenStore::new(store, if is_lone { &[] } else { &files }).map(Arc::new)
    }
}

/// A store, and what identified its data when it was opened.
pub struct OpenStore {
    store: Box<dyn Store>,
    fingerprint: u64,
    content_digest: u64,
}

impl OpenStore {
    /// Opens a list of image files.
    pub(crate) fn of_images(paths: &[PathBuf], labels: Option<ImageLabels>) -> Result<Arc<Self>> {
        Self::new(Box::new(ImageList::open(paths, labels)?), &[]).map(Arc::new)
    }

    /// Takes the digests of `store`. `named` are the files whose names are part of the data.
    pub(crate) fn new(store: Box<dyn Store>, named: &[PathBuf]) -> Result<Self> {
        let mut hasher = Xxh3::new();
        store.hash_into(&mut hasher)?;
        let fingerprint = hasher.digest();
        hash_names(named, &mut hasher);
        store.hash_contents(&mut hasher)?;
        Ok(Self { store, fingerprint, content_digest: hasher.digest() >> 1 })
    }

    /// Prints each of the store's [warnings](Store::warnings).
    pub(crate) fn print_warnings(&self) {
        for warning in self.warnings(false) {
            warn(&warning);
        }
    }

    /// The result of [`Store::hash_into`].
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// 63 bits that cover the fingerprint, the files' names and [`Store::hash_contents`]. They depend on
    /// neither the folder that the files are in nor their times.
    pub fn content_digest(&self) -> u64 {
        self.content_digest
    }
}

impl Deref for OpenStore {
    type Target = dyn Store;

    fn deref(&self) -> &Self::Target {
        &*self.store
    }
}
