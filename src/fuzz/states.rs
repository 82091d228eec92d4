//! What users store: loaders' states, models, pipelines and metrics.

use std::path::Path;

use super::saved;
use crate::error::{BoxError, Error, Result};
use crate::loader::{Dataset, Loader, LoaderState, OnError};
use crate::tensor::{Layout, Sample};

struct Numbers;

impl Dataset for Numbers {
    fn len(&self) -> usize {
        20
    }

    fn layout(&self) -> Layout {
        Layout::new().field::<i64>("number", &[])
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        sample.set("number", &[index as i64])?;
        Ok(())
    }
}

/// A state in JSON or in a format that names no fields. One that is accepted gives no sample twice in its epoch.
pub fn loader(bytes: &[u8], _: &Path) -> Result<()> {
    let state: LoaderState = match bytes {
        [b'{', ..] => serde_json::from_slice(bytes).map_err(Error::invalid)?,
        _ => postcard::from_bytes(bytes).map_err(Error::invalid)?,
    };
    let builder = Loader::builder().batch_size(state.batch_size()).shuffle(true).seed(state.seed());
    let mut loader = builder.workers(0).on_error(OnError::Fail).resume(state).open(Numbers)?;
    for _ in 0..2 {
        let mut seen = std::collections::HashSet::new();
        for batch in loader.epoch() {
            assert!(batch?.indices().iter().all(|&index| index < 20 && seen.insert(index)));
        }
    }
    let state = loader.state();
    assert_eq!(serde_json::from_str::<LoaderState>(&serde_json::to_string(&state).unwrap()).unwrap(), state);
    Ok(())
}

/// The bytes are tried as a finished run's model, and as the checkpoint of one that has not finished.
pub fn model(bytes: &[u8], folder: &Path) -> Result<()> {
    let (run, load) = (folder.join("run"), crate::serve::Predictor::load);
    std::fs::create_dir_all(run.join("checkpoints")).unwrap();
    saved(&run, "checkpoints/step-000000001.safetensors", bytes);
    load(&saved(folder, "model.safetensors", bytes)).or_else(|_| load(&run)).map(drop)
}

pub fn pipeline(bytes: &[u8], folder: &Path) -> Result<()> {
    crate::pipeline::Pipeline::load(saved(folder, "pipeline.toml", bytes))?.check().map(drop)
}

pub fn metrics(bytes: &[u8], folder: &Path) -> Result<()> {
    saved(folder, "metrics.jsonl", bytes);
    crate::observe::report::page(&[folder.to_owned()]).map(drop)
}
