//! What has come from the peer and has not been asked for yet.

use std::collections::{BTreeMap, VecDeque};

use super::proto::TensorPart;
use super::wire::form_of;
use crate::error::{Error, Result};
use crate::shm::check_memory;
use crate::tensor::Tensor;

/// What an entry counts for, beside its contents.
const OVERHEAD: usize = 1024;
/// Memory is checked for tensors from this size.
const LARGE: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Inbox {
    /// The whole tensors, by iteration and name.
    tensors: BTreeMap<(u64, String), Tensor>,
    /// The bytes so far of the tensor that lacks parts.
    partial: Vec<u8>,
    /// The accepted blocks.
    blocks: VecDeque<String>,
    /// The cost of the tensors and the blocks.
    pub bytes: usize,
    /// The first iteration that the peer has not committed.
    pub iteration: u64,
    pub is_terminated: bool,
    /// How many decisions on blocks have come, and the last.
    pub decisions: (u64, bool),
}

impl Inbox {
    pub fn at(iteration: u64) -> Self {
        Self { iteration, ..Self::default() }
    }

    /// Keeps the tensor that `part` completes, unless it is of an iteration before `first` or its name is taken.
    pub fn add_part(&mut self, part: TensorPart, data: &[u8], first: u64) -> Result<()> {
        let (dtype, shape, size) = form_of(&part).map_err(Error::invalid)?;
        if part.offset == 0 {
            if size >= LARGE {
                check_memory(size, "a tensor from the peer", "lower max_bytes")?;
            }
            self.partial = Vec::with_capacity(size);
        }
        self.partial.extend_from_slice(data);
        if self.partial.len() == size {
            let tensor = Tensor::from_bytes(dtype, &shape, std::mem::take(&mut self.partial))?;
            if part.iteration >= first {
                self.tensors.entry((part.iteration, part.name)).or_insert_with(|| {
                    self.bytes += OVERHEAD + size;
                    tensor
                });
            }
        }
        Ok(())
    }

    pub fn take(&mut self, key: &(u64, String)) -> Option<Tensor> {
        self.tensors.remove(key).inspect(|tensor| self.bytes -= OVERHEAD + tensor.bytes().len())
    }

    /// Drops the tensors of the iterations before `first`.
    pub fn forget(&mut self, first: u64) {
        let old = self.tensors.extract_if(..(first, String::new()), |_, _| true);
        self.bytes -= old.map(|(_, tensor)| OVERHEAD + tensor.bytes().len()).sum::<usize>();
    }

    pub fn add_block(&mut self, id: String) {
        self.bytes += OVERHEAD + id.len();
        self.blocks.push_back(id);
    }

    pub fn take_block(&mut self) -> Option<String> {
        self.blocks.pop_front().inspect(|id| self.bytes -= OVERHEAD + id.len())
    }
}
