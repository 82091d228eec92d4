//! IMPALA (Espeholt and others, 2018): acting and learning go on at the same time.
//!
//! ```text
//! env-N ⇄ inference ── ring of trajectories ──► prefetch-0 ── [T, B] in a slot ──► learner-0
//!             ▲                                                                      │
//!             └──────────────────────── the published policy ◄───────────────────────┘
//! ```
//!
//! The environments' workers hold no model. The learner corrects with V-trace for the updates that it
//! has made since a trajectory's actions were chosen, which are its *lag*.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::agent::Agent;
use super::config::{Defaults, RlOptions};
use super::learner::{Learner, RlContext};
use super::returns::ValuedSteps;
use crate::dispatch::{GroupSpec, NestedGroup, Outcome, Output, Work};
use crate::env::{EnvPool, EnvSpec, Rollout, SharedPolicy, mix};
use crate::error::{Error, ErrorKind, Result};
use crate::process::{Heartbeat, ProcessHandle, ProcessIndex, Role, RoleKind};
use crate::shm::{Consumer, Ring, Segment, decode, encode};

pub(super) const DEFAULTS: Defaults = Defaults { rate: 1e-3, n_steps: 16, batch_size: 16, entropy: 0.001 };

/// T steps of one environment or, stacked, `[T, B]` steps.
#[derive(Default, Serialize, Deserialize)]
struct Trajectories {
    steps: Rollout,
    /// The log probability that each action had.
    scores: Vec<f32>,
    /// The update whose policy chose each action.
    versions: Vec<u64>,
}

/// What the inference process, the prefetcher and the learner share. They follow each other on the board.
pub(super) struct ImpalaQueues {
    inference: ProcessIndex,
    stacker: NestedGroup,
    segment: Arc<Segment>,
    capacity: usize,
}

/// One prefetcher, which stacks one batch at a time.
fn stacker_spec() -> GroupSpec {
    GroupSpec::prefetchers(1, 1, "step")
}

impl ImpalaQueues {
    pub fn create(options: &RlOptions, spec: &EnvSpec, inference: ProcessIndex) -> Result<Self> {
        let longest = 64 + options.n_steps * (32 + 4 * (2 * spec.observation + spec.action()));
        // A batch stays in the ring until the next is begun. More room than that would only add lag.
        let capacity = (options.batch_size * longest).next_power_of_two();
        let segment = Arc::new(Segment::create("trajectories", Ring::<Trajectories>::footprint(capacity))?);
        Ok(Self {
            inference,
            stacker: NestedGroup::new(stacker_spec(), inference + 1, inference + 2)?,
            segment,
            capacity,
        })
    }

    /// The roles of the inference process and the prefetcher.
    pub fn roles(deadline: Option<Duration>) -> Vec<Role> {
        [vec![Role::new(RoleKind::Inference, "step", deadline)], stacker_spec().deadline(deadline).roles()]
            .concat()
    }

    fn ring(&self) -> Ring<Trajectories> {
        Ring::at(&self.segment, 0, self.capacity)
    }

    /// The inference process: it acts for whichever environments are waiting, and cuts their steps into trajectories.
    pub fn infer(
        &self,
        context: RlContext<'_>,
        mut agent: Agent,
        mut pool: EnvPool,
        shared: &SharedPolicy,
    ) -> Result<()> {
        let RlContext { options, process, .. } = context;
        let (mut ring, mut parameters) = (self.ring().producer(), vec![0.0; agent.policy_count()]);
        let seed =
            mix(&[options.seed, shared.parameters.read(&mut [])?.unwrap_or(0), process.board().restarts()]);
        let mut unfinished: Vec<Trajectories> = (0..options.envs).map(|_| Trajectories::default()).collect();
        let (mut results, mut draws) = (pool.reset(seed >> 33)?.clone(), 0..);
        let mut choices =
            Choices::new(options.envs, results.observations.len() / options.envs, agent.action_size());
        while !process.should_stop() {
            let version =
                shared.parameters.read(&mut parameters)?.expect("the owner publishes before it forks");
            let seeds: Vec<_> =
                draws.by_ref().take(results.envs.len()).map(|draw| mix(&[seed, draw])).collect();
            let mut actions = vec![0.0; seeds.len() * agent.action_size()];
            agent.act(&parameters, &results.observations, &seeds, &mut actions)?;
            pool.send(&results.envs, &actions)?;
            choices.remember(&results.envs, &results.observations, &actions);
            for (&env, score) in results.envs.iter().zip(agent.rescore(&parameters, &actions)) {
                unfinished[env].scores.push(score);
                unfinished[env].versions.push(version);
            }

            results.clone_from(pool.recv_ready()?);
            for (at, &env) in results.envs.iter().enumerate() {
                let begins = std::mem::replace(&mut choices.begins[env], results.ends[at].is_some());
                unfinished[env].steps.push(&results, at, (begins, &choices.observations, &choices.actions));
                if unfinished[env].steps.len() == options.n_steps {
                    let trajectory = std::mem::take(&mut unfinished[env]);
                    while !ring.try_push(&trajectory)? && !process.should_stop() {
                        process.wait(|| ring.has_room_again());
                    }
                    process.board().ring(self.inference + 1);
                    process.progress();
                }
            }
        }
        Ok(())
    }

