//! The digits, and a network in three pieces: a bottom for each half of the pixels, and a top.

use std::io::Read;

use rand::{RngExt, SeedableRng};
use ringfeed::BoxError;
use ringfeed::ndarray::{Array1, Array2, Axis, concatenate, s};
use serde::{Deserialize, Serialize};

pub const HIDDEN: usize = 32;
const TRAINING_ROWS: usize = 1400;
const BATCH: usize = 32;
const RATE: f32 = 0.2;

/// The left and the right half of each image, and the labels. A real party has only its own.
pub fn digits() -> Result<([Array2<f32>; 2], Array1<f32>), BoxError> {
    let mut text = String::new();
    flate2::read::GzDecoder::new(&include_bytes!("../../src/tables/digits/digits.csv.gz")[..])
        .read_to_string(&mut text)?;
    let values = text
        .split([',', '\n'])
        .filter(|cell| !cell.is_empty())
        .map(str::parse)
        .collect::<Result<Vec<f32>, _>>()?;
    let table = Array2::from_shape_vec((values.len() / 65, 65), values)?;
    let half =
        |side| table.select(Axis(1), &Vec::from_iter((0..64).filter(|pixel| pixel % 8 / 4 == side))) / 16.0;
    Ok(([half(0), half(1)], table.column(64).to_owned()))
}

/// Both parties can work out each iteration's rows.
pub fn batch(iteration: u64) -> Vec<usize> {
    let mut random = rand_pcg::Pcg64::seed_from_u64(iteration);
    (0..BATCH).map(|_| random.random_range(0..TRAINING_ROWS)).collect()
}

pub fn test_rows() -> Vec<usize> {
    (TRAINING_ROWS..1797).collect()
}

/// A dense layer. The last row of its weights holds the biases.
#[derive(Serialize, Deserialize, PartialEq)]
pub struct Layer {
    outputs: usize,
    weights: Vec<f32>,
}

impl Layer {
    pub fn new(inputs: usize, outputs: usize, seed: u64) -> Self {
        let (mut random, bound) = (rand_pcg::Pcg64::seed_from_u64(seed), (inputs as f32).powf(-0.5));
        Self {
            outputs,
            weights: (0..(inputs + 1) * outputs).map(|_| random.random_range(-bound..bound)).collect(),
        }
    }

    fn matrix(&self) -> Array2<f32> {
        Array2::from_shape_fn((self.weights.len() / self.outputs, self.outputs), |(row, column)| {
            self.weights[row * self.outputs + column]
        })
    }

    pub fn forward(&self, inputs: &Array2<f32>) -> Array2<f32> {
        with_ones(inputs).dot(&self.matrix())
    }

    /// Takes one step of SGD, and returns the gradient at the inputs.
    pub fn backward(&mut self, inputs: &Array2<f32>, gradient: &Array2<f32>) -> Array2<f32> {
        let (before, slopes) = (self.matrix(), with_ones(inputs).t().dot(gradient));
        self.weights.iter_mut().zip(&slopes).for_each(|(weight, slope)| *weight -= RATE * slope);
        gradient.dot(&before.slice(s![..-1, ..]).t())
    }
}

fn with_ones(inputs: &Array2<f32>) -> Array2<f32> {
    concatenate![Axis(1), *inputs, Array2::ones((inputs.nrows(), 1))]
}

fn hidden(left: &Array2<f32>, right: &Array2<f32>) -> Array2<f32> {
    concatenate![Axis(1), *left, *right].mapv(|value| value.max(0.0))
}

/// Trains the top on the two bottoms' outputs, and returns the gradients at those.
pub fn train_top(
    top: &mut Layer,
    [left, right]: [&Array2<f32>; 2],
    labels: &Array1<f32>,
) -> [Array2<f32>; 2] {
    let hidden = hidden(left, right);
    let mut errors = top.forward(&hidden).mapv(f32::exp);
    for (mut row, &label) in errors.rows_mut().into_iter().zip(labels) {
        row /= row.sum();
        row[label as usize] -= 1.0;
    }
    let gradient =
        top.backward(&hidden, &(errors / BATCH as f32)) * hidden.mapv(|value| f32::from(value > 0.0));
    [gradient.slice(s![.., ..HIDDEN]).to_owned(), gradient.slice(s![.., HIDDEN..]).to_owned()]
}

pub fn accuracy(top: &Layer, [left, right]: [&Array2<f32>; 2], labels: &Array1<f32>) -> f32 {
    let logits = top.forward(&hidden(left, right));
    let right = logits
        .rows()
        .into_iter()
        .zip(labels)
        .filter(|(row, label)| row.iter().all(|&logit| logit <= row[**label as usize]));
    right.count() as f32 / labels.len() as f32
}
