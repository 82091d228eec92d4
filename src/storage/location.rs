//! A file that has been found, on this machine or in a store, and what finds it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use super::cache::Cache;
use super::remote::{Object, Remote, Url};
use super::source::{Access, ByteSource};
use super::stamp::{FileStamp, Stamp};
use super::{Storage, look_up};
use crate::error::{Error, ReadError, Result, lock};

/// The number of small requests that are made at a time.
pub const REQUESTS: usize = 64;

/// Where one file is.
#[derive(Clone)]
pub struct Location {
    /// The file's path, or its URL without any secret.
    pub path: PathBuf,
    pub(super) object: Option<Arc<Object>>,
}

impl Location {
    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), object: None }
    }

    pub(super) fn of(object: Object) -> Self {
        Self { path: object.path(), object: Some(Arc::new(object)) }
    }

    pub fn is_remote(&self) -> bool {
        self.object.is_some()
    }

    /// The number of threads on which to read the headers of `files`, as `map_in_order` takes it.
    pub fn threads_for(files: &[Self]) -> usize {
        if files.len() > 1 && files.iter().any(Self::is_remote) { REQUESTS } else { 0 }
    }

    pub fn try_open(&self, access: Access) -> io::Result<ByteSource> {
        match &self.object {
            Some(object) => Ok(object.open(access)),
            None => super::opened::open_for_sample(&self.path).map(ByteSource::Local),
        }
    }

    /// Opens the file to index it, and says which version of it that is.
    pub fn open(&self, access: Access) -> Result<(ByteSource, Stamp)> {
        if let Some(object) = &self.object {
            return Ok((object.open(access), Stamp::Remote(Arc::clone(object))));
        }
        let opened = File::open(&self.path).and_then(|file| Ok((FileStamp::of(&file)?, file)));
        let (stamp, file) = opened.map_err(|cause| Error::reading(&self.path, cause))?;
        Ok((ByteSource::Local(file), Stamp::Local(stamp)))
    }

    /// The file at the path `relative` from this one's folder, if there is one.
    pub fn beside(&self, relative: &Path) -> Result<Option<Self>, ReadError> {
        if let Some(object) = &self.object {
            return Ok(object.beside(&relative.to_string_lossy())?.map(Self::of));
        }
        let path = self.path.with_file_name("").join(relative);
        let found = look_up(&path).map_err(|error| ReadError::caused_by(&error, &error))?;
        Ok(found.map(|_| Self::local(path)))
    }

    /// Fetches a remote file ahead of its use, whole.
    pub fn fetch_ahead(&self, ahead: &mut super::Ahead) {
        if let Some(object) = &self.object {
            object.fetch_ahead(0..object.len(), ahead);
        }
    }
}

impl AsRef<Path> for Location {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

/// The stores and the cache that one data set's paths lead to. It opens each when it is first needed.
#[derive(Default)]
pub struct Finder {
    settings: Arc<Storage>,
    cache: OnceLock<Result<Arc<Cache>>>,
    remotes: Mutex<HashMap<String, Arc<Remote>>>,
    /// The URLs that are known by another form, which has no secrets.
    pub(super) hidden: Mutex<HashMap<PathBuf, String>>,
}

impl Finder {
    pub fn new(settings: Storage) -> Self {
        Self { settings: Arc::new(settings), ..Self::default() }
    }

    pub fn cache(&self) -> Result<Arc<Cache>> {
        let Storage { cache, cache_bytes, .. } = &*self.settings;
        self.cache.get_or_init(|| Cache::open(cache.as_deref(), *cache_bytes).map(Arc::new)).clone()
    }

    /// The whole URL that `url` stands for.
    pub(super) fn with_secrets<'a>(&self, url: &'a Path) -> Cow<'a, str> {
        lock(&self.hidden).get(url).map_or_else(|| url.to_string_lossy(), |whole| whole.clone().into())
    }

    /// The store that has `url`.
    pub(super) fn remote(&self, url: &Url<'_>) -> Result<Arc<Remote>> {
        if let Some(remote) = lock(&self.remotes).get(url.root) {
            return Ok(Arc::clone(remote));
        }
        let remote = Arc::new(Remote::connect(url, Arc::clone(&self.settings), self.cache()?)?);
        Ok(Arc::clone(lock(&self.remotes).entry(url.root.to_owned()).or_insert(remote)))
    }
}
