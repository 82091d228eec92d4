//! A component's process: it follows the deployment, and steps its routines in turn.

use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::registry::Registry;
use super::runner::Runner;
use super::wiring::{ComponentReply, Deployment};
use crate::error::{Attempt, Result};
use crate::log::SharedLog;
use crate::process::{OWNER, ProcessHandle, ProcessIndex};
use crate::shm::{Snapshot, SnapshotAddress};

/// Where a pipeline's processes find what they share with its owner.
#[derive(Serialize, Deserialize)]
pub(super) struct PipelineAddress {
    /// Where relative paths start.
    pub folder: OsString,
    pub deployments: SnapshotAddress,
    /// Each component's process, and its replies.
    pub replies: Vec<(ProcessIndex, SnapshotAddress)>,
}

impl PipelineAddress {
    /// Runs the component that `process` is for, or else the logger.
    pub fn serve(
        &self,
        process: &ProcessHandle,
        registry: &Registry<'_>,
        log: Option<&SharedLog>,
    ) -> Result<()> {
        let Some(&(_, replies)) = self.replies.iter().find(|(index, _)| *index == process.index()) else {
            return log.expect("the only other process is the logger").serve(process, &mut []);
        };
        let (deployments, replies) = (Snapshot::attach(self.deployments)?, Snapshot::attach(replies)?);
        Component { process, registry, folder: Path::new(&self.folder), deployments, replies }.run()
    }
}

struct Component<'a> {
    process: &'a ProcessHandle,
    registry: &'a Registry<'a>,
    folder: &'a Path,
    deployments: Snapshot<Deployment>,
    replies: Snapshot<ComponentReply>,
}

impl<'a> Component<'a> {
    /// Runs until the stop event or a failure, which is left for the owner to judge.
    fn run(&self) -> Result<()> {
        let mut runners = Vec::new();
        let outcome = self.work(&mut runners).and_then(|()| runners.iter_mut().try_for_each(Runner::flush));
        let cleaned = runners.iter_mut().map(Runner::clean_up).fold(Ok(()), Result::and);
        let failure = outcome.and(cleaned).err().map(|error| error.to_string());
        self.replies.publish(&ComponentReply { failure, ..ComponentReply::default() }, &[])
    }

    fn work(&self, runners: &mut Vec<Runner<'a>>) -> Result<()> {
        std::env::set_current_dir(self.folder).cannot(format_args!("enter {}", self.folder.display()))?;
        let (mut version, mut is_draining) = (0, false);
        while !self.process.should_stop() {
            if self.deployments.version() != version {
                let is_first = std::mem::replace(&mut version, self.deployments.version()) == 0;
                let deployment = self.deployments.read(&mut [])?.unwrap_or_default();
                let refusal = self.follow(&deployment, runners)?.err();
                if is_first && let Some(error) = refusal {
                    return Err(error);
                }
                let refusal = refusal.map(|error| error.to_string());
                self.replies.publish(&ComponentReply { version, refusal, failure: None }, &[])?;
                self.process.board().ring(OWNER);
                is_draining = deployment.is_draining;
            }
            let mut has_worked = false;
            for runner in runners.iter_mut() {
                has_worked |= !self.process.should_stop() && runner.advance(is_draining)?;
            }
            if !has_worked {
                self.process.begin(None);
                self.process.progress();
                let now = Instant::now();
                let wake_times = runners.iter().flat_map(Runner::wake_times).filter(|&time| time > now);
                let limit = wake_times.min().map_or(Duration::MAX, |time| time - now);
                let has_work = || runners.iter().any(|runner| runner.next_action(is_draining).is_some());
                self.process.wait_at_most(limit, || self.deployments.version() != version || has_work());
            }
        }
        Ok(())
    }

    /// Brings `runners` into line with a deployment. The inner error is of a routine that cannot be added or changed, and leaves the rest as it was.
    fn follow(&self, deployment: &Deployment, runners: &mut Vec<Runner<'a>>) -> Result<Result<()>> {
        let assignments =
            || deployment.assignments.iter().filter(|assignment| assignment.process == self.process.index());
        for mut removed in
            runners.extract_if(.., |runner| assignments().all(|assignment| assignment.id != runner.id()))
        {
            removed.flush().and(removed.clean_up())?;
        }
        let (make, mut followed) = (|spec: &_| self.registry.make(spec, self.folder), Ok(()));
        for assignment in assignments() {
            followed = followed.and(match runners.iter_mut().find(|runner| runner.id() == assignment.id) {
                Some(runner) => runner.follow(assignment, &make)?,
                None => Runner::open(assignment, self.process, &make).map(|runner| runners.push(runner)),
            });
        }
        Ok(followed)
    }
}
