//! From a block's coefficients to its samples, with the roundings of libjpeg's accurate integer method.
//!
//! That method rounds only at the end of each of its two passes. So any order of its sums gives the same bits, and
//! here each pass is a product with the matrix that its steps add up to.

use bytemuck::{Pod, Zeroable};

/// The frequencies of a row or a column in the order in which they are stored. Neighbours are summed first.
pub(super) const ORDER: [usize; 8] = [0, 4, 2, 6, 1, 3, 5, 7];

/// The weights of the frequencies in [`ORDER`] for the first four samples, in units of 2^-13. The other four
/// samples mirror them, with the odd frequencies negated.
pub(super) const WEIGHTS: [[i16; 8]; 4] = [
    [8192, 8192, 10703, 4433, 11363, 9633, 6437, 2260],
    [8192, -8192, 4433, -10704, 9633, -2259, -11362, -6436],
    [8192, -8192, -4433, 10704, 6437, -11362, 2261, 9633],
    [8192, 8192, -10703, -4433, 2260, -6436, 9633, -11363],
];

/// The bits that the pass down the columns drops.
pub(super) const FIRST_SHIFT: i32 = 11;
/// The bits that the pass along the rows drops.
pub(super) const SECOND_SHIFT: i32 = 18;

/// The largest input to either pass for which libjpeg-turbo's sums of 16 bits cannot overflow. The blocks of real
/// images stay far below it.
pub(super) const LARGEST_INPUT: u16 = (1 << 14) - 1;

/// The place of a coefficient, by the places of its row and its column in [`ORDER`]. Two rows are interleaved, as
/// the vector instruction that multiplies and adds pairs wants them.
const fn place(row: usize, column: usize) -> usize {
    row / 2 * 16 + column * 2 + row % 2
}

/// The place in [`Coefficients`] of each coefficient in the file's zigzag order. Higher numbers, which the end of
/// a block gives with a value of zero, lead to the last coefficient, which is zero then.
pub(super) const PLACES: [u8; 64 + 256] = {
    let (mut ranks, mut rank) = ([0; 8], 0);
    while rank < 8 {
        ranks[ORDER[rank]] = rank;
        rank += 1;
    }
    let (mut places, mut number, mut step) = ([63; _], 0, 0);
    while number < 64 {
        let (diagonal, along) = (step / 8, step % 8);
        if along <= diagonal && diagonal - along < 8 {
            let (first, second) = (ranks[along], ranks[diagonal - along]);
            places[number] =
                if diagonal % 2 == 1 { place(first, second) } else { place(second, first) } as u8;
            number += 1;
        }
        step += 1;
    }
    places
};

/// The coefficients of a block, each at its place in [`PLACES`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Coefficients(pub [i16; 64]);

/// A quantisation table, laid out as [`Coefficients`] are.
#[repr(align(64))]
pub(super) struct Quantisation {
    pub steps: [i16; 64],
    /// The largest magnitude of each coefficient whose product with its step is within [`LARGEST_INPUT`].
    pub limits: [u16; 64],
}

impl Quantisation {
    /// Reads a table as a file states it, with one or two bytes for each step.
    pub fn of(bytes: &[u8]) -> Self {
        let mut table = Self { steps: [0; 64], limits: [0; 64] };
        for (step, place) in bytes.chunks_exact(bytes.len() / 64).zip(PLACES.map(usize::from)) {
            let step = step.iter().fold(0, |step, &byte| step << 8 | u16::from(byte));
            (table.steps[place], table.limits[place]) = (step as i16, LARGEST_INPUT / step.max(1));
        }
        table
    }
}

/// Transforms eight lines, which are laid out as the columns of [`Coefficients`] are. Row `n` of the result holds
/// sample `n` of each. On its own, the loop over the lines is vectorised.
#[inline(never)]
fn pass<const SHIFT: i32>(lines: &[i16; 64]) -> [[i16; 8]; 8] {
    let narrowed = |sum: i32| (sum >> SHIFT).clamp(i16::MIN.into(), i16::MAX.into()) as i16;
    let mut samples = [[0; 8]; 8];
    for line in 0..8 {
        for (sample, weights) in WEIGHTS.iter().enumerate() {
            let term = |rank: usize| i32::from(lines[place(rank, line)]) * i32::from(weights[rank]);
            let even = term(0) + term(1) + term(2) + term(3) + (1 << (SHIFT - 1));
            let odd = term(4) + term(5) + term(6) + term(7);
            (samples[sample][line], samples[7 - sample][line]) = (narrowed(even + odd), narrowed(even - odd));
        }
    }
    samples
}

/// The portable form of [`Kernels::idct`](super::kernels::Kernels::idct).
#[inline(never)]
pub(super) fn portable(block: [i16; 64], table: &Quantisation) -> ([[u8; 8]; 8], bool) {
    use std::array::from_fn;
    let rows = pass::<FIRST_SHIFT>(&from_fn(|at| block[at].wrapping_mul(table.steps[at])));
    let pairs: [[[i16; 2]; 4]; 8] = bytemuck::cast(rows);
    let pairs: [[[i16; 2]; 8]; 4] = from_fn(|pair| from_fn(|row| pairs[row][pair]));
    let columns = pass::<SECOND_SHIFT>(&bytemuck::cast(pairs));
    let bytes: [u8; 64] = from_fn(|at| (columns.as_flattened()[at].clamp(-128, 127) + 128) as u8);
    let excess = (0..64).fold(0, |excess, at| {
        excess
            | block[at].unsigned_abs().saturating_sub(table.limits[at])
            | rows.as_flattened()[at].unsigned_abs().saturating_sub(LARGEST_INPUT)
    });
    (from_fn(|row| from_fn(|column| bytes[8 * column + row])), excess == 0)
}
