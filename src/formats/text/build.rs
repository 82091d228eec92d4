//! Shares the pieces that the cache lacks among the threads of all processes that want them.
//!
//! Threads and processes are treated alike: whoever holds a piece's [`Draft`] makes that piece. A thread first takes
//! units that nobody works on, since a compressed file has to be read from its start. Then it helps with the others.
//! Last, the process waits for the pieces that others hold, and makes those whose holders die.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::TextProgress;
use super::tokenizer::{Chosen, Encoder};
use super::units::{PieceReader, Unit, Units};
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::formats::documents::{Piece, PieceWriter, Place};
use crate::process::cores;
use crate::storage::{Draft, DraftWait, Entry, interruptible};

/// The bytes and the documents that an encoder is given at once, at most. A stop is noticed between two such batches.
const BATCH_BYTES: usize = 64 << 10;
const BATCH_DOCUMENTS: usize = 256;

/// What this process knows about a unit's pieces.
struct UnitState {
    /// The number of pieces from the first on that are all in the cache.
    done: AtomicU32,
    /// No piece from this number on is needed.
    count: AtomicU32,
    /// The bytes of its files up to the end of the furthest piece in the cache.
    bytes: AtomicU64,
}

/// What a thread does about a unit whose next piece is being made by another.
#[derive(Clone, Copy, PartialEq)]
enum IfTaken {
    Leave,
    Help,
}

pub(super) struct Build<'a> {
    units: &'a Units,
    chosen: &'a Chosen<'a>,
    folder: &'a Path,
    states: Vec<UnitState>,
    /// The number of units that are needed. A bad line that is an error makes those after its own needless.
    needed: AtomicUsize,
    is_stopped: Arc<AtomicBool>,
}

impl<'a> Build<'a> {
    pub fn new(units: &'a Units, chosen: &'a Chosen<'a>, folder: &'a Path) -> Self {
        let state = |unit: &Unit| {
            let count = if unit.is_whole { 1 } else { u32::MAX };
            UnitState { done: 0.into(), count: count.into(), bytes: 0.into() }
        };
        let (states, needed) = (units.units.iter().map(state).collect(), units.units.len().into());
        Self { units, chosen, folder, states, needed, is_stopped: Arc::default() }
    }

    pub fn path(&self, unit: &Unit, number: u32) -> PathBuf {
        self.folder.join(format!("{:032x}-{number}.{}", unit.key, self.chosen.suffix()))
    }

    fn is_needed(&self, unit: usize, number: u32) -> bool {
        unit < self.needed.load(Relaxed) && number < self.states[unit].count.load(Relaxed)
    }

    /// The first piece that is needed and is not known to be in the cache.
    fn first_missing(&self) -> Option<PathBuf> {
        let mut next = self.states.iter().map(|state| state.done.load(Relaxed)).enumerate();
        let (unit, number) = next.find(|&(unit, number)| self.is_needed(unit, number))?;
        Some(self.path(&self.units.units[unit], number))
    }

    /// Returns when the cache has every piece, or all up to the first bad line if that is an error.
    pub fn run(&self, progress: &mut TextProgress<'_>) -> Result<()> {
        let total = self.units.bytes();
        let mut report = || progress(self.states.iter().map(|state| state.bytes.load(Relaxed)).sum(), total);
        let (mut wait, threads) = (DraftWait::new(), cores());
        self.run_threads(threads, IfTaken::Help, &mut report)?;
        while self.first_missing().is_some() {
            self.run_threads(threads, IfTaken::Leave, &mut report)?;
            if let Some(missing) = self.first_missing() {
                report()?;
                wait.pause(&missing);
            }
        }
        Ok(())
    }

    fn run_threads(
        &self,
        count: usize,
        manner: IfTaken,
        report: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let (next, (sender, receiver)) = (AtomicUsize::new(0), mpsc::channel());
        let work = || {
            while let unit = next.fetch_add(1, Relaxed)
                && unit < self.states.len()
            {
                self.work_on(unit, IfTaken::Leave)?;
            }
            (0..self.states.len())
                .filter(|_| manner == IfTaken::Help)
                .try_for_each(|unit| self.work_on(unit, manner))
        };
        std::thread::scope(|scope| {
            let start = move |sender: mpsc::Sender<_>| {
                let thread = std::thread::Builder::new().name("rf:tokenise".to_owned());
                let is_stopped = Arc::clone(&self.is_stopped);
                let work = move || interruptible(move || is_stopped.load(Relaxed), work);
                thread.spawn_scoped(scope, move || _ = sender.send(work())).cannot("start a thread")
            };
            let threads: Vec<_> = std::iter::repeat_n(sender, count).map(start).collect();
            let mut outcome = threads[0].as_ref().map(drop).map_err(Error::clone);
            while outcome.is_ok() {
                outcome = match receiver.recv_timeout(Duration::from_millis(50)) {
                    Ok(outcome) => outcome,
                    Err(RecvTimeoutError::Timeout) => report(),
                    Err(RecvTimeoutError::Disconnected) => break,
                };
            }
            self.is_stopped.store(outcome.is_err(), Relaxed);
            // A scope alone would not wait until the threads have exited, and the program may fork next.
            for thread in threads.into_iter().flatten() {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            }
            outcome
        })
    }

