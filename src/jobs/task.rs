//! The worker's side of a job.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::dispatch::{Output, Work, WorkerQueues, serve};
use crate::error::Result;
use crate::process::{Heartbeat, ProcessHandle, clock};
use crate::shm::{SlotAddress, SlotWriter, decode_prefix};

/// What the workers of [`Scheduler`](super::Scheduler) do.
pub trait Task {
    /// Like [`Work::run`], for one item.
    fn run(&mut self, input: &[u8], output: &mut dyn Output, note: &mut Vec<u8>) -> Result<Attempted>;

    /// Where the seat's previous occupant was as it died.
    fn last_words(&self) -> Option<String> {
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
    /// For the status board.
    pub item: u64,
    /// A large input has a slot of its own, which no attempt overwrites: its number, place and length.
    pub attachment: Option<(usize, SlotAddress, usize)>,
}

/// What comes after a job's note.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Trailer {
    pub nanos: u64,
    pub lane: u32,
    pub has_failed: u32,
}

struct TaskAdapter<'a> {
    task: &'a mut dyn Task,
    lane: usize,
    attachments: HashMap<usize, Option<SlotWriter>>,
}

/// Does jobs until the stop event.
pub fn run_jobs(lanes: &WorkerQueues, process: &ProcessHandle, task: &mut dyn Task) -> Result<()> {
    serve(lanes, process, &mut TaskAdapter { task, lane: process.index() - 1, attachments: HashMap::new() })
}

impl Work for TaskAdapter<'_> {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize> {
        let (Heading { item, attachment }, mut input) = decode_prefix(input)?;
        if !heartbeat.begin(Some(item)) {
            return Ok(0);
        }
        let started = clock();
        if let Some((number, address, len)) = attachment {
            input =
                SlotWriter::reuse(self.attachments.entry(number).or_default(), address)?.bytes_mut(len)?;
        }
        let Attempted { len, has_failed } = self.task.run(input, output, note)?;
        let trailer =
            Trailer { nanos: clock() - started, lane: self.lane as u32, has_failed: has_failed.into() };
        note.extend(bytemuck::bytes_of(&trailer));
        Ok(len)
    }

    fn describe(&self, _item: Option<u64>) -> Option<String> {
        self.task.last_words()
    }
}
