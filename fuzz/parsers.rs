//! Runs the target that `RINGFEED_FUZZ_TARGET` names. The targets are in `src/fuzz`.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<String> = LazyLock::new(|| std::env::var("RINGFEED_FUZZ_TARGET").unwrap());

libfuzzer_sys::fuzz_target!(init: ringfeed::fuzz::report_own_panics(), |bytes: &[u8]| {
    let _ = ringfeed::fuzz::run(&TARGET, bytes);
});
