//! Samples the status boards of one program. It has one for each run, loader, pool or logger.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::PathBuf;

use super::plain;
use super::verdict::{Usage, Verdict, activity, judge};
use super::view::{Process, View};
use crate::log::Rings;
use crate::pool::Lanes;
use crate::process::{Board, Fitting, Gauge, Kind, OWNER, Occupant, Stage, clock, is_alive};

/// Rates and shares are over this many nanoseconds.
const WINDOW: u64 = 2_000_000_000;

/// The process ids of this user's programs that have a board.
pub fn owners() -> BTreeSet<u32> {
    Board::all()
        .into_iter()
        .filter(|&id| Board::visit(id).and_then(|board| board.subject(id.0)).is_some())
        .map(|(owner, _)| owner)
        .collect()
}

struct Sample {
    time: u64,
    count: u64,
    seats: Vec<(Occupant, [u64; Stage::ALL.len()])>,
}

pub(super) struct Part {
    pub board: Board,
    pub kind: Kind,
    folder: Option<PathBuf>,
    /// A board that has lost its name stays for one window, since each epoch may have a new one.
    pub is_live: bool,
    samples: VecDeque<Sample>,
}

pub struct Watcher {
    pub(super) owner: u32,
    pub(super) parts: BTreeMap<u32, Part>,
    started: u64,
    /// The counts of the parts that are gone.
    retired: BTreeMap<Kind, u64>,
}

impl Watcher {
    pub fn new(owner: u32) -> Self {
        Self { owner, parts: BTreeMap::new(), started: clock(), retired: BTreeMap::new() }
    }

    pub fn is_alive(&self) -> bool {
        is_alive(self.owner)
    }

    /// Finds new boards, and notes those that have ended.
    pub(super) fn scan(&mut self) {
        let serials: BTreeSet<_> = Board::all()
            .into_iter()
            .filter(|(owner, _)| *owner == self.owner)
            .map(|(_, serial)| serial)
            .collect();
        for (serial, part) in &mut self.parts {
            part.is_live &= serials.contains(serial);
        }
        let is_stale = |part: &Part| {
            !part.is_live && part.samples.back().is_none_or(|last| clock() - last.time > WINDOW)
        };
        for (_, part) in self.parts.extract_if(.., |_, part| is_stale(part)) {
            *self.retired.entry(part.kind).or_default() += part.board.counted();
        }
        for serial in serials {
            if !self.parts.contains_key(&serial)
                && let Some(board) = Board::visit((self.owner, serial))
                && let Some((kind, folder)) = board.subject(self.owner)
            {
                let mut part = Part { board, kind, folder, is_live: true, samples: VecDeque::new() };
                if part.board.born() > self.started && kind > Kind::Reinforcement {
                    part.sample_birth(self.owner);
                }
                self.parts.insert(serial, part);
            }
        }
    }

    /// Takes a sample. Rates need two.
    pub fn look(&mut self) -> View {
        self.scan();
        self.parts.values_mut().filter(|part| part.is_live).for_each(|part| part.sample(self.owner));
        let parts = || self.parts.values();
        let main = parts().min_by_key(|part| (part.delivered() == 0, part.kind, !part.is_live));
        let kind = main.map(|part| part.kind);
        let peers = || parts().filter(|part| Some(part.kind) == kind);
        let times = || {
            peers()
                .filter(|part| part.delivered() > 0)
                .flat_map(|part| &part.samples)
                .map(|sample| sample.time)
        };
        let span = times().max().zip(times().min()).map_or(1, |(last, first)| last - first);
        let command = std::fs::read(format!("/proc/{}/cmdline", self.owner)).unwrap_or_default();
        let score = parts().find_map(|part| part.board.loss());
        let mut view = View {
            pid: self.owner,
            command: plain(&String::from_utf8_lossy(&command)).chars().take(200).collect(),
            kind,
            folder: parts()
                .find_map(|part| part.folder.as_ref())
                .map(|folder| plain(&folder.to_string_lossy())),
            unit: kind.map_or("items", unit_of),
            count: peers()
                .map(|part| part.board.counted())
                .chain(kind.and_then(|kind| self.retired.get(&kind).copied()))
                .sum(),
            throughput: peers().map(Part::delivered).sum::<u64>() as f64 * 1e9 / span.max(1) as f64,
            loss: score.filter(|_| kind != Some(Kind::Reinforcement)),
            mean_return: score.filter(|_| kind == Some(Kind::Reinforcement)),
            verdict: self.verdict(main),
            processes: Vec::new(),
            rings: Vec::new(),
        };
        let mut live: Vec<_> = parts().filter(|part| part.is_live).collect();
        live.sort_by_key(|part| main.is_none_or(|main| !std::ptr::eq(main, *part)));
        for (number, part) in live.into_iter().enumerate() {
            // The owner is one process, whatever it owns.
            view.processes.extend(part.processes().skip(number.min(1)));
            view.rings.extend(part.rings());
        }
        tell_apart(view.processes.iter_mut().map(|process| &mut process.role));
        tell_apart(view.rings.iter_mut().map(|ring| &mut ring.name));
        view
    }

