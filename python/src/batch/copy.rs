//! Copies into a batch that is too large to stay in the cache.

/// Like `copy_from_slice`, but past the cache, so that the old contents of `to` are not read first. `memcpy`
/// does that only when one call is large, and here it is the batch that is large, not the row.
pub fn past_cache(from: &[u8], to: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if to.len() >= x86::SHORTEST {
        return x86::stream(from, to);
    }
    to.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m128i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm_stream_si128};

    /// Shorter rows do not pay for the fence.
    pub const SHORTEST: usize = 16 << 10;
    const LINE: usize = 64;
    /// The processor fetches ahead only within a page, so reading in several places keeps more lines under way.
    const STREAMS: usize = 4;
    const AHEAD: usize = 1024;

    pub fn stream(from: &[u8], to: &mut [u8]) {
        let start = to.as_ptr().addr().wrapping_neg() % LINE;
        let stride = (to.len() - start) / (STREAMS * LINE) * LINE;
        let end = start + STREAMS * stride;
        to[..start].copy_from_slice(&from[..start]);
        to[end..].copy_from_slice(&from[end..]);
        for first in (start..start + stride).step_by(LINE) {
            for at in (0..STREAMS).map(|stream| first + stream * stride) {
                // SAFETY: a prefetch may name any address.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(from.as_ptr().wrapping_add(at + AHEAD).cast()) }
                let line = bytemuck::pod_read_unaligned::<[__m128i; 4]>(&from[at..at + LINE]);
                let place = to[at..at + LINE].as_mut_ptr().cast::<__m128i>();
                for (index, part) in line.into_iter().enumerate() {
                    // SAFETY: `place` is an aligned line of `to`, which nothing else touches before the fence.
                    unsafe { _mm_stream_si128(place.add(index), part) }
                }
            }
        }
        // SAFETY: every x86-64 has it. Without it, the ring's release store would not order these stores.
        unsafe { _mm_sfence() }
    }
}
