//! Rounds: each worker acts with the published policy until a quota is met.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{cast_slice, cast_slice_mut};
use serde::{Deserialize, Serialize};

use super::client::MAX_FAULTS;
use super::protocol::{BEGINS, Columns, Command, FAULT, Request, UNSEEN, end_of, row};
use super::{End, EnvSet, EnvSpec, EnvWorker, Steps, mix};
use crate::dispatch::Output;
use crate::error::{Error, Result};
use crate::process::Heartbeat;
use crate::shm::{Address, Segment, Snapshot, SnapshotAddress};

/// When a round is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Quota {
    /// Every environment takes an equal share of this many steps, rounded up. Episodes go on in the next round.
    Steps(usize),
    /// Exactly this many episodes are played from their start to their [`End`], each by whichever
    /// environment is free.
    Episodes(usize),
}

/// Steps of experience. Each column has one entry, or one row, for each step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rollout {
    /// Which environment took the step. In a round, each one's steps are together and in order.
    pub envs: Vec<usize>,
    /// Whether the step is the first of its episode.
    pub begins: Vec<bool>,
    /// What the policy saw.
    pub observations: Vec<f32>,
    /// What the policy did.
    pub actions: Vec<f32>,
    /// The reward for the action.
    pub rewards: Vec<f32>,
    /// What the action led to, before any reset.
    pub next_observations: Vec<f32>,
    /// Why the episode ended, if it did.
    pub ends: Vec<Option<End>>,
}

impl Rollout {
    /// The number of steps.
    pub fn len(&self) -> usize {
        self.envs.len()
    }

    /// Whether there are no steps.
    pub fn is_empty(&self) -> bool {
        self.envs.is_empty()
    }

    /// The number of episodes that ended.
    pub fn episodes(&self) -> usize {
        self.ends.iter().flatten().count()
    }

    /// Adds entry `at` of `results`, given whether it began an episode, and the observations and
    /// actions of all environments.
    pub(crate) fn push(
        &mut self,
        results: &Steps,
        at: usize,
        (begins, observations, actions): (bool, &[f32], &[f32]),
    ) {
        let (env, width) = (results.envs[at], results.observations.len() / results.envs.len());
        self.envs.push(env);
        self.begins.push(begins);
        self.observations.extend_from_slice(&observations[row(env, width)]);
        self.actions.extend_from_slice(&actions[row(env, actions.len() * width / observations.len())]);
        self.rewards.push(results.rewards[at] as f32);
        self.next_observations.extend_from_slice(&results.next_observations[row(at, width)]);
        self.ends.push(results.ends[at]);
    }

    /// Adds step `at` of `other`.
    pub(crate) fn copy(&mut self, other: &Self, at: usize) {
        self.envs.push(other.envs[at]);
        self.begins.push(other.begins[at]);
        self.ends.push(other.ends[at]);
        for (own, column) in [
            (&mut self.observations, &other.observations),
            (&mut self.actions, &other.actions),
            (&mut self.rewards, &other.rewards),
            (&mut self.next_observations, &other.next_observations),
        ] {
            own.extend_from_slice(&column[row(at, column.len() / other.len())]);
        }
    }

    /// Adds the steps that a worker has recorded.
    pub(super) fn extend(&mut self, records: &[f32], spec: &EnvSpec) {
        for record in records.chunks_exact(3 + 2 * spec.observation + spec.action()) {
            let (&[env, flags, reward], rest) = record.split_first_chunk().expect("a record has a head");
            let (observation, rest) = rest.split_at(spec.observation);
            let (next, action) = rest.split_at(spec.observation);
            self.envs.push(env.to_bits() as usize);
            self.begins.push(flags.to_bits() as u8 & BEGINS != 0);
            self.observations.extend_from_slice(observation);
            self.actions.extend_from_slice(action);
            self.rewards.push(reward);
            self.next_observations.extend_from_slice(next);
            self.ends.push(end_of(flags.to_bits() as u8));
        }
    }
}

/// What the consumer and all workers share.
pub(crate) struct SharedPolicy {
    /// The policy's parameters, with the number of the update that made them.
    pub parameters: Snapshot<u64>,
    counter: Segment,
}

impl SharedPolicy {
    pub fn create(parameters: usize) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            parameters: Snapshot::create(16, parameters)?,
            counter: Segment::create("episodes", 8)?,
        }))
    }

    pub(super) fn address(&self) -> (SnapshotAddress, Address) {
        (self.parameters.address(), self.counter.address())
    }

    pub(super) fn attach((parameters, counter): (SnapshotAddress, Address)) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { parameters: Snapshot::attach(parameters)?, counter: Segment::attach(counter)? }))
    }

    /// The episodes that have been begun in this round.
    pub(super) fn episodes(&self) -> &AtomicU64 {
        self.counter.get(0)
    }
}

