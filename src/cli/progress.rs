//! Shows a run on stderr: as a bar on a terminal, and otherwise as a line for each epoch seen.

use indicatif::{ProgressBar, ProgressStyle};

use super::prepare::describe;
use crate::train::{Event, Progress};

const TEMPLATE: &str = "{prefix} [{bar:24}] {percent:>3}% eta {eta:<3} {wide_msg}";

pub(super) struct Display {
    /// The bar, which is drawn only when told to: a ticking thread would rule out forking.
    bar: ProgressBar,
    epochs: u64,
    /// The epochs completed at the last event.
    seen: Option<u64>,
    /// Whether the folder holds something to resume.
    pub has_started: bool,
}

impl Display {
    pub fn new(epochs: u64) -> Self {
        let style =
            ProgressStyle::with_template(TEMPLATE).expect("the template is valid").progress_chars("=> ");
        Self { bar: ProgressBar::no_length().with_style(style), epochs, seen: None, has_started: false }
    }

    pub fn show(&mut self, event: Event<'_>) {
        match event {
            Event::Progress(progress) => self.advance(progress),
            Event::Warning(text) => self.bar.suspend(|| say!("warning: {text}")),
            Event::Checkpoint(_) => {}
        }
    }

    fn advance(&mut self, progress: &Progress) {
        let mut figures = Vec::from_iter(progress.train.map(|score| format!("loss {:.4}", score.loss)));
        figures.extend(progress.validation.map(|score| describe("validation", score)));
        figures.extend(progress.test.map(|score| describe("test", score)));
        figures.push(format!("{:.0} samples/s", progress.samples_per_second));
        let previous = self.seen.replace(progress.epochs);
        if previous.is_none() && progress.steps > 0 {
            say!("resuming at step {} of {}", progress.steps, progress.total_steps);
        }
        if self.bar.is_hidden() && previous.is_some_and(|previous| previous != progress.epochs) {
            say!("epoch {}/{}: {}", progress.epochs, self.epochs, figures.join(", "));
        }
        self.bar.update(|state| {
            state.set_len(progress.total_steps);
            state.set_pos(progress.steps);
        });
        if !std::mem::replace(&mut self.has_started, true) {
            self.bar.reset_eta();
        }
        self.bar.set_prefix(format!("epoch {}/{}", self.epochs.min(progress.epochs + 1), self.epochs));
        self.bar.set_message(figures.join(", "));
    }

    /// Leaves the bar as it stands.
    pub fn close(&self) {
        if self.has_started {
            self.bar.abandon();
        } else {
            self.bar.finish_and_clear();
        }
    }
}
