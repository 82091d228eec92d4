//! Where a run's environments come from.

use super::Config;
use crate::env::{Classic, Env, EnvSpec, Game};
use crate::error::{BoxError, Error, Result};
use crate::process::Fork;

/// Builds the environment with a given index.
pub type MakeEnv = Box<dyn FnMut(usize) -> Result<Box<dyn Env + Send>, BoxError> + Send>;

/// Gymnasium's environments, as the Python package supplies them.
pub trait GymnasiumProvider: Fork {
    /// Their sizes, the return at which they count as solved, and how a worker builds one. What their
    /// constructors draw from global generators follows `seed`.
    fn find(&self, id: &str, time_limit: Option<u32>, seed: u64) -> Result<(EnvSpec, Option<f64>, MakeEnv)>;
}

pub(super) struct EnvSource<'a> {
    pub spec: EnvSpec,
    pub threshold: Option<f64>,
    pub make: MakeEnv,
    /// `None` for a built-in environment.
    pub gymnasium: Option<&'a dyn GymnasiumProvider>,
}

impl<'a> EnvSource<'a> {
    /// Records in `config` the name that it has understood.
    pub fn find(config: &mut Config, gymnasium: Option<&'a dyn GymnasiumProvider>) -> Result<Self> {
        let (id, limit) = (config.env.get_or_insert(Game::CartPole.id().to_owned()), config.time_limit);
        let refusal = match id.parse::<Game>() {
            Ok(game) if config.gymnasium != Some(true) => {
                *id = game.id().to_owned();
                let make = move |_| {
                    Ok(Box::new(limit.into_iter().fold(Classic::new(game), Classic::time_limit)) as _)
                };
                return Ok(Self {
                    spec: game.spec(),
                    threshold: Some(threshold(game)),
                    make: Box::new(make),
                    gymnasium: None,
                });
            }
            Ok(_) => "--gymnasium needs".to_owned(),
            Err(unknown) => format!("{unknown}. Gymnasium's environments need"),
        };
        let remedy = "the `ringfeed` command of the Python package";
        let finder = gymnasium.ok_or_else(|| Error::invalid(format_args!("{refusal} {remedy}")))?;
        let (spec, threshold, make) = finder.find(id, limit, config.seed.unwrap_or_default())?;
        spec.validate().map(|()| Self { spec, threshold, make, gymnasium })
    }
}

/// Gymnasium's, which has none for Pendulum.
fn threshold(game: Game) -> f64 {
    match game {
        Game::CartPole => 475.0,
        Game::Acrobot => -100.0,
        Game::MountainCar => -110.0,
        Game::Pendulum => -200.0,
    }
}
