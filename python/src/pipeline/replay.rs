//! Checks that a pipeline's source gives the same items when it is run again from its beginning.

use std::hash::{Hash, Hasher};

use ringfeed::internals::{decode, encode};
use ringfeed::pipeline::{Item, Value};
use xxhash_rust::xxh3::Xxh3Default;

/// The digests of a source's steps, in this run of it and in the earlier ones.
#[derive(Default)]
pub struct Replay {
    /// The steps of this run.
    pub steps: u64,
    /// The digest of all those steps.
    digest: u64,
    /// The steps and the digest after each of the first 64 steps, each power of two, and the furthest step.
    checkpoints: Vec<(u64, u64)>,
}

impl Replay {
    pub fn restore(saved: &[u8]) -> Self {
        Self { checkpoints: decode(saved).unwrap_or_default(), ..Self::default() }
    }

    pub fn save(&self) -> Vec<u8> {
        let mut saved = Vec::new();
        encode(&self.checkpoints, &mut saved).map(|()| saved).unwrap_or_default()
    }

    /// Counts a step that gave `items`. Returns false if an earlier run had given others by then.
    pub fn add(&mut self, items: &[Item]) -> bool {
        let mut hasher = Xxh3Default::new();
        self.digest.hash(&mut hasher);
        for item in items {
            let mut fields: Vec<_> = item.fields().collect();
            fields.sort_unstable_by_key(|&(name, _)| name);
            fields.len().hash(&mut hasher);
            for (name, value) in fields {
                name.hash(&mut hasher);
                hash_value(value, &mut hasher);
            }
        }
        (self.steps, self.digest) = (self.steps + 1, hasher.finish());
        let furthest = self.checkpoints.last().map_or(0, |&(steps, _)| steps);
        if self.steps <= furthest {
            return self
                .checkpoints
                .iter()
                .all(|&(steps, digest)| steps != self.steps || digest == self.digest);
        }
        if furthest > 64 && !furthest.is_power_of_two() {
            self.checkpoints.pop();
        }
        self.checkpoints.push((self.steps, self.digest));
        true
    }
}

fn hash_value(value: &Value, hasher: &mut Xxh3Default) {
    std::mem::discriminant(value).hash(hasher);
    match value {
        Value::Tensor(tensor) => (tensor.dtype(), tensor.shape(), tensor.bytes()).hash(hasher),
        Value::Text(text) => text.hash(hasher),
        Value::Bytes(bytes) => bytes.hash(hasher),
        Value::List(values) => {
            values.len().hash(hasher);
            for value in values.iter() {
                hash_value(value, hasher);
            }
        }
        _ => {}
    }
}
