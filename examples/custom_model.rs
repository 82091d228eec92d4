//! A model of your own, trained with checkpoints. Interrupt it and start it again: it goes on.

use ringfeed::{Batch, BoxError, Dataset, Layout, Model, Optimizer, Sample, Score, Start, Trainer};

/// Points on the line y = 3x - 1.
struct Points;

impl Dataset for Points {
    fn len(&self) -> usize {
        1000
    }

    fn layout(&self) -> Layout {
        Layout::new().field::<f32>("x", &[]).field::<f32>("y", &[])
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let x = index as f32 / 500.0 - 1.0;
        sample.set("x", &[x])?;
        Ok(sample.set("y", &[3.0 * x - 1.0])?)
    }
}

/// Its parameters are a slope and an intercept.
struct Line;

impl Model for Line {
    fn parameter_count(&self) -> usize {
        2
    }

    fn initialize(&self, _seed: u64, parameters: &mut [f32]) {
        parameters.fill(0.0);
    }

    fn gradient(
        &mut self,
        parameters: &[f32],
        batch: &Batch,
        gradient: &mut [f32],
    ) -> Result<Score, BoxError> {
        let x = batch.view::<f32>("x")?;
        let errors = &x * parameters[0] + parameters[1] - batch.view::<f32>("y")?;
        let count = batch.len() as f32;
        gradient.copy_from_slice(&[2.0 * (&errors * &x).sum() / count, 2.0 * errors.sum() / count]);
        Ok(Score::new((errors.pow2().sum() / count).into()))
    }

    fn evaluate(&mut self, parameters: &[f32], batch: &Batch) -> Result<Score, BoxError> {
        self.gradient(parameters, batch, &mut [0.0; 2])
    }
}

fn main() -> Result<(), BoxError> {
    let folder = std::env::args().nth(1).unwrap_or("runs/line".to_owned());
    let trainer = Trainer::new(Line, Points).test(Points).optimizer(Optimizer::sgd(0.1)).epochs(5000);
    let summary = trainer.run(&folder, Start::Resume)?;
    println!(
        "{:?} at step {} with {:?}, in {folder}",
        summary.status, summary.progress.steps, summary.progress.test
    );
    Ok(())
}
