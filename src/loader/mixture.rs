//! The arithmetic of a [`Mix`](crate::Mix): which sample of which source an index stands for.
//!
//! Each source gives an endless series of *draws*: one pass through all its samples after another, each pass in a
//! new order. Every epoch takes the source's next few draws, and an [`Interleaving`] spreads those over the epoch.
//!
//! Stored loader states rely on it: its results must never change.

use super::digest::digest_words;
use super::interleaving::Interleaving;
use super::shuffle::Shuffle;
use crate::error::{Error, Result};
use crate::random::Permutation;

/// Sample `n` of epoch `e` has the index `e * EPOCH_STRIDE + n`.
const EPOCH_STRIDE: u64 = 1_000_000_000_000;
/// After so many epochs the samples are those of the first again, so that an index fits in 60 bits.
const EPOCHS: u64 = 1_000_000;
/// From this index on, the sources' samples follow in their own order, for a shuffle that chooses them itself.
const ROWS_START: u64 = EPOCHS * EPOCH_STRIDE;

/// The proportions and the length of a [`Mix`](crate::Mix).
#[derive(Clone, Debug, Default)]
pub struct MixOptions {
    /// Each source's share of the samples. They need not add up to 1. The default is the sources' lengths.
    pub weights: Option<Vec<f64>>,
    /// The number of samples in an epoch. The default is just enough to use all of every source that has a weight.
    pub len: Option<usize>,
    /// Decides which samples of a source come first.
    pub seed: u64,
}

/// The map from the indices of a mix to those of its sources.
#[derive(Debug)]
pub struct Mixture {
    sources: Vec<Shuffle>,
    interleaving: Interleaving,
    seed: u64,
}

impl Mixture {
    /// Fails if the weights do not fit the sources, or if a source with a weight would never be read.
    pub fn new(sources: Vec<Shuffle>, options: &MixOptions) -> Result<Self> {
        let sizes = Vec::from_iter(sources.iter().map(Shuffle::positions));
        let weights = match &options.weights {
            Some(weights) => weights.clone(),
            None => sizes.iter().map(|&size| size as f64).collect(),
        };
        let shares = shares_of(&weights, &sizes)?;
        let counts = match options.len {
            Some(len) => apportion(&shares, checked_len(len as u64)?),
            None => covering_counts(&shares, &sizes)?,
        };
        if let Some(source) = (0..sizes.len()).find(|&source| weights[source] > 0.0 && counts[source] == 0) {
            return Err(Error::invalid(format_args!(
                "source {source} would get none of the mix's {} samples; make the mix longer, or give that source \
                 a greater weight or 0",
                counts.iter().sum::<u64>()
            )));
        }
        Ok(Self { sources, interleaving: Interleaving::new(&counts), seed: options.seed })
    }

    /// The number of samples in an epoch.
    pub fn positions(&self) -> u64 {
        self.interleaving.len()
    }

    /// The number of samples that an epoch takes from each source.
    pub fn counts(&self) -> Vec<u64> {
        (0..self.sources.len()).map(|source| self.interleaving.count(source)).collect()
    }

    /// How often an epoch passes through each source.
    pub fn passes(&self) -> Vec<f64> {
        let passes = |(count, source): (u64, &Shuffle)| count as f64 / source.positions().max(1) as f64;
        self.counts().into_iter().zip(&self.sources).map(passes).collect()
    }

    /// A number that changes with the map.
    pub fn digest(&self) -> u64 {
        let sizes = self.sources.iter().map(Shuffle::positions);
        digest_words(sizes.chain(self.counts()).chain([self.seed]))
    }

