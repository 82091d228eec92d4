//! Some of a batch's samples, as a batch of their own.

use std::sync::Arc;

use super::Batch;
use crate::shm::Lease;
use crate::tensor::Placement;

impl Batch {
    /// A copy of the samples in `rows`, of which there is at least one.
    pub(crate) fn select(&self, rows: &[usize]) -> Self {
        let placement = Placement::new(self.layout().clone(), rows.len());
        let mut bytes = vec![0; placement.size()];
        for (new, &old) in rows.iter().enumerate() {
            Placement::write_indices(&mut bytes, new, &self.indices()[old..=old]);
            for field in 0..self.layout().fields.len() {
                let values = &self.bytes[self.placement.field_range(field, old..old + 1)];
                bytes[placement.field_range(field, new..new + 1)].copy_from_slice(values);
            }
        }
        Self::new(Lease::copy_of(&bytes), Arc::new(placement), rows.len(), self.origin)
    }
}
