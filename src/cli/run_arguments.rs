//! What `train` and `rl` share: their settings' sources, the run's folder, and the way to resume.

use std::path::{Path, PathBuf};

use super::{Extension, quoted};
use crate::error::{Attempt, Error, Result};
use crate::log::Sink;
use crate::process::{Fork, Signals};
use crate::run::settings::{Settings, command_of};
use crate::run::{CONFIG_FILE, Start, Status};

const RUNS: &str = "runs";

type Sinks<'a> = (Vec<Box<dyn Sink>>, Option<&'a dyn Fork>);

#[derive(clap::Args)]
pub(super) struct RunArguments<C: clap::Args> {
    #[command(flatten)]
    flags: C,
    /// Read settings from a file like a run's config.toml; flags override it
    #[arg(long, value_name = "FILE", help_heading = "Run")]
    config: Option<PathBuf>,
    /// Continue the run in --out, or else the latest under runs/
    #[arg(long, help_heading = "Run")]
    pub resume: bool,
    /// Replace the run in --out
    #[arg(long, conflicts_with = "resume", help_heading = "Run")]
    overwrite: bool,
    /// Print the summary as one JSON object
    #[arg(long, help_heading = "Run")]
    pub json: bool,
    /// Also give the metrics to this Python callable; needs the Python package's command
    #[arg(long, value_name = "MODULE:NAME", help_heading = "Watching")]
    sink: Vec<String>,
    #[command(flatten)]
    pub watch: super::watch::Flags,
}

/// Where a run that is about to start goes, and how to resume it.
pub(super) struct RunTarget {
    pub folder: PathBuf,
    pub start: Start,
    is_own_folder: bool,
    /// The message that gives the command to resume with.
    resume: String,
}

impl<C: Settings + clap::Args> RunArguments<C> {
    /// The flags, over the `--config` file, over the run that is being resumed.
    pub fn settings(&self) -> Result<C> {
        let mut config = self.flags.clone().anchored(Path::new(""))?;
        if let Some(path) = &self.config {
            config = config.over(&C::read(path)?)?;
        }
        if !self.resume {
            return Ok(config);
        }
        let folder = config.out().take().map_or_else(|| latest_folder(C::COMMAND), Ok)?;
        let recorded = folder.join(CONFIG_FILE);
        if recorded.exists() {
            let command = command_of(&recorded);
            let other = || Error::in_file(&folder, format_args!("resume this run with `ringfeed {command}`"));
            let stored =
                C::read(&recorded).map_err(|error| if command == C::COMMAND { error } else { other() })?;
            let (then, now) = (stored.to_table()?, config.to_table()?);
            let mut pairs =
                C::FIXED_KEYS.iter().filter_map(|key| Some((key, then.get(*key)?, now.get(*key)?)));
            if let Some((key, then, now)) = pairs.find(|(_, then, now)| then != now) {
                return Err(Error::in_file(
                    &folder,
                    format_args!("cannot resume with {key} = {now}: the run has {then}"),
                ));
            }
            config = config.over(&stored)?;
        } else if !config.names_its_subject() {
            let remedy = format_args!("check --out, or name {} to start a run there", C::SUBJECT);
            return Err(Error::in_file(
                &folder,
                format_args!("there is no run to resume (no {CONFIG_FILE}); {remedy}"),
            ));
        } else {
            // A job script can then pass --resume on its first start too.
            say!("{} holds no run yet, so this one starts from the beginning", folder.display());
        }
        *config.out() = Some(folder);
        Ok(config)
    }

    /// The sinks and, if there are any, the interpreter that has to fork for them.
    pub fn sinks<'a>(&self, extension: Option<&'a dyn Extension>) -> Result<Sinks<'a>> {
        let unhosted = || Error::invalid("--sink needs the `ringfeed` command of the Python package");
        let sinks =
            self.sink.iter().map(|name| extension.ok_or_else(unhosted)?.sink(name)).collect::<Result<_>>()?;
        Ok((sinks, extension.filter(|_| !self.sink.is_empty()).map(|extension| extension as _)))
    }

    /// The run in `out` or, without that, in a new folder that is called after `name`.
    pub fn target(&self, out: Option<PathBuf>, name: &str) -> Result<RunTarget> {
        let (is_own_folder, folder) = (out.is_none(), out.map_or_else(|| new_folder(name), Ok)?);
        let start = match self {
            Self { resume: true, .. } => Start::Resume,
            Self { overwrite: true, .. } => Start::Overwrite,
            _ => Start::New,
        };
        // From here to the exit, so that a late signal cannot cost the summary or the way to resume.
        std::mem::forget(Signals::listen()?);
        let resume =
            format!("resume with: {} {} --resume --out {}", super::program(), C::COMMAND, quoted(&folder));
        Ok(RunTarget { folder, start, is_own_folder, resume })
    }
}

impl RunTarget {
    pub fn failed(&self, error: Error, has_started: bool) -> Error {
        if has_started {
            return Error::new(error.kind(), format_args!("{error}\n{}", self.resume));
        }
        if self.is_own_folder {
            // This succeeds only if the folder is empty.
            let _ = std::fs::remove_dir(&self.folder);
        }
        error
    }

    /// The exit status, given how printing the summary went.
    pub fn ended(&self, status: Status, reported: Result<()>) -> Result<u8> {
        match status {
            Status::Finished => reported.and(Ok(0)),
            Status::Interrupted(signal) => {
                say!("{}", self.resume);
                Ok(128 + signal as u8)
            }
        }
    }
}

fn latest_folder(command: &str) -> Result<PathBuf> {
    let folders = std::fs::read_dir(RUNS).into_iter().flatten().flatten().map(|entry| entry.path());
    let dated = folders
        .filter(|folder| command_of(&folder.join(CONFIG_FILE)) == command)
        .filter_map(|folder| Some((folder.join(CONFIG_FILE).metadata().ok()?.modified().ok()?, folder)));
    let (_, folder) = dated
        .max()
        .ok_or_else(|| Error::invalid("there is no run under runs/ to resume; name one with --out"))?;
    say!("the latest run is {}", folder.display());
    Ok(folder)
}

/// Creates `runs/NAME-N` with the lowest free number.
fn new_folder(name: &str) -> Result<PathBuf> {
    std::fs::create_dir_all(RUNS).cannot("create runs/; choose a folder with --out")?;
    let mut number = 1;
    loop {
        let folder = Path::new(RUNS).join(format!("{name}-{number}"));
        match std::fs::create_dir(&folder) {
            Err(cause) if cause.kind() == std::io::ErrorKind::AlreadyExists => number += 1,
            created => return created.cannot(format_args!("create {}", folder.display())).and(Ok(folder)),
        }
    }
}