    /// The number of the source that has sample `index`, and the sample's index there.
    pub fn locate(&self, index: u64) -> Option<(usize, u64)> {
        if let Some(mut row) = index.checked_sub(ROWS_START) {
            for (source, size) in self.sources.iter().map(Shuffle::positions).enumerate() {
                if row < size {
                    return Some((source, row));
                }
                row -= size;
            }
            return None;
        }
        let (epoch, position) = (index / EPOCH_STRIDE, index % EPOCH_STRIDE);
        if position >= self.positions() {
            return None;
        }
        let (source, number) = self.interleaving.split(self.seed, position);
        let (pass, place) = self.pass_of_draw(source, epoch, number);
        let (key, mut place) = (digest_words([self.seed, source as u64]), [place]);
        match &self.sources[source] {
            Shuffle::Plain(size) => permutation(*size, [key, pass]).apply(&mut place),
            own => own.apply(key, pass, &mut place),
        }
        Some((source, place[0]))
    }

    pub(super) fn seed(&self) -> u64 {
        self.seed
    }

    /// The pass through `source` that an epoch's draw `number` from it belongs to, and the draw's place in that pass.
    pub(super) fn pass_of_draw(&self, source: usize, epoch: u64, number: u64) -> (u64, u64) {
        let draw = epoch % EPOCHS * self.interleaving.count(source) + number;
        let size = self.sources[source].positions();
        (draw / size, draw % size)
    }

    /// The index of an epoch's draw `number` from `source`.
    pub(super) fn index_of_draw(&self, source: usize, epoch: u64, number: u64) -> u64 {
        epoch % EPOCHS * EPOCH_STRIDE + self.interleaving.join(self.seed, source, number)
    }

    /// An index that stands for this sample of `source` in every epoch.
    pub(super) fn index_of_row(&self, source: usize, row: u64) -> u64 {
        ROWS_START + self.sources[..source].iter().map(Shuffle::positions).sum::<u64>() + row
    }

    /// Replaces each position of a shuffled epoch with the index there.
    ///
    /// `seed` decides the order alone, and not which samples the epoch has. So epochs with different seeds still
    /// use all of a source before they repeat any of it.
    pub(super) fn shuffle(&self, seed: u64, epoch: u64, positions: &mut [u64]) {
        let (key, epoch) = (digest_words([seed, epoch, self.seed]), epoch % EPOCHS);
        for position in positions {
            let (source, mut number) = self.interleaving.split(key, *position);
            // A source with a shuffle of its own has to be read in that order.
            if let Shuffle::Plain(size) = self.sources[source] {
                let count = self.interleaving.count(source);
                let (first, pass) = (epoch * count, (epoch * count + number) / size);
                // These are the epoch's draws that belong to the same pass.
                let (start, end) =
                    ((pass * size).saturating_sub(first), count.min((pass + 1) * size - first));
                let within = permutation(end - start, [digest_words([key, source as u64]), pass]);
                number = start + within.get(number - start);
            }
            *position = self.index_of_draw(source, epoch, number);
        }
    }
}

/// A permutation that is quick to make, since it is made for one sample.
pub(super) fn permutation(len: u64, words: [u64; 2]) -> Permutation {
    let key = digest_words(words);
    Permutation::with_keys(
        len,
        [0, 2, 4].map(|round| [round, round + 1].map(|half| digest_words([key, half]))),
    )
}

fn checked_len(len: u64) -> Result<u64> {
    if (1..EPOCH_STRIDE).contains(&len) {
        return Ok(len);
    }
    Err(Error::invalid(format_args!(
        "a mix cannot have {len} samples in an epoch; give it a length of at least 1 and below 10^12"
    )))
}

/// The weights as whole numbers, so that every machine divides an epoch alike.
fn shares_of(weights: &[f64], sizes: &[u64]) -> Result<Vec<u128>> {
    if sizes.is_empty() {
        return Err(Error::invalid("there are no data sets to mix"));
    }
    if weights.len() != sizes.len() {
        return Err(Error::invalid(format_args!(
            "there are {} weights for {} data sets",
            weights.len(),
            sizes.len()
        )));
    }
    for (source, (&weight, &size)) in weights.iter().zip(sizes).enumerate() {
        if !weight.is_finite() || weight < 0.0 {
            return Err(Error::invalid(format_args!(
                "source {source} has the weight {weight}; a weight must be finite and not negative"
            )));
        }
        if weight > 0.0 && size == 0 {
            return Err(Error::invalid(format_args!(
                "source {source} has no samples; leave it out, or give it the weight 0"
            )));
        }
    }
    let largest = weights.iter().copied().fold(0.0, f64::max);
    if largest == 0.0 {
        return Err(Error::invalid("no source has both samples and a weight above 0"));
    }
    Ok(weights.iter().map(|weight| (weight / largest * 2f64.powi(60)).ceil() as u128).collect())
}

