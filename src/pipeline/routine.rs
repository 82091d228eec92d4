//! What a routine implements, and what it is given in a step.

use std::time::Instant;

use super::Item;
use crate::error::{BoxError, Error, Result};

/// One stage of a pipeline. It is made in its component's process, and made again after a crash.
///
/// A step's input, its outputs and what `save` returns are committed together. So if a step keeps nothing
/// else, a crash neither loses nor repeats an item. Its effects on the outside world may be repeated.
pub trait Routine {
    /// Whether the routine has no input queue, and is stepped until it calls [`Turn::end`].
    fn is_source(&self) -> bool {
        false
    }

    /// Opens what the routine needs. `saved` is what `save` gave at the last commit, and is empty at first.
    fn set_up(&mut self, _saved: &[u8]) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs just before each step.
    fn before_step(&mut self, _turn: &mut Turn) -> Result<(), BoxError> {
        Ok(())
    }

    /// Takes the turn's item, and emits any number.
    fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError>;

    /// Runs after each step that has not failed.
    fn after_step(&mut self, _turn: &mut Turn) -> Result<(), BoxError> {
        Ok(())
    }

    /// Emits what the routine holds: at the time given to [`Turn::hold`], at the end of the stream, and before it is
    /// removed, changed or stopped.
    fn flush(&mut self, _turn: &mut Turn) -> Result<(), BoxError> {
        Ok(())
    }

    /// What must survive a crash, in up to 1 MB.
    fn save(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Takes one parameter's new value, and returns whether it has. If not, the routine is made again with
    /// the new parameters, and set up with what it has saved.
    fn set(&mut self, _name: &str, _value: &serde_json::Value) -> Result<bool, BoxError> {
        Ok(false)
    }

    /// Runs when the routine ends or its component is stopped, but not after a crash.
    fn clean_up(&mut self) -> Result<(), BoxError> {
        Ok(())
    }
}

/// One step's input, outputs and wishes. If the step fails, none of it counts.
#[derive(Default)]
pub struct Turn {
    pub(super) number: u64,
    pub(super) item: Option<Item>,
    pub(super) emitted: Vec<Item>,
    pub(super) hold: Option<Option<Instant>>,
    pub(super) rest: Option<Instant>,
    pub(super) is_last: bool,
    pub(super) is_idle: bool,
    /// Whether this is the flush after a stream that has run to its end, with no stop or failure.
    pub(super) is_after_whole_stream: bool,
}

impl Turn {
    /// The steps before this one, failed ones included. A source can take it for its position.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The input, unless it has been taken.
    pub fn item(&self) -> Option<&Item> {
        self.item.as_ref()
    }

    /// Takes the input. Fails in a source, in `flush`, and the second time.
    pub fn take(&mut self) -> Result<Item> {
        self.item.take().ok_or_else(|| Error::invalid("this turn has no item to take"))
    }

    /// Sends an item to each of the routine's output queues.
    pub fn emit(&mut self, item: Item) {
        self.emitted.push(item);
    }

    /// What has been emitted so far.
    pub fn emitted(&mut self) -> &mut Vec<Item> {
        &mut self.emitted
    }

    /// Puts the commit off, because the routine still has inputs in its memory. After a crash, it gets them
    /// again. It is flushed at `until`, if no step has committed by then.
    pub fn hold(&mut self, until: Option<Instant>) {
        self.hold = Some(until);
    }

    /// Asks for no step before then. The component's other routines go on.
    pub fn rest_until(&mut self, time: Instant) {
        self.rest = Some(time);
    }

    /// Says that a source has nothing yet, so that this step does not count in [`number`](Self::number).
    pub fn idle(&mut self) {
        self.is_idle = true;
    }

    /// Ends a source's stream after what it has emitted. Any step that calls this and then fails
    /// cannot be skipped.
    pub fn end(&mut self) {
        self.is_last = true;
    }
}
