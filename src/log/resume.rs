//! Finds the events that take the place of an earlier program's, after a resume from a checkpoint.
//!
//! Each name is followed by itself, since one may count epochs where another counts batches.

use std::collections::HashMap;
use std::path::Path;

use super::{EVENTS_FILE, tensorboard};
use crate::error::{Attempt, Result};

/// For each name, the last step at which TensorBoard may still show an earlier program's event.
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

    /// Returns whether `name` has earlier events at `step` or later, and forgets those.
    pub fn replace(&mut self, name: &str, step: u64) -> bool {
        let Some(last) = self.0.get_mut(name).filter(|last| **last >= step) else { return false };
        match step.checked_sub(1) {
            Some(before) => *last = before,
            None => _ = self.0.remove(name),
        }
        true
    }
}