    /// The prefetcher: it stacks trajectories into batches.
    pub fn stack(&self, RlContext { options, process, .. }: RlContext<'_>) -> Result<()> {
        let ring = self.ring().consumer();
        self.stacker.serve(process, &mut Stacker { options, process, inference: self.inference, ring })
    }

    /// The learner: it takes a step on each batch, and publishes the policy.
    pub fn learn(&self, learner: &mut Learner<'_>, shared: &SharedPolicy) -> Result<()> {
        let RlContext { options, process, .. } = learner.context;
        let mut batches = self.stacker.join(process, 0);
        batches.submit(None, 0, &mut Vec::new())?;
        shared.parameters.publish(&learner.position.updates, learner.policy())?;
        while !learner.is_done() {
            let (Trajectories { mut steps, scores, versions }, end): (_, u64) =
                match batches.take(0..1)?.map(|taken| taken.outcome) {
                    Some(Outcome::Done { bytes, note }) => decode(&bytes[note..])?,
                    Some(Outcome::Failed(error)) => return Err(error),
                    Some(Outcome::Fatal(_)) => {
                        return Err(Error::new(ErrorKind::Process, "the prefetcher keeps dying"));
                    }
                    None => {
                        batches.wait(None)?;
                        continue;
                    }
                };
            batches.submit(None, 0, &mut end.to_ne_bytes().to_vec())?;
            learner.count_steps(&mut steps, options.batch_size)?;
            let lag =
                versions.iter().map(|&version| learner.position.updates.saturating_sub(version)).sum::<u64>();

            let (values, next_values) = learner.values_of(&steps)?;
            let (agent, parameters) = learner.parts();
            let now = agent.score(parameters, &steps.observations, &steps.actions)?;
            let ratios: Vec<_> = now.iter().zip(&scores).map(|(now, then)| (now - then).exp()).collect();
            let valued = ValuedSteps {
                rewards: &steps.rewards,
                values: &values,
                next_values: &next_values,
                ends: &steps.ends,
                width: options.batch_size,
            };
            let (advantages, targets) = valued.v_trace(options.gamma, &ratios);
            learner.update(&steps.observations, &steps.actions, &advantages, &targets)?;
            shared.parameters.publish(&learner.position.updates, learner.policy())?;
            learner.report(&[("lag", lag as f64 / steps.len() as f64)])?;
        }
        Ok(())
    }
}

/// What each environment last saw and was told to do.
struct Choices {
    begins: Vec<bool>,
    observations: Vec<f32>,
    actions: Vec<f32>,
}

impl Choices {
    fn new(envs: usize, observation: usize, action: usize) -> Self {
        Self {
            begins: vec![true; envs],
            observations: vec![0.0; envs * observation],
            actions: vec![0.0; envs * action],
        }
    }

    fn remember(&mut self, envs: &[usize], observations: &[f32], actions: &[f32]) {
        for (all, some) in [(&mut self.observations, observations), (&mut self.actions, actions)] {
            let width = some.len() / envs.len();
            for (env, row) in envs.iter().zip(some.chunks_exact(width)) {
                all[env * width..][..width].copy_from_slice(row);
            }
        }
    }
}

/// Waits for B trajectories, however long that takes. They leave the ring only when the next batch is
/// begun, so a prefetcher that is killed drops none.
struct Stacker<'a> {
    options: &'a RlOptions,
    process: &'a ProcessHandle,
    inference: ProcessIndex,
    ring: Consumer<Trajectories>,
}

impl Work for Stacker<'_> {
    fn run(
        &mut self,
        input: &[u8],
        _: &mut dyn Output,
        note: &mut Vec<u8>,
        _: Heartbeat<'_>,
    ) -> Result<usize> {
        // The learner says where its last batch ended, so a replacement repeats none either.
        self.ring.skip_to(input.try_into().map_or(0, u64::from_ne_bytes));
        self.process.board().ring(self.inference);
        let mut parts = Vec::new();
        while parts.len() < self.options.batch_size {
            match self.ring.try_read()? {
                Some(trajectory) => parts.push(trajectory),
                None if self.process.should_stop() => return Ok(0),
                None => _ = self.process.wait(|| self.ring.is_ready()),
            }
        }
        let mut batch = Trajectories::default();
        for time in 0..self.options.n_steps {
            for part in &parts {
                batch.steps.copy(&part.steps, time);
                batch.scores.push(part.scores[time]);
                batch.versions.push(part.versions[time]);
            }
        }
        encode(&(batch, self.ring.position()), note)?;
        Ok(0)
    }
}
