//! The set of environments that are written in Rust.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Env, EnvSet, Step};
use crate::error::{BoxError, Result, attempt};

type Make<E> = Box<dyn FnMut(usize) -> Result<E, BoxError> + Send>;

/// A worker's [`Env`]s.
pub struct RustEnvs<E> {
    make: Make<E>,
    first: usize,
    envs: Vec<Option<E>>,
}

impl<E> RustEnvs<E> {
    /// A set whose `make` builds the environment with a given index.
    pub fn new(make: impl FnMut(usize) -> Result<E, BoxError> + Send + 'static) -> Self {
        Self { make: Box::new(make), first: 0, envs: Vec::new() }
    }

    /// An environment that has been built.
    #[inline]
    pub fn get(&mut self, env: usize) -> &mut E {
        self.envs[env - self.first].as_mut().expect("the worker builds an environment before it uses it")
    }
}

impl<E: Env> EnvSet for RustEnvs<E> {
    fn init(&mut self, first: usize, count: usize, _setup: &[u8]) -> Result<()> {
        (self.first, self.envs) = (first, (0..count).map(|_| None).collect());
        Ok(())
    }

    fn build(&mut self, env: usize) -> Result<(), String> {
        let place = &mut self.envs[env - self.first];
        attempt(|| {
            // The old one may hold something, such as a port, that the new one needs.
            *place = None;
            *place = Some((self.make)(env)?);
            Ok(())
        })
    }

    fn reset(&mut self, env: usize, seed: Option<u64>, observation: &mut [u8]) -> Result<(), String> {
        attempt(|| self.get(env).reset(seed, cast_slice_mut(observation)))
    }

    #[inline]
    fn step(&mut self, env: usize, action: &[u8], observation: &mut [u8]) -> Result<Step, String> {
        attempt(|| self.get(env).step(cast_slice(action), cast_slice_mut(observation)))
    }
}
