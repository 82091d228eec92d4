//! The passes through dense layers with ReLU between them.

use std::ops::Range;

use super::parallel::both;
use super::product::{Finish, Matrix, correlate, multiply};
use super::squares;

#[derive(Clone, Copy)]
pub(super) struct LayerShape {
    pub inputs: usize,
    pub outputs: usize,
    /// Where the layer's parameters start: the weights as `[inputs, outputs]`, then the biases.
    pub start: usize,
}

#[derive(Clone)]
pub(super) struct Layer {
    pub shape: LayerShape,
    /// The batch's outputs. The last layer's become the loss's gradient.
    pub values: Vec<f32>,
    /// The gradient at the outputs, before the ReLU.
    pub errors: Vec<f32>,
}

impl LayerShape {
    pub fn weights(&self) -> Range<usize> {
        self.start..self.start + self.inputs * self.outputs
    }

    pub fn biases(&self) -> Range<usize> {
        self.weights().end..self.weights().end + self.outputs
    }
}

pub(super) fn forward<'a>(layers: &'a mut [Layer], parameters: &[f32], inputs: &[f32]) -> &'a mut [f32] {
    let last = layers.len() - 1;
    for index in 0..=last {
        let (before, rest) = layers.split_at_mut(index);
        let Layer { shape: layer, values, .. } = &mut rest[0];
        let inputs = Matrix::new(before.last().map_or(inputs, |previous| &previous.values), layer.inputs);
        let (weights, biases) =
            (Matrix::new(&parameters[layer.weights()], layer.outputs), &parameters[layer.biases()]);
        let finish = if index == last { Finish::Bias(biases) } else { Finish::BiasRelu(biases) };
        multiply(inputs, weights, finish, values);
    }
    &mut layers[last].values
}

/// Writes the gradient of `layer`, given the `errors` at its outputs, and of all those `before` it.
pub(super) fn backward(
    layer: LayerShape,
    errors: &[f32],
    before: &mut [Layer],
    inputs: &[f32],
    parameters: &[f32],
    gradient: &mut [f32],
) {
    let (earlier, own) = gradient[..layer.biases().end].split_at_mut(layer.start);
    let (weights, biases) = own.split_at_mut(layer.weights().len());
    let matrix = Matrix::new(errors, layer.outputs);
    let mut own_gradient = |inputs| {
        correlate(Matrix::new(inputs, layer.inputs), matrix, weights);
        biases.fill(0.0);
        for row in errors.chunks_exact(layer.outputs) {
            biases.iter_mut().zip(row).for_each(|(sum, error)| *sum += error);
        }
    };
    let Some((Layer { shape, values, errors: upstream }, before)) = before.split_last_mut() else {
        return own_gradient(inputs);
    };
    let pass_back = || {
        let weights = Matrix::new(&parameters[layer.weights()], layer.outputs).transposed();
        multiply(matrix, weights, Finish::Gate(values), upstream);
        backward(*shape, upstream, before, inputs, parameters, earlier);
    };
    // The two are independent, so either fills the gaps in which a thread would wait for another.
    both(pass_back, || own_gradient(values));
}

/// Finds each layer's errors, as `backward` does, and no gradient.
pub(super) fn spread_errors(layers: &mut [Layer], parameters: &[f32]) {
    let last = layers.len() - 1;
    for index in (1..=last).rev() {
        let [before, layer] = &mut layers[index - 1..=index] else { unreachable!("the range has two") };
        let errors =
            Matrix::new(if index == last { &layer.values } else { &layer.errors }, layer.shape.outputs);
        let weights = Matrix::new(&parameters[layer.shape.weights()], layer.shape.outputs).transposed();
        multiply(errors, weights, Finish::Gate(&before.values), &mut before.errors);
    }
}

/// The norm of what one row adds to the gradient, once the errors are known. To a layer with input x and
/// error δ it adds x·δᵀ and δ, whose squares sum to (‖x‖² + 1)·‖δ‖².
pub(super) fn row_norm(layers: &[Layer], inputs: &[f32], row: usize) -> f64 {
    let of_row = |values: &[f32], width: usize| squares(&values[row * width..][..width]);
    let terms = layers.iter().enumerate().map(|(index, Layer { shape, values, errors })| {
        let inputs = index.checked_sub(1).map_or(inputs, |before| &layers[before].values);
        let errors = if index + 1 == layers.len() { values } else { errors };
        (of_row(inputs, shape.inputs) + 1.0) * of_row(errors, shape.outputs)
    });
    terms.sum::<f64>().sqrt()
}
