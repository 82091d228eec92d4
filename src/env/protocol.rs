//! What the consumer and a worker say to each other.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{End, Quota};
use crate::process::{Death, TAG};

/// A bit of an environment's flags: the episode reached a terminal state.
pub(super) const TERMINATED: u8 = 1;
/// The episode was cut off.
pub(super) const TRUNCATED: u8 = 2;
/// The environment failed. This bit always comes with [`TRUNCATED`].
pub(super) const FAULT: u8 = 4;
/// The row holds no observation.
pub(super) const UNSEEN: u8 = 8;
/// The step is the first of its episode. Only rounds set this bit.
pub(super) const BEGINS: u8 = 16;
/// A reset took the place of the step.
pub(super) const NOT_STEPPED: u8 = 32;

pub(super) fn end_of(flags: u8) -> Option<End> {
    let ends = [(FAULT, End::Fault), (TERMINATED, End::Terminated), (TRUNCATED, End::Truncated)];
    ends.into_iter().find_map(|(bit, end)| (flags & bit != 0).then_some(end))
}

/// When an environment whose episode is over is reset. The modes are Gymnasium's.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Autoreset {
    /// The reset takes the place of the next step.
    NextStep,
    /// The reset comes at once. The episode's last observation goes to a column of its own.
    SameStep,
    /// The reset comes only on request.
    Disabled,
}

impl Autoreset {
    /// The mode with this value in Gymnasium.
    pub fn named(value: &str) -> Self {
        match value {
            "NextStep" => Self::NextStep,
            "SameStep" => Self::SameStep,
            _ => Self::Disabled,
        }
    }
}

/// What an environment was doing.
#[derive(Clone, Copy)]
pub enum Phase {
    /// Being made.
    Build,
    /// Beginning an episode.
    Reset,
    /// Taking an action.
    Step,
    /// Anything else.
    Call,
}

impl Phase {
    /// The item that stands for `env` in this phase on the status board.
    #[inline]
    pub(super) fn item(self, env: usize) -> u64 {
        self as u64 * TAG + env as u64
    }

    pub(super) fn of(item: u64) -> (Self, usize) {
        ([Self::Build, Self::Reset, Self::Step, Self::Call][(item / TAG % 4) as usize], (item % TAG) as usize)
    }

    /// The place of a failure, as in "environment 3 in step".
    pub fn place(self, env: usize) -> String {
        format!("environment {env} in {}", ["its constructor", "reset", "step", "a call"][self as usize])
    }
}

/// The bytes in one environment's row.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sizes {
    /// The bytes of an observation, or 0 if observations travel in the note.
    pub observation: usize,
    /// The bytes of an action, or 0 if actions travel in the message.
    pub action: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Resets, with a seed for each chosen environment.
    Reset(Vec<Option<u64>>),
    Step,
    /// Only the message matters.
    Call,
    /// The rows hold the current observations. A quota of steps is for each environment.
    Round {
        quota: Quota,
        seed: u64,
        /// Whether each environment has taken no step in its episode.
        begins: Vec<bool>,
    },
}

/// Makes a worker build its environments, in place of any that it has.
#[derive(Serialize, Deserialize)]
pub(super) struct Init<'a> {
    pub envs: Range<usize>,
    /// The worker's number, and how many workers there are.
    pub worker: (usize, usize),
    pub restarts: bool,
    /// The fresh seeds of rebuilt environments come from this.
    pub seed: u64,
    /// If they replace lost ones: whether each was in the middle of an episode, and so owes a fault.
    pub were_running: Option<Vec<bool>>,
    #[serde(with = "serde_bytes")]
    pub setup: &'a [u8],
}

#[derive(Serialize, Deserialize)]
pub(super) struct Command<'a> {
    pub request: Request,
    #[serde(borrow)]
    pub init: Option<Init<'a>>,
    pub autoreset: Autoreset,
    pub sizes: Sizes,
    /// The chosen environments, as runs of neighbours.
    pub envs: Vec<Range<usize>>,
    /// A row for each chosen environment.
    #[serde(with = "serde_bytes")]
    pub rows: &'a [u8],
    /// A message for the worker's `EnvSet`.
    #[serde(with = "serde_bytes")]
    pub message: &'a [u8],
}

/// An environment failed, and its worker lives.
#[derive(Serialize, Deserialize)]
pub(super) struct EnvFailure {
    pub env: usize,
    pub story: String,
    /// Whether the environment has taken a good step since it was built.
    pub had_worked: bool,
    /// Whether rebuilding the environment is not allowed, or did not help.
    pub is_final: bool,
}

/// A job's note.
#[derive(Serialize, Deserialize)]
pub(super) enum Reply<'a> {
    Done {
        failures: Vec<EnvFailure>,
        /// A note from the worker's `EnvSet`.
        #[serde(with = "serde_bytes")]
        note: &'a [u8],
    },
    /// The worker is a replacement, and has no environments.
    Lost { death: Death, stack: Option<String> },
}

/// Where the columns of `rows` results lie in a slot. A round's steps follow them.
#[derive(Clone, Copy)]
pub(super) struct Columns {
    pub rows: usize,
    pub observation: usize,
}

/// The results of one job.
pub(super) struct Results<Bytes, Rewards> {
    pub rewards: Rewards,
    pub observations: Bytes,
    /// The last observations of episodes that were reset at once. Other rows are not written.
    pub finals: Bytes,
    pub flags: Bytes,
}

impl Columns {
    pub fn len(self) -> usize {
        (self.rows * (size_of::<f64>() + 2 * self.observation + 1)).next_multiple_of(8)
    }

    pub fn of(self, bytes: &[u8]) -> Results<&[u8], &[f64]> {
        let (rewards, rest) = bytes.split_at(self.rows * size_of::<f64>());
        let (observations, rest) = rest.split_at(self.rows * self.observation);
        let (finals, rest) = rest.split_at(observations.len());
        Results { rewards: bytemuck::cast_slice(rewards), observations, finals, flags: &rest[..self.rows] }
    }

    pub fn of_mut(self, bytes: &mut [u8]) -> Results<&mut [u8], &mut [f64]> {
        let (rewards, rest) = bytes.split_at_mut(self.rows * size_of::<f64>());
        let (observations, rest) = rest.split_at_mut(self.rows * self.observation);
        let (finals, rest) = rest.split_at_mut(observations.len());
        Results {
            rewards: bytemuck::cast_slice_mut(rewards),
            observations,
            finals,
            flags: &mut rest[..self.rows],
        }
    }
}

/// Bytes that can be read as any kind of number.
#[derive(Default)]
pub(super) struct Aligned(Vec<u64>, usize);

impl Aligned {
    pub fn resize(&mut self, len: usize) -> &mut [u8] {
        self.0.resize(len.div_ceil(8), 0);
        self.1 = len;
        self.bytes_mut()
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.0)[..self.1]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.0)[..self.1]
    }
}

/// The place of row `index` among rows of `size`.
#[inline]
pub(super) fn row(index: usize, size: usize) -> Range<usize> {
    index * size..(index + 1) * size
}
