//! The multi-layer perceptron.

use std::ops::Range;

use ndarray::{Array2, ArrayD, arr1};
use pulp::{Arch, Simd, WithSimd};
use rand::RngExt;
use serde_json::json;

use super::dense::{Layer, LayerShape, backward, forward, row_norm, spread_errors};
use super::loss::{cross_entropy, squared_error};
use super::parallel::{Divisible, threads};
use super::{Example, Model, Score};
use crate::error::{BoxError, Error, Result};
use crate::random::{Purpose, random_stream};
use crate::shm::check_memory;
use crate::tensor::{Batch, DType, Element};

const MAX_WIDTH: usize = 1 << 24;
/// The backward pass recurses through the layers.
const MAX_HIDDEN: usize = 200;

#[derive(Clone, Copy, Debug)]
enum Objective {
    Classification,
    Regression,
}

/// Dense layers with ReLU between them.
///
/// The model reads the field `x`, of any shape: `f32`, or `u8`, which it divides by 255. The field `y` is
/// an `i64` class for a classifier, or `f32` targets for a regressor.
/// It exports `layers.N.weight` as `[out, in]` and `layers.N.bias`.
/// After the first batch of a given size, a step allocates nothing.
#[derive(Clone)]
pub struct Mlp {
    layers: Vec<Layer>,
    objective: Objective,
    /// A batch of `u8` inputs, divided by 255.
    scaled: Vec<f32>,
    /// More entries for `metadata`.
    pub(crate) annotations: serde_json::Map<String, serde_json::Value>,
}

impl Mlp {
    /// A network trained on softmax cross-entropy.
    pub fn classifier(inputs: usize, hidden: &[usize], classes: usize) -> Result<Self> {
        Self::new(&[&[inputs], hidden, &[classes]].concat(), Objective::Classification)
    }

    /// A network trained on mean squared error.
    pub fn regressor(inputs: usize, hidden: &[usize], outputs: usize) -> Result<Self> {
        Self::new(&[&[inputs], hidden, &[outputs]].concat(), Objective::Regression)
    }

    fn new(widths: &[usize], objective: Objective) -> Result<Self> {
        if let Some(width) = widths.iter().find(|width| !(1..=MAX_WIDTH).contains(width)) {
            return Err(Error::invalid(format_args!("a layer needs 1 to {MAX_WIDTH} units, not {width}")));
        }
        if widths.len() > MAX_HIDDEN + 2 {
            return Err(Error::invalid(format_args!(
                "a network can have at most {MAX_HIDDEN} hidden layers"
            )));
        }
        let mut layers: Vec<Layer> = Vec::new();
        for pair in widths.windows(2) {
            let start = layers.last().map_or(0, |layer| layer.shape.biases().end);
            layers.push(Layer {
                shape: LayerShape { inputs: pair[0], outputs: pair[1], start },
                values: Vec::new(),
                errors: Vec::new(),
            });
        }
        Ok(Self { layers, objective, scaled: Vec::new(), annotations: Default::default() })
    }

    /// The outputs for a batch, one row after another: logits, for a classifier. It needs no `y`.
    pub fn predict(&mut self, parameters: &[f32], batch: &Batch) -> Result<&mut [f32]> {
        let (width, count) = (self.layers[0].shape.inputs, self.parameter_count());
        if parameters.len() != count {
            return Err(Error::invalid(format_args!(
                "the model has {count} parameters, not {}",
                parameters.len()
            )));
        }
        self.make_room(batch.len())?;
        let inputs = if has_bytes(batch) {
            let bytes = field(batch, "x", width)?;
            self.scaled.resize(bytes.len(), 0.0);
            Scale(bytes, &mut self.scaled).run_in(threads().min(bytes.len() >> 16));
            &self.scaled
        } else {
            field(batch, "x", width)?
        };
        Ok(forward(&mut self.layers, parameters, inputs))
    }

    /// The outputs for rows of `inputs`. Overwrite them with the loss's gradient before `pass_back`.
    pub(crate) fn pass(&mut self, parameters: &[f32], inputs: &[f32]) -> Result<&mut [f32]> {
        self.make_room(inputs.len() / self.layers[0].shape.inputs)?;
        Ok(forward(&mut self.layers, parameters, inputs))
    }

