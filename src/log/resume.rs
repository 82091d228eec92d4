//! Finds the events that take the place of earlier ones, after a resume or a rollback.
//!
//! Each name has its own last step, since one may count epochs where another counts batches.

use std::collections::HashMap;
use std::path::Path;

use super::{EVENTS_FILE, tensorboard};
use crate::error::{Attempt, Result};

/// The last step at which TensorBoard may still show an event, for each name.
#[derive(Default)]
pub(super) struct EarlierSteps(HashMap<String, u64>);

impl EarlierSteps {
    /// Reads the events in `folder`, of which the first `earlier_bytes` are earlier programs'.
    pub fn read(folder: &Path, earlier_bytes: u64) -> Result<Self> {
        let (mut steps, path) = (Self::default(), folder.join(EVENTS_FILE));
        let visit = |offset, name: String, step: u64| {
            if offset >= earlier_bytes {
                steps.replace(&name, step);
                return;
            }
            let last = steps.0.entry(name).or_default();
            *last = step.max(*last);
        };
        tensorboard::read_names(&path, visit).cannot(format_args!("read {}", path.display()))?;
        Ok(steps)
    }

    /// Notes an event, and returns whether `name` has earlier ones at `step` or later.
    pub fn replace(&mut self, name: &str, step: u64) -> bool {
        if let Some(last) = self.0.get_mut(name) {
            return std::mem::replace(last, step) >= step;
        }
        self.0.insert(name.to_owned(), step);
        false
    }
}
