//! The random numbers that steps draw: ringfeed's own, or those that torch would have given.
//!
//! A resumed run must draw what it would have drawn, so the use of random numbers must never change.

use std::f64::consts::TAU;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::step::Bounds;

/// A source of random numbers.
pub trait Generator {
    /// Draws a number from 0 to below 1, with the 53 bits of an `f64`.
    fn fine_unit(&mut self) -> f64;

    /// Draws a whole number from 0 to below `count`.
    fn below(&mut self, count: usize) -> usize;

    /// Draws a number from the standard normal distribution.
    fn normal(&mut self) -> f64;

    /// Draws a number within `bounds`.
    fn between(&mut self, [low, high]: Bounds) -> f64 {
        low + (high - low) * self.fine_unit()
    }

    /// Rounds `value` to the precision of `between`.
    fn rounded(&self, value: f64) -> f64 {
        value
    }

    /// Draws `count` numbers from the standard normal distribution.
    fn noise(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.normal() as f32).collect()
    }
}

impl dyn Generator + '_ {
    pub(super) fn unit(&mut self) -> f64 {
        self.between([0.0, 1.0])
    }

    pub(super) fn happens(&mut self, probability: f64) -> bool {
        self.unit() < self.rounded(probability)
    }

    /// Puts `items` in a random order.
    pub(super) fn shuffle<T>(&mut self, items: &mut [T]) {
        for place in 0..items.len().saturating_sub(1) {
            items.swap(place, place + self.below(items.len() - place));
        }
    }

    /// Draws `count` shares that add up to 1, from the symmetric Dirichlet distribution.
    pub(super) fn shares(&mut self, count: usize, alpha: f64) -> Vec<f32> {
        let alpha = self.rounded(alpha);
        let parts: Vec<f64> = (0..count).map(|_| self.gamma(alpha).max(f64::MIN_POSITIVE)).collect();
        let sum: f64 = parts.iter().sum();
        parts.iter().map(|part| ((part / sum) as f32).clamp(f32::MIN_POSITIVE, 1f32.next_down())).collect()
    }

    /// Draws from the gamma distribution, by the method of Marsaglia and Tsang.
    fn gamma(&mut self, shape: f64) -> f64 {
        if shape < 1.0 {
            return (1.0 - self.fine_unit()).powf(1.0 / shape) * self.gamma(shape + 1.0);
        }
        let scale = shape - self.rounded(1.0 / 3.0);
        loop {
            let normal = self.normal();
            let cube = (1.0 + normal / (9.0 * scale).sqrt()).powi(3);
            if cube > 0.0
                && (1.0 - self.fine_unit()).ln() < 0.5 * normal * normal + scale * (1.0 - cube + cube.ln())
            {
                return scale * cube;
            }
        }
    }
}

/// Turns two uniform numbers into two normal ones, by the method of Box and Muller.
fn normal_pair(turn: f64, distance: f64) -> (f64, f64) {
    let (radius, (sine, cosine)) = ((-2.0 * (-distance).ln_1p()).sqrt(), (TAU * turn).sin_cos());
    (radius * cosine, radius * sine)
}

/// The generator of ringfeed's own transforms.
pub(super) struct SeededGenerator(Pcg64Mcg);

impl SeededGenerator {
    pub fn new(seed: u64) -> Self {
        Self(Pcg64Mcg::seed_from_u64(seed))
    }
}

impl Generator for SeededGenerator {
    fn fine_unit(&mut self) -> f64 {
        (self.0.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    fn below(&mut self, count: usize) -> usize {
        ((u128::from(self.0.next_u64()) * count as u128) >> 64) as usize
    }

    fn normal(&mut self) -> f64 {
        normal_pair(self.fine_unit(), self.fine_unit()).0
    }
}

/// The words in the state of a Mersenne Twister.
const WORDS: usize = 624;

/// Torch's generator for the CPU, a Mersenne Twister, in the layout of its `get_state()`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct TorchGenerator {
    seed: u64,
    /// One more than the number of unused words.
    left: u32,
    is_seeded: u32,
    /// The place of the first unused word.
    next: u64,
    words: [u64; WORDS],
    unused_before: f64,
    /// The second number of the last normal pair, if `has_spare_normal` is not zero.
    spare_normal: f64,
    unused_after: f64,
    has_spare_normal: u32,
    rest: [u32; 3],
}

impl TorchGenerator {
    /// Reads a state. Returns `None` if it has another layout.
    pub fn of_state(state: &[u8]) -> Option<Self> {
        let generator: Self = bytemuck::try_pod_read_unaligned(state).ok()?;
        let unused = u64::from(generator.left.checked_sub(1)?);
        (generator.next.saturating_add(unused) <= WORDS as u64).then_some(generator)
    }

