//! The kernels for x86 processors with AVX2.
//!
//! There are no closures here but those marked to be inlined: another would be compiled without AVX2.

use std::arch::x86_64::__m256i as Vector;

use bytemuck::cast;
use pulp::x86::V3;

use super::idct::{FIRST_SHIFT, LARGEST_INPUT, Quantisation, SECOND_SHIFT, WEIGHTS};
use super::kernels::{CB_TO_BLUE, CHROMA_TO_GREEN, CR_TO_RED, Kernels, Portable};
use crate::transforms::raster::Pixel;

/// The number of pixels that are converted at once.
const PIXELS: usize = 32;

impl Kernels for V3 {
    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        self.vectorize(work)
    }

    #[inline(always)]
    fn idct(self, block: [i16; 64], table: &Quantisation) -> ([[u8; 8]; 8], bool) {
        let avx2 = self.avx2;
        let [mut pairs, steps, limits]: [[Vector; 4]; 3] =
            [cast(block), cast(table.steps), cast(table.limits)];
        let mut excess = cast([0u8; 32]);
        for at in 0..4 {
            excess = avx2._mm256_or_si256(excess, excess_over(self, pairs[at], limits[at]));
            pairs[at] = avx2._mm256_mullo_epi16(pairs[at], steps[at]);
        }
        let rows = pass::<FIRST_SHIFT>(self, pairs);
        for rows in rows {
            excess = avx2._mm256_or_si256(excess, excess_over(self, rows, cast([LARGEST_INPUT; 16])));
        }
        let columns = pass::<SECOND_SHIFT>(self, column_pairs(self, rows));
        (sample_rows(self, columns), self.avx._mm256_testz_si256(excess, excess) == 1)
    }

    #[inline(always)]
    fn to_rgb(self, rows: [&[u8]; 3], pixels: &mut [Pixel]) {
        let Some(last) = pixels.len().checked_sub(PIXELS) else { return Portable.to_rgb(rows, pixels) };
        let rows = [&rows[0][..pixels.len()], &rows[1][..pixels.len()], &rows[2][..pixels.len()]];
        for start in (0..pixels.len()).step_by(PIXELS) {
            // The last step overlaps the one before it.
            let start = start.min(last);
            let converted = convert(self, [load(rows[0], start), load(rows[1], start), load(rows[2], start)]);
            pixels[start..start + PIXELS].copy_from_slice(bytemuck::cast_slice(&converted));
        }
    }
}

#[inline(always)]
fn load(row: &[u8], start: usize) -> Vector {
    bytemuck::pod_read_unaligned(&row[start..start + PIXELS])
}

/// By how much the magnitude of each 16-bit value exceeds its limit.
#[inline(always)]
fn excess_over(V3 { avx2, .. }: V3, values: Vector, limits: Vector) -> Vector {
    avx2._mm256_subs_epu16(avx2._mm256_abs_epi16(values), limits)
}

/// What the `number`th pair of frequencies adds to `sample` in each of eight lines.
#[inline(always)]
fn term(V3 { avx2, .. }: V3, pairs: [Vector; 4], number: usize, sample: usize) -> Vector {
    avx2._mm256_madd_epi16(pairs[number], cast([WEIGHTS[sample].as_chunks::<2>().0[number]; 8]))
}

/// Transforms eight lines. Each half of a result holds one sample of four lines, and then their next sample.
#[inline(always)]
fn pass<const SHIFT: i32>(simd: V3, pairs: [Vector; 4]) -> [Vector; 4] {
    let avx2 = simd.avx2;
    let rounding = cast([1i32 << (SHIFT - 1); 8]);
    let mut samples = [rounding; 8];
    for outer in 0..2 {
        let (base, turn) =
            (avx2._mm256_add_epi32(term(simd, pairs, 0, outer), rounding), term(simd, pairs, 1, outer));
        for (sample, even) in
            [(outer, avx2._mm256_add_epi32(base, turn)), (3 - outer, avx2._mm256_sub_epi32(base, turn))]
        {
            let odd = avx2._mm256_add_epi32(term(simd, pairs, 2, sample), term(simd, pairs, 3, sample));
            samples[sample] = avx2._mm256_srai_epi32::<SHIFT>(avx2._mm256_add_epi32(even, odd));
            samples[7 - sample] = avx2._mm256_srai_epi32::<SHIFT>(avx2._mm256_sub_epi32(even, odd));
        }
    }
    [
        avx2._mm256_packs_epi32(samples[0], samples[1]),
        avx2._mm256_packs_epi32(samples[2], samples[3]),
        avx2._mm256_packs_epi32(samples[4], samples[5]),
        avx2._mm256_packs_epi32(samples[6], samples[7]),
    ]
}

