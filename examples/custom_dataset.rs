//! A data set of your own, and a loader that is stopped mid-epoch and resumed with more workers.

use ringfeed::{BoxError, Dataset, Layout, Loader, Sample};

/// Sine waves of ten frequencies, each with a random phase.
struct Waves;

impl Dataset for Waves {
    fn len(&self) -> usize {
        1000
    }

    fn layout(&self) -> Layout {
        Layout::new().field::<f32>("wave", &[128]).field::<i64>("frequency", &[])
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let frequency = 1 + index % 10;
        // The seed is the same after a crash or a resume, and different in the next epoch.
        let phase = (sample.seed() % 628) as f32 / 100.0;
        for (time, value) in sample.slice_mut::<f32>("wave")?.iter_mut().enumerate() {
            *value = (phase + (frequency * time) as f32 / 20.0).sin();
        }
        Ok(sample.set("frequency", &[frequency as i64])?)
    }
}

fn main() -> Result<(), BoxError> {
    let options = Loader::builder().batch_size(200).shuffle(true).seed(7);

    let mut loader = options.clone().workers(1).open(Waves)?;
    for batch in loader.epoch().take(2) {
        let batch = batch?;
        println!("batch {}: waves {:?}", batch.number(), batch.view::<f32>("wave")?.shape());
    }
    let state = serde_json::to_string(&loader.state())?;
    drop(loader);

    let mut loader = options.workers(3).resume(serde_json::from_str(&state)?).open(Waves)?;
    for batch in loader.epoch() {
        let batch = batch?;
        println!(
            "batch {}, after resuming: frequencies {:?}",
            batch.number(),
            &batch.slice::<i64>("frequency")?[..4]
        );
    }
    Ok(())
}
