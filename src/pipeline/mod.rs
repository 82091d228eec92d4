//! Routines in supervised processes, joined by bounded queues. `docs/reference/pipelines.md` has the rules.
//!
//! ```no_run
//! use ringfeed::BoxError;
//! use ringfeed::pipeline::{Pipeline, Queue, Routine, Spec, Turn};
//!
//! #[derive(serde::Deserialize)]
//! struct Tag {
//!     text: String,
//! }
//!
//! impl Routine for Tag {
//!     fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
//!         let item = turn.take()?.with("tag", self.text.as_str());
//!         turn.emit(item);
//!         Ok(())
//!     }
//! }
//!
//! let report = Pipeline::new()
//!     .register("tag", |tag: Tag| Ok(tag))
//!     .queue("files", Queue::new(64))
//!     .queue("tagged", Queue::new(64))
//!     .routine("input.read", Spec::new("read").set("path", "pets").output("files"))
//!     .routine("output.tag", Spec::new("tag").set("text", "new").input("files").output("tagged"))
//!     .routine("output.write", Spec::new("write").set("path", "pets.csv").input("tagged"))
//!     .run()?;
//! println!("{report}");
//! # Ok::<(), ringfeed::Error>(())
//! ```

mod builder;
mod built_in;
mod component;
mod config;
pub(crate) mod control;
mod controller;
mod item;
pub(crate) mod registry;
mod report;
mod routine;
mod runner;
mod state;
mod validate;
mod wiring;

pub use builder::Pipeline;
pub use config::{Queue, Spec};
pub use item::{Item, Value};
pub use report::{ComponentReport, QueueReport, Report, RoutineReport};
pub use routine::{Routine, Turn};
