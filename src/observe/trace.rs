//! A timeline of all processes, in Chrome's JSON trace format, which Perfetto opens.
//!
//! Each process is a track, and each stage a slice. The format allows the closing bracket to be missing, so
//! what was written before a `kill -9` opens too.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use serde_json::json;

use super::Watcher;
use super::verdict::TimeUse;
use super::watcher::serves_whole_run;
use crate::error::{Attempt, Result, warn};
use crate::process::{Board, BoardKind, OWNER, ProcessIndex, Stage, clock};
use crate::shm::Segment;

/// The most slices in a trace: about 150 MB, which Perfetto still opens in a browser.
const MAX_SLICES: u64 = 2_000_000;
/// How often the journals are emptied and new boards are looked for, and how often that is enough for a calm run.
const FAST_POLL: Duration = Duration::from_millis(10);
const SLOW_POLL: Duration = Duration::from_millis(50);
/// The changes of stage a second at which `SLOW_POLL` fills a quarter of what a journal can give.
const CALM: f64 = 5000.0;

pub struct Trace {
    path: PathBuf,
    file: File,
    pending: Vec<u8>,
    /// The groups, slices and bytes that are whole in the file, for a replacement of this process.
    progress: Segment,
    /// The groups of the processes that this one replaces, whose tracks it leaves alone.
    earlier_groups: usize,
    /// The bytes that are whole in the file, once there is a run to trace.
    length: Option<u64>,
    /// The tracks, by their board's serial number and their process.
    tracks: BTreeMap<(u32, ProcessIndex), Track>,
    /// The kind and the latest board of each group of tracks. A loader's epochs share one.
    groups: Vec<(BoardKind, u32)>,
    owner: u32,
    started: u64,
    /// When a track last began, or changed faster than `CALM`.
    last_busy: Instant,
    slices: u64,
}

struct Track {
    board: Board,
    kind: BoardKind,
    is_live: bool,
    name: String,
    id: usize,
    next: u64,
    /// When the process's present stage began.
    since: (u64, Stage),
    restarts: u64,
}

impl Trace {
    /// Opens the file. An earlier trace at `path` stays until there is a run to trace, since the command may yet be refused.
    pub fn create(path: &Path) -> Result<Self> {
        if let Some(folder) = path.parent() {
            std::fs::create_dir_all(folder).writing(path)?;
        }
        let file = File::options().create(true).write(true).truncate(false).open(path).writing(path)?;
        Ok(Self {
            path: path.to_owned(),
            file,
            pending: Vec::new(),
            progress: Segment::create("trace", size_of::<[AtomicU64; 3]>())?,
            earlier_groups: 0,
            length: None,
            tracks: BTreeMap::new(),
            groups: Vec::new(),
            owner: 0,
            started: clock(),
            last_busy: Instant::now(),
            slices: 0,
        })
    }

    fn progress_words(&self) -> [&AtomicU64; 3] {
        std::array::from_fn(|index| self.progress.get(index * size_of::<AtomicU64>()))
    }

    /// Cuts off an earlier trace, or what a killed predecessor had half written.
    fn begin(&mut self, has_run: bool) {
        let [groups, slices, length] = self.progress_words().map(|word| word.load(SeqCst));
        if length == 0 && !has_run {
            return;
        }
        (self.earlier_groups, self.slices, self.length) = (groups as usize, slices, Some(length));
        // A pipe has no length.
        let _ = self.file.set_len(length).and_then(|()| self.file.seek(SeekFrom::Start(length)));
        if length == 0 {
            self.pending.extend(b"[\n");
        }
    }

    /// Turns on the journals of the processes that have no track yet.
    pub(super) fn attach(&mut self, watcher: &Watcher) {
        self.owner = watcher.owner;
        if self.length.is_none() {
            self.begin(watcher.boards.values().any(|watched| watched.is_live));
        }
        let is_live = |serial: &u32| watcher.boards.get(serial).is_some_and(|watched| watched.is_live);
        for ((serial, _), track) in &mut self.tracks {
            track.is_live = is_live(serial);
        }
        for (&serial, watched) in
            watcher.boards.iter().filter(|(_, watched)| watched.is_live && self.slices < MAX_SLICES)
        {
            if self.tracks.contains_key(&(serial, 0)) {
                continue;
            }
            let vacant = self.groups.iter().position(|(kind, last)| *kind == watched.kind && !is_live(last));
            let group = vacant.unwrap_or(self.groups.len());
            self.groups.resize(self.groups.len().max(group + 1), (watched.kind, serial));
            (self.groups[group].1, self.last_busy) = (serial, Instant::now());
            for process in 0..watched.board.workers().end {
                let (next, stage) = watched.board.stage_times(process).trace(true);
                let track = Track {
                    board: watched.board.clone(),
                    kind: watched.kind,
                    is_live: true,
                    name: String::new(),
                    id: 1 + (self.earlier_groups + group) * 10_000 + process,
                    next,
                    since: (clock(), stage),
                    restarts: watched.board.restarts_of(process),
                };
                self.tracks.insert((serial, process), track);
            }
        }
    }

