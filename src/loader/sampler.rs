//! Orders of the user's own choosing, and the weighted one.

use rand::Rng;

use crate::error::{BoxError, Error, Result};
use crate::random::{Purpose, random_stream};
use crate::shm::check_memory;

/// Chooses which samples an epoch has, and in what order. Give one to
/// [`LoaderBuilder::sampler`](crate::LoaderBuilder::sampler).
///
/// A sampler runs in your own process, once an epoch and a little ahead of it. The loader cuts its list into
/// batches and shares it among the ranks, so every rank must have the same sampler.
///
/// ```
/// use ringfeed::{BoxError, Sampler};
///
/// /// Visits the samples from the shortest to the longest, so that batches need little padding.
/// struct ByLength(Vec<usize>);
///
/// impl Sampler for ByLength {
///     fn indices(&self, len: usize, _epoch: u64, _seed: u64) -> Result<Vec<usize>, BoxError> {
///         let mut indices = Vec::from_iter(0..len);
///         indices.sort_by_key(|&index| self.0[index]);
///         Ok(indices)
///     }
/// }
///
/// let options = ringfeed::Loader::builder().batch_size(32).sampler(ByLength(vec![9, 2, 5]));
/// ```
pub trait Sampler: Send + Sync {
    /// The indices for `epoch`, in a data set of `len` samples. They may repeat, and leave samples out.
    ///
    /// Every epoch must have equally many, and the same arguments must give the same list. Take any randomness
    /// from `seed`, which depends only on the loader's seed and the epoch.
    fn indices(&self, len: usize, epoch: u64, seed: u64) -> Result<Vec<usize>, BoxError>;

    /// Whether the order is random. If so, another sample of the batch takes the place of one that is
    /// [skipped](crate::OnError::Skip). By default it is not, and the batch is shorter.
    fn is_shuffled(&self) -> bool {
        false
    }
}

impl std::fmt::Debug for dyn Sampler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sampler").finish_non_exhaustive()
    }
}

/// Draws samples at random, each in proportion to its weight. A sample of weight 0 is never drawn.
///
/// ```
/// use ringfeed::{Loader, WeightedSampler};
///
/// // Both classes are drawn equally often.
/// let (labels, counts) = ([0, 0, 0, 1], [3.0, 1.0]);
/// let sampler = WeightedSampler::new(labels.map(|label| 1.0 / counts[label]), 1000)?;
/// let options = Loader::builder().batch_size(32).sampler(sampler);
/// # Ok::<(), ringfeed::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct WeightedSampler {
    weights: Vec<f64>,
    draws: usize,
    can_repeat: bool,
}

impl WeightedSampler {
    /// Makes `draws` draws an epoch, with replacement. `weights` has one entry for each sample, and need not
    /// add up to 1. Fails if a weight is negative or not finite, or if all are 0.
    pub fn new(weights: impl IntoIterator<Item: Into<f64>>, draws: usize) -> Result<Self> {
        let weights: Vec<f64> = weights.into_iter().map(Into::into).collect();
        for (index, &weight) in weights.iter().enumerate() {
            if !weight.is_finite() || weight < 0.0 {
                return Err(Error::invalid(format_args!(
                    "sample {index} has the weight {weight}; a weight must be finite and not negative"
                )));
            }
        }
        if !weights.iter().any(|&weight| weight > 0.0) {
            return Err(Error::invalid("no sample has a weight above 0"));
        }
        if draws == 0 {
            return Err(Error::invalid("an epoch needs at least 1 draw"));
        }
        let bytes = draws.saturating_mul(size_of::<usize>());
        check_memory(bytes, "an epoch's indices", "make fewer draws an epoch")?;
        Ok(Self { weights, draws, can_repeat: true })
    }

    /// A sampler that draws by weight, as [`new`](Self::new)'s does, but never draws a sample twice in an epoch.
    /// Fails if fewer than `draws` samples have a weight above 0.
    pub fn without_replacement(weights: impl IntoIterator<Item: Into<f64>>, draws: usize) -> Result<Self> {
        let sampler = Self::new(weights, draws)?;
        let candidates = sampler.weights.iter().filter(|&&weight| weight > 0.0).count();
        if candidates < draws {
            return Err(Error::invalid(format_args!(
                "cannot draw {draws} different samples, since only {candidates} have a weight above 0"
            )));
        }
        Ok(Self { can_repeat: false, ..sampler })
    }

    fn draw_with_replacement(&self, mut uniform: impl FnMut() -> f64) -> Vec<usize> {
        // Scaled like this, the total is at least 1 and cannot overflow, so every target is below it.
        let largest = self.weights.iter().copied().fold(0.0, f64::max);
        let (mut ends, mut total) = (Vec::with_capacity(self.weights.len()), 0.0);
        for weight in &self.weights {
            total += weight / largest;
            ends.push(total);
        }
        let draw = |_| {
            let target = uniform() * total;
            ends.partition_point(|&end| end <= target)
        };
        (0..self.draws).map(draw).collect()
    }

    /// Each sample waits for a random time, exponentially distributed with its weight as the rate, and the
    /// earliest are drawn. The times are kept as logarithms, which no weight can overflow.
    fn draw_without_replacement(&self, mut uniform: impl FnMut() -> f64) -> Vec<usize> {
        let mut times = Vec::new();
        for (index, &weight) in self.weights.iter().enumerate() {
            if weight > 0.0 {
                times.push(((-uniform().ln()).ln() - weight.ln(), index));
            }
        }
        times.sort_by(|first, second| first.0.total_cmp(&second.0));
        times[..self.draws].iter().map(|&(_, index)| index).collect()
    }
}

// Stored loader states rely on these draws: they must never change.
impl Sampler for WeightedSampler {
    fn indices(&self, len: usize, _epoch: u64, seed: u64) -> Result<Vec<usize>, BoxError> {
        if len != self.weights.len() {
            return Err(format!("there are {} weights for {len} samples", self.weights.len()).into());
        }
        let mut random = random_stream(Purpose::WeightedDraws, seed, 0, 0);
        let uniform = || (random.next_u64() >> 11) as f64 / (1u64 << 53) as f64;
        if self.can_repeat {
            Ok(self.draw_with_replacement(uniform))
        } else {
            Ok(self.draw_without_replacement(uniform))
        }
    }

    fn is_shuffled(&self) -> bool {
        true
    }
}
