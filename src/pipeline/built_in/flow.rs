//! `batch` and `pace`.

use std::time::{Duration, Instant};

use serde::Deserialize;

use crate::error::BoxError;
use crate::pipeline::{Item, Routine, Turn, Value};
use crate::tensor::Tensor;

const MAX_BATCH: usize = 65_536;
const MAX_SECONDS: f64 = 1e9;

#[derive(Deserialize)]
pub(super) struct ItemBatcher {
    size: usize,
    /// The most seconds that a batch waits after its first item.
    max_wait: Option<f64>,
    #[serde(skip)]
    items: Vec<Item>,
    #[serde(skip)]
    due: Option<Instant>,
}

impl ItemBatcher {
    pub fn checked(self) -> Result<Self, BoxError> {
        if !(1..=MAX_BATCH).contains(&self.size) {
            return Err(format!("the size must be 1 to {MAX_BATCH}").into());
        }
        if self.max_wait.is_some_and(|seconds| !(0.0..MAX_SECONDS).contains(&seconds)) {
            return Err("max_wait must be 0 or more seconds".into());
        }
        Ok(self)
    }
}

/// What two items must share to be in one batch.
fn form(item: &Item) -> Vec<String> {
    let field = |(name, value): (&str, &Value)| {
        value
            .tensor()
            .map_or(name.to_owned(), |tensor| format!("{name}: {}{:?}", tensor.dtype(), tensor.shape()))
    };
    let mut fields: Vec<_> = item.fields().map(field).collect();
    fields.sort();
    fields
}

impl Routine for ItemBatcher {
    fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        let item = turn.take()?;
        match self.items.first().map(form) {
            _ if item.is_batch() => return Err("it is a batch already".into()),
            Some(first) if first != form(&item) => {
                return Err(format!("it has {:?}, and its batch has {first:?}", form(&item)).into());
            }
            Some(_) => {}
            None => self.due = self.max_wait.map(|seconds| Instant::now() + Duration::from_secs_f64(seconds)),
        }
        self.items.push(item);
        if self.items.len() < self.size {
            turn.hold(self.due);
            return Ok(());
        }
        self.flush(turn)
    }

    fn flush(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        let (mut items, mut batch) = (std::mem::take(&mut self.items), Item::batch());
        let Some(first) = items.first().cloned() else { return Ok(()) };
        for (name, value) in first.fields() {
            let values = items.iter_mut().map(|item| item.remove(name)).collect::<Result<Vec<_>, _>>()?;
            batch = match value {
                Value::Tensor(first) => {
                    let rows = values
                        .iter()
                        .map(|value| value.tensor().map(Tensor::bytes))
                        .collect::<Result<Vec<_>, _>>()?;
                    let shape = [&[rows.len()], first.shape()].concat();
                    batch.with(name, Tensor::from_bytes(first.dtype(), &shape, rows.concat())?)
                }
                _ => batch.with(name, Value::List(values)),
            };
        }
        turn.emit(batch);
        Ok(())
    }
}

#[derive(Deserialize)]
pub(super) struct Pacer {
    /// Items a second.
    rate: f64,
    #[serde(skip)]
    due: Option<Instant>,
}

impl Pacer {
    pub fn checked(self) -> Result<Self, BoxError> {
        if self.rate > 1.0 / MAX_SECONDS { Ok(self) } else { Err("the rate must be above zero".into()) }
    }
}

impl Routine for Pacer {
    fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        let (item, now, interval) = (turn.take()?, Instant::now(), Duration::from_secs_f64(1.0 / self.rate));
        // Waking a little late is made up for, but a pause earns no burst.
        let last = self.due.filter(|&due| now.duration_since(due) < Duration::from_millis(5));
        turn.rest_until(*self.due.insert(last.unwrap_or(now) + interval));
        turn.emit(item);
        Ok(())
    }
}
