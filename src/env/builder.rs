//! The options of an [`EnvPool`], and the starting of its workers.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::round::{Actor, Policy, SharedPolicy};
use super::{Autoreset, Env, EnvClient, EnvOptions, EnvPool, EnvSpec, EnvWorker, RustEnvs};
use crate::dispatch::{GroupSpec, NestedGroup, WorkerBody, WorkerGroup};
use crate::error::{BoxError, Error, Result, with_causes};
use crate::process::{Call, Death, OWNER, ProcessHandle, ProcessIndex, Role, cores};
use crate::shm::{Address, SnapshotAddress};

const MAX_ENVS: usize = 1 << 24;

impl EnvPool {
    /// The default options for a pool of `envs` environments.
    pub fn builder(spec: EnvSpec, envs: usize) -> EnvPoolBuilder {
        EnvPoolBuilder { spec, envs, workers: None, restarts: false, deadline: None, policy: None }
    }
}

/// The options of an [`EnvPool`].
#[must_use]
pub struct EnvPoolBuilder {
    spec: EnvSpec,
    envs: usize,
    workers: Option<usize>,
    restarts: bool,
    deadline: Option<Duration>,
    policy: Option<(usize, Policy)>,
}

impl EnvPoolBuilder {
    /// The worker processes, which share the environments evenly. With 0 they run in this process.
    /// Default: the cores. There are never more than environments.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Rebuilds an environment that fails, crashes or passes its deadline, in place of returning an
    /// error. It and any that were lost with its worker report [`End::Fault`](super::End::Fault), and get fresh seeds.
    pub fn restart(self, restarts: bool) -> Self {
        Self { restarts, ..self }
    }

    /// Kills a worker that spends longer than this on building, resetting or stepping one environment.
    /// Default: no deadline, and a warning after 30 s.
    pub fn deadline(self, limit: Duration) -> Self {
        Self { deadline: Some(limit), ..self }
    }

    /// The policy for [`EnvPool::round`], which has `parameters` numbers. In each worker, `policy` gets the
    /// published parameters, some observations and a random seed for each, and writes their actions.
    pub fn policy(
        self,
        parameters: usize,
        policy: impl FnMut(&[f32], &[f32], &[u64], &mut [f32]) + Send + 'static,
    ) -> Self {
        Self { policy: Some((parameters, Box::new(policy))), ..self }
    }

    /// Starts the workers. Each calls `make` with the index of each of its environments.
    ///
    /// With workers it forks, so the program must have one thread. Any other uses [`open_with`](Self::open_with).
    pub fn open<E: Env + Send + 'static>(
        self,
        make: impl FnMut(usize) -> Result<E, BoxError> + Send + 'static,
    ) -> Result<EnvPool> {
        let remedy = "use `open_with`, or open the pool before starting threads";
        self.start(make, |group, parts| {
            group.fork(
                Box::new(|worker| worker.serve(&mut env_worker(&mut parts.work, worker.predecessor()))),
                remedy,
            )
        })
    }

    /// Opens the pool from a program that has threads. The workers are forked from a fresh start of the
    /// executable, in which `setup(argument)` gives the function that [`open`](Self::open) takes.
    pub fn open_with<A, F, E>(self, setup: fn(A) -> Result<F, BoxError>, argument: A) -> Result<EnvPool>
    where
        A: Serialize + DeserializeOwned,
        F: FnMut(usize) -> Result<E, BoxError> + Send + 'static,
        E: Env + Send + 'static,
    {
        let without_policy = |(), made: Result<F, BoxError>| Ok((made?, None));
        self.reexec(Call::new(setup, &argument)?.then(without_policy, &())?, None)
    }

    /// Opens a pool for [`EnvPool::round`] from a program that has threads. It works as
    /// [`open_with`](Self::open_with) does, but `setup` also gives the [`policy`](Self::policy), which has
    /// `parameters` numbers.
    pub fn open_with_policy<A, F, E, P>(
        self,
        parameters: usize,
        setup: fn(A) -> Result<(F, P), BoxError>,
        argument: A,
    ) -> Result<EnvPool>
    where
        A: Serialize + DeserializeOwned,
        F: FnMut(usize) -> Result<E, BoxError> + Send + 'static,
        E: Env + Send + 'static,
        P: FnMut(&[f32], &[f32], &[u64], &mut [f32]) + Send + 'static,
    {
        let with_policy = |(), made: Result<(F, P), BoxError>| {
            let (make, policy) = made?;
            Ok((make, Some(Box::new(policy) as Policy)))
        };
        self.reexec(Call::new(setup, &argument)?.then(with_policy, &())?, Some(parameters))
    }

    fn reexec<F, E>(mut self, setup: Call<Made<F>>, parameters: Option<usize>) -> Result<EnvPool>
    where
        F: FnMut(usize) -> Result<E, BoxError> + Send + 'static,
        E: Env + Send + 'static,
    {
        if self.policy.is_some() {
            return Err(Error::invalid(
                "a closure cannot reach these workers; give the policy to `open_with_policy`",
            ));
        }
        let (make, policy) = setup.run()?.map_err(setup_failure)?;
        self.policy = parameters.zip(policy);
        self.start(make, |group, parts| {
            // Only the supervisor's copy is needed from here on.
            parts.work = None;
            group.reexec(&setup.then(worker_body::<F, E>, &(parts.shared.address(), parts.spec.action()))?)
        })
    }

    fn start<E: Env + Send + 'static>(
        self,
        make: impl FnMut(usize) -> Result<E, BoxError> + Send + 'static,
        start: impl FnOnce(&mut WorkerGroup, &mut PoolParts<E>) -> Result<()>,
    ) -> Result<EnvPool> {
        let (spec, mut parts) = self.prepare(make)?;
        let mut group = WorkerGroup::new(spec)?;
        if group.workers() > 0 {
            start(&mut group, &mut parts)?;
        }
        parts.pool(group)
    }

    /// Makes the queues for a run whose first processes step the environments for the process `consumer`.
    pub(crate) fn wire<E>(
        self,
        consumer: ProcessIndex,
        make: impl FnMut(usize) -> Result<E, BoxError> + Send + 'static,
    ) -> Result<EnvGroup<E>> {
        let (spec, parts) = self.prepare(make)?;
        Ok(EnvGroup {
            group: NestedGroup::new(spec, OWNER + 1, consumer)?,
            shared: Arc::clone(&parts.shared),
            parts,
        })
    }

    fn prepare<E>(
        self,
        make: impl FnMut(usize) -> Result<E, BoxError> + Send + 'static,
    ) -> Result<(GroupSpec, PoolParts<E>)> {
        let Self { spec, envs, workers, restarts, deadline, policy } = self;
        spec.validate()?;
        if !(1..=MAX_ENVS).contains(&envs) {
            return Err(Error::invalid(format_args!("a pool needs 1 to {MAX_ENVS} environments")));
        }
        let shared = SharedPolicy::create(policy.as_ref().map_or(0, |(parameters, _)| *parameters))?;
        let actor =
            policy.map(|(_, policy)| Actor { policy, shared: Arc::clone(&shared), action: spec.action() });
        let options = EnvOptions { envs, autoreset: Autoreset::SameStep, restarts, depth: 1 };
        let group = GroupSpec::environments(workers.unwrap_or_else(cores).min(envs)).deadline(deadline);
        Ok((group, PoolParts { spec, options, shared, work: Some((RustEnvs::new(make), actor)) }))
    }
}

