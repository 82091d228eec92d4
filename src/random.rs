//! Random streams and permutations that are computed from a seed and a position, and so have no state to save.
//!
//! Stored loader states and checkpoints rely on these functions: their results must never change.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Keeps the uses of one seed independent of each other.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Shuffle = 0,
    Sample = 1,
    Substitute = 2,
    Weights = 3,
    #[cfg(feature = "cli")]
    Split = 4,
    Draw = 5,
    SamplerSeed = 6,
    WeightedDraws = 7,
}

/// A generator that depends on these four values alone.
pub(crate) fn random_stream(purpose: Purpose, seed: u64, epoch: u64, position: u64) -> ChaCha8Rng {
    let key = [seed, epoch, position, purpose as u64].map(u64::to_le_bytes);
    ChaCha8Rng::from_seed(bytemuck::cast(key))
}

/// A pseudo-random permutation of `0..len`: a Feistel network on the next power of two, applied
/// again until the result is in range.
pub(crate) struct Permutation {
    len: u64,
    low_bits: u32,
    high_bits: u32,
    keys: [[u64; 2]; 3],
}

impl Permutation {
    pub fn new(len: u64, mut random: ChaCha8Rng) -> Self {
        Self::with_keys(len, std::array::from_fn(|_| [random.next_u64(), random.next_u64()]))
    }

    /// The permutation whose rounds have these keys, which must look random.
    pub fn with_keys(len: u64, keys: [[u64; 2]; 3]) -> Self {
        // Six rounds on narrower halves than this would favour some orders.
        let bits = (u64::BITS - len.saturating_sub(1).leading_zeros()).max(10);
        Self { len, low_bits: bits / 2, high_bits: bits - bits / 2, keys }
    }

    /// The image of `value`, which is below `len`.
    pub fn get(&self, value: u64) -> u64 {
        let mut values = [value];
        self.apply(&mut values);
        values[0]
    }

    /// Replaces each value with its image.
    pub fn apply(&self, values: &mut [u64]) {
        // The rounds of one value depend on each other, so several values go through side by side.
        for group in values.chunks_mut(4) {
            let mut four = [0; 4];
            for (copy, value) in four.iter_mut().zip(&*group) {
                *copy = *value;
            }
            for (value, image) in group.iter_mut().zip(self.encipher(four)) {
                *value = image;
            }
        }
        for value in values {
            while *value >= self.len {
                [*value] = self.encipher([*value]);
            }
        }
    }

    #[inline(always)]
    fn encipher<const COUNT: usize>(&self, values: [u64; COUNT]) -> [u64; COUNT] {
        let scramble = |half: u64, key: u64, bits: u32| {
            let mixed = (half ^ key).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            (mixed ^ (mixed >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93) >> (64 - bits)
        };
        let mut halves = values.map(|value| (value >> self.low_bits, value & ((1 << self.low_bits) - 1)));
        for [first, second] in self.keys {
            for (high, low) in &mut halves {
                *high ^= scramble(*low, first, self.high_bits);
            }
            for (high, low) in &mut halves {
                *low ^= scramble(*high, second, self.low_bits);
            }
        }
        halves.map(|(high, low)| high << self.low_bits | low)
    }
}
