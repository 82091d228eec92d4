//! A run at one moment. Its JSON is what `top --json` prints.

use std::fmt;

use serde::Serialize;

use super::verdict::Verdict;
use crate::process::{BoardKind, Gauge};

#[derive(Clone, Serialize)]
pub struct View {
    pub pid: u32,
    pub command: String,
    pub kind: Option<BoardKind>,
    pub folder: Option<String>,
    /// What `count` and `throughput` are of.
    pub unit: &'static str,
    pub count: u64,
    pub throughput: f64,
    pub loss: Option<f64>,
    pub mean_return: Option<f64>,
    pub verdict: Option<Verdict>,
    pub processes: Vec<Process>,
    pub rings: Vec<Gauge>,
}

#[derive(Clone, Serialize)]
pub struct Process {
    /// The process's name. If a program has several loaders, say, the later ones' roles end in `#2` and so on.
    pub role: String,
    pub pid: Option<u32>,
    pub state: &'static str,
    pub item: Option<String>,
    /// The share of its time that the process did not wait.
    pub busy: f64,
    /// The processor time a second, in cores.
    pub cpu: f64,
    /// Resident bytes, shared ones included.
    pub memory: u64,
    pub restarts: u64,
}

impl Process {
    pub const COLUMNS: [(&str, usize); 8] = [
        ("role", 14),
        ("pid", 8),
        ("state", 12),
        ("item", 18),
        ("busy", 5),
        ("cpu", 5),
        ("memory", 10),
        ("restarts", 8),
    ];

    pub fn cells(&self) -> [String; 8] {
        [
            self.role.clone(),
            self.pid.map(|pid| pid.to_string()).unwrap_or_default(),
            self.state.to_owned(),
            self.item.clone().unwrap_or_default(),
            format!("{:.0}%", 100.0 * self.busy),
            format!("{:.0}%", 100.0 * self.cpu),
            bytesize::ByteSize(self.memory).display().si().to_string(),
            self.restarts.to_string(),
        ]
    }
}

impl View {
    pub const COLUMNS: [(&str, usize); 4] = [("pid", 8), ("throughput", 22), ("slow stage", 12), ("run", 3)];

    /// The run's row in a list of runs.
    pub fn cells(&self) -> [String; 4] {
        let stage = self.verdict.as_ref().map(|verdict| verdict.stage.clone()).unwrap_or_default();
        [self.pid.to_string(), self.speed(), stage, self.title().to_owned()]
    }

    pub fn title(&self) -> &str {
        self.folder.as_deref().unwrap_or(&self.command)
    }

    pub fn speed(&self) -> String {
        format!("{:.*} {}/s", usize::from(self.throughput < 100.0), self.throughput, self.unit)
    }

    /// The loss or the mean return, with its name.
    pub fn score(&self) -> (&'static str, Option<f64>) {
        if self.kind == Some(BoardKind::Reinforcement) {
            ("mean return", self.mean_return)
        } else {
            ("loss", self.loss)
        }
    }

    /// Several runs as a table.
    pub fn list(views: &[Self]) -> String {
        table(Self::COLUMNS, views.iter().map(Self::cells))
    }
}

fn table<const N: usize>(columns: [(&str, usize); N], rows: impl Iterator<Item = [String; N]>) -> String {
    let line = |cells: [String; N]| {
        let padded: String =
            cells.iter().zip(columns).map(|(cell, (_, width))| format!("{cell:width$} ")).collect();
        padded.trim_end().to_owned()
    };
    Vec::from_iter([columns.map(|(name, _)| name.to_owned())].into_iter().chain(rows).map(line)).join("\n")
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.title(), self.speed())?;
        if let (name, Some(score)) = self.score() {
            write!(f, ", {name} {score:.4}")?;
        }
        if let Some(verdict) = &self.verdict {
            write!(f, "\n{verdict}")?;
        }
        write!(f, "\n\n{}", table(Process::COLUMNS, self.processes.iter().map(Process::cells)))?;
        let rings =
            self.rings.iter().map(|ring| [ring.name.clone(), format!("{} of {}", ring.used, ring.capacity)]);
        write!(f, "\n\n{}", table([("ring", 14), ("holds", 5)], rings))
    }
}
