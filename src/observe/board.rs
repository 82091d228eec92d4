//! One status board, and its recent samples.

use std::collections::VecDeque;
use std::path::PathBuf;

use super::advice::Advisor;
use super::plain;
use super::verdict::{TimeUse, Usage, Verdict, judge, load};
use super::view::Process;
use crate::dispatch::WorkerQueues;
use crate::log::LogRings;
use crate::process::{Attachment, Board, BoardKind, Gauge, OWNER, ProcessInfo, Stage, clock};

/// Rates and shares are over this many nanoseconds.
pub(super) const WINDOW: u64 = 2_000_000_000;

pub(super) struct BoardSample {
    pub time: u64,
    count: u64,
    processes: Vec<(ProcessInfo, [u64; Stage::ALL.len()])>,
}

pub(super) struct WatchedBoard {
    pub board: Board,
    pub kind: BoardKind,
    pub folder: Option<PathBuf>,
    /// Whether the board has its name. One that has lost it stays for one window, since each epoch may have a new one.
    pub is_live: bool,
    pub samples: VecDeque<BoardSample>,
}

impl WatchedBoard {
    pub fn sample(&mut self, owner: u32) {
        let processes = (0..self.board.workers().end).map(|process| {
            (self.board.process_info(process, owner), self.board.stage_times(process).spent())
        });
        let (processes, time) = (processes.collect(), clock());
        self.samples.push_back(BoardSample { time, count: self.board.counted(), processes });
        while self.samples.get(1).is_some_and(|second| time - second.time >= WINDOW) {
            self.samples.pop_front();
        }
    }

    /// Takes a first sample of zeros, as at the board's creation, since a short epoch may be seen only once.
    pub fn sample_birth(&mut self, owner: u32) {
        self.sample(owner);
        let first = &mut self.samples[0];
        (first.time, first.count) = (self.board.born(), 0);
        for (_, spent) in &mut first.processes {
            spent.fill(0);
        }
    }

    fn ends(&self) -> Option<(&BoardSample, &BoardSample)> {
        self.samples.front().zip(self.samples.back())
    }

    pub fn delivered(&self) -> u64 {
        self.ends().map_or(0, |(first, last)| last.count.saturating_sub(first.count))
    }

    fn usage(&self) -> Vec<Usage> {
        let Some((first, last)) = self.ends() else { return Vec::new() };
        let usages = last.processes.iter().enumerate().map(|(process, (now, after))| {
            let before = &first.processes[process].1;
            let spent: [_; Stage::ALL.len()] =
                std::array::from_fn(|stage| after[stage].saturating_sub(before[stage]) as f64);
            let total = if now.has_ended { f64::INFINITY } else { spent.iter().sum::<f64>().max(1.0) };
            let earliest = self
                .samples
                .iter()
                .find(|sample| sample.processes[process].0.pid == now.pid)
                .unwrap_or(first);
            let (then, seconds) =
                (&earliest.processes[process].0, (last.time - earliest.time).max(1) as f64 / 1e9);
            Usage {
                name: plain(&now.role.name),
                kind: now.role.kind,
                is_suspended: now.is_suspended,
                shares: spent.map(|spent| spent / total),
                cpu: (now.cpu_seconds - then.cpu_seconds).max(0.0) / seconds,
                queued: (now.queued_seconds - then.queued_seconds).max(0.0) / seconds,
            }
        });
        usages.collect()
    }

    /// The board's bottleneck, once there are two samples.
    pub fn verdict(&self) -> Option<Verdict> {
        let processes = self.usage();
        let advisor = Advisor { remedies: self.board.remedies(), load: load(&processes, self.board.cores()) };
        judge(self.kind, &processes, &advisor)
    }

    pub fn processes(&self) -> impl Iterator<Item = Process> {
        let started =
            self.usage().into_iter().enumerate().filter(|&(process, _)| !self.board.is_in_reserve(process));
        started.filter_map(|(process, usage)| {
            let (now, stage) =
                (&self.samples.back()?.processes[process].0, self.board.stage_times(process).stage());
            let state = match stage {
                _ if now.has_ended => "ended",
                _ if now.is_suspended => "suspended",
                _ => TimeUse::of(self.kind, usage.kind, stage).name(),
            };
            Some(Process {
                pid: now.pid,
                state,
                item: now.item.as_deref().filter(|_| process != OWNER && !now.has_ended).map(plain),
                busy: usage.busy(),
                cpu: usage.cpu,
                memory: now.memory,
                restarts: now.restarts,
                role: usage.name,
            })
        })
    }

    /// How full the rings are. They are mapped for this moment only, so that the run's memory ends with the run.
    pub fn rings(&self) -> Vec<Gauge> {
        let mut rings: Vec<Gauge> = self.board.attachment(Attachment::Gauges).unwrap_or_default();
        if let Some((address, first, window)) =
            self.board.attachment::<(_, usize, u64)>(Attachment::WorkerQueues)
        {
            let filled = WorkerQueues::attach(address).map(|queues| queues.filled()).unwrap_or_default();
            let share = window / filled.len().max(1) as u64;
            let gauge = |(used, process): (u64, _)| {
                Some(Gauge { name: self.board.role(process)?.name, used, capacity: share.max(used) })
            };
            rings.extend(filled.into_iter().zip(first..).filter_map(gauge));
        }
        if let Some((used, capacity)) = LogRings::of(&self.board).map(|rings| rings.fullest()) {
            rings.push(Gauge { name: "log bytes".to_owned(), used, capacity });
        }
        rings.into_iter().map(|ring| Gauge { name: plain(&ring.name), ..ring }).collect()
    }
}
