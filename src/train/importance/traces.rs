//! The trace of the covariance of one draw's gradient, under three ways of drawing.
//!
//! The table's norms would flatter the weights that were made from them. So the traces are estimated
//! from the learner's own batches, whose norms are exact. With w a draw's scale and g its gradient:
//! w‖g‖² estimates mean ‖g‖², w‖g‖ estimates mean ‖g‖, and w²‖g‖² estimates mean(ω)·mean(‖g‖²/ω).

use crate::model::{Example, squares};

/// Sums over the steps since the last metrics.
#[derive(Default)]
pub(super) struct Traces {
    steps: f64,
    uniform: f64,
    ideal: f64,
    used: f64,
}

impl Traces {
    /// `gradient` is the mean of the scaled gradients. A batch of one says nothing.
    pub fn add(&mut self, examples: &[Example], scales: &[f32], gradient: &[f32]) {
        let draws = examples.len() as f64;
        if draws < 2.0 {
            return;
        }
        let (mut uniform, mut norm, mut used) = (0.0, 0.0, 0.0);
        for (example, &scale) in examples.iter().zip(scales) {
            let scaled = f64::from(scale) * example.norm;
            uniform += scaled * example.norm / draws;
            norm += scaled / draws;
            used += scaled * scaled / draws;
        }
        // The square of a batch's mean exceeds that of the true mean by the variance over the draws.
        let unbiased = |square: f64| (draws * square - used) / (draws - 1.0);
        let of_mean = unbiased(squares(gradient));
        self.steps += 1.0;
        self.uniform += uniform - of_mean;
        self.ideal += unbiased(norm * norm) - of_mean;
        self.used += used - of_mean;
    }

    pub fn named(&self) -> impl Iterator<Item = (String, f64)> {
        let all = [("uniform", self.uniform), ("ideal", self.ideal), ("used", self.used)];
        all.into_iter()
            .filter(|_| self.steps > 0.0)
            .map(|(name, sum)| (format!("trace/{name}"), sum / self.steps))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Score;

    #[test]
    fn over_all_batches_the_estimates_equal_the_formulas() {
        let (gradients, weights) = ([[3.0f32, 4.0], [-1.0, 0.0], [0.0, 2.0]], [1usize, 2, 3]);
        let (norms, mut traces) = ([5.0, 1.0, 2.0], Traces::default());
        let urn: Vec<_> = (0..3).flat_map(|index| vec![index; weights[index]]).collect();
        for pair in urn.iter().flat_map(|&first| urn.iter().map(move |&second| [first, second])) {
            let scales = pair.map(|index| 2.0 / weights[index] as f32);
            let mean = [0, 1].map(|axis| {
                (scales[0] * gradients[pair[0]][axis] + scales[1] * gradients[pair[1]][axis]) / 2.0
            });
            traces.add(&pair.map(|index| Example::new(Score::new(0.0), norms[index])), &scales, &mean);
        }
        let of_mean = (2.0f64 / 3.0).powi(2) + 4.0;
        let expected = [30.0 / 3.0, (8.0f64 / 3.0).powi(2), 2.0 * (25.0 + 1.0 / 2.0 + 4.0 / 3.0) / 3.0];
        assert_eq!(traces.named().count(), 3);
        for ((name, found), expected) in traces.named().zip(expected) {
            assert!((found - (expected - of_mean)).abs() < 1e-5, "{name}: {found}");
        }
    }
}
