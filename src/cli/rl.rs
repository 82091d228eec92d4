//! `ringfeed rl`.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::run_arguments::RunArguments;
use super::{Extension, print};
use crate::error::Result;
use crate::rl::{Config, Position, RlRun};
use crate::run::{RunEvent, RunOutcome, Status};

/// Without a terminal, progress is a line this often.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub(super) fn run(arguments: &RunArguments<Config>, extension: Option<&dyn Extension>) -> Result<u8> {
    let (mut config, _observer) = (arguments.settings()?, arguments.watch.start()?);
    let (sinks, gymnasium) = (arguments.sinks(extension)?, extension.map(|extension| extension as _));
    let run = RlRun::new(&mut config, gymnasium)?;
    say!("{run}");
    let name = config.env.as_deref().unwrap_or_default().replace(['/', ':'], "-");
    let run_target = arguments.target(config.out.clone(), &name)?;

    let style = ProgressStyle::with_template("[{bar:24}] {wide_msg}").expect("the template is valid");
    let bar = ProgressBar::new(run.options.max_steps).with_style(style.progress_chars("=> "));
    let (mut last_line, target) = (None, run.options.target);
    let show = |event: RunEvent<'_, Position>| match event {
        RunEvent::Position(position) => {
            if last_line.is_none() && position.step > 0 {
                say!("resuming at step {}", position.step);
            }
            if last_line.get_or_insert_with(Instant::now).elapsed() > LINE_INTERVAL && bar.is_hidden() {
                say!("{}", figures(position));
                last_line = Some(Instant::now());
            }
            bar.set_position(position.step);
            bar.set_message(figures(position));
        }
        RunEvent::Warning(text) => bar.suspend(|| say!("warning: {text}")),
        RunEvent::Checkpoint(_) => {}
    };
    let outcome = run.run(&run_target.folder, run_target.start, sinks, Box::new(show));
    bar.finish_and_clear();
    let RunOutcome { status, position, restarts } =
        outcome.map_err(|error| run_target.failed(error, last_line.is_some()))?;

    let word = if status == Status::Finished { "finished" } else { "interrupted" };

    let reported = if arguments.json {
        print(json!({
            "status": word,
            "steps": position.step,
            "seconds": position.seconds,
            "mean_return": position.mean_return(),
            "episodes": position.episodes,
            "reached_target": target.map(|target| position.has_reached(target)),
            "restarts": restarts,
            "run": run_target.folder.to_string_lossy(),
        }))
    } else {
        let mut lines = vec![format!("{word} after {:.1} s: {}", position.seconds, figures(&position))];
        if let Some(target) = target {
            let negation = if position.has_reached(target) { "" } else { "not " };
            lines.push(format!("the target of {target} is {negation}reached"));
        }
        if restarts > 0 {
            lines.push(format!("processes replaced: {restarts}"));
        }
        print(format_args!("{}\nrun folder: {}", lines.join("\n"), run_target.folder.display()))
    };
    run_target.ended(status, reported)
}

fn figures(position: &Position) -> String {
    let mean = position.mean_return().map_or("none yet".to_owned(), |mean| format!("{mean:.1}"));
    let speed = position.step as f64 / position.seconds.max(1e-9);
    format!("{} steps, {} episodes, mean return {mean}, {speed:.0} steps/s", position.step, position.episodes)
}
