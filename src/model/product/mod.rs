//! The matrix product, on the widest vector instructions that the processor has.
//!
//! In a ReLU network half or more of every left operand is zero: blank pixels, inactive units, and
//! the gradients that those block. So the kernel walks a bit mask of each left row's non-zero
//! entries, and adds the matching rows of the right operand, which it keeps in the L1 cache. That
//! is one load for each multiply-add, which current cores sustain at nearly their peak rate, so
//! dense operands lose little. It allocates nothing.
//!
//! Each result is summed in index order, so the width of the vectors does not change it. Only a processor
//! without fused multiply-add rounds differently.

mod kernel;
mod pack;

use std::cell::RefCell;
use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::parallel::{Divisible, threads};
use kernel::Kernel;

/// The terms summed in one pass: the bits of a mask.
const DEPTH: usize = 64;
/// The rows and the most columns of the block of results that is kept in the L2 cache.
const BLOCK: usize = 256;
const BREADTH: usize = 272;
/// The `f32`s in a cache line, and in the widest vector.
const LINE: usize = 16;
/// The most columns of the right operand that are worked on at once. They fill 32 kB.
const PANEL: usize = 128;
/// The fewest multiply-adds that are worth another thread.
const MIN_SHARE: usize = 1 << 19;

/// The name of the instructions in use.
pub(crate) fn vector_instructions() -> &'static str {
    struct VectorWidth;
    impl WithSimd for VectorWidth {
        type Output = usize;

        fn with_simd<S: Simd>(self, _: S) -> usize {
            S::F32_LANES
        }
    }
    match Arch::new().dispatch(VectorWidth) {
        16 => "AVX-512",
        8 => "AVX2",
        4 => "128-bit",
        _ => "none",
    }
}

/// Part of a row-major matrix, or the transpose of one.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: &'a [f32],
    /// The distance between stored rows.
    stride: usize,
    /// Rows and columns, after any transposition.
    shape: (usize, usize),
    is_transposed: bool,
}

impl<'a> Matrix<'a> {
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, stride: columns, shape: (values.len() / columns, columns), is_transposed: false }
    }

    pub fn transposed(self) -> Self {
        Self { shape: (self.shape.1, self.shape.0), is_transposed: !self.is_transposed, ..self }
    }

    fn split_rows(self, at: usize) -> (Self, Self) {
        let (rows, columns) = self.shape;
        let values = &self.values[if self.is_transposed { at } else { at * self.stride }..];
        (Self { shape: (at, columns), ..self }, Self { values, shape: (rows - at, columns), ..self })
    }

    #[inline(always)]
    fn stored(&self, row: usize, columns: Range<usize>) -> &'a [f32] {
        &self.values[row * self.stride..][columns]
    }

    /// The share of entries that are not zero, judged by a few stored rows.
    fn density(&self) -> f32 {
        let sample = &self.values[..self.values.len().min(8 * self.stride)];
        sample.iter().filter(|&&value| value != 0.0).count() as f32 / sample.len() as f32
    }
}

/// What happens to each sum on its way out.
#[derive(Clone, Copy)]
pub(super) enum Finish<'a> {
    Plain,
    /// Store the result column by column.
    Transpose,
    /// Add its column's bias.
    Bias(&'a [f32]),
    /// Add its column's bias, and replace a negative result with zero.
    BiasRelu(&'a [f32]),
    /// Replace it with zero where this matrix of the same shape is zero.
    Gate(&'a [f32]),
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LINE]);

/// A thread's 500 kB of working memory, which serves matrices of any size.
struct Scratch {
    /// `BLOCK` rows of the left operand, `DEPTH` deep. If it is transposed, `LINE` rows interleave.
    left: Vec<Line>,
    masks: Vec<u64>,
    /// `DEPTH` rows of one panel of the right operand.
    right: Vec<Line>,
    /// The sums of one block, panel after panel. The last panel may reach past the block.
    sums: Vec<Line>,
}

impl Scratch {
    fn new() -> Self {
        let lines = |values: usize| vec![Line([0.0; LINE]); values / LINE];
        Self {
            left: lines(BLOCK * DEPTH),
            masks: vec![0; BLOCK],
            right: lines(DEPTH * PANEL),
            sums: lines(BLOCK * (BREADTH + PANEL)),
        }
    }
}

struct Product<'a> {
    left: Matrix<'a>,
    right: Matrix<'a>,
    finish: Finish<'a>,
    out: &'a mut [f32],
}

/// A product is cut between the stored rows of its result.
impl Divisible for Product<'_> {
    fn len(&self) -> usize {
        if matches!(self.finish, Finish::Transpose) { self.right.shape.1 } else { self.left.shape.0 }
    }

    fn split_at(self, at: usize) -> (Self, Self) {
        let cut = at * (self.out.len() / self.len());
        let Self { left, right, finish, out } = self;
        let (out, rest) = out.split_at_mut(cut);
        let (mut first, mut second) =
            (Self { left, right, finish, out }, Self { left, right, finish, out: rest });
        if let Finish::Transpose = finish {
            let (before, after) = right.transposed().split_rows(at);
            (first.right, second.right) = (before.transposed(), after.transposed());
        } else {
            (first.left, second.left) = left.split_rows(at);
        }
        if let Finish::Gate(gate) = finish {
            second.finish = Finish::Gate(&gate[cut..]);
        }
        (first, second)
    }

    fn run(self) {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::new(Scratch::new()));
        SCRATCH.with_borrow_mut(|scratch| Arch::new().dispatch(Kernel::new(self, scratch)));
    }
}

