//! Feeds a candle model: `cargo run --release -p ringfeed-candle --example candle`.

use candle_core::{D, DType, Device, Tensor};
use candle_nn::{AdamW, Module, Optimizer, VarBuilder, VarMap, linear, loss, seq};
use ringfeed::{BoxError, Dataset, Layout, Loader, Sample};

/// Points on two interleaved spirals, labelled by their spiral.
struct Spirals(usize);

impl Dataset for Spirals {
    fn len(&self) -> usize {
        self.0
    }

    fn layout(&self) -> Layout {
        Layout::new().field::<f32>("point", &[2]).field::<u32>("spiral", &[])
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let (spiral, radius) = (index % 2, 0.2 + 2.0 * index as f32 / self.0 as f32);
        let angle = 3.0 * radius + std::f32::consts::PI * spiral as f32;
        sample.set("point", &[radius * angle.cos(), radius * angle.sin()])?;
        Ok(sample.set("spiral", &[spiral as u32])?)
    }
}

fn main() -> Result<(), BoxError> {
    let variables = VarMap::new();
    let layers = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let model =
        seq().add(linear(2, 64, layers.pp("0"))?).add_fn(Tensor::relu).add(linear(64, 2, layers.pp("1"))?);
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.02)?;

    // candle starts threads, and `open_with` works whether or not it already has.
    let mut loader =
        Loader::builder().batch_size(128).shuffle(true).open_with(|len| Ok(Spirals(len)), 8192)?;
    for epoch in 1..=10 {
        let mut correct = 0;
        for batch in loader.epoch() {
            let batch = batch?;
            // candle owns its storage, so each batch is copied in once.
            let points = Tensor::from_slice(batch.slice::<f32>("point")?, (batch.len(), 2), &Device::Cpu)?;
            let spirals = Tensor::new(batch.slice::<u32>("spiral")?, &Device::Cpu)?;
            let logits = model.forward(&points)?;
            optimizer.backward_step(&loss::cross_entropy(&logits, &spirals)?)?;
            correct += logits
                .argmax(D::Minus1)?
                .eq(&spirals)?
                .to_dtype(DType::U32)?
                .sum_all()?
                .to_scalar::<u32>()?;
        }
        println!("epoch {epoch}: accuracy {:.3}", correct as f32 / 8192.0);
    }
    Ok(())
}
