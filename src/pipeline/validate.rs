//! What is checked before a pipeline starts, and before each change.

use std::collections::BTreeSet;

use toml::de::DeTable;

use super::Spec;
use super::config::{Config, RoutineName};
use super::registry::Registry;

const MAX_CAPACITY: usize = 10_000;
const MAX_COMPONENTS: usize = 255;
/// Each routine takes descriptors in the owner.
const MAX_ROUTINES: usize = 256;

/// What is wrong, and the keys that lead to it.
pub(super) struct ConfigError {
    keys: Vec<String>,
    pub problem: String,
}

fn config_error(keys: &[&str], problem: impl ToString) -> Result<(), ConfigError> {
    Err(ConfigError { keys: keys.iter().map(ToString::to_string).collect(), problem: problem.to_string() })
}

impl ConfigError {
    /// The line of the deepest of its keys that `text` has.
    pub fn line(&self, text: &str) -> Option<usize> {
        let root = DeTable::parse(text).ok()?;
        let (mut table, mut start) = (Some(root.get_ref()), None);
        for wanted in &self.keys {
            let Some((key, value)) = table.and_then(|table| table.get_key_value(wanted.as_str())) else {
                break;
            };
            (table, start) = (value.get_ref().as_table(), Some(key.span().start));
        }
        Some(1 + text[..start?].matches('\n').count())
    }
}

fn check_name(keys: &[&str]) -> Result<(), ConfigError> {
    let name = keys[keys.len() - 1];
    if (1..=64).contains(&name.len())
        && name.chars().all(|letter| letter.is_alphanumeric() || "-_".contains(letter))
    {
        return Ok(());
    }
    config_error(
        keys,
        format_args!("{name:?} is no name: use up to 64 letters, digits, hyphens and underscores"),
    )
}

impl Config {
    pub(super) fn check(&self, registry: &Registry<'_>) -> Result<(), ConfigError> {
        if self.deadline.is_some_and(|seconds| !(1e-3..1e9).contains(&seconds)) {
            return config_error(&["deadline"], "the deadline must be a positive number of seconds");
        }
        if !(1..=MAX_COMPONENTS).contains(&self.components.len()) || self.routines().count() > MAX_ROUTINES {
            let limits = format_args!("1 to {MAX_COMPONENTS} components, and up to {MAX_ROUTINES} routines");
            return config_error(
                &["components"],
                format_args!("a pipeline has {limits}, as [components.COMPONENT.ROUTINE]"),
            );
        }
        for (name, queue) in &self.queues {
            check_name(&["queues", name])?;
            if !(1..=MAX_CAPACITY).contains(&queue.capacity) {
                return config_error(
                    &["queues", name, "capacity"],
                    format_args!("the capacity must be 1 to {MAX_CAPACITY}"),
                );
            }
        }
        for name in self.components.keys() {
            check_name(&["components", name])?;
        }
        for (name, spec) in self.routines() {
            self.check_routine(&name, spec, registry)?;
        }
        Ok(())
    }

