//! Update rules. They compute what PyTorch's classes of the same names do by default.

mod update;

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Method {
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
    method: Method,
    pub(crate) rate: f64,
    momentum: Momentum,
    weight_decay: f32,
    clip_norm: Option<f64>,
}

impl Optimizer {
    fn new(method: Method, rate: f64) -> Self {
        Self { method, rate, momentum: Momentum::None, weight_decay: 0.0, clip_norm: None }
    }

    /// Stochastic gradient descent with this learning rate.
    pub fn sgd(rate: f64) -> Self {
        Self::new(Method::Sgd, rate)
    }

    /// Adam with β = (0.9, 0.999) and ε = 10⁻⁸.
    pub fn adam(rate: f64) -> Self {
        Self::new(Method::Adam, rate)
    }

    /// RMSProp with α = 0.99 and ε = 10⁻⁸.
    pub fn rmsprop(rate: f64) -> Self {
        Self::new(Method::RmsProp, rate)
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
            Momentum::Classic(_) | Momentum::Nesterov(_) if self.method != Method::Sgd => {
                "only SGD takes a momentum"
            }
            Momentum::Classic(share) | Momentum::Nesterov(share) if !(0.0..1.0).contains(&share) => {
                "the momentum must be at least 0 and below 1"
            }
            _ => return Ok(()),
        }))
    }

    /// The method's name, which checkpoints store to say what the state means.
    pub(crate) fn name(&self) -> &'static str {
        match self.method {
            Method::Sgd => "sgd",
            Method::Adam => "adam",
            Method::RmsProp => "rmsprop",
        }
    }

    /// The numbers that the optimiser keeps for each parameter. They start at zero.
    pub(crate) fn state_width(&self) -> usize {
        if self.method == Method::Adam { 2 } else { 1 }
    }
}
