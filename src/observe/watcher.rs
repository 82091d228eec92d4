//! Samples the status boards of one program. It has one for each run, loader, pool or logger.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::board::{WINDOW, WatchedBoard};
use super::plain;
use super::verdict::{TimeUse, Verdict};
use super::view::View;
use crate::process::{Board, BoardKind, clock, is_alive};

/// The process ids of this user's programs that have a board.
pub fn owners() -> BTreeSet<u32> {
    Board::all()
        .into_iter()
        .filter(|&id| Board::visit(id).and_then(|board| board.subject(id.0)).is_some())
        .map(|(owner, _)| owner)
        .collect()
}

pub struct Watcher {
    pub(super) owner: u32,
    pub(super) boards: BTreeMap<u32, WatchedBoard>,
    started: u64,
    /// The counts of the boards that are gone.
    retired: BTreeMap<BoardKind, u64>,
    /// Times, and the batches of all Python loaders by then. Each of their boards shows that total.
    batches: VecDeque<(u64, u64)>,
}

impl Watcher {
    pub fn new(owner: u32) -> Self {
        Self {
            owner,
            boards: BTreeMap::new(),
            started: clock(),
            retired: BTreeMap::new(),
            batches: VecDeque::new(),
        }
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
        for (serial, watched) in &mut self.boards {
            watched.is_live &= serials.contains(serial);
        }
        let is_stale = |watched: &WatchedBoard| {
            !watched.is_live && watched.samples.back().is_none_or(|last| clock() - last.time > WINDOW)
        };
        for (_, watched) in self.boards.extract_if(.., |_, watched| is_stale(watched)) {
            *self.retired.entry(watched.kind).or_default() += watched.board.counted();
        }
        for serial in serials {
            if !self.boards.contains_key(&serial)
                && let Some(board) = Board::visit((self.owner, serial))
                && let Some((kind, folder)) = board.subject(self.owner)
            {
                let mut watched =
                    WatchedBoard { board, kind, folder, is_live: true, samples: VecDeque::new() };
                if watched.board.born() > self.started && !serves_whole_run(kind) {
                    watched.sample_birth(self.owner);
                }
                self.boards.insert(serial, watched);
            }
        }
    }

    /// Takes a sample. Rates need two.
    pub fn look(&mut self) -> View {
        self.scan();
        for watched in self.boards.values_mut().filter(|watched| watched.is_live) {
            watched.sample(self.owner);
        }
        self.count_batches();
        let boards = || self.boards.values();
        let main = boards().min_by_key(|watched| (watched.delivered() == 0, watched.kind, !watched.is_live));
        let kind = main.map(|watched| watched.kind);
        let (count, throughput) = kind.map(|kind| self.progress(kind)).unwrap_or_default();
        let command = std::fs::read(format!("/proc/{}/cmdline", self.owner)).unwrap_or_default();
        let shown = |word: &str| crate::storage::without_secrets(word.as_ref()).display().to_string();
        let command = Vec::from_iter(String::from_utf8_lossy(&command).split('\0').map(shown)).join("\0");
        let score = boards().find_map(|watched| watched.board.loss());
        let mut view = View {
            pid: self.owner,
            command: plain(&command).chars().take(200).collect(),
            kind,
            folder: boards()
                .find_map(|watched| watched.folder.as_ref())
                .map(|folder| plain(&folder.to_string_lossy())),
            unit: kind.map_or("items", unit_of),
            count,
            throughput,
            loss: score.filter(|_| kind != Some(BoardKind::Reinforcement)),
            mean_return: score.filter(|_| kind == Some(BoardKind::Reinforcement)),
            verdict: self.verdict(main),
            processes: Vec::new(),
            rings: Vec::new(),
        };
        let mut live: Vec<_> = boards().filter(|watched| watched.is_live).collect();
        live.sort_by_key(|watched| main.is_none_or(|main| !std::ptr::eq(main, *watched)));
        for (number, watched) in live.into_iter().enumerate() {
            // The owner is one process, whatever it owns.
            view.processes.extend(watched.processes().skip(number.min(1)));
            view.rings.extend(watched.rings());
        }
        number_duplicates(view.processes.iter_mut().map(|process| &mut process.role));
        number_duplicates(view.rings.iter_mut().map(|ring| &mut ring.name));
        view
    }

    fn count_batches(&mut self) {
        let loaders = self.boards.values().filter(|watched| watched.kind == BoardKind::PythonLoader);
        let (time, known) = (clock(), self.batches.back().map(|(_, count)| *count));
        if let Some(count) = loaders.map(|watched| watched.board.counted()).chain(known).max() {
            self.batches.push_back((time, count));
        }
        while self.batches.get(1).is_some_and(|second| time - second.0 >= WINDOW) {
            self.batches.pop_front();
        }
    }

    /// The count and the rate of all boards of a kind.
    fn progress(&self, kind: BoardKind) -> (u64, f64) {
        let rate = |count: u64, span: u64| count as f64 * 1e9 / span.max(1) as f64;
        if let (BoardKind::PythonLoader, Some(first), Some(last)) =
            (kind, self.batches.front(), self.batches.back())
        {
            return (last.1, rate(last.1 - first.1, last.0 - first.0));
        }
        let peers = || self.boards.values().filter(|watched| watched.kind == kind);
        let times = || {
            peers()
                .filter(|watched| watched.delivered() > 0)
                .flat_map(|watched| &watched.samples)
                .map(|sample| sample.time)
        };
        let span = times().max().zip(times().min()).map_or(1, |(last, first)| last - first);
        let counts = peers().map(|watched| watched.board.counted()).chain(self.retired.get(&kind).copied());
        (counts.sum(), rate(peers().map(WatchedBoard::delivered).sum(), span))
    }

    /// Picks one of the boards' verdicts. To each board, time that the program waits on another looks like the learner's.
    fn verdict(&self, main: Option<&WatchedBoard>) -> Option<Verdict> {
        let verdicts = self
            .boards
            .values()
            .filter(|watched| watched.samples.len() > 1)
            .filter_map(|watched| Some((watched, watched.verdict()?)));
        let rank = |(watched, verdict): &(&WatchedBoard, Verdict)| {
            let is_holding_up = !matches!(verdict.cause, TimeUse::Learner | TimeUse::Input);
            (
                verdict.cause == TimeUse::Suspended && watched.is_live,
                is_holding_up,
                main.is_some_and(|main| main.kind == watched.kind),
                watched.delivered(),
                (verdict.share * 1e6) as u64,
            )
        };
        verdicts.max_by_key(rank).map(|(_, verdict)| verdict)
    }
}

/// Whether a board of this kind serves a whole run. Others may come and go, as a loader's do with its epochs.
pub(super) fn serves_whole_run(kind: BoardKind) -> bool {
    matches!(kind, BoardKind::Training | BoardKind::Reinforcement)
}

fn unit_of(kind: BoardKind) -> &'static str {
    match kind {
        BoardKind::Training | BoardKind::Loader => "samples",
        BoardKind::Reinforcement | BoardKind::Environments => "steps",
        BoardKind::PythonLoader | BoardKind::Service => "batches",
        BoardKind::Pool => "jobs",
        BoardKind::Bridge => "iterations",
        BoardKind::Pipeline | BoardKind::Logger => "items",
    }
}

fn number_duplicates<'a>(names: impl Iterator<Item = &'a mut String>) {
    let mut counts = BTreeMap::new();
    for name in names {
        if let count @ 2.. = *counts.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1) {
            *name += &format!("#{count}");
        }
    }
}
