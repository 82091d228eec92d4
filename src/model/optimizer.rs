//! Update rules. They compute what PyTorch's classes of the same names do by default.

use pulp::{Arch, Simd, WithSimd};

use super::parallel::{Divisible, threads};
use super::{flush, squares};
use crate::error::{Error, Result};

const ADAM_DECAYS: (f64, f64) = (0.9, 0.999);
const RMSPROP_DECAY: f64 = 0.99;
const EPSILON: f32 = 1e-8;
/// The fewest parameters that are worth another thread.
const MIN_SHARE: usize = 1 << 15;
const PIECE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Sgd,
    Adam,
    RmsProp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Momentum {
    None,
    Classic(f32),
    Nesterov(f32),
}

/// How gradients change the parameters.
///
/// ```
/// let optimizer = ringfeed::Optimizer::sgd(0.05).nesterov(0.9).weight_decay(1e-4).clip_norm(1.0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Optimizer {
    rule: Rule,
    pub(crate) rate: f64,
    momentum: Momentum,
    weight_decay: f32,
    clip_norm: Option<f64>,
}

impl Optimizer {
    fn new(rule: Rule, rate: f64) -> Self {
        Self { rule, rate, momentum: Momentum::None, weight_decay: 0.0, clip_norm: None }
    }

    /// Stochastic gradient descent with this learning rate.
    pub fn sgd(rate: f64) -> Self {
        Self::new(Rule::Sgd, rate)
    }

    /// Adam with β = (0.9, 0.999) and ε = 10⁻⁸.
    pub fn adam(rate: f64) -> Self {
        Self::new(Rule::Adam, rate)
    }

    /// RMSProp with α = 0.99 and ε = 10⁻⁸.
    pub fn rmsprop(rate: f64) -> Self {
        Self::new(Rule::RmsProp, rate)
    }

    /// Gives SGD momentum.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum: Momentum::Classic(momentum as f32), ..self }
    }

    /// Gives SGD Nesterov momentum.
    pub fn nesterov(self, momentum: f64) -> Self {
        Self { momentum: Momentum::Nesterov(momentum as f32), ..self }
    }

    /// Adds this multiple of the parameters to the gradient, after any clipping.
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { weight_decay: decay as f32, ..self }
    }

    /// Scales the gradient down whenever its Euclidean norm exceeds `limit`.
    pub fn clip_norm(self, limit: f64) -> Self {
        Self { clip_norm: Some(limit), ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let is_positive = |value: f64| value > 0.0 && value.is_finite();
        Err(Error::invalid(match self.momentum {
            _ if !is_positive(self.rate) => "the learning rate must be a positive number",
            _ if !(0.0..f32::INFINITY).contains(&self.weight_decay) => {
                "the weight decay must be zero or more"
            }
            _ if !self.clip_norm.is_none_or(is_positive) => {
                "the gradient norm limit must be a positive number"
            }
            Momentum::Classic(_) | Momentum::Nesterov(_) if self.rule != Rule::Sgd => {
                "only SGD takes a momentum"
            }
            Momentum::Classic(share) | Momentum::Nesterov(share) if !(0.0..1.0).contains(&share) => {
                "the momentum must be at least 0 and below 1"
            }
            _ => return Ok(()),
        }))
    }

    /// Says what the state means. It is stored in checkpoints.
    pub(crate) fn name(&self) -> &'static str {
        match self.rule {
            Rule::Sgd => "sgd",
            Rule::Adam => "adam",
            Rule::RmsProp => "rmsprop",
        }
    }

    /// The numbers that it keeps for each parameter. They start at zero.
    pub(crate) fn state_width(&self) -> usize {
        if self.rule == Rule::Adam { 2 } else { 1 }
    }

    /// Takes step number `step`, from 1, at learning rate `rate`.
    pub(crate) fn apply(
        &self,
        step: u64,
        rate: f64,
        parameters: &mut [f32],
        state: &mut [f32],
        gradient: &[f32],
    ) {
        let scale = self.clipping(|| squares(gradient));
        let (first, second) = state.split_at_mut(parameters.len());
        let update = Update { optimizer: self, step, rate, scale, parameters, first, second, gradient };
        update.run_in(threads().min(gradient.len() / MIN_SHARE));
    }

    /// Like `apply`, along the weighted sum of `gradients`, and only for the parameters from `start` on that
    /// `values` has. It holds their old and new values, and then those of each part of their state.
    pub(crate) fn advance<'a>(
        &'a self,
        (step, rate): (u64, f64),
        gradients: &'a [(f32, &'a [f32])],
        start: usize,
        values: [(&'a [f32], &'a mut [f32]); 3],
    ) {
        let (len, mut sum) = (gradients[0].1.len(), [0.0; PIECE]);
        let piece = |from: usize| {
            let sum = &mut sum[..PIECE.min(len - from)];
            add_up(gradients, from, sum);
            squares(sum)
        };
        let scale = self.clipping(|| (0..len).step_by(PIECE).map(piece).sum());
        Arch::new().dispatch(Advance { optimizer: self, step, rate, scale, gradients, start, values });
    }

    /// What the gradient is multiplied by, given the square of its norm.
    fn clipping(&self, square: impl FnOnce() -> f64) -> f32 {
        self.clip_norm.map_or(1.0, |limit| (limit / (square().sqrt() + 1e-6)).min(1.0) as f32)
    }
}

