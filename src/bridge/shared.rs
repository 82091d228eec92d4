//! The memory that the trainer and `rf:bridge` share during one run.

use serde::{Deserialize, Serialize};

use super::options::LinkSettings;
use super::wire::Cursor;
use crate::error::{Error, Result};
use crate::process::ProcessIndex;
use crate::shm::{Address, Channel, Snapshot, SnapshotAddress};

/// The index of `rf:bridge` on the board.
pub(super) const LINK: ProcessIndex = 1;
/// The most messages that wait in each direction.
pub(super) const MAX_MESSAGES: usize = 1024;
pub(super) const MAX_CHECKPOINTS: usize = 1024;

/// One run's constants.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RunConfig {
    pub settings: LinkSettings,
    pub id: String,
    pub checkpoints: Vec<u64>,
}

/// The run on the other side.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Peer {
    pub run_id: String,
    /// The last checkpoint that both have.
    pub first_iteration: u64,
    pub max_bytes: usize,
}

/// What `rf:bridge` knows of the peer.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct PeerStatus {
    /// The peer's run, which its first hello sets for good.
    pub peer: Option<Peer>,
    /// Whether the peer has accepted a hello in turn.
    pub has_answered: bool,
    /// Why the last call to the peer failed, unless a later one works.
    pub call_error: Option<String>,
    /// Why the last caller was refused.
    pub refusal: Option<String>,
    /// Why this run cannot go on.
    pub fatal_error: Option<Error>,
}

impl PeerStatus {
    /// Fails if this run cannot go on.
    pub fn check(&self) -> Result<()> {
        match &self.fatal_error {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }
}

pub(super) struct SharedState {
    pub outgoing: Channel,
    pub incoming: Channel,
    pub peer_status: Snapshot<PeerStatus>,
    /// The number of incoming messages that have taken effect, and the cursor there.
    pub accepted: Snapshot<(u64, Cursor)>,
}

pub(super) type SharedStateAddress = ([Address; 2], [SnapshotAddress; 2]);

impl SharedState {
    pub fn create() -> Result<Self> {
        let (peer_status, accepted) = (Snapshot::create(1 << 20, 0)?, Snapshot::create(128, 0)?);
        Ok(Self { outgoing: Channel::create()?, incoming: Channel::create()?, peer_status, accepted })
    }

    pub fn address(&self) -> SharedStateAddress {
        (
            [self.outgoing.address(), self.incoming.address()],
            [self.peer_status.address(), self.accepted.address()],
        )
    }

    pub fn attach(([outgoing, incoming], [peer_status, accepted]): SharedStateAddress) -> Result<Self> {
        let (peer_status, accepted) = (Snapshot::attach(peer_status)?, Snapshot::attach(accepted)?);
        Ok(Self {
            outgoing: Channel::attach(outgoing)?,
            incoming: Channel::attach(incoming)?,
            peer_status,
            accepted,
        })
    }

    pub fn peer_status(&self) -> Result<PeerStatus> {
        self.peer_status.read(&mut []).map(Option::unwrap_or_default)
    }
}
