//! What `ringfeed ctl` asks of a running pipeline. A change is made whole, or not at all.

use std::time::{Duration, Instant};

use super::{ComponentHandle, ComponentState, Controller, TICK};
use crate::error::{Error, Result};
use crate::pipeline::Spec;
use crate::pipeline::config::{Config, RoutineName};
use crate::pipeline::control::ControlRequest;
use crate::shm::Channel;

/// How long a component may take to finish its step and follow a change.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(60);

/// Makes a table from words such as `size=32`. A value that is no TOML is text.
fn table(settings: &[String]) -> Result<toml::Table> {
    let entry = |setting: &String| {
        let (key, text) = setting
            .split_once('=')
            .ok_or_else(|| Error::invalid(format_args!("`{setting}` is not KEY=VALUE")))?;
        let value = text.trim().parse().ok().filter(|value: &toml::Value| !value.is_datetime());
        Ok((key.trim().to_owned(), value.unwrap_or_else(|| text.into())))
    };
    settings.iter().map(entry).collect()
}

fn parsed<T: serde::de::DeserializeOwned>(table: toml::Table) -> Result<T> {
    table.try_into().map_err(|cause| Error::invalid(cause.to_string().trim_end().replace('\n', " ")))
}

impl Controller<'_> {
    pub(super) fn handle(&mut self, request: ControlRequest) -> Result<String> {
        let mut config = self.config.clone();
        match request {
            ControlRequest::List { .. } | ControlRequest::Export => return self.answer_query(&request),
            _ if self.is_draining => return Err(Error::invalid("the pipeline is ending")),
            ControlRequest::Stop { component } => return self.stop(self.index_of(&component)?),
            ControlRequest::Start { component } => return self.revive(self.index_of(&component)?),
            ControlRequest::AddQueue { queue, settings } => {
                if config.queues.insert(queue.clone(), parsed(table(&settings)?)?).is_some() {
                    return Err(Error::invalid(format_args!("there is a queue `{queue}` already")));
                }
            }
            ControlRequest::RemoveQueue { queue } => {
                self.check_unused(&queue)?;
                if config.queues.remove(&queue).is_none() {
                    return Err(Error::invalid(format_args!("there is no queue `{queue}`")));
                }
            }
            ControlRequest::Add { routine, kind, settings } => {
                let (name, mut table) = (self.name(&routine)?, table(&settings)?);
                table.insert("type".to_owned(), kind.into());
                let spec = parsed(table)?;
                self.check_readers_run(&spec)?;
                if config.components.entry(name.0).or_default().insert(name.1, spec).is_some() {
                    return Err(Error::invalid(format_args!("there is a routine `{routine}` already")));
                }
            }
            ControlRequest::Remove { routine } => {
                let (component, routine) = self.existing(&routine)?;
                config.components.entry(component).or_default().remove(&routine);
            }
            ControlRequest::Set { routine, settings } => {
                let ((component, routine), changes) = (self.existing(&routine)?, table(&settings)?);
                if let Some(key) = ["type", "input", "output"].iter().find(|key| changes.contains_key(**key))
                {
                    return Err(Error::invalid(format_args!(
                        "to change its {key}, remove the routine and add it again"
                    )));
                }
                let routines = config.components.entry(component).or_default();
                let old = toml::Table::try_from(&routines[&routine]).map_err(Error::invalid)?;
                routines.insert(routine, parsed(old.into_iter().chain(changes).collect())?);
            }
        }
        self.change(config).map(|()| String::new())
    }

    /// Answers a request that changes nothing.
    fn answer_query(&self, request: &ControlRequest) -> Result<String> {
        match request {
            ControlRequest::List { json: true } => {
                serde_json::to_string(&self.report()?).map_err(Error::invalid)
            }
            ControlRequest::List { json: false } => Ok(self.report()?.to_string()),
            ControlRequest::Export => {
                let stay = self.config.stay || self.config.check_ends().is_err();
                toml::to_string(&Config { stay, ..self.config.clone() }).map_err(Error::invalid)
            }
            _ => Err(Error::invalid("an earlier change is waiting for a component's step")),
        }
    }

    pub(super) fn index_of(&self, component: &str) -> Result<usize> {
        let names = || self.components.iter().map(|component| component.name.as_str());
        let unknown = || {
            Error::invalid(format_args!(
                "there is no component `{component}`, only {:?}",
                Vec::from_iter(names())
            ))
        };
        names().position(|name| name == component).ok_or_else(unknown)
    }

    fn name(&self, routine: &str) -> Result<RoutineName> {
        let (component, own) = routine
            .split_once('.')
            .ok_or_else(|| Error::invalid(format_args!("`{routine}` is not COMPONENT.ROUTINE")))?;
        self.index_of(component).map(|_| (component.to_owned(), own.to_owned()))
    }

    fn existing(&self, routine: &str) -> Result<RoutineName> {
        let name = self.name(routine)?;
        if self.config.spec(&name).is_none() {
            return Err(Error::invalid(format_args!("there is no routine `{routine}`")));
        }
        Ok(name)
    }

    fn check_unused(&self, queue: &str) -> Result<()> {
        if let Some((component, routine)) =
            self.config.reader_of(queue).or(self.config.writers_of(queue).next())
        {
            return Err(Error::invalid(format_args!("`{component}.{routine}` uses the queue `{queue}`")));
        }
        match self.wiring.total(queue, Channel::held) {
            0 => Ok(()),
            left => Err(Error::invalid(format_args!("the queue `{queue}` still holds {left} items"))),
        }
    }

    /// Fails if a new routine would write to a reader whose stream has ended.
    fn check_readers_run(&self, spec: &Spec) -> Result<()> {
        for reader in spec.output.iter().filter_map(|queue| self.config.reader_of(queue)) {
            if self.wiring.states[&reader].1.last()?.is_finished {
                return Err(Error::invalid(format_args!(
                    "`{}.{}` has finished, and reads no more",
                    reader.0, reader.1
                )));
            }
        }
        Ok(())
    }

    fn stop(&mut self, component: usize) -> Result<String> {
        self.supervisor.stop([self.components[component].process]);
        self.wait_until(|controller| Ok(controller.components[component].state != ComponentState::Running))
            .map(|()| String::new())
    }

    fn revive(&mut self, component: usize) -> Result<String> {
        let ComponentHandle { state, replies, process, .. } = &mut self.components[component];
        if *state != ComponentState::Running {
            *state = ComponentState::Running;
            replies.publish(&Default::default(), &[])?;
            self.supervisor.revive(*process);
        }
        self.wait_until(|controller| controller.has_followed(component))?;
        let ComponentState::Failed(failure) = &self.components[component].state else {
            return Ok(String::new());
        };
        // A start that is refused must not end the pipeline.
        let refusal = Error::invalid(failure);
        self.components[component].state = ComponentState::Stopped;
        Err(refusal)
    }

    fn change(&mut self, config: Config) -> Result<()> {
        config.check(self.registry).map_err(|error| Error::invalid(error.problem))?;
        let old = std::mem::replace(&mut self.config, config);
        let outcome = self.deploy();
        if outcome.is_err() {
            self.config = old;
            self.deploy()?;
        }
        outcome
    }

    /// Has every running component follow the configuration.
    fn deploy(&mut self) -> Result<()> {
        self.wiring.grow(&self.config)?;
        self.publish()?;
        for component in 0..self.components.len() {
            self.wait_until(|controller| controller.has_followed(component))?;
            if let Some(refusal) =
                self.components[component].replies.read(&mut [])?.and_then(|reply| reply.refusal)
            {
                return Err(Error::invalid(refusal));
            }
        }
        self.wiring.prune(&self.config)
    }

    fn has_followed(&self, component: usize) -> Result<bool> {
        let component = &self.components[component];
        Ok(component.state != ComponentState::Running
            || component
                .replies
                .read(&mut [])?
                .is_some_and(|reply| reply.version == self.deployments.version()))
    }

    fn wait_until(&mut self, holds: impl Fn(&Self) -> Result<bool>) -> Result<()> {
        let started = Instant::now();
        loop {
            self.note_ended()?;
            if holds(self)? {
                return Ok(());
            }
            if started.elapsed() > CHANGE_TIMEOUT || self.signals.stop().is_some() {
                return Err(Error::invalid("a component is still busy with a step"));
            }
            if !self.process.wait_at_most(TICK, || holds(self) != Ok(false))
                && let Some((request, caller)) = self.control.wait(Duration::ZERO)
            {
                caller.answer(self.answer_query(&request));
            }
        }
    }
}
