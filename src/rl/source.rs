//! Where a run's environments come from.

use super::Config;
use crate::env::{Actions, Classic, Env, EnvSpec, Game, Step};
use crate::error::{BoxError, Error, Result};
use crate::process::Fork;

type MakeEnv = Box<dyn FnMut(usize) -> Result<Box<dyn Env + Send>, BoxError> + Send>;

/// Gymnasium's environments, as the Python package supplies them.
pub trait GymnasiumProvider: Fork {
    /// Looks an environment up. What its constructor draws from global generators follows `seed`.
    fn find(&self, id: &str, time_limit: Option<u32>, seed: u64) -> Result<EnvSource>;
}

/// One kind of environment.
pub struct EnvSource {
    /// The sizes of its observations and actions.
    pub spec: EnvSpec,
    /// The return at which it counts as solved.
    pub threshold: Option<f64>,
    /// Builds the environment with a given index, in a worker.
    pub make: MakeEnv,
}

impl EnvSource {
    /// Records in `config` the name that it has understood. It returns `gymnasium` too, if that was needed.
    pub(super) fn find<'a>(
        config: &mut Config,
        gymnasium: Option<&'a dyn GymnasiumProvider>,
    ) -> Result<(Self, Option<&'a dyn GymnasiumProvider>)> {
        let id = config.env.get_or_insert(Game::CartPole.id().to_owned());
        let refusal = match id.parse::<Game>() {
            Ok(game) if config.gymnasium != Some(true) => {
                *id = game.id().to_owned();
                return Ok((Self::built_in(game, config.time_limit), None));
            }
            Ok(_) => "--gymnasium needs".to_owned(),
            Err(unknown) => format!("{unknown}. Gymnasium's environments need"),
        };
        let Some(provider) = gymnasium else {
            return Err(Error::invalid(format_args!(
                "{refusal} the `ringfeed` command of the Python package"
            )));
        };
        let source = provider.find(id, config.time_limit, config.seed.unwrap_or_default())?;
        source.spec.validate()?;
        Ok((source, gymnasium))
    }

    fn built_in(game: Game, time_limit: Option<u32>) -> Self {
        // These are Gymnasium's thresholds. It has none for Pendulum.
        let threshold = match game {
            Game::CartPole => 475.0,
            Game::Acrobot => -100.0,
            Game::MountainCar => -110.0,
            Game::Pendulum => -200.0,
        };
        let make = move |_| {
            Ok(Box::new(match time_limit {
                Some(limit) => Classic::new(game).time_limit(limit),
                None => Classic::new(game),
            }) as _)
        };
        Self { spec: game.spec(), threshold: Some(threshold), make: Box::new(make) }
    }

    /// Builds environments that take actions out of bounds too.
    pub(super) fn bounded(mut self) -> impl FnMut(usize) -> Result<Bounded, BoxError> + Send {
        let bounds = if let Actions::Continuous(bounds) = self.spec.actions { bounds } else { Vec::new() };
        move |env| Ok(Bounded { env: (self.make)(env)?, bounds: bounds.clone(), action: Vec::new() })
    }
}

/// Keeps a policy's continuous actions within their bounds.
pub(super) struct Bounded {
    env: Box<dyn Env + Send>,
    bounds: Vec<(f32, f32)>,
    action: Vec<f32>,
}

impl Env for Bounded {
    fn reset(&mut self, seed: Option<u64>, observation: &mut [f32]) -> Result<(), BoxError> {
        self.env.reset(seed, observation)
    }

    fn step(&mut self, action: &[f32], observation: &mut [f32]) -> Result<Step, BoxError> {
        action.clone_into(&mut self.action);
        for (value, &(low, high)) in self.action.iter_mut().zip(&self.bounds) {
            *value = value.max(low).min(high);
        }
        self.env.step(&self.action, observation)
    }
}
