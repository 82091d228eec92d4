//! The logger process and its files.
//!
//! Each process sends on a ring of its own, so its records keep their order. The logger releases
//! a record only after writing it, and commits its position in every ring together with the lengths
//! of the metrics files. A replacement cuts the files back to those lengths and reads on from
//! those positions, so a killed logger neither loses nor repeats a metric. It may repeat text lines.
//!
//! A record that cannot be written stays in its ring too, which lets a program's logger outlast a full disk.

mod flush;
mod lock;
mod machine;
mod main_loop;
mod media;
mod metrics;
mod program;
mod record;
mod resume;
mod sender;
mod shared;
mod sink;
mod tensorboard;
mod text;
mod writer;

pub use lock::{join_folder_lock, lock_folder};
pub use machine::machine_facts;
pub use metrics::{METRICS_FILE, Metrics, RESERVED_NAMES};
pub use program::ProgramLogger;
pub use record::Record;
pub use sender::LogSender;
pub use shared::{LogAddress, LogRings, SharedLog};
pub use sink::Sink;
pub use tensorboard::EVENTS_FILE;
pub use text::LOGS_FOLDER;

/// Seconds since 1970, to the millisecond.
pub fn now() -> f64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1000.0
}
