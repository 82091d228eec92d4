//! A trained run's network.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, Result, warn};
use crate::model::{Mlp, Model, softmax};
use crate::run::settings::command_of;
use crate::run::{CONFIG_FILE, Checkpoint, MODEL_FILE, TensorFile};
use crate::tables::{Encoding, Target};
use crate::tensor::Batch;
use crate::train::Saved;

/// The network for this data. Its metadata carries the encoding.
pub fn network(encoding: &Encoding, hidden: &[usize]) -> Result<Mlp> {
    let mut model = match encoding.target {
        Target::Classes(_) => Mlp::classifier(encoding.inputs, hidden, encoding.outputs())?,
        Target::Targets(_) => Mlp::regressor(encoding.inputs, hidden, encoding.outputs())?,
    };
    model.annotations =
        serde_json::to_value(encoding).and_then(serde_json::from_value).map_err(Error::invalid)?;
    Ok(model)
}

pub struct Predictor {
    pub encoding: Arc<Encoding>,
    model: Mlp,
    parameters: Vec<f32>,
}

impl Predictor {
    /// Reads a run's folder, or its `model.safetensors`.
    pub fn load(run: &Path) -> Result<Self> {
        if command_of(&run.join(CONFIG_FILE)) != "train" {
            return Err(Error::in_file(run, "this is a run of `ringfeed rl`, whose model is a policy"));
        }
        let path = if run.is_dir() { run.join(MODEL_FILE) } else { run.to_owned() };
        if run.is_dir() && !path.exists() {
            let checkpoint = Checkpoint::<Saved>::read_latest(run, &mut |text| warn(&text))?;
            let Checkpoint { state, mut values } =
                checkpoint.ok_or_else(|| Error::in_file(run, "there is no run here"))?;
            warn("the run has not finished, so its last checkpoint is used");
            values.truncate(state.identity.parameters);
            return Self::new(run, &state.identity.model, |_| Ok(values));
        }
        let file = TensorFile::read(&path)?;
        Self::new(&path, &file.header::<Value>()?["model"], |model| {
            model.import(|name, shape| file.tensor(name, shape))
        })
    }

    fn new(path: &Path, metadata: &Value, parameters: impl FnOnce(&Mlp) -> Result<Vec<f32>>) -> Result<Self> {
        let foreign = || Error::in_file(path, "this is not a model that `ringfeed train` wrote");
        let encoding =
            Encoding::deserialize(metadata).ok().filter(Encoding::is_consistent).ok_or_else(foreign)?;
        let widths = Vec::<usize>::deserialize(&metadata["widths"]).unwrap_or_default();
        let [_, hidden @ .., _] = widths.as_slice() else { return Err(foreign()) };
        let model = network(&encoding, hidden)?;
        let parameters = parameters(&model)?;
        if parameters.len() != model.parameter_count() {
            return Err(foreign());
        }
        Ok(Self { encoding: Arc::new(encoding), model, parameters })
    }

    /// The last layer's values, one row after another.
    pub fn outputs(&mut self, batch: &Batch) -> Result<&mut [f32]> {
        self.model.predict(&self.parameters, batch)
    }

    /// The answer for each row of scaled inputs: its class's number and probability, or its targets in their own units.
    pub fn answers(&mut self, inputs: &[f32]) -> Result<Vec<f64>> {
        let mut answers = Vec::new();
        for outputs in self.model.pass(&self.parameters, inputs)?.chunks_exact_mut(self.encoding.outputs()) {
            match &self.encoding.target {
                Target::Classes(_) => {
                    let (best, _) = softmax(outputs);
                    answers.extend([best as f64, outputs[best].into()]);
                }
                Target::Targets(standard) => answers.extend(standard.undo(outputs)),
            }
        }
        Ok(answers)
    }
}
