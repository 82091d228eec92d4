//! Copies parts of the operands into the order in which the kernel reads them.
//!
//! Everything here is inlined into the kernel, because only there are the instructions enabled.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Simd;

use super::{DEPTH, LINE, Line, Matrix};

/// Copies `from` to the start of `to`. Whatever stays in the rest reaches only unused sums.
#[inline(always)]
fn copy(from: &[f32], to: &mut [f32]) {
    // Adding zero changes no product, and keeps the compiler from calling `memcpy`.
    let each = |from: &[f32], to: &mut [f32]| to.iter_mut().zip(from).for_each(|(to, from)| *to = from + 0.0);
    if let Some(whole) = from.get(..to.len()) {
        // Here the length is known at compile time.
        return each(whole, to);
    }
    let ((lines, rest), to) = (from.as_chunks::<8>(), &mut to[..from.len()]);
    let (to_lines, to_rest) = to.as_chunks_mut::<8>();
    lines.iter().zip(to_lines).for_each(|(from, to)| *to = from.map(|value| value + 0.0));
    each(rest, to_rest);
}

/// A bit for each value that is not zero.
#[inline(always)]
fn mask_of<S: Simd>(values: &[f32; DEPTH]) -> u64 {
    let mut mask = 0;
    // The compiler does not find the instruction that gathers a comparison's bits.
    #[cfg(target_arch = "x86_64")]
    if let Some(pulp::x86::V3 { avx, .. }) = pulp::x86::V3::try_new().filter(|_| S::F32_LANES >= 8) {
        use std::arch::x86_64::_CMP_NEQ_UQ;
        for (place, &eight) in values.as_chunks::<8>().0.iter().enumerate() {
            let differs = avx._mm256_cmp_ps::<_CMP_NEQ_UQ>(pulp::cast(eight), avx._mm256_setzero_ps());
            mask |= (avx._mm256_movemask_ps(differs) as u64) << (8 * place);
        }
        return mask;
    }
    values.iter().enumerate().for_each(|(bit, &value)| mask |= u64::from(value != 0.0) << bit);
    mask
}

/// Rows of the full depth are read where they lie, so only a shallower last block is copied.
#[inline(always)]
pub(super) fn left<S: Simd>(
    matrix: Matrix<'_>,
    rows: Range<usize>,
    terms: Range<usize>,
    packed: &mut [Line],
    masks: &mut [u64],
) {
    for ((row, packed), mask) in rows.zip(cast_slice_mut(packed).as_chunks_mut::<DEPTH>().0).zip(masks) {
        let stored = matrix.stored(row, terms.clone());
        let values = stored.first_chunk().unwrap_or_else(|| {
            copy(stored, packed);
            packed
        });
        *mask = mask_of::<S>(values) & u64::MAX >> (DEPTH - terms.len());
    }
}

#[inline(always)]
pub(super) fn transposed_left<S: Simd>(
    simd: S,
    matrix: Matrix<'_>,
    (rows, terms): (Range<usize>, Range<usize>),
    packed: &mut [Line],
    masks: &mut [u64],
) {
    let groups = packed.chunks_exact_mut(DEPTH).zip(masks.as_chunks_mut::<LINE>().0);
    for (first, (lines, masks)) in rows.clone().step_by(LINE).zip(groups) {
        for (line, term) in lines.iter_mut().zip(terms.clone()) {
            copy(matrix.stored(term, first..rows.end.min(first + LINE)), &mut line.0);
        }
        // Each lane gathers its row's mask, 32 bits at a time.
        let mut halves = [Line([0.0; LINE]); 2];
        let (zero, none, one) = (simd.splat_f32s(0.0), simd.splat_u32s(0), simd.splat_u32s(1));
        for (half, lines) in halves.iter_mut().zip(lines[..terms.len()].chunks(32)) {
            let half = cast_slice_mut::<_, S::u32s>(std::slice::from_mut(half));
            for line in lines.iter().rev() {
                for (bits, &values) in
                    half.iter_mut().zip(cast_slice::<_, S::f32s>(std::slice::from_ref(line)))
                {
                    let bit = simd.select_u32s(simd.equal_f32s(values, zero), none, one);
                    *bits = simd.or_u32s(simd.add_u32s(*bits, *bits), bit);
                }
            }
        }
        for (lane, mask) in masks.iter_mut().enumerate() {
            *mask = u64::from(halves[0].0[lane].to_bits()) | u64::from(halves[1].0[lane].to_bits()) << 32;
        }
    }
}

#[inline(always)]
pub(super) fn right(
    matrix: Matrix<'_>,
    terms: Range<usize>,
    columns: Range<usize>,
    panel: &mut [f32],
    width: usize,
) {
    if matrix.is_transposed {
        for (lane, column) in columns.enumerate() {
            for (row, &value) in panel.chunks_exact_mut(width).zip(matrix.stored(column, terms.clone())) {
                row[lane] = value;
            }
        }
    } else {
        for (row, term) in panel.chunks_exact_mut(width).zip(terms) {
            copy(matrix.stored(term, columns.clone()), row);
        }
    }
}

/// Part of an operand that is about to be packed. The hardware does not foresee its short, widely
/// spaced stretches, so the kernel asks for them while it is busy with arithmetic.
pub(super) struct Upcoming<'a> {
    values: &'a [f32],
    stride: usize,
    len: usize,
    stretches: usize,
}

impl<'a> Upcoming<'a> {
    #[inline(always)]
    pub fn new(matrix: Matrix<'a>, rows: Range<usize>, columns: Range<usize>) -> Self {
        let (rows, columns) = if matrix.is_transposed { (columns, rows) } else { (rows, columns) };
        let values = matrix.values.get(rows.start * matrix.stride + columns.start..).unwrap_or_default();
        Self { values, stride: matrix.stride, len: columns.len(), stretches: rows.len() }
    }

    /// Asks for the next stretch.
    #[inline(always)]
    pub fn fetch(&mut self) {
        if self.stretches > 0 {
            self.stretches -= 1;
            // A stretch may start in the middle of a cache line, and so end in one more.
            self.values.iter().take(self.len + LINE - 1).step_by(LINE).for_each(prefetch);
            self.values = self.values.get(self.stride..).unwrap_or_default();
        }
    }
}

#[inline(always)]
#[allow(unsafe_code, unused_variables)]
fn prefetch(value: &f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch changes nothing that a program can see.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(value).cast());
    }
}
