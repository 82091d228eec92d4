//! The owner's signals during a run.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::time::Duration;

use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::low_level;

use crate::error::{Attempt, Result};

/// `timeout` and some launchers deliver one interrupt twice. Fingers are slower than this.
const ECHO: Duration = Duration::from_millis(50);

/// How many `Signals` are alive.
static LISTENERS: AtomicU64 = AtomicU64::new(0);
static CHECKPOINT: AtomicBool = AtomicBool::new(false);
/// The first signal that asked for a stop, or 0.
static STOP: AtomicI32 = AtomicI32::new(0);
static STOP_NANOS: AtomicU64 = AtomicU64::new(0);

/// While this lives, SIGINT, SIGTERM and SIGHUP ask for a stop, and SIGUSR1 for a checkpoint. A
/// second SIGINT exits at once. Afterwards each signal does what it did before.
pub struct Signals(());

impl Signals {
    /// Starts listening.
    pub fn listen() -> Result<Self> {
        static INSTALLED: OnceLock<Result<()>> = OnceLock::new();
        if LISTENERS.load(SeqCst) == 0 {
            STOP.store(0, SeqCst);
            CHECKPOINT.store(false, SeqCst);
        }
        LISTENERS.fetch_add(1, SeqCst);
        let signals = Self(());
        INSTALLED
            .get_or_init(|| [SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2].into_iter().try_for_each(install))
            .clone()?;
        Ok(signals)
    }

    /// The signal that asked for a stop.
    pub fn stop(&self) -> Option<i32> {
        Some(STOP.load(SeqCst)).filter(|&signal| signal != 0)
    }

    /// Whether a checkpoint was asked for since the last call.
    pub fn take_checkpoint(&self) -> bool {
        CHECKPOINT.swap(false, SeqCst)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        LISTENERS.fetch_sub(1, SeqCst);
    }
}

/// signal-hook cannot put a default action back, so the handler stays and plays it when asked.
fn install(signal: c_int) -> Result<()> {
    // SAFETY: only reads the current action into a zeroed, and so valid, `sigaction`.
    let previous = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    };
    if signal == SIGHUP && previous == libc::SIG_IGN {
        // Started under `nohup`.
        return Ok(());
    }
    let handler = move || {
        if LISTENERS.load(SeqCst) > 0 {
            record(signal);
        } else if previous == libc::SIG_DFL {
            let _ = low_level::emulate_default_handler(signal);
        }
    };
    // SAFETY: the handler uses only atomics, `clock_gettime` and signal-hook's signal-safe calls.
    unsafe { low_level::register(signal, handler) }.map(drop).cannot("handle signals")
}

fn record(signal: c_int) {
    let now = super::clock();
    match signal {
        SIGUSR1 => CHECKPOINT.store(true, SeqCst),
        SIGUSR2 => {}
        _ if STOP.load(SeqCst) == 0 => {
            STOP_NANOS.store(now, SeqCst);
            STOP.store(signal, SeqCst);
        }
        SIGINT if now.saturating_sub(STOP_NANOS.load(SeqCst)) > ECHO.as_nanos() as u64 => {
            low_level::exit(128 + SIGINT)
        }
        _ => {}
    }
}