    /// How long `collect` can wait. Each wake-up takes a core from the run, and with it holds up all of a learner's
    /// threads. Boards that come and go must still be looked for often.
    pub(super) fn poll_interval(&self) -> Duration {
        let is_lasting = self.tracks.values().any(|track| serves_whole_run(track.kind));
        // A run that works in rounds is calm between them.
        let is_calm = self.last_busy.elapsed() > Duration::from_secs(1);
        if is_lasting && is_calm { SLOW_POLL } else { FAST_POLL }
    }

    /// Writes the slices that have ended.
    pub(super) fn collect(&mut self) -> Result<()> {
        let Some(length) = self.length else { return Ok(()) };
        let (pid, micros) = (self.owner, |time: u64| time.saturating_sub(self.started) as f64 / 1e3);
        let was_open = self.slices < MAX_SLICES;
        for (&(_, process), track) in &mut self.tracks {
            let (role, restarts, tid) =
                (track.board.shown_role(process), track.board.restarts_of(process), track.id);
            if track.name != role.name {
                let event = json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": role.name}});
                let _ = writeln!(self.pending, "{event},");
                track.name = role.name;
            }
            if std::mem::replace(&mut track.restarts, restarts) != restarts {
                let event =
                    json!({"ph": "i", "name": "replaced", "pid": pid, "tid": tid, "ts": micros(clock())});
                let _ = writeln!(self.pending, "{event},");
            }
            let (mut changes, mut has_gap) = track.board.stage_times(process).changes(&mut track.next);
            let seconds = clock().saturating_sub(track.since.0) as f64 / 1e9;
            if changes.len() as f64 > CALM * seconds.min(SLOW_POLL.as_secs_f64()) {
                self.last_busy = Instant::now();
            }
            track.is_live &= was_open;
            if !track.is_live {
                changes.push((clock(), track.board.stage_times(process).trace(false).1));
            }
            for change in changes {
                let (start, stage) = std::mem::replace(&mut track.since, change);
                // A logger's board knows nothing else of its owner.
                let is_known = (track.kind, process) != (BoardKind::Logger, OWNER) || stage == Stage::Logger;
                if !std::mem::take(&mut has_gap) && change.0 > start && is_known {
                    let name = TimeUse::of(track.kind, role.kind, stage).name();
                    let (ts, dur) = (micros(start), (change.0 - start) as f64 / 1e3);
                    let _ = writeln!(
                        self.pending,
                        r#"{{"ph":"X","name":"{name}","pid":{pid},"tid":{tid},"ts":{ts},"dur":{dur}}},"#
                    );
                    self.slices += 1;
                }
            }
        }
        self.tracks.retain(|_, track| track.is_live);
        if was_open && self.slices >= MAX_SLICES {
            warn(&format!("the trace has reached its limit of {MAX_SLICES} slices, and ends here"));
        }
        self.file.write_all(&self.pending).writing(&self.path)?;
        let length = *self.length.insert(length + std::mem::take(&mut self.pending).len() as u64);
        // The length comes last, so the other two are never too low for it.
        let counts = [(self.earlier_groups + self.groups.len()) as u64, self.slices, length];
        for (word, count) in self.progress_words().into_iter().zip(counts) {
            word.store(count, SeqCst);
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<()> {
        for track in self.tracks.values_mut() {
            track.is_live = false;
        }
        self.collect()?;
        if self.length.is_none() {
            return Ok(());
        }
        let name =
            json!({"ph": "M", "name": "process_name", "pid": self.owner, "args": {"name": "ringfeed"}});
        writeln!(self.file, "{name}\n]").writing(&self.path)
    }
}
