//! The loops of the product, from the cache blocks down to the multiply-adds.
//!
//! Everything here is inlined into `with_simd`, because only there are the instructions enabled.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::{Simd, WithSimd};

use super::pack::{self, Upcoming};
use super::{BLOCK, BREADTH, DEPTH, Finish, LINE, Matrix, PANEL, Product, Scratch};

pub(super) struct Kernel<'a> {
    scratch: &'a mut Scratch,
    left: Matrix<'a>,
    right: Matrix<'a>,
    finish: Finish<'a>,
    out: &'a mut [f32],
}

impl<'a> Kernel<'a> {
    pub fn new(Product { left, right, finish, out }: Product<'a>, scratch: &'a mut Scratch) -> Self {
        Self { scratch, left, right, finish, out }
    }
}

#[inline(always)]
fn pieces(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(size).map(move |start| start..whole.end.min(start + size))
}

impl WithSimd for Kernel<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let ((height, depth), (right_depth, width)) = (self.left.shape, self.right.shape);
        assert!(depth > 0 && depth == right_depth && self.out.len() == height * width);
        // Even blocks, since a narrow last one would pack the left operand again for little.
        let breadth = width.div_ceil(width.div_ceil(BREADTH)).next_multiple_of(8);
        for rows in pieces(0..height, BLOCK) {
            for columns in pieces(0..width, breadth) {
                // Eight sums in flight keep two four-cycle multiply-add units busy. More spread a
                // row's fixed costs further, and 13 leave just enough of 16 registers.
                let cost = |vectors: usize| match vectors * S::F32_LANES {
                    panel @ ..=PANEL => columns.len().div_ceil(panel) * (vectors.max(7) + 2),
                    _ => usize::MAX,
                };
                match [2, 8, 11, 13].into_iter().min_by_key(|&vectors| cost(vectors)) {
                    Some(2) => self.block::<S, 2>(simd, rows.clone(), columns),
                    Some(11) => self.block::<S, 11>(simd, rows.clone(), columns),
                    Some(13) => self.block::<S, 13>(simd, rows.clone(), columns),
                    _ => self.block::<S, 8>(simd, rows.clone(), columns),
                }
            }
        }
    }
}

impl Kernel<'_> {
    /// Computes one block of the result, in panels that are `VECTORS` wide.
    #[inline(always)]
    fn block<S: Simd, const VECTORS: usize>(&mut self, simd: S, rows: Range<usize>, columns: Range<usize>) {
        let Scratch { left, masks, right, sums } = self.scratch;
        let (depth, panel_width) = (self.left.shape.1, VECTORS * S::F32_LANES);
        let sums = cast_slice_mut::<_, S::f32s>(sums).as_chunks_mut::<VECTORS>().0;
        for terms in pieces(0..depth, DEPTH) {
            if self.left.is_transposed {
                pack::transposed_left(simd, self.left, (rows.clone(), terms.clone()), left, masks);
            } else {
                pack::left::<S>(self.left, rows.clone(), terms.clone(), left, masks);
            }
            let next_terms = terms.end..depth.min(terms.end + DEPTH);
            let mut upcoming = [
                Upcoming::new(self.left, rows.clone(), next_terms.clone()),
                Upcoming::new(self.right, next_terms, columns.clone()),
            ];
            let (left, stride) = match self.left {
                Matrix { is_transposed: false, values, stride, .. } if terms.len() == DEPTH => {
                    (&values[rows.start * stride + terms.start..], stride)
                }
                _ => (cast_slice::<_, f32>(left), DEPTH),
            };
            for (columns, sums) in pieces(columns.clone(), panel_width).zip(sums.chunks_exact_mut(BLOCK)) {
                pack::right(self.right, terms.clone(), columns, cast_slice_mut(right), panel_width);
                let panel = cast_slice::<_, S::f32s>(right).as_chunks::<VECTORS>().0;
                for (row, (&mask, sums)) in masks[..rows.len()].iter().zip(sums).enumerate() {
                    upcoming[row % 2].fetch();
                    let start = if terms.start == 0 { [simd.splat_f32s(0.0); VECTORS] } else { *sums };
                    *sums = if self.left.is_transposed {
                        let factors = &left[row / LINE * LINE * DEPTH + row % LINE..];
                        add_row::<S, VECTORS, LINE>(simd, start, mask, factors, panel)
                    } else {
                        add_row::<S, VECTORS, 1>(simd, start, mask, &left[row * stride..], panel)
                    };
                }
            }
        }
        for (panel, columns) in pieces(columns, panel_width).enumerate() {
            self.write_out(rows.clone(), columns, panel, panel_width);
        }
    }

    #[inline(always)]
    fn write_out(&mut self, rows: Range<usize>, columns: Range<usize>, panel: usize, panel_width: usize) {
        let (height, width) = (self.left.shape.0, self.right.shape.1);
        let sums = &cast_slice::<_, f32>(&self.scratch.sums)[panel * BLOCK * panel_width..];
        if let Finish::Transpose = self.finish {
            // A cache line of the result at a time, from sums that stay in the L1 cache.
            for (rows, sums) in pieces(rows, 4 * LINE).zip(sums.chunks(4 * LINE * panel_width)) {
                for (lane, column) in columns.clone().enumerate() {
                    let cells = self.out[column * height..][rows.clone()].iter_mut();
                    cells.zip(sums.chunks_exact(panel_width)).for_each(|(out, sums)| *out = sums[lane]);
                }
            }
            return;
        }
        for (row, sums) in rows.zip(sums.chunks_exact(panel_width)) {
            let place = row * width + columns.start..row * width + columns.end;
            let cells = self.out[place.clone()].iter_mut().zip(sums);
            match self.finish {
                // Adding zero keeps the compiler from calling `memcpy` for so few values.
                Finish::Plain | Finish::Transpose => cells.for_each(|(out, sum)| *out = sum + 0.0),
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

/// The inner loop: adds `factors[term × STRIDE] × panel[term]` for each term in `mask`.
#[inline(always)]
fn add_row<S: Simd, const VECTORS: usize, const STRIDE: usize>(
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
        // Not `zip`, which is inlined only with link-time optimisation.
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = simd.mul_add_e_f32s(factor, panel[term][index], *sum);
        }
    }
    sums
}
