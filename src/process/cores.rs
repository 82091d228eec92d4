//! How many cores this program may count on, when a launcher has put several ranks on the machine.

use std::path::Path;

use nix::unistd::{Pid, getppid};
use rustix::thread::sched_getaffinity;

use super::tree::Stat;
use crate::shm::cgroup_dirs;

/// The variables in which launchers give the number of ranks on this machine: torchrun's, Open MPI's, MPICH's and
/// Intel's, MVAPICH's, Cray's and srun's. A launcher comes before those that it may itself be started by.
const RANK_COUNTS: [&str; 6] = [
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PMI_LOCAL_SIZE",
    SLURM_TASKS,
];
/// Only a step has this variable. A batch script that starts no step is one process, however many tasks it was given.
const SLURM_TASKS: &str = "SLURM_STEP_TASKS_PER_NODE";

/// The ranks that one launcher has started on this machine, if there are several.
#[derive(Debug, PartialEq)]
pub struct LocalRanks {
    /// How many there are.
    pub count: usize,
    /// The variable that gave the count.
    variable: &'static str,
    /// The cores that Slurm has given them, which its launcher is not confined to.
    granted: Option<usize>,
}

impl LocalRanks {
    /// The ranks that this process is one of.
    pub fn find() -> Option<Self> {
        Self::in_environment(|name| std::env::var(name).ok())
    }

    fn in_environment(get: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name: &str| get(name)?.parse().ok();
        let (variable, count) = RANK_COUNTS.into_iter().find_map(|variable| {
            Some((variable, count_on_node(&get(variable)?, number("SLURM_NODEID").unwrap_or(0), variable)?))
        })?;
        (count > 1).then(|| Self { count, variable, granted: number("SLURM_CPUS_ON_NODE") })
    }

    /// The process that started the ranks. It is the nearest ancestor that was not itself given the variable.
    fn launcher(&self) -> Pid {
        let prefix = format!("{}=", self.variable);
        let is_in_rank = |pid: Pid| {
            let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment.split(|&byte| byte == 0).any(|entry| entry.starts_with(prefix.as_bytes()))
        };
        let mut ancestor = getppid();
        while is_in_rank(ancestor)
            && let Some(stat) = Stat::of(ancestor)
        {
            ancestor = stat.parent;
        }
        ancestor
    }

    /// A value that the ranks have in common, and that no other launch on this machine has.
    pub fn launch_id(&self) -> Option<(i32, u64)> {
        let launcher = self.launcher();
        Some((launcher.as_raw(), Stat::of(launcher)?.started))
    }

    /// This rank's share, if it may run on `own` cores and its launcher on `launcher`, and they have this `quota`.
    ///
    /// A rank that is bound to cores of its own gets all of them. Ranks that may run on the same cores divide them.
    fn share(&self, own: usize, launcher: usize, quota: usize) -> usize {
        let granted = self.granted.filter(|_| self.variable == SLURM_TASKS).unwrap_or(launcher);
        (granted.max(own).min(quota) / self.count).clamp(1, own)
    }
}

/// The number of ranks in the value of `variable`. Slurm's lists every node, as in `8(x3),4`.
fn count_on_node(value: &str, node: usize, variable: &str) -> Option<usize> {
    if variable != SLURM_TASKS {
        return value.parse().ok();
    }
    let mut nodes = 0;
    for run in value.split(',') {
        let (count, repeats) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
        nodes += repeats.parse::<usize>().ok()?;
        if node < nodes {
            return count.parse().ok();
        }
    }
    None
}

/// The number of cores that `process` may run on. `None` stands for this one.
fn allowed(process: Option<Pid>) -> usize {
    let process = process.and_then(|pid| rustix::process::Pid::from_raw(pid.as_raw()));
    sched_getaffinity(process).map_or(1, |cores| cores.count() as usize)
}

/// The cores' worth of time that a cgroup allows, in either version of the hierarchy.
fn quota_of(dir: &Path) -> Option<usize> {
    let read = |name| std::fs::read_to_string(dir.join(name)).ok();
    let text = read("cpu.max").or_else(|| Some(read("cpu.cfs_quota_us")? + &read("cpu.cfs_period_us")?))?;
    let mut numbers = text.split_whitespace().map(|word| word.parse::<usize>().ok());
    numbers.next()??.checked_div(numbers.next()??)
}

