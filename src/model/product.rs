//! The matrix product, on the widest vector instructions that the processor has.
//!
//! In a ReLU network half or more of every left operand is zero: blank pixels, inactive units, and
//! the gradients that those block. So the kernel walks a bit mask of each left row's non-zero
//! entries, and adds the matching rows of the right operand, which it keeps in the L1 cache. That
//! is one load for each multiply-add, which current cores sustain at nearly their peak rate, so
//! dense operands lose little. It allocates nothing.
//!
//! Each result is summed in index order, so the width of the vectors does not change it.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::{Arch, Simd, WithSimd};

/// The terms summed in one pass: the bits of a mask.
const DEPTH: usize = 64;
/// The rows and the columns of the block of results that is kept in the L2 cache.
const BLOCK: usize = 256;
/// Sums in flight: enough for two multiply-adds a cycle, each taking four.
const VECTORS: usize = 8;
/// The `f32`s in a cache line, and in the widest vector.
const LINE: usize = 16;

/// The name of the instructions in use.
pub(crate) fn vector_instructions() -> &'static str {
    struct Lanes;
    impl WithSimd for Lanes {
        type Output = usize;

        fn with_simd<S: Simd>(self, _: S) -> usize {
            S::F32_LANES
        }
    }
    match Arch::new().dispatch(Lanes) {
        16 => "AVX-512",
        8 => "AVX2",
        4 => "128-bit",
        _ => "none",
    }
}

/// A row-major matrix, or the transpose of one.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: &'a [f32],
    /// The length of a stored row.
    stride: usize,
    is_transposed: bool,
}

impl<'a> Matrix<'a> {
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, stride: columns, is_transposed: false }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    fn shape(&self) -> (usize, usize) {
        let (rows, columns) = (self.values.len() / self.stride, self.stride);
        if self.is_transposed { (columns, rows) } else { (rows, columns) }
    }

    #[inline(always)]
    fn stored(&self, row: usize, columns: Range<usize>) -> &'a [f32] {
        &self.values[row * self.stride..][columns]
    }
}

/// What happens to each sum on its way out.
#[derive(Clone, Copy)]
pub(super) enum Finish<'a> {
    Plain,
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

/// Multiplies matrices of any size with 350 kB of its own.
#[derive(Clone)]
pub(super) struct Multiplier {
    /// `BLOCK` rows of the left operand, `DEPTH` deep. If it is transposed, `LINE` rows interleave.
    left: Vec<Line>,
    masks: Vec<u64>,
    /// `DEPTH` rows of the right operand, `VECTORS` wide: a panel.
    right: Vec<Line>,
    /// The sums of one block, panel after panel.
    sums: Vec<Line>,
}

impl Multiplier {
    pub fn new() -> Self {
        let lines = |values: usize| vec![Line([0.0; LINE]); values / LINE];
        Self {
            left: lines(BLOCK * DEPTH),
            masks: vec![0; BLOCK],
            right: lines(DEPTH * VECTORS * LINE),
            sums: lines(BLOCK * BLOCK),
        }
    }

    /// Overwrites the row-major `out` with `left × right`.
    pub fn multiply(&mut self, left: Matrix<'_>, right: Matrix<'_>, finish: Finish<'_>, out: &mut [f32]) {
        Arch::new().dispatch(Product { memory: self, left, right, finish, out });
    }
}

struct Product<'a> {
    memory: &'a mut Multiplier,
    left: Matrix<'a>,
    right: Matrix<'a>,
    finish: Finish<'a>,
    out: &'a mut [f32],
}

#[inline(always)]
fn pieces(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(size).map(move |start| start..whole.end.min(start + size))
}

// Everything below is inlined into `with_simd`, because only there are the instructions enabled.
impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let ((height, depth), (right_depth, width)) = (self.left.shape(), self.right.shape());
        assert!(depth > 0 && depth == right_depth && self.out.len() == height * width);
        for rows in pieces(0..height, BLOCK) {
            for columns in pieces(0..width, BLOCK) {
                for terms in pieces(0..depth, DEPTH) {
                    self.add_terms(simd, rows.clone(), columns.clone(), terms);
                }
                self.write_out(rows.clone(), columns, VECTORS * S::F32_LANES);
            }
        }
    }
}

