//! `ringfeed predict`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::json;

use super::prepare::warn_of_scale;
use super::{print, written_to_stdout};
use crate::error::{Error, Result};
use crate::loader::{Dataset, Loader, OnError};
use crate::model::softmax;
use crate::process::cores;
use crate::run::write_output;
use crate::serve::Predictor;
use crate::tables::{self, Encoding, Examples, Purpose, Table, Target, TokenType, as_text};
use crate::tensor::Batch;
use crate::train::config::PolicyName;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A run's folder, or its model.safetensors
    run: PathBuf,
    /// Data like the training data, with or without labels; of several splits, the test one is used
    data: PathBuf,
    /// Labels to score the predictions against, if DATA does not hold them
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// The tokens' type, in a file that does not state it [default: the one that training was given]
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    token_type: Option<TokenType>,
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

struct PredictionWriter {
    predictor: Predictor,
    encoding: Arc<Encoding>,
    /// Correct classes, or squared errors in the targets' own units.
    score: f64,
    /// The rows that got a prediction.
    rows: usize,
}

pub(super) fn run(arguments: &Arguments) -> Result<()> {
    let predictor = Predictor::load(&arguments.run)?;
    let mut writer =
        PredictionWriter { encoding: Arc::clone(&predictor.encoding), predictor, score: 0.0, rows: 0 };
    let examples = read_examples(arguments, &writer.encoding)?;
    let has_labels = examples.layout().fields().len() > 1;
    let workers = if examples.table().has_images() { cores() } else { 0 };
    let policy =
        if arguments.on_error == Some(PolicyName::Skip) { OnError::Skip(usize::MAX) } else { OnError::Fail };
    let mut loader =
        Loader::builder().batch_size(256).workers(workers).on_error(policy).open(examples.clone())?;
    let mut failure = None;
    let batches = loader.epoch().map(|batch| batch.inspect_err(|error| failure = Some(error.clone())));
    let outcome = deliver(arguments.out.as_ref(), |file| writer.write_all(batches, examples.table(), file));
    // A bad sample is no failure to write.
    if let Some(error) = failure {
        return Err(error);
    }
    if !outcome? {
        return Ok(());
    }
    let rows = writer.rows;
    let mean = writer.score / rows as f64;
    let (name, score) = match writer.encoding.target {
        Target::Classes(_) => ("accuracy", mean),
        Target::Targets(_) => ("rmse", (mean / writer.encoding.outputs() as f64).sqrt()),
    };
    if arguments.json {
        return print(json!({"rows": rows, name: has_labels.then_some(score)}));
    }
    say!("{rows} predictions{}", if has_labels { format!(", {name} {score:.4}") } else { String::new() });
    Ok(())
}

/// Has `write` fill the file or standard output. Returns false if the reader of standard output has had enough.
fn deliver(out: Option<&PathBuf>, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<bool> {
    if let Some(path) = out {
        return write_output(path, write).map(|()| true);
    }
    let outcome = write(&mut io::stdout().lock());
    let is_whole = outcome.is_ok();
    written_to_stdout(outcome).map(|()| is_whole)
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
    let mut hints = encoding.hints();
    hints.media.token_type = arguments.token_type.or(hints.media.token_type);
    let table = tables::open(Some(data), labels.as_deref(), &hints, Purpose::Predicting)?.main;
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

impl PredictionWriter {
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
        if table.has_images() {
            header.push("file".to_owned());
        }
        let mut csv = csv::Writer::from_writer(file);
        // The csv crate's own conversion would hide a broken pipe's kind.
        let mut write = |record: &[String]| {
            csv.write_record(record).map_err(|cause| match cause.into_kind() {
                csv::ErrorKind::Io(cause) => cause,
                other => io::Error::other(format!("{other:?}")),
            })
        };
        write(&header)?;
        let mut write_row = |row: usize, mut record: Vec<String>| {
            if table.has_images() {
                record.push(as_text(&table.describe(row)));
            }
            write(&record)
        };
        // The rows that the batches leave out were skipped, and get an empty prediction.
        let mut next = 0;
        for batch in batches {
            let batch = batch.map_err(io::Error::other)?;
            let records = self.predict(&batch).map_err(io::Error::other)?;
            for (record, &row) in records.into_iter().zip(batch.indices()) {
                for skipped in next..row as usize {
                    write_row(skipped, blank.clone())?;
                }
                write_row(row as usize, record)?;
                next = row as usize + 1;
            }
        }
        for skipped in next..table.rows() {
            write_row(skipped, blank.clone())?;
        }
        csv.flush()
    }

    /// A record for each row of the batch.
    fn predict(&mut self, batch: &Batch) -> Result<Vec<Vec<String>>> {
        let width = self.encoding.outputs();
        let rows = self.predictor.outputs(batch)?.chunks_exact_mut(width).enumerate();
        self.rows += batch.len();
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
                standard.undo(outputs).map(|value| value.to_string()).collect()
            }
        };
        Ok(rows.map(|(row, outputs)| record(row, outputs)).collect())
    }
}
