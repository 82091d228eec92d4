//! What `bin/fuzz` runs. A target gives any bytes to one of the parsers that are written here, which may refuse them,
//! but must not panic, hang, exhaust the memory or contradict itself.
//!
//! `tests/fixtures/fuzz` has a folder of inputs for each target. Those whose names start with `bad` are refused.

mod cache;
mod images;
mod states;
mod stores;
mod tables;

use std::path::{Path, PathBuf};

use crate::error::Result;

/// Parses the bytes, with an empty folder for the files that it needs.
type Target = fn(&[u8], &Path) -> Result<()>;

const TARGETS: &[(&str, Target)] = &[
    ("cache", cache::damaged),
    ("csv", tables::delimited),
    ("images", images::any),
    ("jpeg", images::plain_jpeg),
    ("models", states::model),
    ("npy", tables::arrays),
    ("parquet", stores::parquet),
    ("pipelines", states::pipeline),
    ("reports", states::metrics),
    ("requests", tables::request),
    ("safetensors", stores::safetensors),
    ("states", states::loader),
    ("tar", stores::tar),
    ("tokens", stores::tokens),
    ("transforms", images::transform),
];

/// Gives `bytes` to the target called `name`.
pub fn run(name: &str, bytes: &[u8]) -> Result<()> {
    let (_, target) = TARGETS.iter().find(|(own, _)| *own == name).expect("there is such a target");
    target(bytes, tempfile::tempdir().unwrap().path())
}

/// Lets only another crate's panic pass as a damaged file's error. Any other reaches the fuzzer's hook.
pub fn report_own_panics() {
    let fuzzer = std::panic::take_hook();
    let fuzzer = std::sync::Arc::new(fuzzer);
    let unguarded = std::sync::Arc::clone(&fuzzer);
    std::panic::set_hook(Box::new(move |panic| unguarded(panic)));
    crate::formats::silence_decoder_panics();
    let silenced = std::panic::take_hook();
    let sources = Path::new(file!()).ancestors().nth(2).expect("this file is in src/fuzz");
    std::panic::set_hook(Box::new(move |panic| {
        let is_own = panic.location().is_some_and(|place| Path::new(place.file()).starts_with(sources));
        if is_own { fuzzer(panic) } else { silenced(panic) }
    }));
}

fn saved(folder: &Path, name: &str, bytes: &[u8]) -> PathBuf {
    let path = folder.join(name);
    std::fs::write(&path, bytes).unwrap();
    path
}

#[test]
fn each_target_accepts_its_seeds_and_refuses_what_once_broke_it() {
    let inputs = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/fuzz");
    assert_eq!(inputs.read_dir().unwrap().count(), TARGETS.len());
    for (name, _) in TARGETS {
        for input in inputs.join(name).read_dir().unwrap().map(|entry| entry.unwrap()) {
            let outcome = run(name, &std::fs::read(input.path()).unwrap());
            let is_bad = input.file_name().as_encoded_bytes().starts_with(b"bad");
            assert_eq!(outcome.is_err(), is_bad, "{}: {outcome:?}", input.path().display());
        }
    }
}
