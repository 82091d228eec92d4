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
    use std::arch::x86_64::{
        __m128i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm_stream_si128, _mm512_loadu_si512,
        _mm512_stream_si512,
    };

    /// Shorter rows do not pay for the fence.
    pub const SHORTEST: usize = 16 << 10;
    const LINE: usize = 64;
    /// The processor fetches ahead only within a page, so reading in several places keeps more lines under way.
    const STREAMS: usize = 4;
    const AHEAD: usize = 1024;

    pub fn stream(from: &[u8], to: &mut [u8]) {
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the processor has the instructions.
            return unsafe { stream_whole_lines(from, to) };
        }
        for_each_line(from, to, |line, place| {
            for (index, part) in bytemuck::pod_read_unaligned::<[__m128i; 4]>(line).into_iter().enumerate() {
                // SAFETY: see `for_each_line`.
                unsafe { _mm_stream_si128(place.cast::<__m128i>().add(index), part) }
            }
        });
    }

    #[target_feature(enable = "avx512f")]
    fn stream_whole_lines(from: &[u8], to: &mut [u8]) {
        // SAFETY: see `for_each_line`.
        for_each_line(from, to, |line, place| unsafe {
            _mm512_stream_si512(place.cast(), _mm512_loadu_si512(line.as_ptr().cast()));
        });
    }

    /// Gives `store` a line's bytes and their aligned place in `to`, which nothing else touches before the fence.
    #[inline(always)]
    fn for_each_line(from: &[u8], to: &mut [u8], store: impl Fn(&[u8], *mut u8)) {
        let start = to.as_ptr().addr().wrapping_neg() % LINE;
        let stride = (to.len() - start) / (STREAMS * LINE) * LINE;
        let end = start + STREAMS * stride;
        to[..start].copy_from_slice(&from[..start]);
        to[end..].copy_from_slice(&from[end..]);
        for first in (start..start + stride).step_by(LINE) {
            for at in (0..STREAMS).map(|stream| first + stream * stride) {
                // SAFETY: a prefetch may name any address.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(from.as_ptr().wrapping_add(at + AHEAD).cast()) }
                store(&from[at..at + LINE], to[at..at + LINE].as_mut_ptr());
            }
        }
        // SAFETY: every x86-64 has it. Without it, the ring's release store would not order these stores.
        unsafe { _mm_sfence() }
    }
}
