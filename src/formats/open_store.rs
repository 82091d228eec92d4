//! A store together with what tells its data from other data.

use std::ops::Deref;
use std::path::PathBuf;

use xxhash_rust::xxh3::Xxh3;

use super::store::Store;
use crate::error::Result;
use crate::storage::digest::hash_names;

/// A store, and what identified its data when it was opened.
pub struct OpenStore {
    store: Box<dyn Store>,
    fingerprint: u64,
    content_digest: u64,
}

impl OpenStore {
    /// `named` are the files whose names are part of the data.
    pub(crate) fn new(store: Box<dyn Store>, named: &[PathBuf]) -> Result<Self> {
        let mut hasher = Xxh3::new();
        store.hash_into(&mut hasher)?;
        let fingerprint = hasher.digest();
        hash_names(named, &mut hasher);
        store.hash_contents(&mut hasher)?;
        Ok(Self { store, fingerprint, content_digest: hasher.digest() >> 1 })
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
