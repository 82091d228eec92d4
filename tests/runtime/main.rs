//! Tests with real processes and real signals.
//!
//! Forking needs a process with one thread, which the standard harness does not leave. Here each
//! test runs in a process of its own, and fails if it hangs or leaves any process behind.
#![allow(unsafe_code)]

/// Defines test functions, and `TESTS`, which lists them. In parentheses, rustfmt formats them.
macro_rules! tests {
    ($(fn $name:ident() $body:block)*) => {
        pub const TESTS: &[(&str, fn())] = &[$((concat!(module_path!(), "::", stringify!($name)), $name)),*];
        $(fn $name() $body)*
    };
}

mod batches;
mod composing;
mod csv_output;
mod envs;
mod faults;
mod fields;
mod jobs;
mod leases;
mod lifetime;
#[cfg(feature = "internals")]
mod mixing;
#[cfg(feature = "text")]
mod packing;
mod pipelines;
#[cfg(feature = "remote")]
mod remote;
mod resuming;
mod samplers;
mod shard_shuffle;
mod shared;
mod skipping;
mod sources;
mod strategies;
mod streams;
mod support;
mod training;
mod watching;

use std::time::Duration;

use libtest_mimic::{Arguments, Trial};
use nix::sys::wait::WaitStatus;

/// The error includes all that the test's processes wrote to their standard error.
fn run(test: fn()) -> Result<(), String> {
    let written = tempfile::NamedTempFile::new().unwrap();
    let status = support::wait(support::fork(|| {
        nix::unistd::dup2_stderr(&written).unwrap();
        nix::unistd::alarm::set(60);
        test();
    }));
    let left = || support::descendants(nix::unistd::getpid());
    let problem = if !support::within(Duration::from_secs(10), || left().is_empty()) {
        let left = left();
        left.iter().for_each(|(pid, _)| _ = nix::sys::signal::kill(*pid, nix::sys::signal::SIGKILL));
        format!("left behind: {left:?}")
    } else if matches!(status, WaitStatus::Exited(_, 0)) {
        return Ok(());
    } else {
        format!("{status:?}")
    };
    Err(format!("{}{problem}", String::from_utf8_lossy(&std::fs::read(&written).unwrap())))
}

fn main() {
    nix::sys::prctl::set_child_subreaper(true).unwrap();
    let modules = [
        batches::TESTS,
        composing::TESTS,
        csv_output::TESTS,
        envs::TESTS,
        faults::TESTS,
        fields::TESTS,
        jobs::TESTS,
        leases::TESTS,
        lifetime::TESTS,
        #[cfg(feature = "internals")]
        mixing::TESTS,
        #[cfg(feature = "text")]
        packing::TESTS,
        pipelines::TESTS,
        #[cfg(feature = "remote")]
        remote::TESTS,
        resuming::TESTS,
        samplers::TESTS,
        shard_shuffle::TESTS,
        shared::TESTS,
        skipping::TESTS,
        sources::TESTS,
        strategies::TESTS,
        streams::TESTS,
        training::TESTS,
        watching::TESTS,
    ];
    let trials = modules
        .concat()
        .into_iter()
        .map(|(name, test)| Trial::test(name.trim_start_matches("runtime::"), move || Ok(run(test)?)));
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials.collect())
        .exit();
}
