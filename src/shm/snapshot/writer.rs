//! Writing a snapshot's next version where it will lie, which saves a copy of a model at each step.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Snapshot, store};
use crate::error::Result;

/// The values of each part that [`NextVersion::update`] shows at once. They fit the L1 cache.
pub(super) const PIECE: usize = 2048;

impl<H> Snapshot<H> {
    /// The handle with which this process writes versions in place.
    ///
    /// # Safety
    ///
    /// Nothing else may commit while a slice from the handle is in use. Several handles may write one
    /// version, but each only parts of its own, and all of that must happen before the commit.
    pub unsafe fn writer(&self) -> SnapshotWriter<'_, H> {
        SnapshotWriter(self)
    }
}

/// Writes a snapshot's versions in place. Its slices borrow it, so none outlives its version.
pub struct SnapshotWriter<'a, H>(&'a Snapshot<H>);

impl<H: Serialize + DeserializeOwned> SnapshotWriter<'_, H> {
    /// The newest values, where they lie.
    pub fn newest(&self) -> &[f32] {
        // SAFETY: the version after next needs a commit. This handle cannot make one while it is
        // borrowed, and its maker has promised that nothing else does.
        unsafe { self.0.newest() }
    }

    /// Begins the next version. While a reader holds the snapshot, it calls `pause`, whose error ends the wait.
    pub fn begin(&mut self, mut pause: impl FnMut() -> Result<()>) -> Result<NextVersion<'_>> {
        self.0.wait_for_slow_readers();
        loop {
            if let Some(index) = self.0.versions().begin_unless_held() {
                let (words, readable) = (self.0.buffer(index).1, self.0.sizes.readable);
                return Ok(NextVersion { newest: self.newest(), words, readable });
            }
            pause()?;
        }
    }

    /// Commits `header` and the values that have been written, with one store.
    pub fn commit(&mut self, header: &H) -> Result<()> {
        self.0.commit(header)
    }

    /// Commits `header` with a copy of the newest values.
    pub fn republish(&mut self, header: &H) -> Result<()> {
        self.0.publish(header, self.newest())
    }
}

/// The values of a version that has been begun and not committed.
pub struct NextVersion<'a> {
    newest: &'a [f32],
    words: &'a [AtomicU64],
    readable: usize,
}

impl NextVersion<'_> {
    fn as_ptr(&self) -> *mut f32 {
        self.words.as_ptr().cast_mut().cast()
    }

    /// All values of a snapshot that has no readable ones.
    pub fn values_mut(&mut self) -> &mut [f32] {
        assert_eq!(self.readable, 0);
        // SAFETY: in bounds and aligned. `read` copies none of them, and `begin` found no holder.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.newest.len()) }
    }

    /// Has `fill` write `parts`, which are in rising order, a piece of each at a time. It gets the pieces'
    /// offset in their parts, and for each piece the newest values and the next ones to overwrite.
    pub fn update<const N: usize>(
        &mut self,
        parts: [Range<usize>; N],
        mut fill: impl FnMut(usize, [(&[f32], &mut [f32]); N]),
    ) {
        assert!(parts.iter().flat_map(|part| [part.start, part.end]).chain([self.newest.len()]).is_sorted());
        let longest = parts.iter().map(Range::len).max().unwrap_or(0);
        let mut staging = [[0.0; PIECE]; N];
        for offset in (0..longest).step_by(PIECE) {
            let pieces = parts
                .each_ref()
                .map(|part| part.end.min(part.start + offset)..part.end.min(part.start + offset + PIECE));
            let mut staged = staging.iter_mut();
            let slices = pieces.clone().map(|piece| {
                let staged = &mut staged.next().expect("there is one for each part")[..piece.len()];
                if piece.start < self.readable {
                    return (&self.newest[piece], staged);
                }
                // SAFETY: in bounds, aligned and apart. `read` does not copy them, and `begin` found no holder.
                let next =
                    unsafe { std::slice::from_raw_parts_mut(self.as_ptr().add(piece.start), piece.len()) };
                (&self.newest[piece], next)
            });
            fill(offset, slices);
            for (piece, staged) in pieces.into_iter().zip(&staging) {
                if piece.start < self.readable {
                    let bytes = bytemuck::cast_slice(&staged[..piece.len()]);
                    store(bytes, self.words, piece.start * size_of::<f32>());
                }
            }
        }
    }
}