impl Product<'_> {
    #[inline(always)]
    fn add_terms<S: Simd>(
        &mut self,
        simd: S,
        rows: Range<usize>,
        columns: Range<usize>,
        terms: Range<usize>,
    ) {
        let Multiplier { left, masks, right, sums } = self.memory;
        let panel_width = VECTORS * S::F32_LANES;
        if self.left.is_transposed {
            pack_transposed_left(self.left, rows.clone(), terms.clone(), left, masks);
        } else {
            pack_left(self.left, rows.clone(), terms.clone(), cast_slice_mut(left), masks);
        }
        let (left, masks) = (cast_slice::<_, f32>(left), &masks[..rows.len()]);
        let sums = cast_slice_mut::<_, S::f32s>(sums).as_chunks_mut::<VECTORS>().0;
        for (columns, sums) in pieces(columns, panel_width).zip(sums.chunks_exact_mut(BLOCK)) {
            pack_right(self.right, terms.clone(), columns, cast_slice_mut(right), panel_width);
            let panel = &cast_slice::<_, S::f32s>(right).as_chunks::<VECTORS>().0[..DEPTH];
            for (row, (&mask, sums)) in masks.iter().zip(sums).enumerate() {
                let start = if terms.start == 0 { [simd.splat_f32s(0.0); VECTORS] } else { *sums };
                *sums = if self.left.is_transposed {
                    add_row::<S, LINE>(
                        simd,
                        start,
                        mask,
                        &left[row / LINE * LINE * DEPTH + row % LINE..],
                        panel,
                    )
                } else {
                    add_row::<S, 1>(simd, start, mask, &left[row * DEPTH..], panel)
                };
            }
        }
    }

    #[inline(always)]
    fn write_out(&mut self, rows: Range<usize>, columns: Range<usize>, panel_width: usize) {
        let width = self.right.shape().1;
        let panels = cast_slice::<_, f32>(&self.memory.sums).chunks_exact(BLOCK * panel_width);
        for (columns, sums) in pieces(columns, panel_width).zip(panels) {
            for (row, sums) in rows.clone().zip(sums.chunks_exact(panel_width)) {
                let place = row * width + columns.start..row * width + columns.end;
                let cells = self.out[place.clone()].iter_mut().zip(sums);
                match self.finish {
                    Finish::Plain => cells.for_each(|(out, sum)| *out = *sum),
                    Finish::Bias(bias) => {
                        cells.zip(&bias[columns.clone()]).for_each(|((out, sum), bias)| *out = sum + bias)
                    }
                    Finish::BiasRelu(bias) => {
                        for ((out, sum), bias) in cells.zip(&bias[columns.clone()]) {
                            // Not `max`, which would hide a NaN.
                            *out = if sum + bias <= 0.0 { 0.0 } else { sum + bias };
                        }
                    }
                    Finish::Gate(gate) => {
                        for ((out, &sum), &gate) in cells.zip(&gate[place]) {
                            *out = if gate == 0.0 { 0.0 } else { sum };
                        }
                    }
                }
            }
        }
    }
}

/// The inner loop: adds `factors[term × STRIDE] × panel[term]` for each term in `mask`.
#[inline(always)]
fn add_row<S: Simd, const STRIDE: usize>(
    simd: S,
    mut sums: [S::f32s; VECTORS],
    mut mask: u64,
    factors: &[f32],
    panel: &[[S::f32s; VECTORS]],
) -> [S::f32s; VECTORS] {
    // Slicing first lets the compiler drop the bounds checks in the loop.
    let (factors, panel) = (&factors[..(DEPTH - 1) * STRIDE + 1], &panel[..DEPTH]);
    while mask != 0 {
        let term = mask.trailing_zeros() as usize;
        mask &= mask - 1;
        let factor = simd.splat_f32s(factors[term * STRIDE]);
        for (sum, &vector) in sums.iter_mut().zip(&panel[term]) {
            *sum = simd.mul_add_e_f32s(factor, vector, *sum);
        }
    }
    sums
}

/// Copies `from` to the start of `to` and zeroes the rest, with no library call if it fills `to`.
#[inline(always)]
fn copy_padded(from: &[f32], to: &mut [f32]) {
    if from.len() == to.len() {
        to.copy_from_slice(&from[..to.len()]);
    } else {
        to.fill(0.0);
        to[..from.len()].copy_from_slice(from);
    }
}

#[inline(always)]
fn pack_left(
    matrix: Matrix<'_>,
    rows: Range<usize>,
    terms: Range<usize>,
    packed: &mut [f32],
    masks: &mut [u64],
) {
    for ((row, packed), mask) in rows.zip(packed.as_chunks_mut::<DEPTH>().0).zip(masks) {
        copy_padded(matrix.stored(row, terms.clone()), packed);
        let mut halves = [0u32; 2];
        for (half, values) in halves.iter_mut().zip(packed.as_chunks::<32>().0) {
            for (bit, &value) in values.iter().enumerate() {
                *half |= u32::from(value != 0.0) << bit;
            }
        }
        *mask = u64::from(halves[0]) | u64::from(halves[1]) << 32;
    }
}

