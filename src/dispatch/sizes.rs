//! How large a group's recent jobs were.

const REMEMBERED: usize = 64;

/// The sizes of the last few jobs, in bytes.
pub(crate) struct RecentSizes {
    sizes: [usize; REMEMBERED],
    next: usize,
}

impl Default for RecentSizes {
    fn default() -> Self {
        Self { sizes: [0; REMEMBERED], next: 0 }
    }
}

impl RecentSizes {
    pub fn add(&mut self, size: usize) {
        self.sizes[self.next] = size;
        self.next = (self.next + 1) % REMEMBERED;
    }

    /// Whether the last `add` ended a round in which every size was replaced.
    pub fn is_renewed(&self) -> bool {
        self.next == 0
    }

    /// The size that jobs can be expected to reach: the second largest, so that one outlier does not count.
    pub fn usual(&self) -> usize {
        let (mut largest, mut second) = (0, 0);
        for &size in &self.sizes {
            second = second.max(size.min(largest));
            largest = largest.max(size);
        }
        second
    }
}
