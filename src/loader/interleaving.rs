//! Spreads several sequences evenly over one, with no table.
//!
//! Stored loader states rely on it: its results must never change.

use super::digest::digest_words;

/// Says which part has each position, when each part has a given number of positions.
///
/// The parts are halved again and again. At each halving, the positions are cut into one stretch for each item of
/// the rarer half, and that item gets a random place in its stretch. So each halving puts the start of the sequence
/// off by less than one item, and no period arises that would give a rank only one part.
#[derive(Clone, Debug)]
pub(super) struct Interleaving {
    /// The number of positions that the parts before each part have, and then that of all parts.
    starts: Vec<u64>,
}

/// The positions of two halves.
struct Halving {
    total: u64,
    /// The number of items in the rarer half.
    rare: u64,
    is_first_rare: bool,
    key: u64,
}

/// `first * second / divisor`, rounded down, where the product may need 128 bits.
fn scaled(first: u64, second: u64, divisor: u64) -> u64 {
    (u128::from(first) * u128::from(second) / u128::from(divisor)) as u64
}

impl Halving {
    /// The stretch that holds `item`, if `items` are cut into one stretch for each rare item.
    fn stretch_of(&self, item: u64, items: u64) -> u64 {
        ((u128::from(item + 1) * u128::from(self.rare) - 1) / u128::from(items)) as u64
    }

    /// The position of the rare item of a stretch.
    fn rare_position(&self, stretch: u64) -> u64 {
        let [start, end] = [stretch, stretch + 1].map(|stretch| scaled(stretch, self.total, self.rare));
        start + digest_words([self.key, stretch]) % (end - start)
    }

    /// Whether `position` belongs to the first half, and its number within its half.
    fn split(&self, position: u64) -> (bool, u64) {
        if self.rare == 0 {
            return (!self.is_first_rare, position);
        }
        let stretch = self.stretch_of(position, self.total);
        let rare_position = self.rare_position(stretch);
        if position == rare_position {
            return (self.is_first_rare, stretch);
        }
        (!self.is_first_rare, position - stretch - u64::from(position > rare_position))
    }

    /// The inverse of `split`.
    fn join(&self, is_first: bool, number: u64) -> u64 {
        if self.rare == 0 {
            return number;
        }
        if is_first == self.is_first_rare {
            return self.rare_position(number);
        }
        let stretch = self.stretch_of(number, self.total - self.rare);
        number + stretch + u64::from(number + stretch >= self.rare_position(stretch))
    }
}

impl Interleaving {
    pub fn new(counts: &[u64]) -> Self {
        let mut starts = vec![0];
        for count in counts {
            starts.push(starts[starts.len() - 1] + count);
        }
        Self { starts }
    }

    /// The number of positions.
    pub fn len(&self) -> u64 {
        self.starts[self.parts()]
    }

    /// The number of positions that `part` has.
    pub fn count(&self, part: usize) -> u64 {
        self.starts[part + 1] - self.starts[part]
    }

    fn parts(&self) -> usize {
        self.starts.len() - 1
    }

    /// Halves the parts from `low` to below `high`. Also returns the first part of the second half.
    fn halving(&self, key: u64, low: usize, high: usize) -> (Halving, usize) {
        let middle = low.midpoint(high);
        let (first, second) =
            (self.starts[middle] - self.starts[low], self.starts[high] - self.starts[middle]);
        let key = digest_words([key, middle as u64]);
        (
            Halving { total: first + second, rare: first.min(second), is_first_rare: first <= second, key },
            middle,
        )
    }

    /// The part that has `position`, and how many earlier positions it has. Each `key` gives another sequence.
    pub fn split(&self, key: u64, mut position: u64) -> (usize, u64) {
        let (mut low, mut high) = (0, self.parts());
        while high - low > 1 {
            let (halving, middle) = self.halving(key, low, high);
            let is_first;
            (is_first, position) = halving.split(position);
            (low, high) = if is_first { (low, middle) } else { (middle, high) };
        }
        (low, position)
    }

    /// The inverse of [`split`](Self::split).
    pub fn join(&self, key: u64, part: usize, number: u64) -> u64 {
        self.join_within(key, (0, self.parts()), part, number)
    }

    fn join_within(&self, key: u64, (low, high): (usize, usize), part: usize, number: u64) -> u64 {
        if high - low == 1 {
            return number;
        }
        let (halving, middle) = self.halving(key, low, high);
        let half = if part < middle { (low, middle) } else { (middle, high) };
        halving.join(part < middle, self.join_within(key, half, part, number))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn each_part_comes_in_order_and_is_never_far_from_its_share(
            counts in prop::collection::vec(prop_oneof![0..4u64, 0..400u64], 1..12), key: u64,
        ) {
            let interleaving = Interleaving::new(&counts);
            let halvings = f64::from(counts.len().next_power_of_two().ilog2());
            let mut seen = vec![0; counts.len()];
            for position in 0..interleaving.len() {
                let (part, number) = interleaving.split(key, position);
                prop_assert_eq!(number, seen[part]);
                prop_assert_eq!(interleaving.join(key, part, number), position);
                seen[part] += 1;
                for (&seen, &count) in seen.iter().zip(&counts) {
                    let share = ((position + 1) * count) as f64 / interleaving.len() as f64;
                    prop_assert!((seen as f64 - share).abs() <= halvings);
                }
            }
            prop_assert_eq!(seen, counts);
        }

        #[test]
        fn huge_counts_do_not_overflow(counts in prop::collection::vec(1..1u64 << 40, 1..6), key: u64, at: u64) {
            let interleaving = Interleaving::new(&counts);
            let (part, number) = interleaving.split(key, at % interleaving.len());
            prop_assert!(number < counts[part]);
            prop_assert_eq!(interleaving.join(key, part, number), at % interleaving.len());
        }
    }
}
