//! What `ringfeed ctl` asks of a running pipeline. A change is made whole, or not at all.

use std::time::{Duration, Instant};

use super::{Plant, State, TICK};
use crate::error::{Error, Result};
use crate::pipeline::Spec;
use crate::pipeline::config::{Config, Name};
use crate::pipeline::control::Request;
use crate::shm::Channel;

/// How long a component may take to finish its step and follow a change.
const PATIENCE: Duration = Duration::from_secs(60);

/// From words such as `size=32`. A value that is no TOML is text.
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

impl Plant<'_> {
    pub(super) fn handle(&mut self, request: Request) -> Result<String> {
        let mut config = self.config.clone();
        match request {
            Request::List { .. } | Request::Export => return self.tell(&request),
            _ if self.is_draining => return Err(Error::invalid("the pipeline is ending")),
            Request::Stop { component } => return self.stop(self.member(&component)?),
            Request::Start { component } => return self.revive(self.member(&component)?),
            Request::AddQueue { queue, settings } => {
                if config.queues.insert(queue.clone(), parsed(table(&settings)?)?).is_some() {
                    return Err(Error::invalid(format_args!("there is a queue `{queue}` already")));
                }
            }
            Request::RemoveQueue { queue } => {
                self.check_unused(&queue)?;
                _ = config
                    .queues
                    .remove(&queue)
                    .ok_or_else(|| Error::invalid(format_args!("there is no queue `{queue}`")))?;
            }
            Request::Add { routine, kind, settings } => {
                let (name, mut table) = (self.name(&routine)?, table(&settings)?);
                table.insert("type".to_owned(), kind.into());
                let spec = parsed(table).and_then(|spec| self.check_heard(&spec).map(|()| spec))?;
                if config.components.entry(name.0).or_default().insert(name.1, spec).is_some() {
                    return Err(Error::invalid(format_args!("there is a routine `{routine}` already")));
                }
            }
            Request::Remove { routine } => {
                let (component, routine) = self.existing(&routine)?;
                config.components.entry(component).or_default().remove(&routine);
            }
            Request::Set { routine, settings } => {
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
    fn tell(&self, request: &Request) -> Result<String> {
        match request {
            Request::List { json: true } => serde_json::to_string(&self.report()?).map_err(Error::invalid),
            Request::List { json: false } => Ok(self.report()?.to_string()),
            Request::Export => {
                let stay = self.config.stay || self.config.check_ends().is_err();
                toml::to_string(&Config { stay, ..self.config.clone() }).map_err(Error::invalid)
            }
            _ => Err(Error::invalid("an earlier change is waiting for a component's step")),
        }
    }

    pub(super) fn member(&self, component: &str) -> Result<usize> {
        let names = || self.members.iter().map(|member| member.name.as_str());
        let unknown = || {
            Error::invalid(format_args!(
                "there is no component `{component}`, only {:?}",
                Vec::from_iter(names())
            ))
        };
        names().position(|name| name == component).ok_or_else(unknown)
    }

    fn name(&self, routine: &str) -> Result<Name> {
        let (component, own) = routine
            .split_once('.')
            .ok_or_else(|| Error::invalid(format_args!("`{routine}` is not COMPONENT.ROUTINE")))?;
        self.member(component).map(|_| (component.to_owned(), own.to_owned()))
    }

    fn existing(&self, routine: &str) -> Result<Name> {
        let name = Some(self.name(routine)?).filter(|name| self.config.spec(name).is_some());
        name.ok_or_else(|| Error::invalid(format_args!("there is no routine `{routine}`")))
    }

    fn check_unused(&self, queue: &str) -> Result<()> {
        match (
            self.config.reader_of(queue).or(self.config.writers_of(queue).next()),
            self.wiring.total(queue, Channel::held),
        ) {
            (Some((component, routine)), _) => {
                Err(Error::invalid(format_args!("`{component}.{routine}` uses the queue `{queue}`")))
            }
            (None, 0) => Ok(()),
            (None, left) => Err(Error::invalid(format_args!("the queue `{queue}` still holds {left} items"))),
        }
    }

    /// Fails if a new routine would write to a reader whose stream has ended.
    fn check_heard(&self, spec: &Spec) -> Result<()> {
        for reader in spec.output.iter().filter_map(|queue| self.config.reader_of(queue)) {
            if self.wiring.ledgers[&reader].1.last()?.is_finished {
                return Err(Error::invalid(format_args!(
                    "`{}.{}` has finished, and reads no more",
                    reader.0, reader.1
                )));
            }
        }
        Ok(())
    }

    fn stop(&mut self, member: usize) -> Result<String> {
        self.supervisor.stop([self.members[member].process]);
        self.wait_until(|plant| Ok(plant.members[member].state != State::Running)).map(|()| String::new())
    }

    fn revive(&mut self, member: usize) -> Result<String> {
        if std::mem::replace(&mut self.members[member].state, State::Running) != State::Running {
            self.members[member].replies.publish(&Default::default(), &[])?;
            self.supervisor.revive(self.members[member].process);
        }
        self.wait_until(|plant| plant.has_followed(member))?;
        let State::Failed(failure) = &self.members[member].state else { return Ok(String::new()) };
        // A start that is refused must not end the pipeline.
        let refusal = Error::invalid(failure);
        self.members[member].state = State::Stopped;
        Err(refusal)
    }

    fn change(&mut self, config: Config) -> Result<()> {
        config.check(self.registry).map_err(|fault| Error::invalid(fault.problem))?;
        let old = std::mem::replace(&mut self.config, config);
        let outcome = self.impose();
        if outcome.is_err() {
            self.config = old;
            self.impose()?;
        }
        outcome
    }

    /// Has every running component follow the configuration.
    fn impose(&mut self) -> Result<()> {
        self.wiring.grow(&self.config)?;
        self.publish()?;
        for member in 0..self.members.len() {
            self.wait_until(|plant| plant.has_followed(member))?;
            let refusal = self.members[member].replies.read(&mut [])?.and_then(|reply| reply.refusal);
            refusal.map_or(Ok(()), |refusal| Err(Error::invalid(refusal)))?;
        }
        self.wiring.prune(&self.config)
    }

    fn has_followed(&self, member: usize) -> Result<bool> {
        let member = &self.members[member];
        Ok(member.state != State::Running
            || member.replies.read(&mut [])?.is_some_and(|reply| reply.version == self.plans.version()))
    }

    fn wait_until(&mut self, holds: impl Fn(&Self) -> Result<bool>) -> Result<()> {
        let started = Instant::now();
        while self.roll_call().and_then(|_| holds(self)).map(|holds| !holds)? {
            if started.elapsed() > PATIENCE || self.signals.stop().is_some() {
                return Err(Error::invalid("a component is still busy with a step"));
            }
            if !self.process.wait_at_most(TICK, || holds(self) != Ok(false))
                && let Some((request, caller)) = self.listener.wait(Duration::ZERO)
            {
                caller.answer(self.tell(&request));
            }
        }
        Ok(())
    }
}
