//! The process `rf:bridge`. All that its replacement needs is in shared memory.

mod receive;
mod send;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::sleep;

use super::shared::{LINK, MAX_MESSAGES, PeerStatus, RunConfig, SharedState, SharedStateAddress};
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::process::{Board, Body, Gauge, OWNER, ProcessHandle, Stage, clock, keep_freed_memory};
use crate::shm::{ChannelReader, Waiter};

const TICK: Duration = Duration::from_millis(200);
/// The nanoseconds of polling after any traffic, since an answer is likely and a wake-up is slow.
const SPIN: u64 = Waiter::SPIN.as_nanos() as u64;
/// Lets the last receipt leave before the process does.
const LINGER: Duration = Duration::from_millis(20);

struct Link {
    run: RunConfig,
    shared: SharedState,
    board: Board,
    outgoing: Mutex<ChannelReader>,
    peer_status: Mutex<PeerStatus>,
    /// Whether the peer has given a sign of life since the last tick.
    is_heard: AtomicBool,
    /// When there was last any traffic, by [`clock`].
    active: AtomicU64,
    /// The trainer has queued a message.
    queued: Notify,
    /// There is traffic, or the bell has rung.
    traffic: Notify,
    /// Somebody has called, so calling back is worth a try.
    called: Notify,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

/// What the bridge's process runs.
pub(super) fn entry((run, address): (RunConfig, SharedStateAddress)) -> Result<Body<'static>> {
    Ok(Box::new(move |process| {
        keep_freed_memory();
        let shared = SharedState::attach(address)?;
        let link = Arc::new(Link {
            run: run.clone(),
            board: process.board().clone(),
            outgoing: shared.outgoing.reader(0)?.into(),
            peer_status: shared.peer_status()?.into(),
            shared,
            is_heard: false.into(),
            active: 0.into(),
            queued: Notify::new(),
            traffic: Notify::new(),
            called: Notify::new(),
        });
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().cannot("start the bridge")?;
        let outcome = runtime.block_on(async {
            tokio::select! {
                outcome = receive::serve(&link) => outcome,
                outcome = send::run(&link) => outcome,
                outcome = link.watch_peer(process) => outcome,
                outcome = async { tokio::spawn(Arc::clone(&link).follow_trainer()).await } => outcome.cannot("follow the trainer"),
            }
        });
        runtime.shutdown_background();
        outcome
    }))
}

impl Link {
    fn change<T>(&self, change: impl FnOnce(&mut PeerStatus) -> T) -> T {
        let mut peer_status = lock(&self.peer_status);
        let result = change(&mut peer_status);
        self.shared.peer_status.publish(&peer_status, &[]).expect("its texts are short");
        self.board.ring(OWNER);
        result
    }

    fn fail(&self, kind: ErrorKind, message: impl std::fmt::Display) {
        self.change(|peer_status| _ = peer_status.fatal_error.get_or_insert(Error::new(kind, message)));
    }

    fn note_traffic(&self) {
        if clock() - self.active.swap(clock(), Relaxed) > SPIN {
            self.traffic.notify_one();
        }
    }

    /// Finds a dead peer. It counts ticks, so time spent suspended counts for nothing.
    async fn watch_peer(&self, process: &ProcessHandle) -> Result<()> {
        let (mut silence, limit) = (Duration::ZERO, self.run.settings.peer_timeout);
        loop {
            process.begin(None);
            sleep(TICK).await;
            process.progress();
            let channels = [("outgoing", &self.shared.outgoing), ("incoming", &self.shared.incoming)];
            self.board.show(&channels.map(|(name, channel)| Gauge {
                name: name.to_owned(),
                used: channel.held() as u64,
                capacity: MAX_MESSAGES as u64,
            }));
            let is_silent = !self.is_heard.swap(false, Relaxed) && lock(&self.peer_status).has_answered;
            silence = if is_silent { silence + TICK } else { Duration::ZERO };
            if (limit..limit.saturating_add(TICK)).contains(&silence) {
                self.fail(
                    ErrorKind::PeerLost,
                    format_args!("the peer has given no sign of life for {limit:?}"),
                );
            }
        }
    }

    /// Passes the trainer's news on until the stop event. It spins by the rules of a [`Waiter`], but cannot
    /// block in one, since the sockets are served between its turns. A futex cannot be polled, so between bursts
    /// of traffic a thread sleeps on the bell.
    async fn follow_trainer(self: Arc<Self>) {
        let (link, (arm, armed)) = (Arc::clone(&self), mpsc::sync_channel(1));
        std::thread::spawn(move || {
            let process = ProcessHandle::new(&link.board, LINK);
            for seen in armed {
                while !process.sleep(|| link.shared.outgoing.count() != seen) {}
                link.traffic.notify_one();
            }
        });
        let (process, mut seen) = (ProcessHandle::new(&self.board, LINK), self.shared.outgoing.count());
        while !process.should_stop() {
            if std::mem::replace(&mut seen, self.shared.outgoing.count()) != seen {
                self.active.store(clock(), Relaxed);
                self.queued.notify_one();
            } else if clock() - self.active.load(Relaxed) >= SPIN || !process.give_way() {
                let _ = arm.try_send(seen);
                self.board.stage_times(LINK).enter(Stage::Waiting);
                self.traffic.notified().await;
                self.board.stage_times(LINK).enter(Stage::Own);
                continue;
            }
            tokio::task::yield_now().await;
        }
        sleep(LINGER).await;
    }
}