    /// The outputs of the last `pass`.
    pub(crate) fn outputs(&mut self) -> &mut [f32] {
        &mut self.layers.last_mut().expect("there is at least one layer").values
    }

    /// Overwrites `gradient`, for the arguments of the last `pass`.
    pub(crate) fn pass_back(&mut self, parameters: &[f32], inputs: &[f32], gradient: &mut [f32]) {
        let (last, before) = self.layers.split_last_mut().expect("there is at least one layer");
        backward(last.shape, &last.values, before, inputs, parameters, gradient);
    }

    /// Where the last layer's weights are among the parameters.
    pub(crate) fn last_weights(&self) -> Range<usize> {
        self.shapes().last().expect("there is at least one layer").weights()
    }

    /// Leaves the mean loss's gradient in place of the outputs.
    fn score(
        &mut self,
        parameters: &[f32],
        batch: &Batch,
        each: impl FnMut(Score),
    ) -> Result<Score, BoxError> {
        let objective = self.objective;
        let outputs = self.predict(parameters, batch)?;
        let width = outputs.len() / batch.len();
        match objective {
            Objective::Classification => cross_entropy(outputs, field(batch, "y", 1)?, each),
            Objective::Regression => Ok(squared_error(outputs, field(batch, "y", width)?, width, each)),
        }
    }

    /// Overwrites `gradient`, after `score`.
    fn finish_gradient(&mut self, parameters: &[f32], batch: &Batch, gradient: &mut [f32]) -> Result<()> {
        let inputs = if has_bytes(batch) { &self.scaled } else { batch.slice("x")? };
        let (last, before) = self.layers.split_last_mut().expect("there is at least one layer");
        backward(last.shape, &last.values, before, inputs, parameters, gradient);
        Ok(())
    }

    /// Each row's score and gradient norm. The layers' errors must be those of the batch's mean, with each row's times its `weight`.
    fn examples(
        &self,
        batch: &Batch,
        scores: Vec<Score>,
        weight: impl Fn(usize) -> f32,
    ) -> Result<Vec<Example>, BoxError> {
        let inputs = if has_bytes(batch) { &self.scaled } else { batch.slice("x")? };
        let norm = |row| row_norm(&self.layers, inputs, row) * batch.len() as f64 / f64::from(weight(row));
        Ok(scores.into_iter().enumerate().map(|(row, score)| Example::new(score, norm(row))).collect())
    }

    fn make_room(&mut self, rows: usize) -> Result<()> {
        if rows * self.layers[0].shape.outputs > self.layers[0].values.capacity() {
            let units: usize = self.layers.iter().map(|layer| layer.shape.inputs + layer.shape.outputs).sum();
            check_memory(rows * units * size_of::<f32>(), "the model's activations", "lower the batch size")?;
        }
        for Layer { shape, values, errors } in &mut self.layers {
            values.resize(rows * shape.outputs, 0.0);
            errors.resize(rows * shape.outputs, 0.0);
        }
        Ok(())
    }

    /// The inverse of `export`.
    #[cfg(feature = "cli")]
    pub(crate) fn import(&self, tensor: impl Fn(&str, &[usize]) -> Result<Vec<f32>>) -> Result<Vec<f32>> {
        let mut parameters = Vec::new();
        for (index, LayerShape { inputs, outputs, .. }) in self.shapes().enumerate() {
            let weights = tensor(&format!("layers.{index}.weight"), &[outputs, inputs])?;
            parameters.extend((0..inputs * outputs).map(|at| weights[at % outputs * inputs + at / outputs]));
            parameters.extend(tensor(&format!("layers.{index}.bias"), &[outputs])?);
        }
        Ok(parameters)
    }

    fn shapes(&self) -> impl Iterator<Item = LayerShape> {
        self.layers.iter().map(|layer| layer.shape)
    }

    fn widths(&self) -> Vec<usize> {
        [self.layers[0].shape.inputs]
            .into_iter()
            .chain(self.layers.iter().map(|layer| layer.shape.outputs))
            .collect()
    }
}

/// Field `name` of `batch`, which must have `width` values for each sample.
fn field<'a, T: Element>(batch: &'a Batch, name: &str, width: usize) -> Result<&'a [T]> {
    let values = batch.slice(name)?;
    match values.len() / batch.len() {
        found if found == width => Ok(values),
        found => Err(Error::invalid(format_args!(
            "the model needs {width} values of `{name}` a sample, not {found}"
        ))),
    }
}

