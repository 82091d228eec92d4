//! Vectors of pixels, and the choice of instructions at run time.
//!
//! A kernel runs inside [`vectorised!`], and all that it calls in its loops is `#[inline(always)]`, because only
//! there are the instructions enabled. Plain loops are left to the compiler, and [`Lanes`] has the operations that
//! it would not find. Every set of instructions gives the same bits.

#[cfg(target_arch = "x86_64")]
mod x86;

use bytemuck::{Pod, Zeroable, bytes_of_mut, cast_slice, cast_slice_mut, pod_read_unaligned};

use crate::transforms::raster::{PIXEL, Pixel, Size};

/// The number of lanes in the widest vector.
pub const MAX_LANES: usize = 16;

/// The number of bits after the binary point in the weights of [`Lanes::add_weighted`].
pub const WEIGHT_BITS: u32 = 22;

/// The float from which floats are one apart. Adding it rounds a number, and leaves that in the sum's low bits.
pub const ONE_APART: f32 = (1 << 23) as f32;

/// A square of pixels, with a row in each of the first [`Lanes::COUNT`] vectors.
pub type Tile<L> = [<L as pulp::Simd>::u32s; MAX_LANES];

/// The new red, green and blue for each old value.
pub type Tables = [[u8; 256]; 3];

/// The widest instructions that the processor has.
pub enum Instructions {
    Portable(pulp::Scalar128b),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
}

#[cfg(test)]
thread_local! {
    /// The most lanes that this thread's kernels may use.
    pub static LANE_LIMIT: std::cell::Cell<usize> = const { std::cell::Cell::new(MAX_LANES) };
}

/// Whether vectors of this many lanes may be used. Only tests forbid any.
#[cfg(target_arch = "x86_64")]
fn allows(lanes: usize) -> bool {
    #[cfg(test)]
    return lanes <= LANE_LIMIT.get();
    #[cfg(not(test))]
    return lanes <= MAX_LANES;
}

impl Instructions {
    #[inline]
    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = pulp::x86::V4::try_new().filter(|_| allows(16)) {
            return Self::Avx512(simd);
        } else if let Some(simd) = pulp::x86::V3::try_new().filter(|_| allows(8)) {
            return Self::Avx2(simd);
        }
        Self::Portable(pulp::Scalar128b)
    }
}

/// Makes a closure one that is called once. Any other is called through a wrapper, which may not be inlined.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn once<T, F: FnOnce() -> T>(closure: F) -> F {
    closure
}

/// Evaluates `|lanes| body` with the widest instructions enabled, where `lanes` implements [`Lanes`].
macro_rules! vectorised {
    (|$lanes:pat_param| $body:expr) => {{
        use $crate::transforms::kernels::lanes;
        match lanes::Instructions::detect() {
            lanes::Instructions::Portable($lanes) => $body,
            #[cfg(target_arch = "x86_64")]
            lanes::Instructions::Avx2(simd) => vectorised!(simd, |$lanes| $body),
            #[cfg(target_arch = "x86_64")]
            lanes::Instructions::Avx512(simd) => vectorised!(simd, |$lanes| $body),
        }
    }};
    ($simd:ident, |$lanes:pat_param| $body:expr) => {{
        let $lanes = $simd;
        $simd.vectorize(lanes::once(
            #[inline(always)]
            || $body,
        ))
    }};
}
pub(super) use vectorised;

/// The starts of the vectors that cover `len` places. The last overlaps the one before, since part of one is slow.
#[inline(always)]
pub fn tile_starts<L: Lanes>(len: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(L::COUNT)).map(move |index| (index * L::COUNT).min(len.saturating_sub(L::COUNT)))
}

/// Limits `value` to a byte's range and rounds it down. NaN gives zero.
#[inline(always)]
#[allow(unsafe_code, reason = "the compiler does not vectorise a saturating cast")]
pub fn truncate(value: f32) -> u32 {
    let value = if value > 0.0 { value } else { 0.0 };
    let value = if value < 255.0 { value } else { 255.0 };
    // SAFETY: the value lies from 0 to 255. NaN fails the first comparison and becomes 0.
    unsafe { value.to_int_unchecked::<i32>() as u32 }
}

/// Rounds `value`, which must be below 2^31 in size, to the nearest integer. Unlike a cast, it vectorises.
#[inline(always)]
pub fn to_integer(value: f64) -> i32 {
    // Doubles of this size are one apart, so the sum's low bits are the integer.
    (value + (3u64 << 51) as f64).to_bits() as i32
}

