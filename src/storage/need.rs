//! How much of the cache a data set would fill.

/// What a data set's files need of the cache.
#[derive(Clone, Copy, Debug)]
pub struct CacheNeed {
    /// The bytes that pass through the cache in pieces larger than a sample.
    pub bytes: u64,
    /// The cache's limit.
    pub limit: u64,
}

impl CacheNeed {
    /// The need of two data sets that are read together.
    pub fn join(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        let both = |one: Self, other: Self| Self {
            bytes: one.bytes + other.bytes,
            limit: one.limit.max(other.limit),
        };
        one.into_iter().chain(other).reduce(both)
    }

    /// What to tell a user who shuffles all the data, if the cache cannot hold it. `shuffle` names the remedy.
    pub fn warning(self, shuffle: &str) -> Option<String> {
        let [bytes, limit] =
            [self.bytes, self.limit].map(|bytes| bytesize::ByteSize::b(bytes).display().si());
        (self.bytes > self.limit).then(|| {
            format!(
                "the data takes {bytes} and the cache holds {limit}, so a full shuffle will fetch or unpack each \
                 byte many times an epoch; shuffle with {shuffle}, or give the cache more room with `cache_bytes`"
            )
        })
    }
}
