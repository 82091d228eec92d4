//! A table's shards, and the windows in which they are read so that every lane's decoded rows stay in the cache.
//!
//! Stored loader states rely on it: its results must never change.

use super::Parquet;
use super::sizes::{BLOCK_BYTES, WINDOW_BYTES, decoded_bytes};
use crate::formats::ShardTable;

/// The least size of a window. A page is decompressed once for each window that needs it.
const LEAST_BYTES: usize = 512 << 10;

impl Parquet {
    /// The shards, for reading `columns` from so many `lanes` in turn. From now on the cache decodes their windows.
    pub(super) fn shard_table(&self, columns: &[usize], lanes: u64) -> ShardTable {
        // A row group's pages are found from its start, so a shard has whole groups.
        let group_ends = Vec::from_iter(self.groups.iter().map(|group| group.rows.end as u64));
        let table = ShardTable::of_files(self.files.sizes()).ending_at(&group_ends);
        if self.striping(columns).is_none() {
            return table;
        }
        let sizes = self.sizes(columns, |group, leaf, kind| {
            decoded_bytes(&group.chunks[leaf.place], leaf, kind, group.rows.len())
        });
        let (most, mut ends) = ((WINDOW_BYTES / lanes as usize).clamp(LEAST_BYTES, BLOCK_BYTES), Vec::new());
        for (group, bytes) in self.groups.iter().zip(sizes) {
            let step = group.rows.len().div_ceil(bytes.div_ceil(most).max(1));
            ends.extend(
                group.rows.clone().step_by(step).map(|start| group.rows.end.min(start + step) as u64),
            );
        }
        let table = table.with_windows(&ends);
        self.caches().cache.expect_windows(ends);
        table
    }
}