    /// To each board, time that the program waits on another looks like the learner's.
    fn verdict(&self, main: Option<&Part>) -> Option<Verdict> {
        let verdicts = self
            .parts
            .values()
            .filter(|part| part.samples.len() > 1)
            .filter_map(|part| Some((part, judge(part.kind, &part.usage())?)));
        let rank = |(part, verdict): &(&Part, Verdict)| {
            let is_holding_up = !["learner", "input"].contains(&verdict.stage.as_str());
            (
                is_holding_up,
                main.is_some_and(|main| main.kind == part.kind),
                part.delivered(),
                (verdict.share * 1e6) as u64,
            )
        };
        verdicts.max_by_key(rank).map(|(_, verdict)| verdict)
    }
}

fn unit_of(kind: Kind) -> &'static str {
    match kind {
        Kind::Training | Kind::Loader => "samples",
        Kind::Reinforcement | Kind::Environments => "steps",
        Kind::PythonLoader | Kind::Service => "batches",
        Kind::Pool => "jobs",
        Kind::Bridge => "iterations",
        Kind::Pipeline | Kind::Logger => "items",
    }
}

fn tell_apart<'a>(names: impl Iterator<Item = &'a mut String>) {
    let mut counts = BTreeMap::new();
    for name in names {
        if let count @ 2.. = *counts.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1) {
            *name += &format!("#{count}");
        }
    }
}

impl Part {
    fn sample(&mut self, owner: u32) {
        let seats = (0..self.board.workers().end)
            .map(|seat| (self.board.occupant(seat, owner), self.board.account(seat).spent()));
        let (seats, time) = (seats.collect(), clock());
        self.samples.push_back(Sample { time, count: self.board.counted(), seats });
        while self.samples.get(1).is_some_and(|second| time - second.time >= WINDOW) {
            self.samples.pop_front();
        }
    }

    /// A short epoch may be seen only once, so its zeros stand in for a first sample.
    fn sample_birth(&mut self, owner: u32) {
        self.sample(owner);
        let first = &mut self.samples[0];
        (first.time, first.count) = (self.board.born(), 0);
        first.seats.iter_mut().for_each(|(_, spent)| *spent = Default::default());
    }

    fn ends(&self) -> Option<(&Sample, &Sample)> {
        self.samples.front().zip(self.samples.back())
    }

    fn delivered(&self) -> u64 {
        self.ends().map_or(0, |(first, last)| last.count.saturating_sub(first.count))
    }

    fn usage(&self) -> Vec<Usage> {
        let seats = self.ends().into_iter().flat_map(|(first, last)| first.seats.iter().zip(&last.seats));
        let usages = seats.map(|((_, before), (occupant, after))| {
            let spent: [_; Stage::ALL.len()] =
                std::array::from_fn(|stage| after[stage].saturating_sub(before[stage]) as f64);
            let total = if occupant.has_ended { f64::INFINITY } else { spent.iter().sum::<f64>().max(1.0) };
            Usage { role: plain(&occupant.role), shares: spent.map(|spent| spent / total) }
        });
        usages.collect()
    }

    fn processes(&self) -> impl Iterator<Item = Process> {
        self.usage().into_iter().enumerate().filter_map(|(seat, usage)| {
            let (first, last) = self.ends()?;
            let (now, stage) = (&last.seats[seat].0, self.board.account(seat).stage());
            let earliest =
                self.samples.iter().find(|sample| sample.seats[seat].0.pid == now.pid).unwrap_or(first);
            let state = match stage {
                _ if now.has_ended => "ended",
                _ if now.is_suspended => "suspended",
                _ => activity(self.kind, &usage.role, stage),
            };
            Some(Process {
                pid: now.pid,
                state,
                item: now.item.as_deref().filter(|_| seat != OWNER && !now.has_ended).map(plain),
                busy: usage.busy(),
                cpu: (now.cpu_seconds - earliest.seats[seat].0.cpu_seconds).max(0.0) * 1e9
                    / (last.time - earliest.time).max(1) as f64,
                memory: now.memory,
                restarts: now.restarts,
                role: usage.role,
            })
        })
    }

    /// They are mapped for this moment only, so that the run's memory ends with the run.
    fn rings(&self) -> Vec<Gauge> {
        let mut rings: Vec<Gauge> = self.board.fitting(Fitting::Gauges).unwrap_or_default();
        if let Some((address, first, window)) = self.board.fitting::<(_, usize, u64)>(Fitting::Lanes) {
            let filled = Lanes::attach(address).map(|lanes| lanes.filled()).unwrap_or_default();
            let share = window / filled.len().max(1) as u64;
            let gauge = |(used, seat): (u64, _)| {
                Some(Gauge { name: self.board.role(seat)?.name, used, capacity: share.max(used) })
            };
            rings.extend(filled.into_iter().zip(first..).filter_map(gauge));
        }
        let log = Rings::of(&self.board).map(|rings| rings.fullest());
        rings.extend(log.map(|(used, capacity)| Gauge { name: "log bytes".to_owned(), used, capacity }));
        rings.into_iter().map(|ring| Gauge { name: plain(&ring.name), ..ring }).collect()
    }
}
