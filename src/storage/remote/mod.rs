//! Files in object stores, on web servers and on the Hugging Face Hub.
//!
//! A [`Client`] makes single requests. [`retry`] repeats them, a [`download`] goes on where a cut one stopped, and an
//! [`Object`] reads one version of a file through the cache.

#[cfg(feature = "cli")]
mod browse;
#[cfg(feature = "remote")]
mod client;
mod download;
mod listing;
mod object;
mod reader;
mod retry;
mod samples;
mod url;

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

#[cfg(feature = "cli")]
pub use self::browse::PathKind;
pub(super) use self::listing::find;
pub use self::object::Object;
pub use self::reader::ObjectReader;
use self::retry::{Failure, Retry};
pub use self::retry::{OUTAGE, impatiently};
pub use self::samples::{RemoteFiles, RemoteFolder};
use self::url::Scheme;
pub(super) use self::url::Url;
pub use self::url::{is_url, without_secrets};
use super::Storage;
use super::cache::Cache;
use crate::error::{ReadError, Result};

/// What a store says about a file that changes with its contents.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
struct Version {
    len: u64,
    /// The hash of the file's ETag, or else of the time of its last change.
    tag: Option<u64>,
    /// Whether other contents would be sure to get another tag. Only then may another run use what was cached.
    is_lasting: bool,
}

impl Version {
    fn new(len: u64, tag: Option<&str>) -> Self {
        // A listing may give a tag without the quotes that it has in a header.
        let hash =
            |tag: &str| xxhash_rust::xxh3::xxh3_64(tag.trim_start_matches("W/").trim_matches('"').as_bytes());
        Self { len, tag: tag.map(hash), is_lasting: tag.is_some() }
    }
}

/// A file or a folder in a listing.
struct Listed {
    /// Its whole key, with no slash at the end.
    key: String,
    /// A folder has none.
    version: Option<Version>,
}

/// What the keys in the folder `key` start with.
fn folder_key(key: &str) -> String {
    key.split('/').filter(|name| !name.is_empty()).flat_map(|name| [name, "/"]).collect()
}

/// How far down a listing goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Depth {
    /// The files and the folders that are directly in the folder.
    Top,
    /// Every file below the folder.
    All,
}

/// The answer to a request for some bytes of a file.
struct Answer {
    /// The place in the file at which the body starts.
    start: u64,
    /// Whether the server has ignored the range, and sends the whole file.
    is_whole: bool,
    /// The file's length and tag, as far as the answer tells them.
    len: Option<u64>,
    tag: Option<u64>,
    /// Gives the body's next bytes, or `None` at its end.
    body: Box<dyn FnMut() -> Result<Option<Bytes>, Failure> + Send>,
}

/// One bucket, server or repository. A key is a file's path in it. A client can be used after a fork.
trait Client: Send + Sync {
    /// What, besides the URL, says which files are meant, such as the server that stands in for S3.
    fn endpoint(&self) -> &str;

    fn look_up(&self, key: &str) -> Result<Version, Failure>;

    /// Adds one page of a listing to `found`, and returns what asks for the next. `folder` ends with a slash, unless
    /// it is empty.
    fn list(
        &self,
        folder: &str,
        depth: Depth,
        page: Option<&str>,
        found: &mut Vec<Listed>,
    ) -> Result<Option<String>, Failure>;

    fn get(&self, key: &str, bytes: Range<u64>) -> Result<Answer, Failure>;
}

/// One bucket, server or repository, as one data set uses it.
pub(super) struct Remote {
    client: Box<dyn Client>,
    scheme: Scheme,
    /// The start of its URLs, without any secret.
    root: String,
    settings: Arc<Storage>,
    cache: Arc<Cache>,
    /// A random number in the names of the entries that no later opening may use.
    nonce: u64,
}

impl Remote {
    pub fn connect(url: &Url<'_>, settings: Arc<Storage>, cache: Arc<Cache>) -> Result<Self> {
        let root = url.shown_root();
        #[cfg(not(feature = "remote"))]
        let client: Result<_, ReadError> = Err("URLs need ringfeed's feature `remote`".into());
        #[cfg(feature = "remote")]
        let client = Retry::for_opening(&settings, &root).run(|| client::connect(url, &settings));
        let client = client.map_err(|failure| failure.about(&root))?;
        Ok(Self { client, scheme: url.scheme, root, settings, cache, nonce: RandomState::new().hash_one(0) })
    }

    /// The URL of `key` without any secret, which is how messages and digests name the file.
    fn path(&self, key: &str) -> PathBuf {
        format!("{}/{}", self.root, self.scheme.shown_key(key)).into()
    }

    fn can_list(&self) -> bool {
        self.scheme != Scheme::Http
    }

    /// The present version of the file at `key`, if there is one.
    fn look_up(&self, key: &str, mut retry: Retry<'_>) -> Result<Option<Version>, ReadError> {
        retry.run(|| match self.client.look_up(key) {
            Err(Failure::Missing) => Ok(None),
            found => found.map(Some),
        })
    }

    /// The file at `key`, if there is one. It does not wait long for a server that cannot be reached.
    fn find_file(self: &Arc<Self>, key: &str) -> Result<Option<Object>, ReadError> {
        let shown = self.path(key).display().to_string();
        let version = self.look_up(key, Retry::for_opening(&self.settings, &shown))?;
        Ok(version.map(|version| Object::new(Arc::clone(self), key.to_owned(), version)))
    }

    /// What `folder` holds, in the order in which a local folder is read.
    fn list(&self, folder: &str, depth: Depth) -> Result<Vec<Listed>, ReadError> {
        let (mut found, mut page) = (Vec::new(), None);
        let shown = self.path(folder).display().to_string();
        loop {
            let list = || match self.client.list(folder, depth, page.as_deref(), &mut found) {
                Err(Failure::Missing) if page.is_none() => Ok(None),
                listed => listed,
            };
            page = Retry::for_opening(&self.settings, &shown).run(list)?;
            crate::storage::keep_waiting()?;
            if page.is_none() {
                break;
            }
        }
        found.retain(|listed| listed.key.len() > folder.len() && listed.key.starts_with(folder));
        found.sort_by(|one, other| one.key.split('/').cmp(other.key.split('/')));
        // Some tools mark a folder with an empty file of its name.
        found.dedup_by(|later, earlier| {
            let is_below = later.key.strip_prefix(&earlier.key).is_some_and(|rest| rest.starts_with('/'));
            let is_mark = is_below && earlier.version.is_some_and(|version| version.len == 0);
            if is_mark {
                std::mem::swap(later, earlier);
            }
            is_mark
        });
        Ok(found)
    }
}
