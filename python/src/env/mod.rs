//! The parts of `ringfeed.VectorEnv` and of `ringfeed rl` that join Python to the crate.

pub mod client;
pub mod gymnasium;
pub mod python_envs;
pub mod returns;
pub mod switch;
