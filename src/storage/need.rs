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

    /// What to tell a user who shuffles all the data, if the cache cannot hold it. `remedy` names the other shuffle.
    pub fn warning(self, remedy: &str) -> Option<String> {
        let [bytes, limit] = [self.bytes, self.limit].map(size);
        (self.bytes > self.limit).then(|| {
            format!(
                "the data takes {bytes} and the cache holds {limit}, so a full shuffle will fetch or unpack each \
                 byte many times an epoch; shuffle with {remedy}, or give the cache more room with `cache_bytes`"
            )
        })
    }

    /// What to tell a user who mixes shards, if the cache cannot hold the `share` of the data that is open at a time.
    pub fn warning_of_shards(self, share: f64) -> Option<String> {
        let open = (self.bytes as f64 * share.min(1.0)) as u64;
        (open > self.limit).then(|| {
            format!(
                "the shards that are mixed at a time take {} and the cache holds {}, so each byte will be fetched or \
                 unpacked many times an epoch; mix fewer shards, or give the cache more room with `cache_bytes`",
                size(open),
                size(self.limit)
            )
        })
    }
}

fn size(bytes: u64) -> String {
    bytesize::ByteSize::b(bytes).display().si().to_string()
}