/// The cores that this program may count on: those that its affinity mask and its cgroup allow, shared among the
/// ranks that torchrun, Slurm or MPI has put on the machine.
pub fn cores() -> usize {
    let Some(ranks) = LocalRanks::find() else {
        return std::thread::available_parallelism().map_or(1, usize::from);
    };
    let quota = cgroup_dirs("cpu").iter().filter_map(|dir| quota_of(dir)).min();
    ranks.share(allowed(None), allowed(Some(ranks.launcher())), quota.unwrap_or(usize::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(environment: &str) -> Option<LocalRanks> {
        let pairs = || environment.split(' ').filter_map(|pair| pair.split_once('='));
        LocalRanks::in_environment(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
    }

    #[test]
    fn the_innermost_launcher_says_how_many_ranks_share_the_machine() {
        for (environment, count) in [
            ("", None),
            ("SLURM_TASKS_PER_NODE=8 SLURM_NTASKS=8", None),
            ("LOCAL_WORLD_SIZE=1 SLURM_STEP_TASKS_PER_NODE=8", None),
            ("LOCAL_WORLD_SIZE=8 SLURM_STEP_TASKS_PER_NODE=1(x4)", Some(8)),
            ("LOCAL_WORLD_SIZE=many MPI_LOCALNRANKS=3", Some(3)),
            ("OMPI_COMM_WORLD_LOCAL_SIZE=4 SLURM_STEP_TASKS_PER_NODE=1", Some(4)),
            ("SLURM_STEP_TASKS_PER_NODE=8(x3),4,2 SLURM_NODEID=2", Some(8)),
            ("SLURM_STEP_TASKS_PER_NODE=8(x3),4,2 SLURM_NODEID=3", Some(4)),
        ] {
            assert_eq!(ranks(environment).map(|ranks| ranks.count), count, "{environment}");
        }
    }

    #[test]
    fn a_bound_rank_keeps_its_cores_and_unbound_ranks_divide_theirs() {
        let (torchrun, none) = (ranks("LOCAL_WORLD_SIZE=8 SLURM_CPUS_ON_NODE=2").unwrap(), usize::MAX);
        assert_eq!(torchrun.share(64, 64, none), 8);
        assert_eq!(torchrun.share(8, 64, none), 8);
        assert_eq!(torchrun.share(4, 64, none), 4);
        // Four ranks on each of two sockets.
        assert_eq!(torchrun.share(32, 64, none), 8);
        assert_eq!(torchrun.share(8, 64, 16), 2);
        assert_eq!(torchrun.share(2, 2, none), 1);
        // The job has half of the machine.
        let slurm = ranks("SLURM_STEP_TASKS_PER_NODE=4 SLURM_CPUS_ON_NODE=64").unwrap();
        assert_eq!((slurm.share(64, 128, none), slurm.share(16, 128, none)), (16, 16));
    }

    #[test]
    fn a_quota_is_read_in_both_cgroup_versions() {
        let quota = |files: &[(&str, &str)]| {
            let dir = tempfile::tempdir().unwrap();
            for (name, text) in files {
                std::fs::write(dir.path().join(name), text).unwrap();
            }
            quota_of(dir.path())
        };
        let period = ("cpu.cfs_period_us", "100000\n");
        assert_eq!(
            (quota(&[("cpu.max", "450000 100000\n")]), quota(&[("cpu.max", "max 100000\n")])),
            (Some(4), None)
        );
        assert_eq!(quota(&[("cpu.cfs_quota_us", "800000\n"), period]), Some(8));
        assert_eq!(quota(&[("cpu.cfs_quota_us", "-1\n"), period]), None);
    }

    /// The test runs itself again, as a rank that is started through a wrapper script.
    #[test]
    fn the_launcher_is_found_past_a_wrapper() {
        if let Ok(launcher) = std::env::var("EXPECTED_LAUNCHER") {
            assert_ne!(getppid().to_string(), launcher);
            return assert_eq!(LocalRanks::find().unwrap().launcher().to_string(), launcher);
        }
        let mut wrapper = std::process::Command::new("sh");
        wrapper
            .args(["-c", r#""$0" the_launcher_is_found_past_a_wrapper; exit $?"#])
            .arg(std::env::current_exe().unwrap());
        let output = wrapper
            .env("LOCAL_WORLD_SIZE", "2")
            .env("EXPECTED_LAUNCHER", std::process::id().to_string())
            .output();
        let printed = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(printed.contains("1 passed"), "{printed}");
    }
}
