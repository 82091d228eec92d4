//! The live view in a terminal.

mod draw;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::widgets::TableState;

use super::{PERIOD, View, Watcher, owners};
use crate::error::{Attempt, Result};
use crate::process::Signals;

/// The points of a chart, which are half a second apart.
const HISTORY: usize = 240;

/// Watches these programs for a second.
pub fn snapshots(owners: impl IntoIterator<Item = u32>) -> Vec<View> {
    let mut watchers: Vec<_> = owners.into_iter().map(Watcher::new).collect();
    if watchers.is_empty() {
        return Vec::new();
    }
    for _ in 0..10 {
        for watcher in &mut watchers {
            watcher.look();
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    watchers.iter_mut().map(Watcher::look).collect()
}

struct WatchedRun {
    watcher: Watcher,
    view: View,
    /// The throughput and the score, newest last.
    history: VecDeque<[Option<f64>; 2]>,
    has_ended: bool,
}

struct Screen {
    runs: BTreeMap<u32, WatchedRun>,
    attached: Option<u32>,
    /// The selected rows in the list of runs, and in the table of processes.
    rows: [TableState; 2],
}

/// Runs until the user leaves. With no `owner` it starts at the list, unless that has one run.
pub fn show(owner: Option<u32>) -> Result<()> {
    let (signals, found) = (Signals::listen()?, owners());
    let attached = owner.or(found.first().copied().filter(|_| found.len() == 1));
    let mut screen =
        Screen { runs: BTreeMap::new(), attached, rows: [TableState::new().with_selected(0); 2] };
    let mut terminal = ratatui::try_init().cannot("use the terminal")?;
    // Reading a terminal that has hung up never returns. This thread learns of that when it next draws.
    let (sender, events) = std::sync::mpsc::channel();
    std::thread::spawn(move || while sender.send(event::read()).is_ok() {});
    let mut run = || {
        let mut due = Instant::now();
        while signals.stop().is_none() {
            if Instant::now() >= due {
                due = Instant::now() + 2 * PERIOD;
                screen.sample();
            }
            terminal.draw(|frame| draw::screen(frame, &mut screen))?;
            if let Ok(event) = events.recv_timeout(due.saturating_duration_since(Instant::now()))
                && !screen.handle_event(&event?)
            {
                break;
            }
        }
        std::io::Result::Ok(())
    };
    let outcome = run().and(terminal.show_cursor());
    // Its drop would panic, in reporting a lost terminal to that terminal.
    std::mem::forget(terminal);
    outcome.and(ratatui::try_restore()).cannot("use the terminal")
}

impl Screen {
    fn sample(&mut self) {
        for run in self.runs.values_mut().filter(|run| !run.has_ended) {
            run.has_ended = !run.watcher.is_alive();
            if !run.has_ended {
                run.view = run.watcher.look();
                run.history.drain(..run.history.len().saturating_sub(HISTORY - 1));
                run.history.push_back([Some(run.view.throughput), run.view.score().1]);
            }
        }
        self.runs
            .retain(|&owner, run| !run.has_ended && run.view.kind.is_some() || self.attached == Some(owner));
        for owner in owners().into_iter().chain(self.attached) {
            self.runs.entry(owner).or_insert_with(|| {
                let mut watcher = Watcher::new(owner);
                WatchedRun { view: watcher.look(), watcher, history: VecDeque::new(), has_ended: false }
            });
        }
    }

    /// Acts on a key. Returns false if the user leaves.
    fn handle_event(&mut self, event: &Event) -> bool {
        let Some(key) = event.as_key_press_event() else { return true };
        let rows = &mut self.rows[usize::from(self.attached.is_some())];
        match key.code {
            KeyCode::Char('q') => return false,
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Down | KeyCode::Char('j') => rows.select_next(),
            KeyCode::Up | KeyCode::Char('k') => rows.select_previous(),
            KeyCode::Enter => {
                self.attached = self.attached.or(self.runs.keys().nth(rows.selected().unwrap_or(0)).copied())
            }
            KeyCode::Esc | KeyCode::Backspace => self.attached = None,
            _ => {}
        }
        true
    }
}
