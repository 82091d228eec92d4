//! The generator that `numpy.random.default_rng(seed)` makes: PCG64, seeded through a `SeedSequence`.

use rand_pcg::Pcg64;

/// A hash whose multiplier changes with each use.
fn hasher(mut key: u32, step: u32) -> impl FnMut(u32) -> u32 {
    move |word| {
        let mixed = word ^ key;
        key = key.wrapping_mul(step);
        fold(mixed.wrapping_mul(key))
    }
}

fn fold(word: u32) -> u32 {
    word ^ (word >> 16)
}

pub(super) fn generator(seed: u64) -> Pcg64 {
    let mut absorb = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed as u32, (seed >> 32) as u32, 0, 0].map(&mut absorb);
    for (from, to) in (0..16).map(|pair| (pair / 4, pair % 4)).filter(|(from, to)| from != to) {
        let other = absorb(pool[from]).wrapping_mul(0x4973_f715);
        pool[to] = fold(pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(other));
    }
    let mut squeeze = hasher(0x8b51_f9dd, 0x58f3_8ded);
    let mut wide = || {
        let [a, b, c, d] = pool.map(&mut squeeze).map(u128::from);
        b << 96 | a << 64 | d << 32 | c
    };
    let state = wide();
    Pcg64::new(state, wide())
}
