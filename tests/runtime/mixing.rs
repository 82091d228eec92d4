//! Data that is shuffled in blocks, and states of format 1, whose epochs began in the local order.

use std::collections::HashMap;
use std::path::Path;

use ringfeed::internals::{Blocks, Mixing};
use ringfeed::{
    Batch, BoxError, Dataset, Layout, Loader, LoaderState, Model, ParameterServer, Sample, Score, Start,
    Strategy, Trainer,
};
use serde_json::{Value, json};

use crate::support::*;

const ROWS: usize = 600;
const BATCH: usize = 20;
const BATCHES: usize = ROWS / BATCH;
const SEED: u64 = 5;

fn blocks() -> Blocks {
    Blocks::even(ROWS, 50, 2)
}

struct Table;

impl Dataset for Table {
    fn len(&self) -> usize {
        ROWS
    }

    fn layout(&self) -> Layout {
        Layout::new().field::<u8>("zero", &[])
    }

    fn read(&self, _: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        Ok(sample.set("zero", &[0u8])?)
    }

    fn blocks(&self) -> Option<Blocks> {
        Some(blocks())
    }
}

fn order(epoch: u64, mixing: Mixing) -> Vec<u64> {
    let order = blocks().order(SEED, epoch, mixing);
    (0..ROWS as u64).map(|position| order.get(position)).collect()
}

fn state_of_format_1(epoch: u64, next: usize) -> Value {
    assert_ne!(order(epoch, Mixing::Local), order(epoch, Mixing::Spread));
    let sampler = json!({"len": ROWS, "batch_size": BATCH, "shuffle": true, "drop_last": false, "seed": SEED, "world_size": 1});
    json!({"version": 1, "sampler": sampler, "epoch": epoch, "next": next, "missing": [], "skipped": []})
}

fn resumed(state: LoaderState, workers: usize) -> Loader {
    Loader::builder()
        .batch_size(BATCH)
        .shuffle(true)
        .seed(SEED)
        .workers(workers)
        .resume(state)
        .open(Table)
        .unwrap()
}

fn take(loader: &mut Loader, batches: usize) -> Vec<u64> {
    loader.epoch().take(batches).flat_map(|batch| batch.unwrap().indices().to_vec()).collect()
}

/// Fails on a batch with a row that belongs to another, and counts the rows.
struct Inspector {
    orders: [Vec<u64>; 2],
    rows: Counter,
}

impl Model for Inspector {
    fn parameter_count(&self) -> usize {
        1
    }

    fn initialize(&self, _: u64, parameters: &mut [f32]) {
        parameters.fill(0.0);
    }

    fn gradient(&mut self, _: &[f32], batch: &Batch, gradient: &mut [f32]) -> Result<Score, BoxError> {
        let due = &self.orders[batch.epoch() as usize][batch.number() as usize * BATCH..][..BATCH];
        if !batch.indices().iter().all(|row| due.contains(row)) {
            return Err(format!("got {:?} in place of {due:?}", batch.indices()).into());
        }
        batch.indices().iter().for_each(|_| _ = self.rows.bump());
        gradient.fill(0.0);
        Ok(Score::new(0.0))
    }

    fn evaluate(&mut self, _: &[f32], _: &Batch) -> Result<Score, BoxError> {
        Ok(Score::new(0.0))
    }
}

/// Makes the run's first checkpoint one that has a loader's state of format 1, after `step` batches.
fn age_checkpoint(folder: &Path, step: usize) {
    let path = folder.join("checkpoints/step-000000000.safetensors");
    let bytes = std::fs::read(&path).unwrap();
    let (_, metadata) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let mut header: Value = serde_json::from_str(&metadata.metadata().as_ref().unwrap()["ringfeed"]).unwrap();
    let mut state: Value = serde_json::from_str(header["state"].as_str().unwrap()).unwrap();
    state["position"]["loader"] = state_of_format_1(0, step);
    state["position"]["step"] = step.into();
    let values = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor("values").unwrap();
    header["state"] = state.to_string().into();
    header["checksum"] =
        crc32c::crc32c_append(crc32c::crc32c(state.to_string().as_bytes()), values.data()).into();
    let metadata = HashMap::from([("ringfeed".to_owned(), header.to_string())]);
    safetensors::serialize_to_file([("values", values)], Some(metadata), &path).unwrap();
    std::fs::remove_file(folder.join("model.safetensors")).unwrap();
}

tests!(
    fn an_old_epoch_stays_local_through_later_saves_and_the_next_is_spread() {
        for workers in [0, 2] {
            let mut loader = resumed(serde_json::from_value(state_of_format_1(3, 7)).unwrap(), workers);
            let mut rest = take(&mut loader, 4);
            loader = resumed(serde_json::from_value(json!(loader.state())).unwrap(), workers);
            rest.extend(take(&mut loader, 4));
            loader = resumed(
                postcard::from_bytes(&postcard::to_stdvec(&loader.state()).unwrap()).unwrap(),
                workers,
            );
            rest.extend(take(&mut loader, BATCHES));
            assert_eq!(rest, order(3, Mixing::Local)[7 * BATCH..]);

            let mut next = take(&mut loader, 4);
            loader = resumed(serde_json::from_value(json!(loader.state())).unwrap(), workers);
            next.extend(take(&mut loader, BATCHES));
            assert_eq!(next, order(4, Mixing::Spread));
        }
    }

    fn an_old_epoch_that_has_not_begun_or_is_begun_again_is_spread() {
        for next in [0, 7] {
            let mut loader = resumed(serde_json::from_value(state_of_format_1(3, next)).unwrap(), 2);
            take(&mut loader, next);
            loader.set_epoch(3).unwrap();
            assert_eq!(take(&mut loader, BATCHES), order(3, Mixing::Spread));
        }
    }

    fn each_strategy_finishes_the_epoch_of_an_old_checkpoint_in_the_local_order() {
        for strategy in [Strategy::single(), Strategy::sync(3), ParameterServer::new(2).into()] {
            let (folder, rows) = (tempfile::tempdir().unwrap(), Counter::new());
            let trainer = |epochs| {
                let model = Inspector { orders: [order(0, Mixing::Local), order(1, Mixing::Spread)], rows };
                Trainer::new(model, Table)
                    .batch_size(BATCH)
                    .seed(SEED)
                    .strategy(strategy.clone())
                    .epochs(epochs)
            };
            trainer(0).run(folder.path(), Start::New).unwrap();
            age_checkpoint(folder.path(), 7);
            let summary = trainer(2).run(folder.path(), Start::Resume).unwrap();
            assert_eq!(summary.progress.steps, 2 * BATCHES as u64);
            // A parameter server may hand a batch out twice.
            assert!(rows.get() as usize >= 2 * ROWS - 7 * BATCH);
        }
    }
);
