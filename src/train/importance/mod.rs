//! The `importance` strategy, after Alain, Lamb, Sankar, Courville and Bengio, "Variance Reduction in
//! SGD by Distributed Importance Sampling" (2015, arXiv:1511.06481).
//!
//! Scorers keep a table of each example's gradient norm. The learner draws examples in proportion to
//! ω = norm + c, and scales each loss by mean(ω) / ω. That is unbiased for any positive ω, so a stale,
//! torn or missing norm costs variance and nothing else.

mod learner;
mod options;
mod scorer;
mod table;
mod traces;
mod weights;

pub use options::Importance;

use self::table::ScoreTables;
use crate::error::Result;

/// What the scorers and the learner share. The scorers are the processes from 1 on, and the learner follows them.
pub(super) struct ImportanceShared {
    options: Importance,
    tables: ScoreTables,
}

impl ImportanceShared {
    /// `sizes` are those of the training, validation and test data.
    pub fn create(options: Importance, sizes: [usize; 3]) -> Result<Self> {
        Ok(Self { tables: ScoreTables::create(sizes, options.block_size, options.scorers)?, options })
    }
}
