//! `ringfeed predict`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::prepare::{network, warn_of_scale};
use super::{print, written_to_stdout};
use crate::data::files::{self, Encoding, Examples, Purpose, Table, Target};
use crate::data::{Dataset, Loader, OnError};
use crate::error::{Attempt, Error, Result};
use crate::model::{Mlp, Model, softmax};
use crate::process::cores;
use crate::run::config::PolicyName;
use crate::run::settings::command_of;
use crate::run::{CONFIG_FILE, Checkpoint, MODEL_FILE, TensorFile, write_atomically};
use crate::tensor::Batch;
use crate::train::Saved;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A run's folder, or its model.safetensors
    run: PathBuf,
    /// Data like the training data, with or without labels; of several splits, the test one is used
    data: PathBuf,
    /// Labels to score the predictions against, if DATA does not hold them
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// Write to this file instead of standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// What an image that cannot be read does: end the command, or get an empty prediction [default: fail]
    #[arg(long, value_name = "POLICY", ignore_case = true)]
    on_error: Option<PolicyName>,
    /// Print a summary as one JSON object; needs --out
    #[arg(long, requires = "out")]
    json: bool,
}

struct Predictor {
    encoding: Arc<Encoding>,
    model: Mlp,
    parameters: Vec<f32>,
    /// Correct classes, or squared errors in the targets' own units.
    score: f64,
    /// The rows that got a prediction.
    rows: usize,
}

pub(super) fn run(arguments: &Arguments) -> Result<()> {
    let mut predictor = Predictor::load(&arguments.run)?;
    let examples = read_examples(arguments, &predictor.encoding)?;
    let has_labels = examples.layout().fields().len() > 1;
    let workers = if examples.table().has_images() { cores() } else { 0 };
    let policy =
        if arguments.on_error == Some(PolicyName::Skip) { OnError::Skip(usize::MAX) } else { OnError::Fail };
    let mut loader =
        Loader::builder().batch_size(256).workers(workers).on_error(policy).open(examples.clone())?;
    let mut failure = None;
    let batches = loader.epoch().map(|batch| batch.inspect_err(|error| failure = Some(error.clone())));
    let outcome =
        deliver(arguments.out.as_ref(), |file| predictor.write_all(batches, examples.table(), file));
    // A bad sample is no failure to write.
    if !failure.map_or(outcome, Err)? {
        return Ok(());
    }
    let rows = predictor.rows;
    let mean = predictor.score / rows as f64;
    let (name, score) = match predictor.encoding.target {
        Target::Classes(_) => ("accuracy", mean),
        Target::Targets(_) => ("rmse", (mean / predictor.encoding.outputs() as f64).sqrt()),
    };
    if arguments.json {
        return print(json!({"rows": rows, name: has_labels.then_some(score)}));
    }
    say!("{rows} predictions{}", if has_labels { format!(", {name} {score:.4}") } else { String::new() });
    Ok(())
}

