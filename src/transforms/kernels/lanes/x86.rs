//! [`Lanes`] for AVX2 and AVX-512.
//!
//! The fast multiplication takes 16 bits, but a weight has 24. So a widened value `v` is the pair
//! `(v, 256 (v - 128))`, a prepared weight is the pair of its low byte and the rest, and one instruction adds the
//! two products. The 128 keeps the second number in range, and makes the product fall short by a known amount.

use std::arch::x86_64::{__m128i, __m256i, __m512i};

use bytemuck::{cast, pod_read_unaligned};
use pulp::x86::{V3, V4};

use super::{Lanes, Tables, Tile, WEIGHT_BITS};
use crate::transforms::raster::Pixel;

/// The index that makes a shuffle write zero.
const ZERO: u8 = 0x80;

/// The shuffle that fills the lane of pixel `i`, in each group of four, from the bytes `first + i * step`.
const fn shuffle<const BYTES: usize>(first: [u8; 4], step: u8) -> [u8; BYTES] {
    let (mut indices, mut at) = ([0; BYTES], 0);
    while at < BYTES {
        indices[at] = first[at % 4] + (at / 4 % 4) as u8 * step;
        at += 1;
    }
    indices
}

#[inline(always)]
fn split_weight(weight: i32) -> (i32, i32) {
    (weight >> 8 << 16 | weight & 0xFF, (weight & !0xFF).wrapping_mul(128))
}

#[inline(always)]
fn four_pixels(pixels: &[Pixel], start: u32) -> __m128i {
    pod_read_unaligned(pixels[start as usize..start as usize + 4].as_flattened())
}

