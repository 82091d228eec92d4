//! A pipeline's description, as its file has it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize};

pub(super) const VERSION: i64 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Config {
    pub version: Option<i64>,
    /// Where relative paths start.
    pub folder: PathBuf,
    /// Whether the pipeline goes on after its streams have ended or a component has failed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stay: bool,
    /// The time limit for one step, in seconds.
    pub deadline: Option<f64>,
    pub queues: BTreeMap<String, Queue>,
    pub components: BTreeMap<String, BTreeMap<String, Spec>>,
}

/// A routine's component, and its name there.
pub(super) type RoutineName = (String, String);

impl Config {
    pub fn routines(&self) -> impl Iterator<Item = (RoutineName, &Spec)> {
        self.components.iter().flat_map(|(component, routines)| {
            routines.iter().map(move |(routine, spec)| ((component.clone(), routine.clone()), spec))
        })
    }

    pub fn spec(&self, (component, routine): &RoutineName) -> Option<&Spec> {
        self.components.get(component)?.get(routine)
    }

    pub fn reader_of(&self, queue: &str) -> Option<RoutineName> {
        self.routines().find(|(_, spec)| spec.input.as_deref() == Some(queue)).map(|(name, _)| name)
    }

    pub fn writers_of(&self, queue: &str) -> impl Iterator<Item = RoutineName> {
        self.routines()
            .filter(move |(_, spec)| spec.output.iter().any(|output| output == queue))
            .map(|(name, _)| name)
    }
}

/// A queue's options. It has one reader, and a ring of this capacity for each of its writers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Queue {
    pub(super) capacity: usize,
    pub(super) when_full: WhenFull,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum WhenFull {
    Block,
    #[serde(alias = "drop_oldest")]
    DropOldest,
}

impl Default for Queue {
    fn default() -> Self {
        Self::new(64)
    }
}

impl Queue {
    /// A queue for 1 to 10,000 items, whose writers wait while it is full.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, when_full: WhenFull::Block }
    }

    /// Makes a full queue drop its oldest item instead.
    pub fn drop_oldest(self) -> Self {
        Self { when_full: WhenFull::DropOldest, ..self }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ErrorPolicy {
    #[default]
    #[serde(alias = "fail")]
    Stop,
    Skip,
}

/// A routine's type, queues and parameters.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct Spec {
    #[serde(rename = "type")]
    pub(super) kind: String,
    pub(super) input: Option<String>,
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub(super) output: Vec<String>,
    #[serde(default)]
    pub(super) on_error: ErrorPolicy,
    #[serde(flatten)]
    pub(super) parameters: toml::Table,
    /// The first parameter that TOML has no form for.
    #[serde(skip)]
    pub(super) invalid_parameter: Option<String>,
}

fn one_or_many<'de, D: Deserializer<'de>>(reader: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a queue's name, or a list of them")]
    enum Names {
        One(String),
        Many(Vec<String>),
    }
    Names::deserialize(reader).map(|names| match names {
        Names::One(name) => vec![name],
        Names::Many(names) => names,
    })
}

impl Spec {
    /// A routine of a built-in or registered type.
    pub fn new(kind: &str) -> Self {
        Self {
            kind: kind.to_owned(),
            input: None,
            output: Vec::new(),
            on_error: ErrorPolicy::Stop,
            parameters: toml::Table::new(),
            invalid_parameter: None,
        }
    }

    pub(super) fn is(&self, kind: &str) -> bool {
        self.kind.eq_ignore_ascii_case(kind)
    }

    /// Sets the queue that the routine reads.
    pub fn input(self, queue: &str) -> Self {
        Self { input: Some(queue.to_owned()), ..self }
    }

    /// Adds a queue that gets all that the routine emits.
    pub fn output(mut self, queue: &str) -> Self {
        self.output.push(queue.to_owned());
        self
    }

    /// Skips an item whose step fails, with a warning. By default, that stops the component.
    pub fn skip_errors(self) -> Self {
        Self { on_error: ErrorPolicy::Skip, ..self }
    }

    /// Sets a parameter.
    pub fn set(mut self, name: &str, value: impl Serialize) -> Self {
        match toml::Value::try_from(value) {
            Ok(value) => _ = self.parameters.insert(name.to_owned(), value),
            Err(_) => self.invalid_parameter = self.invalid_parameter.or(Some(name.to_owned())),
        }
        self
    }
}