/// Returns false if the reader of standard output has had enough.
fn deliver(out: Option<&PathBuf>, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<bool> {
    match out {
        // Renaming a file over /dev/null or a pipe would replace it.
        Some(path) if path.symlink_metadata().is_ok_and(|found| !found.is_file()) => {
            std::fs::File::create(path).and_then(|mut file| write(&mut file)).writing(path)?;
        }
        Some(path) => write_atomically(path, write)?,
        None => {
            let outcome = write(&mut io::stdout().lock());
            let is_whole = outcome.is_ok();
            return written_to_stdout(outcome).map(|()| is_whole);
        }
    }
    Ok(true)
}

fn read_examples(arguments: &Arguments, encoding: &Arc<Encoding>) -> Result<Examples> {
    let Arguments { data, labels, out, .. } = arguments;
    let is_output = |input: &PathBuf| {
        out.as_ref().is_some_and(|out| {
            out.canonicalize().is_ok_and(|out| input.canonicalize().is_ok_and(|input| input == out))
        })
    };
    if let Some(input) = [data, &arguments.run].into_iter().chain(labels).find(|input| is_output(input)) {
        return Err(Error::in_file(input, "--out would overwrite this input"));
    }
    let table = files::open(Some(data), labels.as_deref(), &encoding.hints(), Purpose::Predicting)?.main;
    table.check_values()?;
    warn_of_scale(encoding, &table);
    let mut table = Arc::new(table);
    table.check_labels().and_then(|()| Examples::new(&table, encoding)).or_else(|problem| {
        // Labels that merely came with the data must not stand in the way of predicting.
        if labels.is_some() || !Arc::get_mut(&mut table).is_some_and(Table::drop_labels) {
            return Err(problem);
        }
        Examples::new(&table, encoding)
            .inspect(|_| say!("warning: {problem}, so the predictions are not scored"))
    })
}

impl Predictor {
    fn load(run: &Path) -> Result<Self> {
        if command_of(&run.join(CONFIG_FILE)) != "train" {
            return Err(Error::in_file(run, "this is a run of `ringfeed rl`, whose model is a policy"));
        }
        let path = if run.is_dir() { run.join(MODEL_FILE) } else { run.to_owned() };
        if run.is_dir() && !path.exists() {
            let checkpoint = Checkpoint::<Saved>::read_latest(run, &mut |text| say!("warning: {text}"))?;
            let Checkpoint { state, mut values } =
                checkpoint.ok_or_else(|| Error::in_file(run, "there is no run here"))?;
            say!("warning: the run has not finished, so its last checkpoint is used");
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
        let parameters = Some(parameters(&model)?)
            .filter(|found| found.len() == model.parameter_count())
            .ok_or_else(foreign)?;
        Ok(Self { encoding: Arc::new(encoding), model, parameters, score: 0.0, rows: 0 })
    }

    fn write_all(
        &mut self,
        batches: impl Iterator<Item = Result<Batch>>,
        table: &Table,
        file: &mut dyn Write,
    ) -> io::Result<()> {
        let width = self.encoding.outputs();
        let mut header = match self.encoding.target {
            Target::Classes(_) => vec!["prediction".to_owned(), "probability".to_owned()],
            Target::Targets(_) if width == 1 => vec!["prediction".to_owned()],
            Target::Targets(_) => (0..width).map(|output| format!("prediction_{output}")).collect(),
        };
        let blank = vec![String::new(); header.len()];
        header.extend(table.has_images().then(|| "file".to_owned()));
        let mut csv = csv::Writer::from_writer(file);
        // The csv crate's own conversion would hide a broken pipe's kind.
        let mut write = |record: &[String]| {
            csv.write_record(record).map_err(|cause| match cause.into_kind() {
                csv::ErrorKind::Io(cause) => cause,
                other => io::Error::other(format!("{other:?}")),
            })
        };
        write(&header)?;
        let mut rows = 0..;
        for batch in batches {
            let records =
                batch.and_then(|batch| self.predict(&batch, rows.start)).map_err(io::Error::other)?;
            for (record, row) in records.into_iter().zip(&mut rows) {
                let mut record = record.unwrap_or_else(|| blank.clone());
                record.extend(table.has_images().then(|| as_text(&table.describe(row as usize))));
                write(&record)?;
            }
        }
        csv.flush()
    }

    /// `first` is the row that the batch starts at. One that was skipped gets no record.
    fn predict(&mut self, batch: &Batch, first: u64) -> Result<Vec<Option<Vec<String>>>> {
        let width = self.encoding.outputs();
        let rows = self.model.predict(&self.parameters, batch)?.chunks_exact_mut(width).enumerate();
        let is_own = |row: usize| batch.indices()[row] == first + row as u64;
        self.rows += (0..batch.len()).filter(|&row| is_own(row)).count();
        let mut record = |row: usize, outputs: &mut [f32]| match &self.encoding.target {
            Target::Classes(classes) => {
                let (best, _) = softmax(outputs);
                self.score +=
                    f64::from(batch.slice::<i64>("y").is_ok_and(|labels| labels[row] == best as i64));
                vec![as_text(&classes[best]), format!("{:.6}", outputs[best])]
            }
            Target::Targets(standard) => {
                let targets = batch.slice::<f32>("y").map_or(&[][..], |targets| &targets[row * width..]);
                let errors = outputs.iter().zip(targets).zip(&standard.std);
                self.score += errors
                    .map(|((output, target), std)| (f64::from(output - target) * std).powi(2))
                    .sum::<f64>();
                let scales = standard.std.iter().zip(&standard.mean);
                outputs
                    .iter()
                    .zip(scales)
                    .map(|(&output, (std, mean))| (f64::from(output) * std + mean).to_string())
                    .collect()
            }
        };
        Ok(rows.map(|(row, outputs)| is_own(row).then(|| record(row, outputs))).collect())
    }
}

/// Keeps a spreadsheet from running a class name as a formula.
fn as_text(name: &str) -> String {
    let is_formula =
        name.len() > 1 && name.starts_with(['=', '+', '-', '@', '\t', '\r']) && name.parse::<f64>().is_err();
    if is_formula { format!("'{name}") } else { name.to_owned() }
}
