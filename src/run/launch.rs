//! How a run starts, whatever it learns: the folder, the checkpoint to go on from, and what its processes share.
//!
//! A kind of run opens a [`Launch`], checks the checkpoint that it has found, and describes its processes in a
//! [`RunPlan`]. That gives a [`Session`], which starts them and sees them to the end.

use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::session::Observer;
use super::worker::RunShared;
use super::{CONFIG_FILE, Checkpoint, MACHINE_FILE, RunEvent, RunFolder, Session, Start};
use crate::error::{Error, Result};
use crate::log::{SharedLog, machine_facts};
use crate::model::vector_instructions;
use crate::process::{Board, BoardKind, OWNER, ProcessHandle, Remedy, Role, RoleKind, Signals};
use crate::shm::Snapshot;

/// How far a learner has got: everything about a run, other than its numbers, that must survive a crash.
///
/// Checkpoints store it as JSON, so a change to an implementing type needs a migration.
pub(crate) trait RunPosition: Serialize + DeserializeOwned {
    const KIND: BoardKind;

    fn step(&self) -> u64;

    /// The last step whose metrics will not be sent again.
    fn logged_step(&self) -> u64 {
        self.step()
    }

    /// What the status board shows: the samples or steps learnt from, and the loss or the return.
    fn figures(&self) -> (u64, Option<f64>);
}

/// The state in a checkpoint: what must be the same for the run to go on, and how far it has got.
#[derive(Serialize, Deserialize)]
pub(crate) struct Saved<I, P> {
    pub identity: I,
    pub position: P,
}

/// A run's processes, and what they need.
pub(crate) struct RunPlan {
    /// The text of `config.toml`, if the run has one.
    pub config: Option<String>,
    /// The processes that feed the learners. They come first on the board, and the logger comes last.
    pub feeders: Vec<Role>,
    pub learners: usize,
    /// The threads that compute at once.
    pub busy: usize,
    pub has_sinks: bool,
    /// Whether parameters are published only once they have given a finite loss. If not, the model's
    /// failure leaves the last checkpoint the newest.
    pub checks_parameters: bool,
    /// Room in the snapshot for the position.
    pub position_bytes: usize,
    /// How many of the snapshot's values, from the first, workers may copy.
    pub readable_values: usize,
    pub deadline: Option<Duration>,
    pub checkpoint_every: Duration,
    /// The changes that could make the run faster.
    pub remedies: Vec<Remedy>,
}

/// A run that has its folder, and has written nothing there.
pub(crate) struct Launch<'a, I, P> {
    signals: Signals,
    folder: RunFolder,
    observer: Observer<'a, P>,
    found: Option<Checkpoint<Saved<I, P>>>,
}

impl<'a, I: Serialize + DeserializeOwned, P: RunPosition> Launch<'a, I, P> {
    /// Takes `folder`, and reads its last checkpoint.
    pub fn open(folder: &Path, start: Start, mut observer: Observer<'a, P>) -> Result<Self> {
        let signals = Signals::listen()?;
        let folder = RunFolder::open(folder, start)?;
        let found = Checkpoint::read_latest(&folder.path, &mut |text| observer(RunEvent::Warning(&text)))?;
        Ok(Self { signals, folder, observer, found })
    }

    /// The state that the run would go on from.
    pub fn saved(&self) -> Option<&Saved<I, P>> {
        Some(&self.found.as_ref()?.state)
    }

    /// An error that names the folder.
    pub fn refusal(&self, problem: impl std::fmt::Display) -> Error {
        Error::in_file(&self.folder.path, problem)
    }

    /// Records the settings and the machine, and makes what the processes share. Without a checkpoint
    /// to go on from, it writes the first, of the position and the values that `first` gives.
    pub fn begin(
        self,
        identity: I,
        plan: RunPlan,
        first: impl FnOnce() -> (P, Vec<f32>),
    ) -> Result<Session<'a, I, P>> {
        let Self { signals, folder, observer, found } = self;
        if let Some(config) = &plan.config {
            folder.write_text(CONFIG_FILE, config)?;
        }
        folder.write_text(MACHINE_FILE, &format!("{:#}\n", machine_facts(vector_instructions())))?;
        let is_new = found.is_none();
        let (position, values) = found.map_or_else(first, |found| (found.state.position, found.values));
        let saved = Saved { identity, position };
        if is_new {
            Checkpoint::write(&folder.path, 0, &saved, &values)?;
        }
        let snapshot = Snapshot::with_readable(plan.position_bytes, values.len(), plan.readable_values)?;
        snapshot.publish(&saved.position, &values)?;

        let mut roles = plan.feeders.clone();
        roles.extend(Role::new(RoleKind::Learner, "step", plan.deadline).numbered(plan.learners));
        let learners = plan.feeders.len() + 1..=roles.len();
        roles.push(Role::new(RoleKind::Logger, "step", plan.deadline));
        let board = Board::create(roles.len(), plan.busy)?;
        board.offer(plan.remedies.iter().copied());
        board.set_count(saved.position.figures().0);

        let mut senders = vec![RoleKind::Owner.name().to_owned()];
        senders.extend(roles.iter().map(|role| role.name.clone()));
        // A parameter server may be any learner, so it has a ring of its own. An unused ring takes no memory.
        senders.push(RoleKind::Server.name().to_owned());
        let log =
            SharedLog::create(&folder.path, &board, senders, roles.len(), saved.position.logged_step())?;
        let (shared, process) = (RunShared { log, snapshot }, ProcessHandle::new(&board, OWNER));
        Ok(Session {
            supervisor: None,
            shared,
            process,
            plan,
            roles,
            learners,
            observer,
            saved,
            folder,
            signals,
        })
    }
}