/// Divides `len` in proportion to `shares`. The largest remainders are rounded up.
fn apportion(shares: &[u128], len: u64) -> Vec<u64> {
    let total: u128 = shares.iter().sum();
    let mut counts = Vec::from_iter(shares.iter().map(|share| (share * u128::from(len) / total) as u64));
    let mut sources = Vec::from_iter(0..shares.len());
    sources.sort_by_key(|&source| std::cmp::Reverse(shares[source] * u128::from(len) % total));
    let missing = len - counts.iter().sum::<u64>();
    for &source in &sources[..missing as usize] {
        counts[source] += 1;
    }
    counts
}

/// The counts of an epoch that is just long enough for all of each source that has a share.
fn covering_counts(shares: &[u128], sizes: &[u64]) -> Result<Vec<u64>> {
    let total = shares.iter().sum::<u128>() as f64;
    let used = || (0..shares.len()).filter(|&source| shares[source] > 0);
    let needed =
        used().map(|source| sizes[source] as f64 * total / shares[source] as f64).fold(1.0, f64::max);
    let mut len = needed as u64;
    loop {
        let counts = apportion(shares, checked_len(len)?);
        if used().all(|source| counts[source] >= sizes[source]) {
            return Ok(counts);
        }
        len += 1;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn mixture(sizes: &[u64], weights: Option<Vec<f64>>, len: Option<usize>) -> Mixture {
        let sources = sizes.iter().copied().map(Shuffle::Plain).collect();
        Mixture::new(sources, &MixOptions { weights, len, seed: 3 }).unwrap()
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_source_repeats_only_after_all_of_it_whatever_seed_each_epoch_has(
            sources in prop::collection::vec((1..90u64, 1.0..9.0f64), 1..5), len in 40..120usize, seeds: [u64; 3],
        ) {
            let (sizes, weights): (Vec<_>, Vec<_>) = sources.into_iter().unzip();
            let mixture = mixture(&sizes, Some(weights), Some(len));
            let mut draws = vec![Vec::new(); sizes.len()];
            for (epoch, seed) in (0..).zip(seeds) {
                let mut indices = Vec::from_iter(0..len as u64);
                mixture.shuffle(seed, epoch, &mut indices);
                for &index in &indices {
                    let (source, row) = mixture.locate(index).unwrap();
                    draws[source].push(row);
                }
                indices.sort_unstable();
                prop_assert!(indices.into_iter().eq((0..len as u64).map(|n| epoch * EPOCH_STRIDE + n)));
            }
            for (draws, &size) in draws.iter_mut().zip(&sizes) {
                for pass in draws.chunks_mut(size as usize) {
                    pass.sort_unstable();
                    prop_assert!(pass.is_sorted_by(|row, next| row < next) && pass[pass.len() - 1] < size);
                }
            }
        }

        #[test]
        fn by_default_an_epoch_has_each_sample_once(sizes in prop::collection::vec(1..1u64 << 36, 1..9)) {
            prop_assert_eq!(mixture(&sizes, None, None).counts(), sizes);
        }
    }

    #[test]
    fn the_default_length_is_just_enough_for_every_source() {
        assert_eq!(mixture(&[70, 30], Some(vec![0.7, 0.3]), None).counts(), [70, 30]);
        assert_eq!(mixture(&[10, 30, 99], Some(vec![3.0, 1.0, 0.0]), None).passes(), [9.0, 1.0, 0.0]);
    }
}
