//! Losses. Each replaces a batch's outputs with the mean loss's gradient at them, and shows
//! `each` every row's own score.

use super::Score;
use crate::error::BoxError;

/// Gradients below this are dropped, which keeps their products with activations out of the
/// subnormal range. Against a right answer's gradient they are far below rounding.
const FAINT: f32 = 1e-18;

/// Turns logits into probabilities. Returns the index of the first largest, and the logarithm of
/// the sum of their exponentials.
pub(crate) fn softmax(logits: &mut [f32]) -> (usize, f64) {
    let best =
        (0..logits.len()).fold(0, |best, index| if logits[index] > logits[best] { index } else { best });
    let largest = logits[best];
    for logit in logits.iter_mut() {
        *logit = (*logit - largest).exp();
    }
    let sum: f32 = logits.iter().sum();
    for logit in logits.iter_mut() {
        *logit /= sum;
    }
    (best, f64::from(largest) + f64::from(sum).ln())
}

pub(super) fn cross_entropy(
    outputs: &mut [f32],
    labels: &[i64],
    mut each: impl FnMut(Score),
) -> Result<Score, BoxError> {
    let (rows, classes) = (labels.len(), outputs.len() / labels.len());
    let (mut loss, mut correct) = (0.0, 0);
    for (logits, &label) in outputs.chunks_exact_mut(classes).zip(labels) {
        let class = usize::try_from(label).ok().filter(|&class| class < classes);
        let class =
            class.ok_or_else(|| format!("label {label} is not one of the classes 0 to {}", classes - 1))?;
        let logit = logits[class];
        let (best, normaliser) = softmax(logits);
        loss += normaliser - f64::from(logit);
        correct += usize::from(best == class);
        each(Score::new(normaliser - f64::from(logit)).with_accuracy(f64::from(best == class)));
        logits[class] -= 1.0;
        for error in logits {
            *error = if error.abs() < FAINT { 0.0 } else { *error / rows as f32 };
        }
    }
    Ok(Score::new(loss / rows as f64).with_accuracy(correct as f64 / rows as f64))
}

/// The mean is over samples and outputs alike, as in PyTorch's `mse_loss`.
pub(super) fn squared_error(
    outputs: &mut [f32],
    targets: &[f32],
    width: usize,
    mut each: impl FnMut(Score),
) -> Score {
    let (mut loss, scale) = (0.0, 2.0 / targets.len() as f32);
    for (outputs, targets) in outputs.chunks_exact_mut(width).zip(targets.chunks_exact(width)) {
        let mut own = 0.0;
        for (output, target) in outputs.iter_mut().zip(targets) {
            own += f64::from((*output - target).powi(2));
            *output = (*output - target) * scale;
        }
        each(Score::new(own / width as f64));
        loss += own;
    }
    Score::new(loss / targets.len() as f64)
}
