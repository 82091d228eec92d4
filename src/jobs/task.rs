//! The worker's side of a job.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::dispatch::{Output, Work, WorkerHandle};
use crate::error::Result;
use crate::process::{Heartbeat, clock};
use crate::shm::{SlotAddress, SlotWriter, decode_prefix};

/// What the workers of [`Scheduler`](super::Scheduler) do.
pub trait Task {
    /// Does one job: writes its output, and puts anything to be said about it in `note`.
    fn run(&mut self, input: &[u8], output: &mut dyn Output, note: &mut Vec<u8>) -> Result<Attempted>;

    /// The stack of the worker that this one replaces, as it died.
    fn crash_stack(&self) -> Option<String> {
        None
    }
}

/// How a task went.
pub struct Attempted {
    /// The output's length.
    pub len: usize,
    /// Whether the output says that the job failed.
    pub has_failed: bool,
}

/// What comes before a job's input.
#[derive(Serialize, Deserialize)]
pub(super) struct Heading {
    /// The job's item on the status board.
    pub item: u64,
    /// A large input has a slot of its own, which no attempt overwrites: its number, place and length.
    pub input_slot: Option<(usize, SlotAddress, usize)>,
}

/// What comes after a job's note.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Trailer {
    pub nanos: u64,
    pub worker: u32,
    pub has_failed: u32,
}

struct TaskAdapter<'a> {
    task: &'a mut dyn Task,
    worker: usize,
    input_slots: HashMap<usize, Option<SlotWriter>>,
}

impl WorkerHandle {
    /// Does the jobs of a [`Scheduler`](super::Scheduler) until the group stops.
    pub fn run_jobs(&self, task: &mut dyn Task) -> Result<()> {
        self.serve(&mut TaskAdapter { task, worker: self.number(), input_slots: HashMap::new() })
    }
}

impl Work for TaskAdapter<'_> {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize> {
        let (Heading { item, input_slot }, mut input) = decode_prefix(input)?;
        if !heartbeat.begin(Some(item)) {
            return Ok(0);
        }
        let started = clock();
        if let Some((number, address, len)) = input_slot {
            #[allow(unsafe_code)]
            // SAFETY: the scheduler leaves an input alone until all attempts at its job are over, and they only read.
            let slot = unsafe { SlotWriter::reuse(self.input_slots.entry(number).or_default(), address) }?;
            input = slot.bytes(len);
        }
        let Attempted { len, has_failed } = self.task.run(input, output, note)?;
        let trailer =
            Trailer { nanos: clock() - started, worker: self.worker as u32, has_failed: has_failed.into() };
        note.extend(bytemuck::bytes_of(&trailer));
        Ok(len)
    }

    fn describe(&self, _item: Option<u64>) -> Option<String> {
        self.task.crash_stack()
    }
}