#[inline(always)]
fn split<V: Pod, T: Pod>(vector: &V) -> &[T] {
    cast_slice(std::slice::from_ref(vector))
}

#[inline(always)]
fn split_mut<V: Pod, T: Pod>(vector: &mut V) -> &mut [T] {
    cast_slice_mut(std::slice::from_mut(vector))
}

// Inlined into a kernel, this could become gathers, which are slower.
#[inline(never)]
fn look_up_singly(pixels: &mut [Pixel], tables: &Tables) {
    for pixel in pixels {
        let word = u32::from_le_bytes(*pixel);
        let value = |channel: usize| u32::from(tables[channel][usize::from((word >> (8 * channel)) as u8)]);
        *pixel = (value(0) | value(1) << 8 | value(2) << 16).to_le_bytes();
    }
}

/// Operations on vectors with one pixel, or one channel of a pixel, in each lane. The bodies here are portable.
pub trait Lanes: pulp::Simd {
    /// The number of lanes.
    const COUNT: usize = Self::U32_LANES;

    /// Loads the pixels from index `at`. Lanes past the end of `pixels` hold zero.
    #[inline(always)]
    fn load(self, pixels: &[Pixel], at: usize) -> Self::u32s {
        #[cold]
        fn padded<V: Pod>(rest: &[u8]) -> V {
            let mut vector = V::zeroed();
            bytes_of_mut(&mut vector)[..rest.len()].copy_from_slice(rest);
            vector
        }
        match pixels.get(at..at + Self::COUNT) {
            Some(pixels) => pod_read_unaligned(pixels.as_flattened()),
            None => padded(pixels.get(at..).unwrap_or_default().as_flattened()),
        }
    }

    /// Stores as many lanes of `vector` as `pixels` has room for.
    #[inline(always)]
    fn store(self, pixels: &mut [Pixel], vector: Self::u32s) {
        #[inline(never)]
        fn partly<V: Pod>(pixels: &mut [Pixel], vector: V) {
            pixels.copy_from_slice(&split(&vector)[..pixels.len()]);
        }
        match pixels.get_mut(..Self::COUNT) {
            Some(pixels) => pixels.copy_from_slice(split(&vector)),
            None => partly(pixels, vector),
        }
    }

    /// Loads a square whose rows start at index `at` and lie `stride` apart. Lanes past the end hold zero.
    #[inline(always)]
    fn load_tile(self, pixels: &[Pixel], at: usize, stride: usize) -> Tile<Self> {
        #[inline(never)]
        fn padded<L: Lanes>(lanes: L, pixels: &[Pixel], at: usize, stride: usize) -> Tile<L> {
            let mut tile = Tile::<L>::zeroed();
            for (row, vector) in tile[..L::COUNT].iter_mut().enumerate() {
                *vector = lanes.load(pixels, at + row * stride);
            }
            tile
        }
        // The narrow type tells the compiler that no index overflows.
        let (mut tile, stride) = (Tile::<Self>::zeroed(), stride as u32 as usize);
        let Some(square) = pixels.get(at..at + (Self::COUNT - 1) * stride + Self::COUNT) else {
            tile[..Self::COUNT].copy_from_slice(&padded(self, pixels, at, stride)[..Self::COUNT]);
            return tile;
        };
        for (row, vector) in tile[..Self::COUNT].iter_mut().enumerate() {
            *vector = pod_read_unaligned(square[row * stride..row * stride + Self::COUNT].as_flattened());
        }
        tile
    }

    /// Stores the top left `size` of a square, in rows that start at the first of `pixels` and lie `stride` apart.
    #[inline(always)]
    fn store_tile(self, pixels: &mut [Pixel], stride: usize, size: Size, tile: Tile<Self>) {
        #[inline(never)]
        fn partly<V: Pod>(pixels: &mut [Pixel], stride: usize, width: usize, rows: &[V]) {
            for (row, vector) in rows.iter().enumerate() {
                pixels[row * stride..][..width].copy_from_slice(&split(vector)[..width]);
            }
        }
        if size.height < Self::COUNT || size.width < Self::COUNT {
            let mut rows = Tile::<Self>::zeroed();
            rows[..Self::COUNT].copy_from_slice(&tile[..Self::COUNT]);
            return partly(
                pixels,
                stride,
                size.width.min(Self::COUNT),
                &rows[..size.height.min(Self::COUNT)],
            );
        }
        let stride = stride as u32 as usize;
        let square = &mut pixels[..(Self::COUNT - 1) * stride + Self::COUNT];
        for (row, vector) in tile[..Self::COUNT].iter().enumerate() {
            square[row * stride..row * stride + Self::COUNT].copy_from_slice(split(vector));
        }
    }