    fn check_running(&self) -> Result<()> {
        if self.is_stopped.load(Relaxed) {
            return Err(Error::new(ErrorKind::Interrupted, "tokenising was stopped"));
        }
        Ok(())
    }

    fn work_on(&self, place: usize, mut manner: IfTaken) -> Result<()> {
        let (unit, state) = (&self.units.units[place], &self.states[place]);
        let (mut number, mut reader) = (state.done.load(Relaxed), None);
        while self.is_needed(place, number) {
            self.check_running()?;
            let path = self.path(unit, number);
            let find = || Entry::<Piece>::open(&path).map(|entry| entry.map(|entry| entry.footer));
            let mut piece = find()?;
            if piece.is_none()
                && let Some(draft) = Draft::try_start(&path)?
            {
                manner = IfTaken::Help;
                piece = match find()? {
                    None => Some(self.make((unit, number), &mut reader, draft)?.publish(&path)?),
                    found => found,
                };
            }
            match piece {
                Some(piece) => self.record(place, number, &piece),
                None if manner == IfTaken::Leave => break,
                None => {}
            }
            number += 1;
        }
        Ok(())
    }

    /// Notes that a piece is in the cache.
    fn record(&self, place: usize, number: u32, piece: &Piece) {
        let (state, bytes) = (&self.states[place], self.units.units[place].bytes);
        let is_error = piece.first_bad.is_some() && !self.units.options.skips;
        if is_error {
            self.needed.fetch_min(place + 1, Relaxed);
        }
        if is_error || piece.next.is_none() {
            state.count.fetch_min(number + 1, Relaxed);
        }
        state.bytes.fetch_max(piece.next.unwrap_or(bytes).min(bytes), Relaxed);
        let _ = state.done.compare_exchange(number, number + 1, Relaxed, Relaxed);
    }

    fn make(
        &self,
        piece: (&Unit, u32),
        reader: &mut Option<Box<dyn PieceReader + 'a>>,
        draft: Draft,
    ) -> Result<PieceWriter> {
        let (mut writer, mut batch, encoder) =
            (PieceWriter::new(draft), Batch::default(), self.chosen.encoder());
        let end = self.units.read(piece, reader, &mut |line| {
            match line {
                Some((place, Ok(text))) => batch.push(place, text),
                Some((place, Err(problem))) => writer.add_bad(place, problem),
                None => {}
            }
            if batch.text.len() >= BATCH_BYTES || batch.ends.len() >= BATCH_DOCUMENTS {
                batch.flush(encoder, &mut writer)?;
            }
            self.check_running()
        })?;
        batch.flush(encoder, &mut writer)?;
        (writer.piece.lines, writer.piece.next) = (end.lines, end.next);
        Ok(writer)
    }
}

/// Documents that wait for the encoder.
#[derive(Default)]
struct Batch {
    text: String,
    ends: Vec<usize>,
    places: Vec<Place>,
}

impl Batch {
    fn push(&mut self, place: Place, text: &str) {
        self.text.push_str(text);
        self.ends.push(self.text.len());
        self.places.push(place);
    }

    fn flush(&mut self, encoder: &dyn Encoder, writer: &mut PieceWriter) -> Result<()> {
        let mut start = 0;
        let texts: Vec<_> =
            self.ends.drain(..).map(|end| &self.text[std::mem::replace(&mut start, end)..end]).collect();
        let mut places = self.places.drain(..);
        if !texts.is_empty() {
            encoder.encode(&texts, &mut |ids| {
                let place = places.next().expect("an encoder answers once for each text");
                match ids {
                    Ok(ids) => writer.add(place, ids)?,
                    Err(problem) => writer.add_bad(place, problem),
                }
                Ok(())
            })?;
        }
        self.text.clear();
        Ok(())
    }
}
