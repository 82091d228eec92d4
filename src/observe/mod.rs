//! Looking at a run from outside: its status boards while it lives, and its folder afterwards.
//!
//! Observers only map the boards, so a run neither knows of them nor waits for them.

mod advice;
mod board;
mod prometheus;
pub mod report;
pub mod top;
mod trace;
mod verdict;
mod view;
mod watcher;

use std::net::TcpListener;
use std::time::{Duration, Instant};

pub use trace::Trace;
pub use view::View;
pub use watcher::{Watcher, owners};

use crate::error::Result;

/// How often boards are sampled.
const PERIOD: Duration = Duration::from_millis(250);

/// Writes the trace and serves the metrics of process `owner`. `pause` waits, and returns false to end it.
pub fn follow(
    owner: u32,
    mut trace: Option<Trace>,
    metrics: Option<TcpListener>,
    mut pause: impl FnMut(Duration) -> bool,
) -> Result<()> {
    let (mut watcher, mut looked, mut goes_on) = (Watcher::new(owner), None::<Instant>, true);
    let exporter = metrics.map(prometheus::Exporter::start).transpose()?;
    while goes_on {
        watcher.scan();
        if let Some(trace) = &mut trace {
            trace.attach(&watcher);
        }
        if looked.is_none_or(|time| time.elapsed() >= PERIOD) {
            (looked, goes_on) = (Some(Instant::now()), watcher.is_alive());
            if let Some(exporter) = &exporter {
                exporter.show(watcher.look());
            }
        }
        goes_on = goes_on && pause(trace.as_ref().map_or(PERIOD, Trace::poll_interval));
        if let Some(trace) = &mut trace {
            trace.collect()?;
        }
    }
    if let Some(trace) = trace {
        trace.finish()?;
    }
    Ok(())
}

/// Text from another process, with nothing in it that a terminal would obey.
fn plain(text: &str) -> String {
    text.replace(char::is_control, " ").trim().to_owned()
}
