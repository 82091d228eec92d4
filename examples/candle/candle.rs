//! Trains a candle model on sentences of different lengths, of which few are in one class:
//! `cargo run --release -p ringfeed-candle --example candle`.
//!
//! It shows a padded field, a train and a test `Subset`, a `WeightedSampler` that balances the classes, and one
//! function that turns any field into a candle tensor.

use candle_core::{D, DType, Device, Tensor};
use candle_nn::{AdamW, Embedding, Linear, Module, Optimizer, VarBuilder, VarMap, embedding, linear, loss};
use ringfeed::{Batch, BoxError, Dataset, Layout, Loader, Sample, Subset, WeightedSampler};

const WORDS: usize = 100;
const MAX_LENGTH: usize = 40;
const WIDTH: usize = 16;
const TRAIN: std::ops::Range<usize> = 0..8000;
const TEST: std::ops::Range<usize> = 8000..10_000;

/// Made-up reviews. One in twenty is a complaint, and has more of the last ten words than the others.
struct Reviews;

fn is_complaint(index: usize) -> bool {
    index.is_multiple_of(20)
}

impl Dataset for Reviews {
    fn len(&self) -> usize {
        TEST.end
    }

    fn layout(&self) -> Layout {
        // Word 0 is kept for padding.
        Layout::new().padded_field::<u32>("words", &[MAX_LENGTH], 0).field::<u32>("label", &[])
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let mut state = index as u64;
        let mut below = |limit: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) as usize % limit
        };
        let mut words = Vec::new();
        for _ in 0..8 + below(MAX_LENGTH - 7) {
            let is_angry = is_complaint(index) && below(2) == 0;
            words.push(if is_angry { WORDS - 1 - below(10) } else { 1 + below(WORDS - 1) } as u32);
        }
        sample.set("words", &words)?;
        Ok(sample.set("label", &[u32::from(is_complaint(index))])?)
    }
}

/// Copies a field to a tensor, since candle owns its storage.
fn tensor(batch: &Batch, name: &str) -> Result<Tensor, BoxError> {
    let field = batch.field(name)?;
    let dtype = match field.dtype() {
        ringfeed::DType::U8 | ringfeed::DType::Bool => DType::U8,
        ringfeed::DType::U32 => DType::U32,
        ringfeed::DType::I64 => DType::I64,
        ringfeed::DType::F32 => DType::F32,
        other => return Err(format!("this example has no use for {other}").into()),
    };
    Ok(Tensor::from_raw_buffer(field.bytes(), dtype, &field.shape(), &Device::Cpu)?)
}

/// Classifies the mean of a sentence's word vectors.
struct Classifier {
    vectors: Embedding,
    output: Linear,
}

impl Classifier {
    fn logits(&self, batch: &Batch) -> Result<Tensor, BoxError> {
        // The shape is [batch, longest sentence of this batch].
        let words = tensor(batch, "words")?;
        let mask = words.ne(0u32)?.to_dtype(DType::F32)?.unsqueeze(2)?;
        let sums = self.vectors.forward(&words)?.broadcast_mul(&mask)?.sum(1)?;
        let lengths = batch.lengths("words")?.iter().map(|&length| length as f32);
        let means = sums.broadcast_div(&Tensor::from_iter(lengths, &Device::Cpu)?.unsqueeze(1)?)?;
        Ok(self.output.forward(&means)?)
    }
}

fn main() -> Result<(), BoxError> {
    let variables = VarMap::new();
    let layers = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let model = Classifier {
        vectors: embedding(WORDS, WIDTH, layers.pp("vectors"))?,
        output: linear(WIDTH, 2, layers.pp("output"))?,
    };
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.02)?;

    // candle starts threads, and `open_with` works whether or not it already has.
    let reviews = |indices| Ok(Subset::new(Reviews, indices)?);
    let weights = TRAIN.map(|index| if is_complaint(index) { 19.0 } else { 1.0 });
    let balanced = WeightedSampler::new(weights, TRAIN.len())?;
    let mut train = Loader::builder().batch_size(128).sampler(balanced).open_with(reviews, TRAIN)?;
    let mut test = Loader::builder().batch_size(500).open_with(reviews, TEST)?;

    for epoch in 1..=5 {
        for batch in train.epoch() {
            let batch = batch?;
            optimizer
                .backward_step(&loss::cross_entropy(&model.logits(&batch)?, &tensor(&batch, "label")?)?)?;
        }
        let (mut right, mut all) = ([0; 2], [0; 2]);
        for batch in test.epoch() {
            let batch = batch?;
            let guesses = model.logits(&batch)?.argmax(D::Minus1)?.to_vec1::<u32>()?;
            for (&guess, &label) in guesses.iter().zip(batch.slice::<u32>("label")?) {
                right[label as usize] += usize::from(guess == label);
                all[label as usize] += 1;
            }
        }
        println!(
            "epoch {epoch}: right about {} of {} complaints, and {} of {} other reviews",
            right[1], all[1], right[0], all[0]
        );
    }
    Ok(())
}