    /// Swaps the rows and columns of a square.
    #[inline(always)]
    fn transpose(self, tile: &mut Tile<Self>) {
        let pixels: &mut [u32] = cast_slice_mut(tile);
        for row in 0..Self::COUNT {
            for column in 0..row {
                pixels.swap(row * Self::COUNT + column, column * Self::COUNT + row);
            }
        }
    }

    /// Makes pixels from the first three bytes a lane of `bytes`, which must have four a lane.
    #[inline(always)]
    fn pad_rgb(self, bytes: &[u8]) -> Self::u32s {
        let mut pixels = Self::u32s::zeroed();
        for (pixel, &[red, green, blue]) in split_mut(&mut pixels).iter_mut().zip(bytes.as_chunks().0) {
            *pixel = [red, green, blue, 0];
        }
        pixels
    }

    /// Separates red, green and blue, in the form that [`Self::add_weighted`] takes.
    #[inline(always)]
    fn widen(self, pixels: Self::u32s) -> [Self::u32s; 3] {
        let mut channels = [Self::u32s::zeroed(); 3];
        for (channel, values) in channels.iter_mut().enumerate() {
            for (value, &pixel) in split_mut(values).iter_mut().zip(split::<_, u32>(&pixels)) {
                *value = (u32::from_le(pixel) >> (8 * channel) & 0xFF) as i32;
            }
        }
        channels
    }

    /// Puts a weight between -2 and 2 into the form that [`Self::add_weighted`] takes. The second number is by how
    /// much each product will fall short.
    #[inline(always)]
    fn prepare_weight(self, weight: i32) -> (i32, i32) {
        (weight, 0)
    }

    /// Adds the products of widened values and a prepared weight to `sums`, wrapping around.
    #[inline(always)]
    fn add_weighted(self, mut sums: Self::u32s, values: Self::u32s, weight: i32) -> Self::u32s {
        for (sum, value) in split_mut::<_, i32>(&mut sums).iter_mut().zip(split::<_, i32>(&values)) {
            *sum = sum.wrapping_add(value.wrapping_mul(weight));
        }
        sums
    }

    /// Makes pixels from signed sums of weighted values, which it rounds down and limits to a byte's range.
    #[inline(always)]
    fn narrow(self, sums: [Self::u32s; 3]) -> Self::u32s {
        let mut pixels = Self::u32s::zeroed();
        for (channel, sums) in sums.iter().enumerate() {
            for (pixel, sum) in split_mut::<_, u32>(&mut pixels).iter_mut().zip(split::<_, i32>(sums)) {
                *pixel |= (((sum >> WEIGHT_BITS).clamp(0, 255) as u32) << (8 * channel)).to_le();
            }
        }
        pixels
    }

    /// Replaces red, green and blue from their tables.
    #[inline(always)]
    fn look_up(self, pixels: &mut [Pixel], tables: &Tables) {
        look_up_singly(pixels, tables);
    }

    /// Loads four neighbouring pixels for each lane, from its index in `starts`.
    #[inline(always)]
    fn gather_fours(self, pixels: &[Pixel], starts: &[u32]) -> [Self::u32s; 4] {
        let mut fours = [Self::u32s::zeroed(); 4];
        for (lane, &start) in starts[..Self::COUNT].iter().enumerate() {
            for (vector, pixel) in fours.iter_mut().zip(&pixels[start as usize..][..4]) {
                split_mut(vector)[lane] = *pixel;
            }
        }
        fours
    }

    /// The values of one of the four bytes of each pixel.
    #[inline(always)]
    fn to_floats(self, pixels: Self::u32s, channel: usize) -> Self::f32s {
        let mut values = Self::f32s::zeroed();
        for (value, pixel) in split_mut(&mut values).iter_mut().zip(split::<_, Pixel>(&pixels)) {
            *value = f32::from(pixel[channel % PIXEL]);
        }
        values
    }

    /// Makes pixels from values below 2^15 in size, which it rounds down and limits to a byte's range.
    #[inline(always)]
    fn to_pixels(self, channels: [Self::f32s; 3]) -> Self::u32s {
        let mut pixels = Self::u32s::zeroed();
        for (channel, values) in channels.iter().enumerate() {
            for (pixel, &value) in split_mut::<_, u32>(&mut pixels).iter_mut().zip(split(values)) {
                *pixel |= (truncate(value) << (8 * channel)).to_le();
            }
        }
        pixels
    }
}

impl Lanes for pulp::Scalar128b {}
