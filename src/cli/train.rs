//! `ringfeed train`.

use std::path::Path;

use serde_json::json;

use super::prepare::{Prepared, describe, prepare};
use super::progress::Display;
use super::run_arguments::RunArguments;
use super::strategy::{record, strategy};
use super::{Extension, print};
use crate::error::{Error, Result};
use crate::loader::Dataset;
use crate::model::{Mlp, Optimizer, Schedule};
use crate::process::{Remedy, cores};
use crate::run::Status;
use crate::run::settings::{Settings, Timing, Widths};
use crate::serve::network;
use crate::train::config::{Config, OptimizerName, ScheduleName};
use crate::train::{Summary, Trainer};

pub(super) fn run(arguments: &RunArguments<Config>, extension: Option<&dyn Extension>) -> Result<u8> {
    let (mut config, _observer) = (arguments.settings()?, arguments.watch.start()?);
    let prepared = prepare(&mut config, arguments.resume)?;
    prepared.announce();
    let mut display = Display::new((*config.epochs.get_or_insert(20)).into());
    let mut trainer = trainer(&mut config, prepared)?.on_event(|event| display.show(event));
    (trainer.sinks, trainer.fork) = arguments.sinks(extension)?;
    let name = config
        .data
        .as_deref()
        .and_then(Path::file_prefix)
        .map_or("digits".into(), |name| name.to_string_lossy());
    let target = arguments.target(config.out.clone(), &name)?;
    let outcome = trainer.run(&target.folder, target.start);
    display.close();
    let summary = outcome.map_err(|error| target.failed(error, display.has_started))?;
    target.ended(summary.status, report(&summary, &target.folder, arguments.json))
}

/// Records in `config` the defaults that it uses, so that a later release resumes with the same.
fn trainer<'a>(config: &mut Config, data: Prepared) -> Result<Trainer<'a, Mlp>> {
    let Prepared { encoding, train, validation, test } = data;
    let model = network(&encoding, &config.hidden.get_or_insert(Widths(vec![256, 128, 100])).0)?;
    // A small data set still gets 16 steps an epoch.
    let batch_size = *config.batch_size.get_or_insert(1 << (train.len() / 16).clamp(8, 256).ilog2());
    let timing = Timing::new(&mut config.checkpoint_every, &mut config.deadline)?;
    let has_images = train.table().has_images();
    let lacks_cache = has_images && config.cache_bytes()? == 0;
    let mut trainer = Trainer::new(model, train)
        .optimizer(optimizer(config)?)
        .schedule(schedule(config))
        .strategy(strategy(config)?)
        .on_error(config.policy())
        .batch_size(batch_size as usize)
        .epochs(config.epochs.unwrap_or_default().into())
        .seed(config.seed.unwrap_or_default())
        .log_every((*config.log_every.get_or_insert(10)).into())
        .checkpoint_every(timing.checkpoint_every);
    if let Some(limit) = timing.deadline {
        trainer = trainer.deadline(limit);
    }
    if let Some(workers) = config.workers {
        trainer = trainer.workers(workers as usize);
    } else if has_images {
        // Decoding, not the model, is then the work.
        trainer = trainer.workers(cores().min(16));
    }
    if let Some(threads) = config.threads {
        trainer = trainer.threads(threads as usize);
    }
    if let Some(data) = validation {
        trainer = trainer.validation(data);
    }
    if let Some(data) = test {
        trainer = trainer.test(data);
    }
    trainer.remedies.push(Remedy::Flags);
    if lacks_cache {
        trainer.remedies.push(Remedy::Cache);
    }
    let mut config = config.clone();
    trainer.config = Some(Box::new(move |choice| {
        record(&mut config, choice);
        config.to_text()
    }));
    Ok(trainer)
}

fn optimizer(config: &mut Config) -> Result<Optimizer> {
    let optimizer = match config.optimizer.get_or_insert(OptimizerName::Adam) {
        OptimizerName::Adam => Optimizer::adam(*config.lr.get_or_insert(0.001)),
        OptimizerName::Sgd => Optimizer::sgd(*config.lr.get_or_insert(0.05)),
        OptimizerName::Rmsprop => Optimizer::rmsprop(*config.lr.get_or_insert(0.001)),
    };
    let optimizer = match (config.momentum.filter(|&momentum| momentum != 0.0), config.nesterov) {
        (Some(momentum), Some(true)) => optimizer.nesterov(momentum),
        (Some(momentum), _) => optimizer.momentum(momentum),
        (None, Some(true)) => return Err(Error::invalid("--nesterov needs a --momentum, such as 0.9")),
        (None, _) => optimizer,
    };
    let optimizer = optimizer.weight_decay(*config.weight_decay.get_or_insert(0.0));
    Ok(config.clip_norm.map_or(optimizer, |limit| optimizer.clip_norm(limit)))
}

fn schedule(config: &mut Config) -> Schedule {
    match config.schedule.get_or_insert(ScheduleName::Constant) {
        ScheduleName::Constant => Schedule::constant(),
        ScheduleName::Cosine => Schedule::cosine(),
        ScheduleName::Plateau => Schedule::plateau(
            (*config.plateau_patience.get_or_insert(2)).into(),
            *config.plateau_factor.get_or_insert(0.5),
        ),
    }
}

fn report(summary: &Summary, folder: &Path, as_json: bool) -> Result<()> {
    let Summary { status, progress, restarts } = summary;
    let status = if *status == Status::Finished { "finished" } else { "interrupted" };
    let (steps, seconds, speed) = (progress.steps, progress.seconds, progress.samples_per_second);
    let waited = format!("the learner waited for data {:.1}% of its time", 100.0 * progress.data_wait);
    if as_json {
        say!("{waited}");
        return print(json!({
            "status": status,
            "steps": steps,
            "epochs": progress.epochs,
            "seconds": seconds,
            "samples_per_second": speed,
            "data_wait_fraction": progress.data_wait,
            "test_accuracy": progress.test.and_then(|score| score.accuracy),
            "test_loss": progress.test.map(|score| score.loss),
            "restarts": restarts,
            "run": folder.to_string_lossy(),
        }));
    }
    let mut lines =
        vec![format!("{status} after {steps} steps in {seconds:.1} s, at {speed:.0} samples/s"), waited];
    if *restarts > 0 {
        lines.push(format!("processes replaced: {restarts}"));
    }
    lines.extend(progress.test.map(|score| describe("test", score)));
    lines.push(format!("run folder: {}", folder.display()));
    print(lines.join("\n"))
}
