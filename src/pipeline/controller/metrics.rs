//! Sends a pipeline's metrics to the logger.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::error::{Attempt, Result};
use crate::log::{Metrics, Record, SharedLog, lock_folder, now};
use crate::pipeline::Report;
use crate::pipeline::wiring::Wiring;
use crate::process::{Board, OWNER};

pub(super) struct MetricsLog {
    pub log: SharedLog,
    pub due: Instant,
    lines: u64,
    /// Each histogram's count and sum at the last line.
    totals: HashMap<String, [u64; 2]>,
    lock: File,
}

impl MetricsLog {
    pub fn open(folder: &Path, board: &Board) -> Result<Self> {
        std::fs::create_dir_all(folder).cannot(format_args!("create {}", folder.display()))?;
        let (lock, due) = (lock_folder(folder)?, Instant::now() + Duration::from_secs(1));
        Ok(Self { log: SharedLog::append(folder, board)?, due, lines: 0, totals: HashMap::new(), lock })
    }

    /// Lets a supervisor that inherits nothing join the lock on the folder.
    pub fn share_lock(&self) {
        // This fails only where there are no locks.
        let _ = self.lock.try_lock_shared();
    }

    /// Logs one line. Its times are means since the last one.
    pub fn send(&mut self, wiring: &Wiring, report: &Report) -> Result<()> {
        let mut values = Vec::new();
        for (routine, (_, state)) in report.routines.iter().zip(wiring.states.values()) {
            values.push((format!("steps/{}", routine.name), routine.steps as f64));
            for (measure, times) in
                [("step_seconds", state.step_times()), ("latency_seconds", state.latencies())]
            {
                let (name, [count, sum]) = (format!("{measure}/{}", routine.name), times.totals());
                let [counted, summed] = self.totals.insert(name.clone(), [count, sum]).unwrap_or_default();
                if count > counted {
                    values.push((name, sum.saturating_sub(summed) as f64 / (count - counted) as f64 / 1e9));
                }
            }
        }
        for queue in &report.queues {
            values.push((format!("depth/{}", queue.name), queue.depth as f64));
            values.push((format!("dropped/{}", queue.name), queue.dropped as f64));
        }
        (self.lines, self.due) = (self.lines + 1, Instant::now() + Duration::from_secs(1));
        // With a logger that is hours behind, the line is left out.
        let line = Record::Metrics(Metrics { step: self.lines, time: now(), values });
        self.log.ring(OWNER).producer().try_push(&line)?;
        Ok(())
    }
}
