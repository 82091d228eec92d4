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
mod envs;
mod faults;
mod jobs;
mod leases;
mod lifetime;
mod pipelines;
mod shared;
mod sources;
mod strategies;
mod streams;
mod support;
mod training;
mod watching;

use std::time::Duration;

use libtest_mimic::{Arguments, Trial};
use nix::sys::wait::WaitStatus;

fn main() {
    nix::sys::prctl::set_child_subreaper(true).unwrap();
    let modules = [
        batches::TESTS,
        envs::TESTS,
        faults::TESTS,
        jobs::TESTS,
        leases::TESTS,
        lifetime::TESTS,
        pipelines::TESTS,
        shared::TESTS,
        sources::TESTS,
        strategies::TESTS,
        streams::TESTS,
        training::TESTS,
        watching::TESTS,
    ];
    let trials = modules.concat().into_iter().map(|(name, test)| {
        Trial::test(name.trim_start_matches("runtime::"), move || {
            let status = support::wait(support::fork(|| {
                nix::unistd::alarm::set(60);
                test();
            }));
            let left = || support::descendants(nix::unistd::getpid());
            if !support::within(Duration::from_secs(10), || left().is_empty()) {
                let left = left();
                left.iter().for_each(|(pid, _)| _ = nix::sys::signal::kill(*pid, nix::sys::signal::SIGKILL));
                return Err(format!("left behind: {left:?}").into());
            }
            matches!(status, WaitStatus::Exited(_, 0)).then_some(()).ok_or(format!("{status:?}").into())
        })
    });
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials.collect())
        .exit();
}
