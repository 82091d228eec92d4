//! The stored form of an index of shards. Its body has each shard's samples, and its footer says where.

use serde::{Deserialize, Serialize};

use crate::formats::open::Digests;
use crate::formats::store::Column;

/// One file of a sample.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Member {
    pub start: u64,
    pub len: u32,
    /// The number of its extension.
    pub extension: u32,
}

/// Where a sample's members and its key end among those of its shard.
pub(super) type Ends = [u64; 2];

/// One shard's samples.
#[derive(Clone, Copy)]
pub(super) struct Samples<'a> {
    pub ends: &'a [Ends],
    pub members: &'a [Member],
    pub keys: &'a [u8],
}

impl<'a> Samples<'a> {
    fn span(self, sample: usize, part: usize) -> std::ops::Range<usize> {
        let start = sample.checked_sub(1).map_or(0, |before| self.ends[before][part]);
        start as usize..self.ends[sample][part] as usize
    }

    pub fn members(self, sample: usize) -> &'a [Member] {
        &self.members[self.span(sample, 0)]
    }

    pub fn key(self, sample: usize) -> &'a [u8] {
        &self.keys[self.span(sample, 1)]
    }

    /// What the body holds of them, which is a whole number of words.
    pub fn bytes(self) -> [&'a [u8]; 4] {
        let padding = &[0; 8][..self.keys.len().next_multiple_of(8) - self.keys.len()];
        [bytemuck::cast_slice(self.ends), bytemuck::cast_slice(self.members), self.keys, padding]
    }
}

/// What the footer says about one shard.
#[derive(Serialize, Deserialize)]
pub(super) struct Shard {
    /// The word of the body at which its samples start.
    pub start: usize,
    pub rows: usize,
    pub members: usize,
    pub key_bytes: usize,
    /// The length of the archive in it, if it is compressed.
    pub unpacked: Option<u64>,
}

impl Shard {
    pub fn samples<'a>(&self, body: &'a [u64]) -> Samples<'a> {
        let (ends, rest) = body[self.start..].split_at(2 * self.rows);
        let (members, rest) = rest.split_at(2 * self.members);
        let keys = &bytemuck::cast_slice(rest)[..self.key_bytes];
        Samples { ends: bytemuck::cast_slice(ends), members: bytemuck::cast_slice(members), keys }
    }
}

/// What the body holds.
#[derive(Serialize, Deserialize)]
pub(super) struct Contents {
    pub shards: Vec<Shard>,
    pub columns: Vec<Column>,
    /// Whether each column's members are `.npy` files.
    pub is_npy: Vec<bool>,
    pub column_of_extension: Vec<u32>,
}

/// The footer.
#[derive(Serialize, Deserialize)]
pub(super) struct Stored {
    pub contents: Contents,
    pub digests: Digests,
    /// The result of `Files::piece_hashes`.
    pub piece_hashes: Vec<u64>,
}