#[inline(always)]
fn pack_transposed_left(
    matrix: Matrix<'_>,
    rows: Range<usize>,
    terms: Range<usize>,
    packed: &mut [Line],
    masks: &mut [u64],
) {
    // Copying along the stored rows is what the hardware prefetches.
    for (slot, term) in terms.clone().enumerate() {
        for (group, values) in matrix.stored(term, rows.clone()).chunks(LINE).enumerate() {
            copy_padded(values, &mut packed[group * DEPTH + slot].0);
        }
    }
    let groups = packed.chunks_exact(DEPTH).take(rows.len().div_ceil(LINE));
    for (lines, masks) in groups.zip(masks.as_chunks_mut::<LINE>().0) {
        let mut halves = [[0u32; LINE]; 2];
        for (half, lines) in halves.iter_mut().zip(lines[..terms.len()].chunks(32)) {
            for line in lines.iter().rev() {
                for (bits, &value) in half.iter_mut().zip(&line.0) {
                    *bits = *bits << 1 | u32::from(value != 0.0);
                }
            }
        }
        for (lane, mask) in masks.iter_mut().enumerate() {
            *mask = u64::from(halves[0][lane]) | u64::from(halves[1][lane]) << 32;
        }
    }
}

#[inline(always)]
fn pack_right(
    matrix: Matrix<'_>,
    terms: Range<usize>,
    columns: Range<usize>,
    panel: &mut [f32],
    width: usize,
) {
    if matrix.is_transposed {
        panel[..DEPTH * width].fill(0.0);
        for (lane, column) in columns.enumerate() {
            for (row, &value) in panel.chunks_exact_mut(width).zip(matrix.stored(column, terms.clone())) {
                row[lane] = value;
            }
        }
    } else {
        for (row, term) in panel.chunks_exact_mut(width).zip(terms) {
            copy_padded(matrix.stored(term, columns.clone()), row);
        }
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{Array1, Array2};
    use proptest::prelude::*;
    use rand::RngExt;

    use super::*;
    use crate::data::{Purpose, random_stream};

    fn extent() -> impl Strategy<Value = usize> {
        prop_oneof![1..20usize, 60..70usize, 250..300usize]
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn every_vector_width_agrees_with_ndarray(
            (m, k, n) in (extent(), extent(), extent()), flips: [bool; 2], finish in 0..4, seed: u64,
        ) {
            let mut random = random_stream(Purpose::Weights, seed, 0, 0);
            // Small whole numbers sum exactly in any order, and a third of them are zero.
            let mut matrix = |shape| Array2::from_shape_simple_fn(shape, || random.random_range(-1..2) as f32 * 3.0);
            let (a, b, gate, bias) = (matrix((m, k)), matrix((k, n)), matrix((m, n)), matrix((1, n)));
            let (finish, expected) = match finish {
                0 => (Finish::Plain, a.dot(&b)),
                1 => (Finish::Bias(bias.as_slice().unwrap()), a.dot(&b) + &bias),
                2 => (Finish::BiasRelu(bias.as_slice().unwrap()), (a.dot(&b) + &bias).mapv(|sum| sum.max(0.0))),
                _ => (Finish::Gate(gate.as_slice().unwrap()), a.dot(&b) * gate.abs() / 3.0),
            };
            let stored = |matrix: &Array2<f32>, flip| Array1::from_iter(if flip { matrix.t() } else { matrix.view() }.iter().copied());
            let (a, b) = (stored(&a, flips[0]), stored(&b, flips[1]));
            let (a, b) = (a.as_slice().unwrap(), b.as_slice().unwrap());
            let left = if flips[0] { Matrix::new(a, m).transposed() } else { Matrix::new(a, k) };
            let right = if flips[1] { Matrix::new(b, k).transposed() } else { Matrix::new(b, n) };

            let memory = &mut Multiplier::new();
            for width in ["native", "scalar", "128", "512"] {
                let mut out = vec![f32::NAN; m * n];
                let product = Product { memory, left, right, finish, out: &mut out };
                match width {
                    "native" => Arch::new().dispatch(product),
                    "scalar" => product.with_simd(pulp::Scalar),
                    "128" => product.with_simd(pulp::Scalar128b),
                    _ => product.with_simd(pulp::Scalar512b),
                }
                prop_assert!(expected.iter().eq(&out), "{width}");
            }
        }
    }
}
