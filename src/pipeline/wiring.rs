//! The shared memory behind a configuration, and how the components are told of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::config::{Config, RoutineName, WhenFull};
use super::state::{Commit, RoutineState, RoutineStateAddress};
use crate::error::{Error, Result};
use crate::process::{OWNER, ProcessIndex};
use crate::shm::{Address, Channel};

/// What the components should be running.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Deployment {
    /// The sources are to end, and the rest to finish what is under way.
    pub is_draining: bool,
    pub assignments: Vec<Assignment>,
}

/// One routine, and the process that runs it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Assignment {
    /// A routine that is removed and added again gets another id.
    pub id: u64,
    pub process: ProcessIndex,
    pub name: String,
    /// The routine's `Spec`, as TOML.
    pub spec: String,
    pub state: RoutineStateAddress,
    pub inputs: Vec<LinkEnd>,
    pub outputs: Vec<LinkEnd>,
}

/// One end of a link.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct LinkEnd {
    pub link: u64,
    pub address: Address,
    pub capacity: usize,
    pub drops: bool,
    /// The process at the other end, or the owner if no routine is there.
    pub peer: ProcessIndex,
    /// The pipeline is draining, and the other end is not running.
    pub is_peer_stopped: bool,
}

/// What a component has made of a deployment.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ComponentReply {
    pub version: u64,
    /// Why the component has not followed that version.
    pub refusal: Option<String>,
    /// Why the component has ended.
    pub failure: Option<String>,
}

/// The channel from one writer to a queue.
pub(super) struct QueueLink {
    id: u64,
    pub queue: String,
    /// The routine that writes, until it is removed. What it left is still read.
    writer: Option<RoutineName>,
    pub channel: Channel,
}

#[derive(Default)]
pub(super) struct Wiring {
    pub states: BTreeMap<RoutineName, (u64, RoutineState)>,
    pub links: Vec<QueueLink>,
    /// Each routine's type, and the last commit of those that were removed.
    kinds: BTreeMap<RoutineName, String>,
    removed_commits: BTreeMap<RoutineName, Commit>,
    last_id: u64,
}

impl Wiring {
    /// Makes what `config` needs and there is not yet.
    pub fn grow(&mut self, config: &Config) -> Result<()> {
        for (name, spec) in config.routines() {
            if self.states.contains_key(&name) {
                continue;
            }
            let state = RoutineState::create()?;
            let earlier_kind = self.kinds.insert(name.clone(), spec.kind.clone());
            // A routine that comes back goes on where it was, so that a `write` keeps its rows.
            if let Some(Commit { steps, saved, .. }) = self.removed_commits.remove(&name)
                && earlier_kind.as_ref() == Some(&spec.kind)
            {
                state.commit.publish(&Commit { steps, saved, ..Commit::default() }, &[])?;
            }
            self.last_id += 1;
            self.states.insert(name.clone(), (self.last_id, state));
            for queue in spec.output.clone() {
                let channel = match config.queues[&queue].when_full {
                    WhenFull::Block => Channel::create()?,
                    WhenFull::DropOldest => Channel::create_lossy()?,
                };
                self.last_id += 1;
                self.links.push(QueueLink { id: self.last_id, queue, writer: Some(name.clone()), channel });
            }
        }
        Ok(())
    }

    /// Drops what `config` does not need. No component may still be using it.
    pub fn prune(&mut self, config: &Config) -> Result<()> {
        for (name, (_, state)) in self.states.extract_if(.., |name, _| config.spec(name).is_none()) {
            let commit = state.last()?;
            // The routine's component may have died before it brought the channels up to that commit.
            for link in &mut self.links {
                if link.writer.take_if(|writer| *writer == name).is_some() {
                    commit.open_output(link.id, &link.channel)?;
                } else if commit.read.iter().any(|&(id, _)| id == link.id) {
                    commit.open_input(link.id, &link.channel)?;
                }
            }
            self.removed_commits.insert(name, commit);
        }
        self.links.retain(|link| config.queues.contains_key(&link.queue));
        Ok(())
    }

    /// Says what the components should run. `process_of` gives a component's process, and whether it is running.
    pub fn deployment(
        &self,
        config: &Config,
        is_draining: bool,
        process_of: impl Fn(&str) -> (ProcessIndex, bool),
    ) -> Result<Deployment> {
        let end = |link: &QueueLink, peer: Option<RoutineName>| {
            let (queue, peer) =
                (config.queues.get(&link.queue)?, peer.filter(|peer| config.spec(peer).is_some()));
            let (peer, is_running) = peer.map_or((OWNER, false), |(component, _)| process_of(&component));
            let (address, drops) = (link.channel.address(), queue.when_full == WhenFull::DropOldest);
            Some(LinkEnd {
                link: link.id,
                address,
                capacity: queue.capacity,
                drops,
                peer,
                is_peer_stopped: is_draining && !is_running,
            })
        };
        let assignments = config.routines().map(|(name, spec)| {
            let inputs = self.links.iter().filter(|link| Some(&link.queue) == spec.input.as_ref());
            let outputs = self.links.iter().filter(|link| link.writer.as_ref() == Some(&name));
            Ok(Assignment {
                id: self.states[&name].0,
                process: process_of(&name.0).0,
                name: format!("{}.{}", name.0, name.1),
                spec: toml::to_string(spec).map_err(Error::invalid)?,
                state: self.states[&name].1.address(),
                inputs: inputs.filter_map(|link| end(link, link.writer.clone())).collect(),
                outputs: outputs.filter_map(|link| end(link, config.reader_of(&link.queue))).collect(),
            })
        });
        Ok(Deployment { is_draining, assignments: assignments.collect::<Result<_>>()? })
    }

    /// The sum of `measure` over a queue's channels.
    pub fn total<T: std::iter::Sum>(&self, queue: &str, measure: fn(&Channel) -> T) -> T {
        self.links.iter().filter(|link| link.queue == queue).map(|link| measure(&link.channel)).sum()
    }
}
