//! The arithmetic of an update, in place or from one copy of the parameters to another.

use pulp::{Arch, Simd, WithSimd};

use super::{Method, Momentum, Optimizer};
use crate::model::parallel::{Divisible, threads};
use crate::model::{flush, squares};

const ADAM_DECAYS: (f64, f64) = (0.9, 0.999);
const RMSPROP_DECAY: f64 = 0.99;
const EPSILON: f32 = 1e-8;
/// The fewest parameters that are worth another thread.
const MIN_SHARE: usize = 1 << 15;
const PIECE: usize = 1024;

impl Optimizer {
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
        let update = Update {
            rule: UpdateRule { optimizer: self, step, rate, scale },
            parameters,
            first,
            second,
            gradient,
        };
        update.run_in(threads().min(gradient.len() / MIN_SHARE));
    }

    /// The update of step number `step` along the weighted sum of `gradients`, which is made a part at a time.
    pub(crate) fn along<'a>(
        &'a self,
        step: u64,
        rate: f64,
        gradients: &'a [(f32, &'a [f32])],
    ) -> SummedUpdate<'a> {
        let (len, mut sum) = (gradients[0].1.len(), [0.0; PIECE]);
        let piece = |from: usize| {
            let sum = &mut sum[..PIECE.min(len - from)];
            add_up(gradients, from, sum);
            squares(sum)
        };
        let scale = self.clipping(|| (0..len).step_by(PIECE).map(piece).sum());
        SummedUpdate { rule: UpdateRule { optimizer: self, step, rate, scale }, gradients }
    }

    /// What the gradient is multiplied by, given the square of its norm.
    fn clipping(&self, square: impl FnOnce() -> f64) -> f32 {
        self.clip_norm.map_or(1.0, |limit| (limit / (square().sqrt() + 1e-6)).min(1.0) as f32)
    }
}

/// One step along a weighted sum of gradients.
pub(crate) struct SummedUpdate<'a> {
    rule: UpdateRule<'a>,
    gradients: &'a [(f32, &'a [f32])],
}

impl SummedUpdate<'_> {
    /// Updates some parameters, from number `start` on. `values` holds their old and new values, and
    /// then those of each part of their state.
    pub fn advance(&self, start: usize, values: [(&[f32], &mut [f32]); 3]) {
        Arch::new().dispatch(Advance { rule: self.rule, gradients: self.gradients, start, values });
    }
}

/// An update in place.
struct Update<'a> {
    rule: UpdateRule<'a>,
    parameters: &'a mut [f32],
    first: &'a mut [f32],
    /// The second row of the state, which only Adam has.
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

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Self { rule, parameters, first, second, gradient } = self;
        rule.take(parameters.iter_mut(), first.iter_mut(), second.iter_mut(), gradient);
    }
}

/// A number that an update replaces, in place or elsewhere.
trait Updated {
    fn old(&self) -> f32;

    /// Stores the new value, and returns it as it was stored.
    fn store(self, value: f32) -> f32;
}

impl Updated for &mut f32 {
    #[inline(always)]
    fn old(&self) -> f32 {
        **self
    }

    #[inline(always)]
    fn store(self, value: f32) -> f32 {
        *self = flush(value);
        *self
    }
}

impl Updated for (&f32, &mut f32) {
    #[inline(always)]
    fn old(&self) -> f32 {
        *self.0
    }

    #[inline(always)]
    fn store(self, value: f32) -> f32 {
        self.1.store(value)
    }
}

/// All that one step's update depends on, besides the gradient.
#[derive(Clone, Copy)]
struct UpdateRule<'a> {
    optimizer: &'a Optimizer,
    step: u64,
    rate: f64,
    /// What clipping multiplies the gradient by.
    scale: f32,
}

impl UpdateRule<'_> {
    /// The compiler vectorises these loops with the instructions that the caller has enabled.
    #[inline(always)]
    fn take<I: Iterator<Item: Updated>>(self, parameters: I, first: I, second: I, gradient: &[f32]) {
        let Self { optimizer, step, rate, scale } = self;
        let decay = optimizer.weight_decay;
        let cells = parameters.zip(gradient).zip(first);
        match optimizer.method {
            Method::Sgd => {
                // The update is `own × gradient + carried × velocity`.
                let (momentum, own, carried) = match optimizer.momentum {
                    Momentum::None => (0.0, 1.0, 0.0),
                    Momentum::Classic(momentum) => (momentum, 0.0, 1.0),
                    Momentum::Nesterov(momentum) => (momentum, 1.0, momentum),
                };
                for ((parameter, slope), velocity) in cells {
                    let (value, speed) = (parameter.old(), velocity.old());
                    let slope = scale * slope + decay * value;
                    let speed = velocity.store(momentum * speed + slope);
                    parameter.store(value - rate as f32 * (own * slope + carried * speed));
                }
            }
            Method::RmsProp => {
                let (keep, take) = (RMSPROP_DECAY as f32, (1.0 - RMSPROP_DECAY) as f32);
                for ((parameter, slope), square) in cells {
                    let (value, old) = (parameter.old(), square.old());
                    let slope = scale * slope + decay * value;
                    let square = square.store(keep * old + take * slope * slope);
                    parameter.store(value - rate as f32 * slope / (square.sqrt() + EPSILON));
                }
            }
            Method::Adam => {
                let (fast, slow) = ADAM_DECAYS;
                let rate = (rate / (1.0 - fast.powf(step as f64))) as f32;
                let correction = (1.0 - slow.powf(step as f64)).sqrt().recip() as f32;
                for (((parameter, slope), mean), square) in cells.zip(second) {
                    let (value, old_mean, old_square) = (parameter.old(), mean.old(), square.old());
                    let slope = scale * slope + decay * value;
                    let mean = mean.store(fast as f32 * old_mean + (1.0 - fast) as f32 * slope);
                    let square = square.store(slow as f32 * old_square + (1.0 - slow) as f32 * slope * slope);
                    parameter.store(value - rate * mean / (square.sqrt() * correction + EPSILON));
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

/// An update whose results go elsewhere, a piece at a time so that the gradients' sum stays in the L1 cache.
struct Advance<'a> {
    rule: UpdateRule<'a>,
    gradients: &'a [(f32, &'a [f32])],
    start: usize,
    values: [(&'a [f32], &'a mut [f32]); 3],
}

impl WithSimd for Advance<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Self { rule, gradients, start, mut values } = self;
        let (len, mut sum) = (values[0].0.len(), [0.0; PIECE]);
        for from in (0..len).step_by(PIECE) {
            let gradient = &mut sum[..PIECE.min(len - from)];
            add_up(gradients, start + from, gradient);
            let [parameters, first, second] = values.each_mut().map(|(old, new)| {
                let piece = from.min(old.len())..(from + PIECE).min(old.len());
                old[piece.clone()].iter().zip(&mut new[piece])
            });
            rule.take(parameters, first, second, gradient);
        }
    }
}
