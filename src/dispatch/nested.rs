//! [`NestedGroup`]: workers that feed another worker, under a supervisor that they do not own.

use super::{GroupSpec, Work, WorkerGroup, WorkerQueues, serve};
use crate::error::Result;
use crate::process::{ProcessHandle, ProcessIndex, Role};

/// A group inside a run, whose consumer is one of the run's workers. Make it before the workers are forked.
pub(crate) struct NestedGroup {
    spec: GroupSpec,
    queues: WorkerQueues,
}

impl NestedGroup {
    /// A group whose workers are the processes from `first` on, and which `consumer` gives jobs to.
    pub fn new(spec: GroupSpec, first: ProcessIndex, consumer: ProcessIndex) -> Result<Self> {
        Ok(Self { queues: WorkerQueues::create(&spec, first, consumer)?, spec })
    }

    /// The workers' roles, in order.
    pub fn roles(&self) -> Vec<Role> {
        self.spec.roles()
    }

    /// Does `work` for each job, in one of the group's workers.
    pub fn serve(&self, process: &ProcessHandle, work: &mut dyn Work) -> Result<()> {
        serve(&self.queues, process, work)
    }

    /// The consumer's side, whose slots start with `slot_size` bytes. The jobs of any consumer before it are void.
    pub fn join(&self, process: &ProcessHandle, slot_size: usize) -> WorkerGroup {
        WorkerGroup::join(self.spec.clone().slot_size(slot_size), &self.queues, process)
    }
}
