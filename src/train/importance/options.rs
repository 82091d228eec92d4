//! The options of sampling by importance.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::process::cores;
use crate::train::strategy::MAX_LEARNERS;

/// Options for drawing samples in proportion to the norms of their gradients, which scorer processes
/// keep up to date. The gradient stays unbiased, and its variance falls. The draws depend on timing.
///
/// An epoch is as many draws, with replacement, as there are samples. Any [`Model`](crate::Model)
/// works, but one that overrides `assess` and `weighted_gradient` is much faster.
///
/// ```
/// let strategy = ringfeed::Strategy::from(ringfeed::Importance::new().scorers(3).smoothing(0.5));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Importance {
    pub(crate) scorers: usize,
    pub(super) smoothing: Option<f64>,
    pub(super) publish_every: u64,
    pub(super) refresh_every: u64,
    pub(super) fetch_every: u64,
    pub(super) block_size: usize,
    pub(super) ratio: [u32; 3],
    pub(super) stale_time: Duration,
    pub(super) stale_steps: u64,
    pub(super) min_usable: f64,
    pub(super) waits: bool,
    pub(super) uniform_probability: f64,
    pub(super) is_exact: bool,
}

impl Default for Importance {
    fn default() -> Self {
        Self {
            scorers: (cores() / 2).clamp(1, 8),
            smoothing: None,
            publish_every: 10,
            refresh_every: 20,
            fetch_every: 1,
            block_size: 256,
            ratio: [20, 1, 1],
            stale_time: Duration::MAX,
            stale_steps: u64::MAX,
            min_usable: 0.5,
            waits: false,
            uniform_probability: 0.0,
            is_exact: false,
        }
    }
}

impl Importance {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The scorer processes, up to 256. Default: half of the cores, from 1 to 8.
    pub fn scorers(self, scorers: usize) -> Self {
        Self { scorers, ..self }
    }

    /// The positive constant that is added to each norm. More is closer to uniform, and less lets a
    /// norm that has grown since it was scored do more harm. Default: half of the mean norm.
    pub fn smoothing(self, smoothing: f64) -> Self {
        Self { smoothing: Some(smoothing), ..self }
    }

    /// The learner's steps between publishing its parameters. Default: 10.
    pub fn publish_every(self, steps: u64) -> Self {
        Self { publish_every: steps, ..self }
    }

    /// The learner's steps between readings of all norms. Default: 20.
    pub fn refresh_every(self, steps: u64) -> Self {
        Self { refresh_every: steps, ..self }
    }

    /// A scorer's blocks between looks for newer parameters. Default: 1.
    pub fn fetch_every(self, blocks: u64) -> Self {
        Self { fetch_every: blocks, ..self }
    }

    /// The examples that a scorer takes at once. Default: 256.
    pub fn block_size(self, examples: usize) -> Self {
        Self { block_size: examples, ..self }
    }

    /// How scorers divide their blocks among the three splits. Default: 20, 1 and 1.
    pub fn ratio(self, train: u32, validation: u32, test: u32) -> Self {
        Self { ratio: [train, validation, test], ..self }
    }

    /// A norm that is older is not used, unless it is of the present parameters. Default: no limit.
    pub fn stale_after(self, time: Duration) -> Self {
        Self { stale_time: time, ..self }
    }

    /// A norm whose parameters are more steps behind is not used. Default: no limit.
    pub fn stale_after_steps(self, steps: u64) -> Self {
        Self { stale_steps: steps, ..self }
    }

    /// While a smaller share of the norms is usable, samples are drawn uniformly. Default: 0.5.
    pub fn min_usable(self, share: f64) -> Self {
        Self { min_usable: share, ..self }
    }

    /// Makes the learner wait for [`min_usable`](Self::min_usable) of the norms, instead of drawing uniformly.
    pub fn wait(self, waits: bool) -> Self {
        Self { waits, ..self }
    }

    /// The chance that a step draws uniformly anyway. Default: 0.
    pub fn uniform_probability(self, probability: f64) -> Self {
        Self { uniform_probability: probability, ..self }
    }

    /// Makes the learner wait, at each refresh, until every norm is of its present parameters.
    pub fn exact(self, is_exact: bool) -> Self {
        Self { is_exact, ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let is_share = |share| (0.0..=1.0).contains(&share);
        Err(Error::invalid(match self {
            _ if !(1..=MAX_LEARNERS).contains(&self.scorers) => "there must be 1 to 256 scorers",
            _ if self.smoothing.is_some_and(|smoothing| !(1e-30..1e30).contains(&smoothing)) => {
                "the smoothing must be above zero, or an example could never be drawn again"
            }
            _ if [self.publish_every, self.refresh_every, self.fetch_every].contains(&0) => {
                "publishing, refreshing and fetching must each happen every 1 or more steps or blocks"
            }
            Self { block_size: 0, .. } => "a block needs at least 1 example",
            Self { ratio: [0, ..], .. } => "the scorers' ratio must give the training data at least 1",
            _ if !is_share(self.min_usable) => "the usable share must be 0 to 1",
            _ if !is_share(self.uniform_probability) => "the probability of a uniform step must be 0 to 1",
            _ => return Ok(()),
        }))
    }
}