    fn check_routine(
        &self,
        name: &RoutineName,
        spec: &Spec,
        registry: &Registry<'_>,
    ) -> Result<(), ConfigError> {
        let (component, routine) = name;
        let refuse = |key: &str, problem: &dyn std::fmt::Display| {
            config_error(
                &["components", component, routine, key],
                format_args!("routine `{component}.{routine}`: {problem}"),
            )
        };
        check_name(&["components", component, routine])?;
        let outputs = spec.output.iter().map(|queue| ("output", queue));
        for (key, queue) in spec.input.iter().map(|queue| ("input", queue)).chain(outputs) {
            if !self.queues.contains_key(queue) {
                let known = Vec::from_iter(self.queues.keys().map(String::as_str));
                return refuse(key, &format_args!("there is no queue `{queue}`, only {known:?}"));
            }
        }
        let is_source = match registry.make(spec, &self.folder) {
            Ok(made) => made.is_source(),
            Err((key, problem)) => return refuse(&key.unwrap_or_default(), &problem),
        };
        match &spec.input {
            None if !is_source => refuse("", &"it needs an `input` queue"),
            Some(_) if is_source => refuse("input", &"it is a source, and takes no input"),
            _ if BTreeSet::from_iter(&spec.output).len() < spec.output.len() => {
                refuse("output", &"a queue is named twice")
            }
            Some(queue) if let Some((first, other)) = self.reader_of(queue).filter(|first| first != name) => {
                refuse(
                    "input",
                    &format_args!("`{first}.{other}` reads `{queue}` too, and a queue has one reader"),
                )
            }
            _ if let Some((first, other)) = self.other_user_of_file(name, spec) => {
                refuse("path", &format_args!("it would overwrite the file of `{first}.{other}`"))
            }
            Some(queue) if self.reaches(spec, queue) => {
                refuse("output", &format_args!("its items would come back to `{queue}`"))
            }
            _ => Ok(()),
        }
    }

    /// Another built-in routine that reads or writes the file that this one writes.
    fn other_user_of_file(&self, name: &RoutineName, spec: &Spec) -> Option<RoutineName> {
        let file = |spec: &Spec| {
            let path = self.folder.join(spec.parameters.get("path")?.as_str().filter(|&path| path != "-")?);
            Some(path.canonicalize().unwrap_or(path)).filter(|path| path.is_file() || !path.exists())
        };
        let own = file(spec).filter(|_| spec.is("write"))?;
        let mut others =
            self.routines().filter(|(other, spec)| other != name && (spec.is("read") || spec.is("write")));
        others.find(|(_, spec)| file(spec).as_ref() == Some(&own)).map(|(other, _)| other)
    }

    /// Has a `read` that feeds a `predict` read its data as that run's was, so that columns go by name.
    pub(super) fn match_readers(&mut self) {
        let run_after = |spec: &Spec| {
            let mut next = spec.output.first();
            for _ in 0..MAX_ROUTINES {
                let reader = self.spec(&self.reader_of(next?)?)?;
                if !reader.is("batch") && !reader.is("pace") {
                    return reader.parameters.get("run").filter(|_| reader.is("predict")).cloned();
                }
                next = reader.output.first();
            }
            None
        };
        let is_open = |spec: &Spec| {
            spec.is("read")
                && ["run", "label_column", "ignore_columns"]
                    .iter()
                    .all(|key| !spec.parameters.contains_key(*key))
        };
        let open = self.routines().filter(|(_, spec)| is_open(spec));
        let found: Vec<_> = open.filter_map(|(name, spec)| Some((name, run_after(spec)?))).collect();
        for ((component, routine), run) in found {
            if let Some(spec) = self.components.entry(component).or_default().get_mut(&routine) {
                spec.parameters.insert("run".to_owned(), run);
            }
        }
    }

    /// Whether what a routine emits can get to the queue `goal`.
    fn reaches(&self, spec: &Spec, goal: &String) -> bool {
        let (mut seen, mut next) = (BTreeSet::new(), Vec::from_iter(&spec.output));
        while let Some(queue) = next.pop() {
            if seen.insert(queue)
                && let Some(reader) = self.reader_of(queue).and_then(|name| self.spec(&name))
            {
                next.extend(&reader.output);
            }
        }
        seen.contains(goal)
    }

    /// Fails for a queue with only one end, which would wait for ever unless the other is added later.
    pub(super) fn check_ends(&self) -> Result<(), ConfigError> {
        for queue in self.queues.keys() {
            let missing = match (self.writers_of(queue).next(), self.reader_of(queue)) {
                (Some(_), None) => "reads",
                (None, Some(_)) => "writes to",
                _ => continue,
            };
            return config_error(
                &["queues", queue],
                format_args!("no routine {missing} the queue `{queue}`"),
            );
        }
        Ok(())
    }
}