    /// The generator as torch's `manual_seed` leaves it.
    pub fn seeded(seed: u64) -> Self {
        let (mut generator, mut word) = (Self { seed, is_seeded: 1, ..Self::unused() }, seed as u32);
        for (next_place, stored) in (1..).zip(&mut generator.words) {
            *stored = word.into();
            word = (word ^ (word >> 30)).wrapping_mul(1_812_433_253).wrapping_add(next_place);
        }
        generator
    }

    /// A generator for steps that draw nothing.
    pub fn unused() -> Self {
        Self { left: 1, ..bytemuck::Zeroable::zeroed() }
    }

    /// The bytes for torch's `set_state`.
    pub fn state(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }

    fn word(&mut self) -> u32 {
        self.left -= 1;
        if self.left == 0 {
            self.twist();
        }
        let mut word = self.words[self.next as usize] as u32;
        self.next += 1;
        word ^= word >> 11;
        word ^= (word << 7) & 0x9d2c_5680;
        word ^= (word << 15) & 0xefc6_0000;
        word ^ (word >> 18)
    }

    fn twist(&mut self) {
        let words = &mut self.words;
        for place in 0..WORDS {
            let joined = (words[place] & 0x8000_0000) | (words[(place + 1) % WORDS] & 0x7fff_ffff);
            words[place] = words[(place + 397) % WORDS] ^ (joined >> 1) ^ ((joined & 1) * 0x9908_b0df);
        }
        (self.left, self.next) = (WORDS as u32, 0);
    }

    fn double_word(&mut self) -> u64 {
        u64::from(self.word()) << 32 | u64::from(self.word())
    }

    fn coarse_unit(&mut self) -> f32 {
        (self.word() & 0xff_ffff) as f32 / (1 << 24) as f32
    }
}

impl Generator for TorchGenerator {
    fn fine_unit(&mut self) -> f64 {
        (self.double_word() & ((1 << 53) - 1)) as f64 / (1u64 << 53) as f64
    }

    fn below(&mut self, count: usize) -> usize {
        if count < 1 << 28 {
            (self.word() % count as u32) as usize
        } else {
            (self.double_word() % count as u64) as usize
        }
    }

    fn normal(&mut self) -> f64 {
        if std::mem::take(&mut self.has_spare_normal) != 0 {
            return std::mem::take(&mut self.spare_normal);
        }
        let (first, second) = normal_pair(self.fine_unit(), self.fine_unit());
        (self.spare_normal, self.has_spare_normal) = (second, 1);
        first
    }

    fn between(&mut self, bounds: Bounds) -> f64 {
        let [low, high] = bounds.map(|bound| bound as f32);
        // Torch's kernel rounds once, after a fused multiplication and addition.
        let value = (f64::from(self.coarse_unit()) * f64::from(high - low) + f64::from(low)) as f32;
        f64::from(if value == high { low } else { value })
    }

    fn rounded(&self, value: f64) -> f64 {
        f64::from(value as f32)
    }

    /// Torch makes noise in blocks of 16, and draws the last 16 anew if they are no whole block.
    fn noise(&mut self, count: usize) -> Vec<f32> {
        if count < 16 {
            return (0..count).map(|_| self.normal() as f32).collect();
        }
        let mut noise: Vec<f32> = (0..count).map(|_| self.coarse_unit()).collect();
        let (blocks, rest) = noise.as_chunks_mut::<16>();
        let has_rest = !rest.is_empty();
        for block in blocks {
            make_normal(block);
        }
        if has_rest {
            let mut last = std::array::from_fn(|_| self.coarse_unit());
            make_normal(&mut last);
            noise[count - 16..].copy_from_slice(&last);
        }
        noise
    }
}

/// Pairs each of the first eight uniform numbers with one of the last eight.
fn make_normal(block: &mut [f32; 16]) {
    for place in 0..8 {
        let radius = (-2.0 * (1.0 - block[place]).ln()).sqrt();
        let (sine, cosine) = (std::f32::consts::TAU * block[place + 8]).sin_cos();
        (block[place], block[place + 8]) = (radius * cosine, radius * sine);
    }
}
