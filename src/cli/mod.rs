//! The `ringfeed` command. It is public only so that the binary can call it.

/// Writes a line to stderr. A closed terminal must not keep a run from writing its checkpoint.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), $($text)*);
    }};
}

mod bench;
mod cache;
mod check;
mod ctl;
mod data;
mod predict;
mod prepare;
mod progress;
mod report;
mod rl;
mod run;
mod run_arguments;
mod serve;
mod strategy;
mod top;
mod train;
mod watch;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::OnceLock;

use clap::{CommandFactory, Parser};

use crate::error::{Attempt, ErrorKind, Result};
use crate::loader::SKIP_REMEDY;
use crate::log::Sink;
use crate::pipeline::registry::Host;
use crate::rl::GymnasiumProvider;
use crate::storage::Finder;

/// The command as it was called. In the Python package, the process's own first argument is the interpreter.
static PROGRAM: OnceLock<String> = OnceLock::new();

fn program() -> &'static str {
    PROGRAM.get().map_or("ringfeed", String::as_str)
}

/// Keeps a training loop fed, and never loses the run
#[derive(Parser)]
#[command(name = "ringfeed", version, max_term_width = 110)]
enum Command {
    /// Train a multi-layer perceptron
    #[command(allow_negative_numbers = true)]
    Train(Box<run_arguments::RunArguments<crate::train::config::Config>>),
    /// Train a policy by reinforcement learning
    #[command(allow_negative_numbers = true)]
    Rl(Box<run_arguments::RunArguments<crate::rl::Config>>),
    /// Write a trained run's predictions as CSV
    Predict(predict::Arguments),
    /// Measure how fast batches arrive, and recommend a setting
    Bench(bench::Arguments),
    /// Read a whole data set, and report its shapes, its classes and every bad sample
    Check(check::Arguments),
    /// Serve a trained run's predictions over HTTP
    Serve(serve::Arguments),
    /// Run a pipeline
    Run(run::Arguments),
    /// Look at a running pipeline, or change it
    Ctl(ctl::Arguments),
    /// List the live runs, or watch one: its processes, its rings and its bottleneck
    Top(top::Arguments),
    /// Write one HTML page with the curves of one or more runs
    Report(report::Arguments),
    /// Show what the cache of remote files, indices and tokens holds, or clear it
    Cache(cache::Arguments),
    /// Print a script that makes a shell complete this command
    Completions { shell: clap_complete::Shell },
}

/// The arguments without the secrets of any URL in them, so that no message and no file of a run can have those.
fn without_secrets(arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let divide = |argument: OsString| match argument.to_str().and_then(|text| text.split_once('=')) {
        Some((flag, value)) if flag.starts_with("--") => {
            (OsString::from(format!("{flag}=")), PathBuf::from(value))
        }
        _ => (OsString::new(), argument.into()),
    };
    let mut parts = Vec::from_iter(arguments.into_iter().map(divide));
    Finder::of_command().hide_secrets(parts.iter_mut().map(|(_, value)| value))?;
    Ok(parts.into_iter().map(|(flag, value)| OsString::from_iter([flag, value.into()])).collect())
}

/// Runs the command and returns its exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    main_with(arguments, None)
}

/// What the Python package adds: environments, routines and sinks.
pub trait Extension: GymnasiumProvider + Host {
    /// The callable `module:name`.
    fn sink(&self, name: &str) -> Result<Box<dyn Sink>>;
}

/// Runs the command with what the Python package adds, if `extension` is given, and returns its exit status.
pub fn main_with(arguments: impl IntoIterator<Item = OsString>, extension: Option<&dyn Extension>) -> u8 {
    SKIP_REMEDY.get_or_init(|| "pass --on-error skip to go on without it");
    crate::formats::silence_decoder_panics();
    let arguments = match without_secrets(arguments.into_iter().collect()) {
        Ok(arguments) => arguments,
        Err(error) => {
            say!("ringfeed: {error}");
            return 2;
        }
    };
    PROGRAM
        .get_or_init(|| arguments.first().map_or("ringfeed".to_owned(), |program| quoted(program.as_ref())));
    let outcome = match Command::try_parse_from(arguments) {
        Ok(Command::Rl(arguments)) => rl::run(&arguments, extension),
        Ok(Command::Run(arguments)) => run::run(&arguments, extension.map(|extension| extension as _)),
        Ok(Command::Ctl(arguments)) => ctl::run(arguments).map(|()| 0),
        Ok(Command::Serve(arguments)) => serve::run(&arguments),
        Ok(Command::Train(arguments)) => train::run(&arguments, extension),
        Ok(Command::Top(arguments)) => top::run(&arguments).map(|()| 0),
        Ok(Command::Cache(arguments)) => cache::run(&arguments).map(|()| 0),
        Ok(Command::Report(arguments)) => report::run(&arguments).map(|()| 0),
        Ok(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "ringfeed", &mut script);
            written_to_stdout(io::stdout().write_all(&script)).map(|()| 0)
        }
        Ok(Command::Predict(arguments)) => predict::run(&arguments).map(|()| 0),
        Ok(Command::Bench(arguments)) => bench::run(&arguments).map(|()| 0),
        Ok(Command::Check(arguments)) => check::run(&arguments),
        Err(usage) => {
            let _ = usage.print();
            Ok(usage.exit_code() as u8)
        }
    };
    outcome.unwrap_or_else(|error| {
        say!("error: {error}");
        if error.kind() == ErrorKind::Invalid { 2 } else { 1 }
    })
}

/// Reports a failure to write. A reader that has had enough, such as `head`, is no failure.
fn written_to_stdout(outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.cannot("write to standard output"),
    }
}

fn print(result: impl std::fmt::Display) -> Result<()> {
    written_to_stdout(writeln!(io::stdout(), "{result}"))
}

/// A path as one word of a shell command.
fn quoted(path: &std::path::Path) -> String {
    // A leading hyphen would make it a flag.
    let path = if path.to_string_lossy().starts_with('-') {
        std::path::Path::new(".").join(path)
    } else {
        path.to_owned()
    };
    let text = path.to_string_lossy();
    shlex::try_quote(&text).map_or_else(|_| text.to_string(), String::from)
}