/// What a setup function gives: the function that makes an environment, and any policy.
type Made<F> = Result<(F, Option<Policy>), BoxError>;

fn setup_failure(cause: BoxError) -> Error {
    Error::invalid(format_args!("cannot set up the environments: {}", with_causes(&*cause)))
}

/// What each worker of a re-executed supervisor runs. An action has `action` numbers.
fn worker_body<F, E>(
    (shared, action): ((SnapshotAddress, Address), usize),
    made: Made<F>,
) -> Result<WorkerBody<'static>>
where
    F: FnMut(usize) -> Result<E, BoxError> + Send + 'static,
    E: Env + Send + 'static,
{
    let ((make, policy), shared) = (made.map_err(setup_failure)?, SharedPolicy::attach(shared)?);
    let mut work = Some((RustEnvs::new(make), policy.map(|policy| Actor { policy, shared, action })));
    Ok(Box::new(move |worker| worker.serve(&mut env_worker(&mut work, worker.predecessor()))))
}

/// A worker's environments and policy, until the worker takes them.
type WorkerParts<E> = Option<(RustEnvs<E>, Option<Actor>)>;

fn env_worker<E: Env>(parts: &mut WorkerParts<E>, predecessor: Option<Death>) -> EnvWorker<RustEnvs<E>> {
    let (envs, actor) = parts.take().expect("each worker is a new copy of the supervisor");
    let mut worker = EnvWorker::new(envs, predecessor, None);
    worker.actor = actor;
    worker
}

/// What a pool's consumer and workers inherit from the process that forks them.
struct PoolParts<E> {
    spec: EnvSpec,
    options: EnvOptions,
    shared: Arc<SharedPolicy>,
    work: WorkerParts<E>,
}

impl<E: Env + Send + 'static> PoolParts<E> {
    fn pool(&mut self, mut group: WorkerGroup) -> Result<EnvPool> {
        if group.workers() == 0 {
            group.work_inline(env_worker(&mut self.work, None));
        }
        EnvPool::new(EnvClient::new(group, self.options), &self.spec, &self.shared)
    }
}

/// The environments of a run, whose supervisor has other workers too.
pub(crate) struct EnvGroup<E> {
    group: NestedGroup,
    pub shared: Arc<SharedPolicy>,
    parts: PoolParts<E>,
}

impl<E: Env + Send + 'static> EnvGroup<E> {
    pub fn roles(&self) -> Vec<Role> {
        self.group.roles()
    }

    /// Steps environments, in one of the workers.
    pub fn serve(&mut self, process: &ProcessHandle) -> Result<()> {
        self.group.serve(process, &mut env_worker(&mut self.parts.work, process.predecessor()))
    }

    /// The pool, in the consumer.
    pub fn attach(&mut self, process: &ProcessHandle) -> Result<EnvPool> {
        self.parts.pool(self.group.join(process, 0))
    }
}