/// Transposes the result of the first pass, so that each vector holds one pair of columns of all rows.
#[inline(always)]
fn column_pairs(V3 { avx, avx2, .. }: V3, rows: [Vector; 4]) -> [Vector; 4] {
    let upper_first = cast(avx._mm256_shuffle_ps::<0b10_00_10_00>(cast(rows[0]), cast(rows[1])));
    let upper_second = cast(avx._mm256_shuffle_ps::<0b11_01_11_01>(cast(rows[0]), cast(rows[1])));
    let lower_first = cast(avx._mm256_shuffle_ps::<0b10_00_10_00>(cast(rows[2]), cast(rows[3])));
    let lower_second = cast(avx._mm256_shuffle_ps::<0b11_01_11_01>(cast(rows[2]), cast(rows[3])));
    [
        avx2._mm256_permute2x128_si256::<0x20>(upper_first, lower_first),
        avx2._mm256_permute2x128_si256::<0x20>(upper_second, lower_second),
        avx2._mm256_permute2x128_si256::<0x31>(upper_first, lower_first),
        avx2._mm256_permute2x128_si256::<0x31>(upper_second, lower_second),
    ]
}

/// Clamps the result of the second pass to bytes, and transposes it.
#[inline(always)]
fn sample_rows(V3 { avx2, .. }: V3, columns: [Vector; 4]) -> [[u8; 8]; 8] {
    let transposition = cast([[0u8, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]; 2]);
    let centre = cast([128u8; 32]);
    let left = avx2._mm256_xor_si256(avx2._mm256_packs_epi16(columns[0], columns[1]), centre);
    let right = avx2._mm256_xor_si256(avx2._mm256_packs_epi16(columns[2], columns[3]), centre);
    let (left, right) =
        (avx2._mm256_shuffle_epi8(left, transposition), avx2._mm256_shuffle_epi8(right, transposition));
    let low: [u64; 4] = cast(avx2._mm256_unpacklo_epi32(left, right));
    let high: [u64; 4] = cast(avx2._mm256_unpackhi_epi32(left, right));
    cast([low[0], low[1], high[0], high[1], low[2], low[3], high[2], high[3]])
}

/// Spreads bytes over two vectors of 16-bit values, in the order that packing them undoes.
#[inline(always)]
fn widened(V3 { avx2, .. }: V3, bytes: Vector) -> [Vector; 2] {
    let zero = cast([0u8; 32]);
    [avx2._mm256_unpacklo_epi8(bytes, zero), avx2._mm256_unpackhi_epi8(bytes, zero)]
}

/// Red, green and blue before clamping, from 16-bit values. The weights are halved to fit into 16 bits, which
/// changes no result.
#[inline(always)]
fn channels(V3 { avx2, .. }: V3, luma: Vector, cb: Vector, cr: Vector) -> [Vector; 3] {
    let centre = cast([128i16; 16]);
    let (cb, cr) = (avx2._mm256_sub_epi16(cb, centre), avx2._mm256_sub_epi16(cr, centre));
    let red = avx2._mm256_mulhrs_epi16(cr, cast([((CR_TO_RED - (1 << 16)) / 2) as i16; 16]));
    let blue = avx2._mm256_mulhrs_epi16(cb, cast([((CB_TO_BLUE - (1 << 16)) / 2) as i16; 16]));
    let weights = cast([[(CHROMA_TO_GREEN[0] / 2) as i16, (CHROMA_TO_GREEN[1] / 2) as i16]; 8]);
    let mut green = [avx2._mm256_unpacklo_epi16(cb, cr), avx2._mm256_unpackhi_epi16(cb, cr)];
    for half in &mut green {
        let sum = avx2._mm256_add_epi32(avx2._mm256_madd_epi16(*half, weights), cast([1i32 << 14; 8]));
        *half = avx2._mm256_srai_epi32::<15>(sum);
    }
    [
        avx2._mm256_add_epi16(avx2._mm256_add_epi16(luma, cr), red),
        avx2._mm256_add_epi16(luma, avx2._mm256_packs_epi32(green[0], green[1])),
        avx2._mm256_add_epi16(avx2._mm256_add_epi16(luma, cb), blue),
    ]
}

/// The pixels of 32 samples each of Y, Cb and Cr.
#[inline(always)]
fn convert(simd: V3, [luma, cb, cr]: [Vector; 3]) -> [Vector; 4] {
    let avx2 = simd.avx2;
    let (luma, cb, cr) = (widened(simd, luma), widened(simd, cb), widened(simd, cr));
    let (low, high) = (channels(simd, luma[0], cb[0], cr[0]), channels(simd, luma[1], cb[1], cr[1]));
    let (red, green) = (avx2._mm256_packus_epi16(low[0], high[0]), avx2._mm256_packus_epi16(low[1], high[1]));
    let red_green = [avx2._mm256_unpacklo_epi8(red, green), avx2._mm256_unpackhi_epi8(red, green)];
    let blue = widened(simd, avx2._mm256_packus_epi16(low[2], high[2]));
    let mut pixels = [red; 4];
    for half in 0..2 {
        let first = avx2._mm256_unpacklo_epi16(red_green[half], blue[half]);
        let second = avx2._mm256_unpackhi_epi16(red_green[half], blue[half]);
        pixels[half] = avx2._mm256_permute2x128_si256::<0x20>(first, second);
        pixels[half + 2] = avx2._mm256_permute2x128_si256::<0x31>(first, second);
    }
    pixels
}