/// Overwrites the row-major `out` with `left × right`.
pub(super) fn multiply(left: Matrix<'_>, right: Matrix<'_>, finish: Finish<'_>, out: &mut [f32]) {
    // A narrow product takes as long as one that fills its panel.
    let sharers = threads().min(left.shape.0 * left.shape.1 * right.shape.1.max(PANEL / 2) / MIN_SHARE);
    let product = Product { left, right, finish, out };
    // No more pieces than the cache blocks call for, since each packs the other operand again.
    let pieces = if sharers < 2 { 1 } else { product.len().div_ceil(BLOCK).next_multiple_of(sharers) };
    product.run_in(pieces);
}

/// Overwrites `out` with `aᵀ × b`, skipping the zeros of whichever has more of them.
pub(super) fn correlate(a: Matrix<'_>, b: Matrix<'_>, out: &mut [f32]) {
    // The margin pays for storing the result column by column.
    if b.density() + 0.1 < a.density() && b.stride >= DEPTH {
        multiply(b.transposed(), a, Finish::Transpose, out);
    } else {
        multiply(a.transposed(), b, Finish::Plain, out);
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{Array1, Array2};
    use proptest::prelude::*;
    use rand::RngExt;

    use super::*;
    use crate::random::{Purpose, random_stream};

    fn extent() -> impl Strategy<Value = usize> {
        prop_oneof![1..20usize, 60..70usize, 250..300usize]
    }

    /// Whether the multiply-add of some instructions rounds once.
    struct IsFused;

    impl WithSimd for IsFused {
        type Output = bool;

        fn with_simd<S: Simd>(self, simd: S) -> bool {
            let [factor, addend] =
                [1.0 + f32::EPSILON, -1.0 - 2.0 * f32::EPSILON].map(|value| simd.splat_f32s(value));
            simd.reduce_max_f32s(simd.mul_add_e_f32s(factor, factor, addend)) != 0.0
        }
    }

    /// `a × b`, with each result summed in index order.
    fn in_order(a: &Array2<f32>, b: &Array2<f32>, is_fused: bool) -> Array2<f32> {
        let add = |sum: f32, (&a, &b): (&f32, &f32)| if is_fused { a.mul_add(b, sum) } else { a * b + sum };
        Array2::from_shape_fn((a.nrows(), b.ncols()), |(row, column)| {
            a.row(row).iter().zip(b.column(column)).fold(0.0, add)
        })
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn every_vector_width_gives_the_bits_of_a_sum_in_index_order(
            (m, k, n) in (extent(), extent(), extent()), flips: [bool; 2], finish in 0..5, seed: u64,
        ) {
            let mut random = random_stream(Purpose::Weights, seed, 0, 0);
            // Nearly every sum of these numbers is rounded, so another order gives other bits. A third are zero.
            let mut draw = || if random.random_ratio(1, 3) { 0.0 } else { random.random_range(-1.0..1.0f32) };
            let mut matrix = |shape| Array2::from_shape_simple_fn(shape, &mut draw);
            let (a, b, gate, bias) = (matrix((m, k)), matrix((k, n)), matrix((m, n)), matrix((1, n)));
            let [(_, unfused), (finish, fused)] = [false, true].map(|is_fused| {
                let sums = in_order(&a, &b, is_fused);
                match finish {
                    0 => (Finish::Plain, sums),
                    1 => (Finish::Transpose, sums.reversed_axes()),
                    2 => (Finish::Bias(bias.as_slice().unwrap()), sums + &bias),
                    3 => (Finish::BiasRelu(bias.as_slice().unwrap()), (sums + &bias).mapv(|sum| sum.max(0.0))),
                    _ => (Finish::Gate(gate.as_slice().unwrap()), sums * gate.mapv(|gate| f32::from(gate != 0.0))),
                }
            });
            let stored = |matrix: &Array2<f32>, flip| Array1::from_iter(if flip { matrix.t() } else { matrix.view() }.iter().copied());
            let (a, b) = (stored(&a, flips[0]), stored(&b, flips[1]));
            let (a, b) = (a.as_slice().unwrap(), b.as_slice().unwrap());
            let left = if flips[0] { Matrix::new(a, m).transposed() } else { Matrix::new(a, k) };
            let right = if flips[1] { Matrix::new(b, k).transposed() } else { Matrix::new(b, n) };

            let scratch = &mut Scratch::new();
            let pool = rayon_core::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
            let native = Arch::new().dispatch(IsFused);
            let widths = [
                ("native", native),
                ("scalar", IsFused.with_simd(pulp::Scalar)),
                ("128", IsFused.with_simd(pulp::Scalar128b)),
                ("512", IsFused.with_simd(pulp::Scalar512b)),
                ("native, in five pieces", native),
            ];
            for (width, is_fused) in widths {
                let mut out = vec![f32::NAN; m * n];
                let product = Product { left, right, finish, out: &mut out };
                match width {
                    "native" => product.run(),
                    "scalar" => Kernel::new(product, scratch).with_simd(pulp::Scalar),
                    "128" => Kernel::new(product, scratch).with_simd(pulp::Scalar128b),
                    "512" => Kernel::new(product, scratch).with_simd(pulp::Scalar512b),
                    _ => pool.install(|| product.run_in(5)),
                }
                let expected = if is_fused { &fused } else { &unfused };
                prop_assert!(expected.iter().eq(&out), "{width}");
            }
        }
    }
}