struct Update<'a> {
    optimizer: &'a Optimizer,
    step: u64,
    rate: f64,
    /// What clipping multiplies the gradient by.
    scale: f32,
    parameters: &'a mut [f32],
    first: &'a mut [f32],
    /// Empty except for Adam.
    second: &'a mut [f32],
    gradient: &'a [f32],
}

impl Divisible for Update<'_> {
    fn len(&self) -> usize {
        self.gradient.len()
    }

    fn split_at(self, at: usize) -> (Self, Self) {
        let (parameters, first) = (self.parameters.split_at_mut(at), self.first.split_at_mut(at));
        let (second, gradient) =
            (self.second.split_at_mut(at.min(self.second.len())), self.gradient.split_at(at));
        (
            Self { parameters: parameters.0, first: first.0, second: second.0, gradient: gradient.0, ..self },
            Self { parameters: parameters.1, first: first.1, second: second.1, gradient: gradient.1, ..self },
        )
    }

    fn run(self) {
        Arch::new().dispatch(self);
    }
}

impl WithSimd for Update<'_> {
    type Output = ();

    /// The compiler vectorises these loops with the instructions that are enabled here.
    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Self { optimizer, step, rate, scale, parameters, first, second, gradient } = self;
        let decay = optimizer.weight_decay;
        let cells = parameters.iter_mut().zip(gradient).zip(first);
        match optimizer.rule {
            Rule::Sgd => {
                // The update is `own × gradient + carried × velocity`.
                let (momentum, own, carried) = match optimizer.momentum {
                    Momentum::None => (0.0, 1.0, 0.0),
                    Momentum::Classic(momentum) => (momentum, 0.0, 1.0),
                    Momentum::Nesterov(momentum) => (momentum, 1.0, momentum),
                };
                for ((parameter, slope), velocity) in cells {
                    let slope = scale * slope + decay * *parameter;
                    *velocity = flush(momentum * *velocity + slope);
                    *parameter = flush(*parameter - rate as f32 * (own * slope + carried * *velocity));
                }
            }
            Rule::RmsProp => {
                let (keep, take) = (RMSPROP_DECAY as f32, (1.0 - RMSPROP_DECAY) as f32);
                for ((parameter, slope), square) in cells {
                    let slope = scale * slope + decay * *parameter;
                    *square = flush(keep * *square + take * slope * slope);
                    *parameter = flush(*parameter - rate as f32 * slope / (square.sqrt() + EPSILON));
                }
            }
            Rule::Adam => {
                let (fast, slow) = ADAM_DECAYS;
                let rate = (rate / (1.0 - fast.powf(step as f64))) as f32;
                let correction = (1.0 - slow.powf(step as f64)).sqrt().recip() as f32;
                for (((parameter, slope), mean), square) in cells.zip(second) {
                    let slope = scale * slope + decay * *parameter;
                    *mean = flush(fast as f32 * *mean + (1.0 - fast) as f32 * slope);
                    *square = flush(slow as f32 * *square + (1.0 - slow) as f32 * slope * slope);
                    *parameter = flush(*parameter - rate * *mean / (square.sqrt() * correction + EPSILON));
                }
            }
        }
    }
}

/// Fills `sum` with the weighted sum of `gradients` from `start` on, in their order.
#[inline(always)]
fn add_up(gradients: &[(f32, &[f32])], start: usize, sum: &mut [f32]) {
    let (weight, first) = gradients[0];
    sum.iter_mut().zip(&first[start..]).for_each(|(sum, slope)| *sum = weight * slope);
    for (weight, gradient) in &gradients[1..] {
        sum.iter_mut().zip(&gradient[start..]).for_each(|(sum, slope)| *sum += weight * slope);
    }
}

/// An update whose results go elsewhere, a piece at a time so that each stays in the L1 cache.
struct Advance<'a> {
    optimizer: &'a Optimizer,
    step: u64,
    rate: f64,
    scale: f32,
    gradients: &'a [(f32, &'a [f32])],
    start: usize,
    values: [(&'a [f32], &'a mut [f32]); 3],
}

impl WithSimd for Advance<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { optimizer, step, rate, scale, gradients, start, mut values } = self;
        let (len, mut sum) = (values[0].0.len(), [0.0; PIECE]);
        for from in (0..len).step_by(PIECE) {
            let gradient = &mut sum[..PIECE.min(len - from)];
            add_up(gradients, start + from, gradient);
            let [parameters, first, second] = values.each_mut().map(|(old, new)| {
                let piece = from.min(old.len())..(from + PIECE).min(old.len());
                new[piece.clone()].copy_from_slice(&old[piece.clone()]);
                &mut new[piece]
            });
            Update { optimizer, step, rate, scale, parameters, first, second, gradient }.with_simd(simd);
        }
    }
}