fn has_bytes(batch: &Batch) -> bool {
    batch.layout().fields().any(|(name, dtype, _)| (name, dtype) == ("x", DType::U8))
}

/// Divides bytes by 255.
struct Scale<'a>(&'a [u8], &'a mut [f32]);

impl WithSimd for Scale<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        self.1.iter_mut().zip(self.0).for_each(|(value, &byte)| *value = f32::from(byte) / 255.0);
    }
}

impl Divisible for Scale<'_> {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn split_at(self, at: usize) -> (Self, Self) {
        let (bytes, values) = (self.0.split_at(at), self.1.split_at_mut(at));
        (Self(bytes.0, values.0), Self(bytes.1, values.1))
    }

    fn run(self) {
        Arch::new().dispatch(self);
    }
}

impl Model for Mlp {
    fn parameter_count(&self) -> usize {
        self.layers.last().map_or(0, |layer| layer.shape.biases().end)
    }

    /// Glorot's uniform weights, within `±√(6 / (inputs + outputs))`, and zero biases.
    fn initialize(&self, seed: u64, parameters: &mut [f32]) {
        for (index, layer) in self.shapes().enumerate() {
            let mut random = random_stream(Purpose::Weights, seed, 0, index as u64);
            let bound = (6.0 / (layer.inputs + layer.outputs) as f32).sqrt();
            parameters[layer.weights()].fill_with(|| (2.0 * random.random::<f32>() - 1.0) * bound);
            parameters[layer.biases()].fill(0.0);
        }
    }

    fn gradient(
        &mut self,
        parameters: &[f32],
        batch: &Batch,
        gradient: &mut [f32],
    ) -> Result<Score, BoxError> {
        let score = self.evaluate(parameters, batch)?;
        self.finish_gradient(parameters, batch, gradient)?;
        Ok(score)
    }

    fn evaluate(&mut self, parameters: &[f32], batch: &Batch) -> Result<Score, BoxError> {
        self.score(parameters, batch, |_| ())
    }

    fn assess(&mut self, parameters: &[f32], batch: &Batch) -> Result<Vec<Example>, BoxError> {
        let mut scores = Vec::with_capacity(batch.len());
        self.score(parameters, batch, |score| scores.push(score))?;
        spread_errors(&mut self.layers, parameters);
        self.examples(batch, scores, |_| 1.0)
    }

    fn weighted_gradient(
        &mut self,
        parameters: &[f32],
        batch: &Batch,
        weights: &[f32],
        gradient: &mut [f32],
    ) -> Result<Vec<Example>, BoxError> {
        if weights.len() != batch.len() {
            return Err(format!("{} weights were given for {} samples", weights.len(), batch.len()).into());
        }
        let mut scores = Vec::with_capacity(batch.len());
        self.score(parameters, batch, |score| scores.push(score))?;
        let errors = self.outputs();
        let rows = errors.chunks_exact_mut(errors.len() / batch.len()).zip(weights);
        rows.for_each(|(errors, weight)| errors.iter_mut().for_each(|error| *error *= weight));
        self.finish_gradient(parameters, batch, gradient)?;
        self.examples(batch, scores, |row| weights[row])
    }

    fn export(&self, parameters: &[f32]) -> Vec<(String, ArrayD<f32>)> {
        let tensors = self.shapes().enumerate().flat_map(|(index, layer)| {
            let stored = &parameters[layer.weights()];
            let weights = Array2::from_shape_fn((layer.outputs, layer.inputs), |(to, from)| {
                stored[from * layer.outputs + to]
            });
            [
                (format!("layers.{index}.weight"), weights.into_dyn()),
                (format!("layers.{index}.bias"), arr1(&parameters[layer.biases()]).into_dyn()),
            ]
        });
        tensors.collect()
    }

    fn metadata(&self) -> serde_json::Value {
        let objective = match self.objective {
            Objective::Classification => "classification",
            Objective::Regression => "regression",
        };
        let mut metadata = json!({"kind": "mlp", "task": objective, "widths": self.widths()});
        for (key, value) in &self.annotations {
            metadata[key] = value.clone();
        }
        metadata
    }
}

impl std::fmt::Debug for Mlp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Mlp").field("task", &self.objective).field("widths", &self.widths()).finish()
    }
}
