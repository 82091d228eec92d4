//! `ringfeed train`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::json;

use super::prepare::{Prepared, describe, network, prepare};
use super::progress::Display;
use super::{print, quoted};
use crate::data::Dataset;
use crate::error::{Attempt, Error, Result};
use crate::model::{Mlp, Optimizer, Schedule};
use crate::process::Signals;
use crate::run::config::{Config, OptimizerName, ScheduleName, Widths};
use crate::run::{CONFIG_FILE, Start};
use crate::train::{Status, Summary, Trainer};

const RUNS: &str = "runs";
/// A resume with other values for these could not continue the same run.
const FIXED_KEYS: [&str; 6] =
    ["hidden", "optimizer", "batch_size", "seed", "test_fraction", "validation_fraction"];

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    flags: Config,
    /// Read settings from a file like a run's config.toml; flags override it
    #[arg(long, value_name = "FILE", help_heading = "Run")]
    config: Option<PathBuf>,
    /// Continue the run in --out, or else the latest under runs/
    #[arg(long, help_heading = "Run")]
    resume: bool,
    /// Replace the run in --out
    #[arg(long, conflicts_with = "resume", help_heading = "Run")]
    overwrite: bool,
    /// Print the summary as one JSON object
    #[arg(long, help_heading = "Run")]
    json: bool,
}

pub(super) fn run(arguments: &Arguments) -> Result<u8> {
    let mut config = settings(arguments)?;
    let prepared = prepare(&mut config)?;
    prepared.announce();
    let mut display = Display::new((*config.epochs.get_or_insert(20)).into());
    let trainer = trainer(&mut config, prepared)?.on_event(|event| display.show(event));
    let folder = config.out.clone().map_or_else(|| new_folder(config.data.as_deref()), Ok)?;
    let start = match arguments {
        Arguments { resume: true, .. } => Start::Resume,
        Arguments { overwrite: true, .. } => Start::Overwrite,
        _ => Start::New,
    };
    // From here to the exit, so that a late signal cannot cost the summary or the way to resume.
    std::mem::forget(Signals::listen()?);
    let outcome = trainer.run(&folder, start);
    display.close();

    let program =
        std::env::args_os().next().map_or("ringfeed".to_owned(), |program| quoted(program.as_ref()));
    let resume = format!("{program} train --resume --out {}", quoted(&folder));
    let summary = outcome.map_err(|error| {
        if display.has_started {
            return Error::new(error.kind(), format_args!("{error}\nresume with: {resume}"));
        }
        // This succeeds only if the folder is empty.
        let _ = config.out.is_none().then(|| std::fs::remove_dir(&folder));
        error
    })?;
    let reported = report(&summary, &folder, arguments.json);
    match summary.status {
        Status::Finished => reported.map(|()| 0),
        Status::Interrupted(signal) => {
            say!("resume with: {resume}");
            Ok(128 + signal as u8)
        }
    }
}

/// The flags, over the `--config` file, over the run that is being resumed.
fn settings(arguments: &Arguments) -> Result<Config> {
    let mut config = arguments.flags.clone().anchored(Path::new(""))?;
    if let Some(path) = &arguments.config {
        config = config.over(&Config::read(path)?)?;
    }
    if !arguments.resume {
        return Ok(config);
    }
    let folder = config.out.take().map_or_else(latest_folder, Ok)?;
    let recorded = folder.join(CONFIG_FILE);
    if recorded.exists() {
        let stored = Config::read(&recorded)?;
        let (then, now) = (stored.to_table()?, config.to_table()?);
        for (key, then, now) in
            FIXED_KEYS.iter().filter_map(|key| Some((key, then.get(*key)?, now.get(*key)?)))
        {
            if then != now {
                return Err(Error::in_file(
                    &folder,
                    format_args!("cannot resume with {key} = {now}: the run has {then}"),
                ));
            }
        }
        config = config.over(&stored)?;
    } else if config.data.is_none() && !folder.is_dir() {
        return Err(Error::in_file(&folder, "there is no run to resume"));
    } else {
        // A job script can then pass --resume on its first start too.
        say!("{} holds no run yet, so this one starts from the beginning", folder.display());
    }
    config.out = Some(folder);
    Ok(config)
}

fn latest_folder() -> Result<PathBuf> {
    let folders = std::fs::read_dir(RUNS).into_iter().flatten().flatten().map(|entry| entry.path());
    let dated = folders
        .filter_map(|folder| Some((folder.join(CONFIG_FILE).metadata().ok()?.modified().ok()?, folder)));
    let (_, folder) = dated
        .max()
        .ok_or_else(|| Error::invalid("there is no run under runs/ to resume; name one with --out"))?;
    say!("the latest run is {}", folder.display());
    Ok(folder)
}

/// Creates `runs/NAME-N` with the lowest free number.
fn new_folder(data: Option<&Path>) -> Result<PathBuf> {
    let name = data.and_then(Path::file_prefix).map_or("digits".into(), |name| name.to_string_lossy());
    std::fs::create_dir_all(RUNS).cannot("create runs/; choose a folder with --out")?;
    let mut number = 1;
    loop {
        let folder = Path::new(RUNS).join(format!("{name}-{number}"));
        match std::fs::create_dir(&folder) {
            Err(cause) if cause.kind() == std::io::ErrorKind::AlreadyExists => number += 1,
            created => return created.cannot(format_args!("create {}", folder.display())).map(|()| folder),
        }
    }
}

/// Records in `config` the defaults that it uses, so that a later release resumes with the same.
fn trainer<'a>(config: &mut Config, data: Prepared) -> Result<Trainer<'a, Mlp>> {
    let Prepared { encoding, train, validation, test } = data;
    let model = network(&encoding, &config.hidden.get_or_insert(Widths(vec![256, 128, 100])).0)?;
    // A small data set still gets 16 steps an epoch.
    let batch_size = *config.batch_size.get_or_insert(1 << (train.len() / 16).clamp(8, 256).ilog2());
    let seconds = |flag: &str, value: f64| {
        Duration::try_from_secs_f64(value)
            .map_err(|_| Error::invalid(format_args!("{flag} takes seconds, not {value}")))
    };
    let mut trainer = Trainer::new(model, train)
        .optimizer(optimizer(config)?)
        .schedule(schedule(config))
        .batch_size(batch_size as usize)
        .epochs(config.epochs.unwrap_or_default().into())
        .seed(config.seed.unwrap_or_default())
        .log_every((*config.log_every.get_or_insert(10)).into())
        .checkpoint_every(seconds("--checkpoint-every", *config.checkpoint_every.get_or_insert(60.0))?);
    let deadline = seconds("--deadline", *config.deadline.get_or_insert(300.0))?;
    if !deadline.is_zero() {
        trainer = trainer.deadline(deadline);
    }
    trainer = config.workers.map(|workers| workers as usize).into_iter().fold(trainer, Trainer::workers);
    trainer = config.threads.map(|threads| threads as usize).into_iter().fold(trainer, Trainer::threads);
    trainer = validation.into_iter().fold(trainer, Trainer::validation);
    trainer = test.into_iter().fold(trainer, Trainer::test);
    trainer.config = Some(config.to_text()?);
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
    Ok(config.clip_norm.into_iter().fold(optimizer, Optimizer::clip_norm))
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
    lines.extend((*restarts > 0).then(|| format!("processes replaced: {restarts}")));
    lines.extend(progress.test.map(|score| describe("test", score)));
    lines.push(format!("run folder: {}", folder.display()));
    print(lines.join("\n"))
}
