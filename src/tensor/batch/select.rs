//! Some of a batch's samples, as a batch of their own.

use std::sync::Arc;

use super::Batch;
use crate::shm::Lease;
use crate::tensor::Placement;

impl Batch {
    /// A copy of the samples in `rows`, of which there is at least one.
    pub(crate) fn select(&self, rows: &[usize]) -> Self {
        let placement = Placement::new(self.layout().clone(), rows.len());
        let mut bytes = Lease::copy_of(&vec![0; placement.size()]);
        for (new, &old) in rows.iter().enumerate() {
            Placement::write_indices(&mut bytes, new, &self.indices()[old..=old]);
        }
        for (field, view) in self.fields().enumerate() {
            let (values, row_bytes) = (view.bytes(), view.bytes().len() / self.rows);
            for (new, &old) in rows.iter().enumerate() {
                if let Some(lengths) = view.lengths() {
                    placement.write_length(&mut bytes, field, new, lengths[old]);
                }
                let target = placement.row_range(&bytes, field, new);
                bytes[target.clone()].copy_from_slice(&values[old * row_bytes..][..target.len()]);
            }
        }
        placement.pad(&mut bytes, rows.len());
        Self::new(bytes, Arc::new(placement), rows.len(), self.origin)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::{Layout, Origin, Sample};

    #[test]
    fn a_selection_is_padded_to_its_own_longest_sample() {
        let layout = Layout::new().padded_field::<i16>("tokens", &[9], -1).field::<u8>("label", &[]);
        let placement = Placement::new(layout, 3);
        let mut bytes = Lease::copy_of(&vec![7; placement.size()]);
        Placement::write_indices(&mut bytes, 0, &[10, 11, 12]);
        for (row, tokens) in [&[1i16][..], &[2, 3, 4, 5], &[6, 7]].into_iter().enumerate() {
            let mut written = 0;
            let mut sample = Sample::new(&placement, &mut bytes, row, &|| 0, &mut written);
            sample.set("tokens", tokens).unwrap();
            sample.set("label", &[row as u8]).unwrap();
        }
        placement.pad(&mut bytes, 3);
        let part = Batch::new(bytes, Arc::new(placement), 3, Origin { epoch: 0, number: 0 }).select(&[2, 0]);
        assert_eq!(part.slice::<i16>("tokens").unwrap(), [6, 7, 1, -1]);
        assert_eq!(part.lengths("tokens").unwrap(), [2, 1]);
        assert_eq!((part.slice::<u8>("label").unwrap(), part.indices()), (&[2, 0][..], &[12, 10][..]));
    }
}