/// Transposes each square that four vectors form with one group of four lanes.
#[inline(always)]
fn transpose_fours_256(V3 { avx2, .. }: V3, [a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    let (ab_low, ab_high) = (avx2._mm256_unpacklo_epi32(a, b), avx2._mm256_unpackhi_epi32(a, b));
    let (cd_low, cd_high) = (avx2._mm256_unpacklo_epi32(c, d), avx2._mm256_unpackhi_epi32(c, d));
    [
        avx2._mm256_unpacklo_epi64(ab_low, cd_low),
        avx2._mm256_unpackhi_epi64(ab_low, cd_low),
        avx2._mm256_unpacklo_epi64(ab_high, cd_high),
        avx2._mm256_unpackhi_epi64(ab_high, cd_high),
    ]
}

/// Makes pixels from signed values, which it limits to a byte's range.
#[inline(always)]
fn pack_256(V3 { avx2, .. }: V3, red: __m256i, green: __m256i, blue: __m256i) -> pulp::u32x8 {
    let halves = (avx2._mm256_packs_epi32(red, green), avx2._mm256_packs_epi32(blue, blue));
    let planes = avx2._mm256_packus_epi16(halves.0, halves.1);
    cast(avx2._mm256_shuffle_epi8(planes, cast(const { shuffle::<32>([0, 4, 8, ZERO], 1) })))
}

impl Lanes for V3 {
    #[inline(always)]
    fn transpose(self, tile: &mut Tile<Self>) {
        let upper = transpose_fours_256(self, cast([tile[0], tile[1], tile[2], tile[3]]));
        let lower = transpose_fours_256(self, cast([tile[4], tile[5], tile[6], tile[7]]));
        for row in 0..4 {
            tile[row] = cast(self.avx2._mm256_permute2x128_si256::<0x20>(upper[row], lower[row]));
            tile[row + 4] = cast(self.avx2._mm256_permute2x128_si256::<0x31>(upper[row], lower[row]));
        }
    }

    #[inline(always)]
    fn pad_rgb(self, bytes: &[u8]) -> Self::u32s {
        let order = cast([0, 1, 2, 0, 3, 4, 5, 0]);
        let groups = self.avx2._mm256_permutevar8x32_epi32(pod_read_unaligned(bytes), order);
        cast(self.avx2._mm256_shuffle_epi8(groups, cast(const { shuffle::<32>([0, 1, 2, ZERO], 3) })))
    }

    #[inline(always)]
    fn widen(self, pixels: Self::u32s) -> [Self::u32s; 3] {
        let mut channels = const {
            [
                shuffle::<32>([0, ZERO, ZERO, 0], 4),
                shuffle([1, ZERO, ZERO, 1], 4),
                shuffle([2, ZERO, ZERO, 2], 4),
            ]
        };
        for channel in &mut channels {
            let pairs = self.avx2._mm256_shuffle_epi8(cast(pixels), cast(*channel));
            *channel = cast(self.avx2._mm256_xor_si256(pairs, cast([i32::MIN; 8])));
        }
        cast(channels)
    }

    #[inline(always)]
    fn prepare_weight(self, weight: i32) -> (i32, i32) {
        split_weight(weight)
    }

    #[inline(always)]
    fn add_weighted(self, sums: Self::u32s, values: Self::u32s, weight: i32) -> Self::u32s {
        let products = self.avx2._mm256_madd_epi16(cast(values), self.avx._mm256_set1_epi32(weight));
        cast(self.avx2._mm256_add_epi32(cast(sums), products))
    }

    #[inline(always)]
    fn narrow(self, sums: [Self::u32s; 3]) -> Self::u32s {
        let mut values: [__m256i; 3] = cast(sums);
        for value in &mut values {
            *value = self.avx2._mm256_srai_epi32::<{ WEIGHT_BITS as i32 }>(*value);
        }
        pack_256(self, values[0], values[1], values[2])
    }

    #[inline(always)]
    fn gather_fours(self, pixels: &[Pixel], starts: &[u32]) -> [Self::u32s; 4] {
        let mut rows: [__m256i; 4] = bytemuck::Zeroable::zeroed();
        for (lane, row) in rows.iter_mut().enumerate() {
            let (low, high) = (four_pixels(pixels, starts[lane]), four_pixels(pixels, starts[lane + 4]));
            *row = self.avx._mm256_set_m128i(high, low);
        }
        cast(transpose_fours_256(self, rows))
    }

    #[inline(always)]
    fn to_floats(self, pixels: Self::u32s, channel: usize) -> Self::f32s {
        let order = self.avx2._mm256_add_epi32(
            cast(const { shuffle::<32>([0, ZERO, ZERO, ZERO], 4) }),
            self.avx._mm256_set1_epi32(channel as i32),
        );
        cast(self.avx._mm256_cvtepi32_ps(self.avx2._mm256_shuffle_epi8(cast(pixels), order)))
    }

    #[inline(always)]
    fn to_pixels(self, [red, green, blue]: [Self::f32s; 3]) -> Self::u32s {
        let red = self.avx._mm256_cvttps_epi32(cast(red));
        let green = self.avx._mm256_cvttps_epi32(cast(green));
        pack_256(self, red, green, self.avx._mm256_cvttps_epi32(cast(blue)))
    }
}

/// Transposes each square that four vectors form with one group of four lanes.
#[inline(always)]
fn transpose_fours_512(V4 { avx512f, .. }: V4, [a, b, c, d]: [__m512i; 4]) -> [__m512i; 4] {
    let (ab_low, ab_high) = (avx512f._mm512_unpacklo_epi32(a, b), avx512f._mm512_unpackhi_epi32(a, b));
    let (cd_low, cd_high) = (avx512f._mm512_unpacklo_epi32(c, d), avx512f._mm512_unpackhi_epi32(c, d));
    [
        avx512f._mm512_unpacklo_epi64(ab_low, cd_low),
        avx512f._mm512_unpackhi_epi64(ab_low, cd_low),
        avx512f._mm512_unpacklo_epi64(ab_high, cd_high),
        avx512f._mm512_unpackhi_epi64(ab_high, cd_high),
    ]
}

/// Makes pixels from signed values, which it limits to a byte's range.
#[inline(always)]
fn pack_512(V4 { avx512bw, .. }: V4, red: __m512i, green: __m512i, blue: __m512i) -> pulp::u32x16 {
    let halves = (avx512bw._mm512_packs_epi32(red, green), avx512bw._mm512_packs_epi32(blue, blue));
    let planes = avx512bw._mm512_packus_epi16(halves.0, halves.1);
    cast(avx512bw._mm512_shuffle_epi8(planes, cast(const { shuffle::<64>([0, 4, 8, ZERO], 1) })))
}

impl Lanes for V4 {
    #[inline(always)]
    fn transpose(self, tile: &mut Tile<Self>) {
        let (avx512f, mut bands) = (self.avx512f, cast::<_, [[__m512i; 4]; 4]>(*tile));
        for band in &mut bands {
            *band = transpose_fours_512(self, *band);
        }
        let [a, b, c, d] = bands;
        for row in 0..4 {
            let ab_even = avx512f._mm512_shuffle_i32x4::<0x88>(a[row], b[row]);
            let ab_odd = avx512f._mm512_shuffle_i32x4::<0xDD>(a[row], b[row]);
            let cd_even = avx512f._mm512_shuffle_i32x4::<0x88>(c[row], d[row]);
            let cd_odd = avx512f._mm512_shuffle_i32x4::<0xDD>(c[row], d[row]);
            tile[row] = cast(avx512f._mm512_shuffle_i32x4::<0x88>(ab_even, cd_even));
            tile[row + 4] = cast(avx512f._mm512_shuffle_i32x4::<0x88>(ab_odd, cd_odd));
            tile[row + 8] = cast(avx512f._mm512_shuffle_i32x4::<0xDD>(ab_even, cd_even));
            tile[row + 12] = cast(avx512f._mm512_shuffle_i32x4::<0xDD>(ab_odd, cd_odd));
        }
    }

    #[inline(always)]
    fn pad_rgb(self, bytes: &[u8]) -> Self::u32s {
        let order = cast([0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0]);
        let groups = self.avx512f._mm512_permutexvar_epi32(order, pod_read_unaligned(bytes));
        cast(self.avx512bw._mm512_shuffle_epi8(groups, cast(const { shuffle::<64>([0, 1, 2, ZERO], 3) })))
    }

    #[inline(always)]
    fn widen(self, pixels: Self::u32s) -> [Self::u32s; 3] {
        let mut channels = const {
            [
                shuffle::<64>([0, ZERO, ZERO, 0], 4),
                shuffle([1, ZERO, ZERO, 1], 4),
                shuffle([2, ZERO, ZERO, 2], 4),
            ]
        };
        for channel in &mut channels {
            let pairs = self.avx512bw._mm512_shuffle_epi8(cast(pixels), cast(*channel));
            *channel = cast(self.avx512f._mm512_xor_si512(pairs, cast([i32::MIN; 16])));
        }
        cast(channels)
    }

    #[inline(always)]
    fn prepare_weight(self, weight: i32) -> (i32, i32) {
        split_weight(weight)
    }

    #[inline(always)]
    fn add_weighted(self, sums: Self::u32s, values: Self::u32s, weight: i32) -> Self::u32s {
        let products = self.avx512bw._mm512_madd_epi16(cast(values), self.avx512f._mm512_set1_epi32(weight));
        cast(self.avx512f._mm512_add_epi32(cast(sums), products))
    }

    #[inline(always)]
    fn narrow(self, sums: [Self::u32s; 3]) -> Self::u32s {
        let mut values: [__m512i; 3] = cast(sums);
        for value in &mut values {
            *value = self.avx512f._mm512_srai_epi32::<WEIGHT_BITS>(*value);
        }
        pack_512(self, values[0], values[1], values[2])
    }

    #[inline(always)]
    fn look_up(self, pixels: &mut [Pixel], tables: &Tables) {
        let (avx512f, tables) = (self.avx512f, cast::<_, [[__m512i; 4]; 3]>(*tables));
        for pixels in pixels.chunks_mut(Self::COUNT) {
            let (mut values, mut result) = (cast(self.load(pixels, 0)), avx512f._mm512_setzero_si512());
            for (channel, [a, b, c, d]) in (0..).zip(tables) {
                // A value's top bit picks a pair of vectors, the next five a word, and the lowest two a byte.
                let words = avx512f._mm512_srli_epi32::<2>(values);
                let word = avx512f._mm512_mask_blend_epi32(
                    avx512f._mm512_test_epi32_mask(values, cast([0x80; 16])),
                    avx512f._mm512_permutex2var_epi32(a, words, b),
                    avx512f._mm512_permutex2var_epi32(c, words, d),
                );
                let bytes = avx512f._mm512_sub_epi32(avx512f._mm512_set1_epi32(channel), values);
                let turned = avx512f._mm512_rolv_epi32(word, avx512f._mm512_slli_epi32::<3>(bytes));
                let value =
                    avx512f._mm512_and_si512(turned, avx512f._mm512_set1_epi32(0xFF << (8 * channel)));
                (values, result) =
                    (avx512f._mm512_srli_epi32::<8>(values), avx512f._mm512_or_si512(result, value));
            }
            self.store(pixels, cast(result));
        }
    }

    #[inline(always)]
    fn gather_fours(self, pixels: &[Pixel], starts: &[u32]) -> [Self::u32s; 4] {
        let mut rows: [__m512i; 4] = bytemuck::Zeroable::zeroed();
        for (lane, row) in rows.iter_mut().enumerate() {
            *row = self.avx512f._mm512_castsi128_si512(four_pixels(pixels, starts[lane]));
            *row = self.avx512f._mm512_inserti32x4::<1>(*row, four_pixels(pixels, starts[lane + 4]));
            *row = self.avx512f._mm512_inserti32x4::<2>(*row, four_pixels(pixels, starts[lane + 8]));
            *row = self.avx512f._mm512_inserti32x4::<3>(*row, four_pixels(pixels, starts[lane + 12]));
        }
        cast(transpose_fours_512(self, rows))
    }

    #[inline(always)]
    fn to_floats(self, pixels: Self::u32s, channel: usize) -> Self::f32s {
        let order = self.avx512f._mm512_add_epi32(
            cast(const { shuffle::<64>([0, ZERO, ZERO, ZERO], 4) }),
            self.avx512f._mm512_set1_epi32(channel as i32),
        );
        cast(self.avx512f._mm512_cvtepi32_ps(self.avx512bw._mm512_shuffle_epi8(cast(pixels), order)))
    }

    #[inline(always)]
    fn to_pixels(self, [red, green, blue]: [Self::f32s; 3]) -> Self::u32s {
        let red = self.avx512f._mm512_cvttps_epi32(cast(red));
        let green = self.avx512f._mm512_cvttps_epi32(cast(green));
        pack_512(self, red, green, self.avx512f._mm512_cvttps_epi32(cast(blue)))
    }
}
