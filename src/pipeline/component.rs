//! A component's process: it follows the plan, and steps its routines in turn.

use std::path::Path;
use std::time::{Duration, Instant};

use super::registry::Registry;
use super::runner::Runner;
use super::wiring::{Plan, Reply};
use crate::error::{Attempt, Result};
use crate::process::{OWNER, ProcessHandle};
use crate::shm::Snapshot;

pub(super) struct Component<'a> {
    pub process: &'a ProcessHandle,
    pub registry: &'a Registry<'a>,
    pub folder: &'a Path,
    pub plans: &'a Snapshot<Plan>,
    pub replies: &'a Snapshot<Reply>,
}

impl<'a> Component<'a> {
    /// Runs until the stop event or a failure, which is left for the owner to judge.
    pub fn run(&self) -> Result<()> {
        let mut runners = Vec::new();
        let outcome = self.work(&mut runners).and_then(|()| runners.iter_mut().try_for_each(Runner::flush));
        let cleaned = runners.iter_mut().map(Runner::clean_up).fold(Ok(()), Result::and);
        let failure = outcome.and(cleaned).err().map(|error| error.to_string());
        self.replies.publish(&Reply { failure, ..Reply::default() }, &[])
    }

    fn work(&self, runners: &mut Vec<Runner<'a>>) -> Result<()> {
        std::env::set_current_dir(self.folder).cannot(format_args!("enter {}", self.folder.display()))?;
        let (mut version, mut is_draining) = (0, false);
        while !self.process.should_stop() {
            if self.plans.version() != version {
                let is_first = std::mem::replace(&mut version, self.plans.version()) == 0;
                let plan = self.plans.read(&mut [])?.unwrap_or_default();
                let refusal = self.follow(&plan, runners)?.err();
                refusal.clone().filter(|_| is_first).map_or(Ok(()), Err)?;
                self.replies.publish(
                    &Reply { version, refusal: refusal.map(|error| error.to_string()), failure: None },
                    &[],
                )?;
                self.process.board().ring(OWNER);
                is_draining = plan.is_draining;
            }
            let mut has_worked = false;
            for runner in runners.iter_mut() {
                has_worked |= !self.process.should_stop() && runner.advance(is_draining)?;
            }
            if !has_worked {
                self.process.begin(None);
                self.process.progress();
                let now = Instant::now();
                let alarms = runners.iter().flat_map(Runner::alarms).filter(|&alarm| alarm > now);
                let limit = alarms.min().map_or(Duration::MAX, |alarm| alarm - now);
                let has_work = || runners.iter().any(|runner| runner.chore(is_draining).is_some());
                self.process.wait_at_most(limit, || self.plans.version() != version || has_work());
            }
        }
        Ok(())
    }

    /// The inner error is of a routine that cannot be added or changed, and leaves the rest as it was.
    fn follow(&self, plan: &Plan, runners: &mut Vec<Runner<'a>>) -> Result<Result<()>> {
        let posts = || plan.posts.iter().filter(|post| post.process == self.process.index());
        for mut removed in runners.extract_if(.., |runner| posts().all(|post| post.id != runner.id())) {
            removed.flush().and(removed.clean_up())?;
        }
        let (make, mut followed) = (|spec: &_| self.registry.make(spec, self.folder), Ok(()));
        for post in posts() {
            followed = followed.and(match runners.iter_mut().find(|runner| runner.id() == post.id) {
                Some(runner) => runner.follow(post, &make)?,
                None => Runner::open(post, self.process, &make).map(|runner| runners.push(runner)),
            });
        }
        Ok(followed)
    }
}
