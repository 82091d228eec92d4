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
use crate::error::{Error, Result, warn};
use crate::storage::{FileSuffixes, Finder, Location, hash_names, without_secrets};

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

    /// Opens the files that `paths` stand for.
    pub(crate) fn open(
        self,
        paths: &[PathBuf],
        (split, columns): (Option<&str>, Option<&[String]>),
        finder: &Finder,
        callback: &mut ProgressCallback<'_>,
    ) -> Result<Arc<OpenStore>> {
        let files = match self.suffixes() {
            Some(suffixes) => suffixes.expand(paths, split, finder)?,
            None if split.is_some() => {
                return Err(Error::invalid("give an image folder's split as its root"));
            }
            None => paths.iter().map(Location::local).collect(),
        };
        let roots = Vec::from_iter(paths.iter().map(|path| without_secrets(path)));
        let is_lone = match (&roots[..], &files[..]) {
            ([given], [found]) => given.file_name() == found.path.file_name(),
            _ => false,
        };
        self.open_found(Found { roots: &roots, files: &files, is_lone }, columns, finder, callback)
    }

    /// Opens files that have been found.
    #[cfg_attr(not(feature = "parquet"), allow(unused_variables))]
    pub(crate) fn open_found(
        self,
        Found { roots, files, is_lone }: Found<'_>,
        columns: Option<&[String]>,
        finder: &Finder,
        callback: &mut ProgressCallback<'_>,
    ) -> Result<Arc<OpenStore>> {
        let (named, progress) = (if is_lone { &[] } else { files }, &mut ProgressThrottle::new(callback));
        let mut digests = None;
        let store: Box<dyn Store> = match self {
            Self::Images => Box::new(ImageFolder::open(&files[0].path, finder, progress)?),
            Self::Shards => {
                let (shards, stored) = Shards::open(files, (columns, named), finder, progress)?;
                digests = Some(stored);
                Box::new(shards)
            }
            #[cfg(feature = "parquet")]
            Self::Parquet => Box::new(super::parquet::Parquet::open(roots, files, columns, progress)?),
            Self::Safetensors => Box::new(Safetensors::open(files, columns)?),
            Self::Tokens(windows) => Box::new(Tokens::open(files, windows)?),
        };
        if store.rows() == 0 {
            return Err(Error::in_file(&files[0].path, "there are no samples"));
        }
        let digests = digests.map_or_else(|| Digests::of(&*store, named), Ok)?;
        Ok(Arc::new(OpenStore { store, digests }))
    }
}

/// The files of a data set, or its image folder.
pub(crate) struct Found<'a> {
    /// The paths through which they were found, which decide what folders give columns.
    pub roots: &'a [PathBuf],
    pub files: &'a [Location],
    /// Whether the user named the only one. Its name then only says where the data is.
    pub is_lone: bool,
}

/// What identifies a store's data.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(super) struct Digests {
    fingerprint: u64,
    content: u64,
}

impl Digests {
    /// `named` are the files whose names are part of the data.
    pub fn of(store: &dyn Store, named: &[Location]) -> Result<Self> {
        let mut hasher = Xxh3::new();
        store.hash_into(&mut hasher)?;
        let fingerprint = hasher.digest();
        hash_names(named, &mut hasher);
        store.hash_contents(&mut hasher)?;
        Ok(Self { fingerprint, content: hasher.digest() >> 1 })
    }
}

/// A store, and what identified its data when it was opened.
pub struct OpenStore {
    store: Box<dyn Store>,
    digests: Digests,
}

impl OpenStore {
    /// Opens a list of image files.
    pub(crate) fn of_images(
        paths: &[PathBuf],
        labels: Option<ImageLabels>,
        finder: &Finder,
    ) -> Result<Arc<Self>> {
        Self::new(Box::new(ImageList::open(paths, labels, finder)?)).map(Arc::new)
    }

    /// Takes the digests of `store`.
    pub(crate) fn new(store: Box<dyn Store>) -> Result<Self> {
        Ok(Self { digests: Digests::of(&*store, &[])?, store })
    }

    /// Prints each of the store's [warnings](Store::warnings).
    pub(crate) fn print_warnings(&self) {
        for warning in self.warnings(false) {
            warn(&warning);
        }
    }

    /// The result of [`Store::hash_into`].
    pub fn fingerprint(&self) -> u64 {
        self.digests.fingerprint
    }

    /// 63 bits that cover the fingerprint, the files' names and [`Store::hash_contents`]. They depend on
    /// neither the folder that the files are in nor their times.
    pub fn content_digest(&self) -> u64 {
        self.digests.content
    }
}

impl Deref for OpenStore {
    type Target = dyn Store;

    fn deref(&self) -> &Self::Target {
        &*self.store
    }
}
