//! One version of a remote file, and the entries of the cache that hold it.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::download::Download;
use super::{ObjectReader, Remote, Version};
use crate::error::ReadError;
use crate::storage::cache::{Cache, EntryKind, Key};
use crate::storage::{Access, Ahead, ByteSource};

/// One version of a remote file.
pub struct Object {
    pub(super) remote: Arc<Remote>,
    pub(super) key: String,
    pub(super) version: Version,
    /// Whether the file is one sample, which may be skipped if the file is gone.
    pub(super) is_sample: bool,
    id: u128,
}

impl Object {
    pub(super) fn new(remote: Arc<Remote>, key: String, version: Version) -> Self {
        let mut hasher = Xxh3::new();
        for part in [&remote.root, remote.client.endpoint(), &remote.scheme.unsigned_key(&key)] {
            hasher.update(part.as_bytes());
            hasher.update(b"\0");
        }
        let nonce = if version.is_lasting { 0 } else { remote.nonce };
        hasher.update(bytemuck::cast_slice(&[version.len, version.tag.unwrap_or(0), nonce]));
        Self { remote, key, version, is_sample: false, id: hasher.digest128() }
    }

    pub fn len(&self) -> u64 {
        self.version.len
    }

    /// A hash of the file's version that every opening agrees on.
    pub fn version_hash(&self) -> u64 {
        self.version.tag.unwrap_or(0) ^ self.version.len
    }

    /// A hash of the file's URL and version.
    pub fn id(&self) -> u128 {
        self.id
    }

    /// The file's URL without any secret.
    pub fn path(&self) -> PathBuf {
        self.remote.path(&self.key)
    }

    pub fn cache(&self) -> &Cache {
        &self.remote.cache
    }

    pub fn open(self: &Arc<Self>, access: Access) -> ByteSource {
        ByteSource::Remote(Box::new(ObjectReader::new(Arc::clone(self), access)))
    }

    /// Reads these bytes in order, past the cache.
    pub fn download(self: &Arc<Self>, bytes: Range<u64>) -> Download {
        Download::new(Arc::clone(self), bytes, None)
    }

    /// The file at the path `relative` from this one's folder, if there is one.
    pub fn beside(&self, relative: &str) -> Result<Option<Self>, ReadError> {
        // Whoever wrote a table chose the paths in it, and must not get at the rest of the store with them.
        if relative.split('/').any(|part| matches!(part, "" | "..")) {
            return Err("a remote file can only name files in or below its own folder".into());
        }
        let key = self.remote.scheme.key_beside(&self.key, relative.trim_start_matches("./"));
        super::samples::sample(&self.remote, key)
    }

    /// Whether the cache may be given the whole file at once.
    pub(super) fn fits_whole(&self) -> bool {
        self.len() <= self.cache().limit() / 2
    }

    /// The entry that holds these bytes.
    pub(super) fn key_of(&self, bytes: &Range<u64>) -> Key {
        Key(
            EntryKind::Block,
            xxh3_128(bytemuck::cast_slice(&[self.id as u64, (self.id >> 64) as u64, bytes.start, bytes.end])),
        )
    }

    /// The bytes of the block that holds the byte at `position`, and its entry.
    pub(super) fn block_at(&self, position: u64) -> (Range<u64>, Key) {
        let size = self.cache().block_size();
        let bytes = position / size * size..self.len().min((position / size + 1) * size);
        let key = self.key_of(&bytes);
        (bytes, key)
    }

    /// Has the blocks with these bytes fetched ahead of their use.
    pub fn fetch_ahead(self: &Arc<Self>, mut bytes: Range<u64>, ahead: &mut Ahead) {
        while bytes.start < bytes.end.min(self.len()) {
            let (block, key) = self.block_at(bytes.start);
            ahead.add(self.cache(), key, block.end - block.start, || {
                let open = self.open(Access::Blocks);
                move || drop(open.read_at(&mut [0], block.start))
            });
            bytes.start = block.end;
        }
    }
}