pub(super) type Policy = Box<dyn FnMut(&[f32], &[f32], &[u64], &mut [f32]) + Send>;

pub(super) struct Actor {
    pub policy: Policy,
    pub shared: Arc<SharedPolicy>,
    /// The numbers in an action.
    pub action: usize,
}

/// One environment's part in a round.
struct Player {
    env: usize,
    observation: Vec<f32>,
    begins: bool,
    is_active: bool,
    /// The number of steps that have been recorded.
    steps: usize,
    /// The episodes in a row whose first step has failed. They are not recorded.
    false_starts: u32,
    records: Vec<f32>,
}

impl<H: EnvSet> EnvWorker<H> {
    pub(super) fn play_round(
        &mut self,
        command: &Command<'_>,
        rows: &[u8],
        output: &mut dyn Output,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize> {
        let (Request::Round { quota, seed, begins }, size) = (&command.request, command.sizes.observation)
        else {
            unreachable!()
        };
        let mut actor = self.actor.take().ok_or_else(|| Error::invalid("the pool has no policy"))?;
        let mut players = Vec::new();
        for (at, env) in command.envs.iter().cloned().flatten().enumerate() {
            let mut observation = cast_slice(&rows[row(at, size)]).to_vec();
            let needs_reset = !self.is_running(env) || matches!(quota, Quota::Episodes(_));
            let is_active =
                !needs_reset || self.reset(env, None, cast_slice_mut(&mut observation), heartbeat) == 0;
            players.push(Player {
                env,
                observation,
                begins: needs_reset || begins[at],
                is_active,
                steps: 0,
                false_starts: 0,
                records: Vec::new(),
            });
        }
        let played = self.play(&mut actor, &mut players, (*quota, *seed), heartbeat);
        self.actor = Some(actor);
        played?;

        let columns = Columns { rows: players.len(), observation: size };
        let len = columns.len() + players.iter().map(|player| size_of_val(&*player.records)).sum::<usize>();
        let (head, mut tail) = output.bytes_mut(len)?.split_at_mut(columns.len());
        head.fill(0);
        for (at, player) in players.iter().enumerate() {
            columns.of_mut(head).observations[row(at, size)].copy_from_slice(cast_slice(&player.observation));
            let records: &[u8] = cast_slice(&player.records);
            tail.split_off_mut(..records.len()).expect("it was measured").copy_from_slice(records);
        }
        Ok(len)
    }

    fn play(
        &mut self,
        actor: &mut Actor,
        players: &mut [Player],
        (quota, seed): (Quota, u64),
        heartbeat: Heartbeat<'_>,
    ) -> Result<()> {
        let mut parameters = vec![0.0; actor.shared.parameters.value_count()];
        actor.shared.parameters.read(&mut parameters)?;
        let (mut observations, mut seeds, mut actions) = (Vec::new(), Vec::new(), Vec::new());
        let mut last = players[0].observation.clone();
        for time in 0.. {
            for player in players.iter_mut().filter(|player| player.is_active) {
                player.is_active = match quota {
                    Quota::Steps(steps) => player.steps < steps,
                    Quota::Episodes(episodes) => {
                        !player.begins || actor.shared.episodes().fetch_add(1, Relaxed) < episodes as u64
                    }
                };
            }
            observations.clear();
            seeds.clear();
            for player in players.iter().filter(|player| player.is_active) {
                observations.extend_from_slice(&player.observation);
                seeds.push(mix(&[seed, player.env as u64, time as u64]));
            }
            if seeds.is_empty() || !heartbeat.begin(None) {
                break;
            }
            actions.resize(seeds.len() * actor.action, 0.0);
            (actor.policy)(&parameters, &observations, &seeds, &mut actions);

            let moves = observations.chunks_exact(last.len()).zip(actions.chunks_exact(actor.action));
            for (player, (seen, action)) in players.iter_mut().filter(|player| player.is_active).zip(moves) {
                let places = (cast_slice_mut(&mut player.observation), cast_slice_mut(&mut last));
                let (reward, flags) = self.step(player.env, cast_slice(action), places, heartbeat);
                if player.begins && flags & FAULT != 0 {
                    // After so many, the consumer ends the round with an error.
                    player.false_starts += 1;
                    player.is_active = flags & UNSEEN == 0 && player.false_starts < MAX_FAULTS;
                    continue;
                }
                (player.steps, player.false_starts) = (player.steps + 1, 0);
                let next = match flags {
                    0 => &player.observation,
                    _ if flags & FAULT != 0 => seen,
                    _ => &last,
                };
                let head = [player.env as u32, (flags + u8::from(player.begins) * BEGINS).into()]
                    .map(f32::from_bits);
                for part in [&head, &[reward as f32][..], seen, next, action] {
                    player.records.extend_from_slice(part);
                }
                (player.begins, player.is_active) = (flags != 0, flags & UNSEEN == 0);
            }
        }
        Ok(())
    }
}
