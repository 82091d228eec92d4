//! Four classic control problems, with Gymnasium's constants, time limits and starting states.

mod dynamics;
mod seeding;

use std::f64::consts::PI;

use rand::Rng;
use rand_pcg::Pcg64;

use super::{Actions, Env, EnvSpec, Step};
use crate::error::{BoxError, Error, Result};

/// The built-in environments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Game {
    /// `CartPole-v1`: push a cart left or right to balance a pole.
    CartPole,
    /// `Acrobot-v1`: swing a two-link chain above a line.
    Acrobot,
    /// `MountainCar-v0`: rock a car out of a valley.
    MountainCar,
    /// `Pendulum-v1`: swing a pendulum up with a continuous torque, and hold it there.
    Pendulum,
}

impl Game {
    /// All of them.
    pub const ALL: &[Self] = &[Self::CartPole, Self::Acrobot, Self::MountainCar, Self::Pendulum];

    /// The environment's id in Gymnasium.
    pub fn id(self) -> &'static str {
        ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1"][self as usize]
    }

    /// The sizes of its observations and actions.
    pub fn spec(self) -> EnvSpec {
        match self {
            Self::CartPole => EnvSpec::new(4, Actions::Discrete(2)),
            Self::Acrobot => EnvSpec::new(6, Actions::Discrete(3)),
            Self::MountainCar => EnvSpec::new(2, Actions::Discrete(3)),
            Self::Pendulum => EnvSpec::new(3, Actions::Continuous(vec![(-2.0, 2.0)])),
        }
    }

    fn time_limit(self) -> u32 {
        [500, 500, 200, 200][self as usize]
    }

    /// The range that each entry of the state starts in.
    fn starts(self) -> &'static [(f64, f64)] {
        match self {
            Self::CartPole => &[(-0.05, 0.05); 4],
            Self::Acrobot => &[(-0.1, 0.1); 4],
            Self::MountainCar => &[(-0.6, -0.4)],
            Self::Pendulum => &[(-PI, PI), (-1.0, 1.0)],
        }
    }
}

/// Takes an id in any letter case, with or without its version.
impl std::str::FromStr for Game {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_meant =
            |id: &str| [id, &id[..id.len() - 3]].iter().any(|form| form.eq_ignore_ascii_case(name));
        Self::ALL.iter().copied().find(|game| is_meant(game.id())).ok_or_else(|| {
            let ids: Vec<_> = Self::ALL.iter().map(|game| game.id()).collect();
            Error::invalid(format_args!("`{name}` is not built in; those are {}", ids.join(", ")))
        })
    }
}

/// An instance of a [`Game`]. A seed gives the starting states that it gives in Gymnasium.
#[derive(Clone, Debug)]
pub struct Classic {
    game: Game,
    state: [f64; 4],
    steps_left: u32,
    time_limit: u32,
    random: Pcg64,
}

impl Classic {
    /// Until it is seeded, its draws differ from those of any other instance.
    pub fn new(game: Game) -> Self {
        let entropy = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id());
        Self {
            game,
            state: [0.0; 4],
            steps_left: 0,
            time_limit: game.time_limit(),
            random: seeding::generator(entropy),
        }
    }

    /// Truncates episodes after this many steps, in place of the game's own limit.
    #[must_use]
    pub fn time_limit(self, steps: u32) -> Self {
        Self { time_limit: steps, ..self }
    }

    /// The physical state, as Gymnasium's `state`. It may be changed.
    pub fn state(&mut self) -> &mut [f64] {
        &mut self.state[..if matches!(self.game, Game::CartPole | Game::Acrobot) { 4 } else { 2 }]
    }

    #[inline(always)]
    fn observe(&self, observation: &mut [f32]) {
        let [a, b, c, d] = self.state;
        match self.game {
            Game::CartPole => observation.copy_from_slice(&[a, b, c, d].map(|value| value as f32)),
            Game::Acrobot => observation
                .copy_from_slice(&[a.cos(), a.sin(), b.cos(), b.sin(), c, d].map(|value| value as f32)),
            Game::MountainCar => observation.copy_from_slice(&[a as f32, b as f32]),
            Game::Pendulum => observation.copy_from_slice(&[a.cos(), a.sin(), b].map(|value| value as f32)),
        }
    }
}

impl Env for Classic {
    fn reset(&mut self, seed: Option<u64>, observation: &mut [f32]) -> Result<(), BoxError> {
        self.random = seed.map_or_else(|| self.random.clone(), seeding::generator);
        (self.state, self.steps_left) = ([0.0; 4], self.time_limit);
        for (value, (low, high)) in self.state.iter_mut().zip(self.game.starts()) {
            *value = low + (high - low) * ((self.random.next_u64() >> 11) as f64 / (1u64 << 53) as f64);
        }
        if self.game == Game::Acrobot {
            self.state = self.state.map(|value| (value as f32).into());
        }
        self.observe(observation);
        Ok(())
    }

    // A call would add a sixth to a step of CartPole.
    #[inline(always)]
    fn step(&mut self, action: &[f32], observation: &mut [f32]) -> Result<Step, BoxError> {
        let step = match self.game {
            Game::CartPole => dynamics::cart_pole(&mut self.state, action[0]),
            Game::Acrobot => dynamics::acrobot(&mut self.state, action[0]),
            Game::MountainCar => dynamics::mountain_car(&mut self.state, action[0]),
            Game::Pendulum => dynamics::pendulum(&mut self.state, action[0]),
        };
        self.steps_left = self.steps_left.saturating_sub(1);
        self.observe(observation);
        Ok(step.truncated(self.steps_left == 0))
    }
}
