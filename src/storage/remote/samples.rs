//! Remote files that are each one sample, such as images. There may be many millions.

use std::collections::HashMap;
use std::io::{BufReader, Write};
use std::path::Path;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::retry::{Attempts, Retry, missing};
use super::{Depth, Object, Remote, Url, Version};
use crate::error::{Error, ReadError, Result};
use crate::storage::cache::{Claim, EntryKind, Key};
use crate::storage::{Ahead, CacheNeed, Finder, Location};

fn sample_of(remote: &Arc<Remote>, key: String, version: Version) -> Object {
    let mut object = Object::new(Arc::clone(remote), key, version);
    object.is_sample = true;
    object
}

/// The entry in which one opening of a data set notes the version of the file at `key`.
fn version_key(remote: &Remote, key: &str) -> Key {
    Key(EntryKind::Block, xxh3_128_with_seed(key.as_bytes(), remote.nonce))
}

/// The file at `key`, if there is one. The processes of a run ask the store for its version only once.
pub(super) fn sample(remote: &Arc<Remote>, key: String) -> Result<Option<Object>, ReadError> {
    let waited = Attempts::new();
    let claim = remote.cache.claim(version_key(remote, &key))?;
    if let Claim::Present(file) = &claim
        && let Ok((version, _)) = postcard::from_io((BufReader::new(file), &mut []))
    {
        return Ok(Some(sample_of(remote, key, version)));
    }
    let subject = remote.path(&key).display().to_string();
    let Some(version) = remote
        .look_up(&key, Retry::resumed(&remote.settings, &subject, waited))
        .map_err(ReadError::never_skipped)?
    else {
        return Ok(None);
    };
    if let Claim::Granted(mut entry) = claim {
        entry.write_all(&postcard::to_stdvec(&version).expect("it is plain data"))?;
        entry.finish()?;
    }
    Ok(Some(sample_of(remote, key, version)))
}

/// A file of its own is fetched once for each read at most, however small the cache is.
fn need_of(remote: &Remote) -> CacheNeed {
    CacheNeed { bytes: 0, limit: remote.cache.limit() }
}

/// The files below a remote folder, as they were when it was listed.
pub struct RemoteFolder {
    remote: Arc<Remote>,
    /// The folder's key, with a slash unless it is empty.
    folder: String,
    versions: Vec<Version>,
}

impl RemoteFolder {
    /// Lists the folder at `url`, or else the one file there. Returns each file's path from the folder too.
    pub fn list(url: &Path, finder: &Finder) -> Result<(Self, Vec<String>)> {
        let text = finder.with_secrets(url);
        let url = Url::parse(&text)?;
        let (remote, key) = (finder.remote(&url)?, url.key.trim_end_matches('/'));
        let shown = remote.path(key);
        if !remote.can_list() {
            return Err(Error::in_file(
                &shown,
                "a web server cannot list a folder; give `Images` the files' URLs",
            ));
        }
        let about = |failure: ReadError| failure.about(shown.display());
        let mut folder = super::folder_key(key);
        let listed = remote.list(&folder, Depth::All).map_err(about)?;
        let mut files = Vec::from_iter(listed.into_iter().filter_map(|file| Some((file.key, file.version?))));
        if files.is_empty() && !key.is_empty() {
            let file = remote.find_file(key).and_then(|file| file.ok_or_else(missing)).map_err(about)?;
            files.push((file.key, file.version));
            folder.truncate(key.rfind('/').map_or(0, |slash| slash + 1));
        }
        let (paths, versions) =
            files.into_iter().map(|(key, version)| (key[folder.len()..].to_owned(), version)).unzip();
        Ok((Self { remote, folder, versions }, paths))
    }

    /// The folder's URL.
    pub fn path(&self) -> std::path::PathBuf {
        self.remote.path(&self.folder)
    }

    /// The file with this `number` in the listing, which has this `path` from the folder.
    pub fn file(&self, number: usize, path: &Path) -> Location {
        Location::of(sample_of(
            &self.remote,
            format!("{}{}", self.folder, path.display()),
            self.versions[number],
        ))
    }

    pub fn cache_need(&self) -> CacheNeed {
        need_of(&self.remote)
    }
}

/// The stores of a list of URLs.
#[derive(Default)]
pub struct RemoteFiles(HashMap<String, Arc<Remote>>);

impl RemoteFiles {
    pub fn add(&mut self, url: &Path, finder: &Finder) -> Result<()> {
        let text = url.to_string_lossy();
        let parts = Url::parse(&text)?;
        if !self.0.contains_key(parts.root) {
            self.0.insert(parts.root.to_owned(), finder.remote(&parts)?);
            // A server that is mistyped is refused now, and not after a read has waited for it.
            self.exists(url)?;
        }
        Ok(())
    }

    /// The store and the key of a URL that was added.
    fn parts(&self, url: &Path) -> (&Arc<Remote>, String) {
        let text = url.to_string_lossy();
        let url = Url::parse(&text).expect("the URL was added");
        (&self.0[url.root], url.key)
    }

    /// Whether there is a file at `url`. It does not wait long for a server that cannot be reached.
    pub fn exists(&self, url: &Path) -> Result<bool> {
        let (remote, key) = self.parts(url);
        Ok(remote.find_file(&key).map_err(|failure| failure.about(remote.path(&key).display()))?.is_some())
    }

    pub fn file(&self, url: &Path) -> Result<Location, ReadError> {
        let (remote, key) = self.parts(url);
        sample(remote, key)?.map(Location::of).ok_or_else(missing)
    }

    pub fn fetch_ahead(&self, url: &Path, ahead: &mut Ahead) {
        let (remote, key) = self.parts(url);
        // The file's size is not known yet.
        ahead.add(&remote.cache, version_key(remote, &key), remote.cache.block_size() / 8, || {
            let remote = Arc::clone(remote);
            move || {
                if let Ok(Some(object)) = sample(&remote, key) {
                    let _ = crate::storage::Cell::default().fill_whole(&Location::of(object));
                }
            }
        });
    }

    pub fn cache_need(&self) -> Option<CacheNeed> {
        self.0.values().next().map(|remote| need_of(remote))
    }
}
