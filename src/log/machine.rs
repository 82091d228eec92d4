//! The facts about the machine that explain a run's speed.

use serde_json::{Value, json};

/// The processor, memory, kernel and ringfeed's version. `vectors` names the instructions in use.
pub fn machine_facts(vectors: &str) -> Value {
    let fact = |file: &str, key: &str| {
        let text = std::fs::read_to_string(file).ok()?;
        Some(text.lines().find(|line| line.starts_with(key))?.split_once(':')?.1.trim().to_owned())
    };
    let system = nix::sys::utsname::uname().ok();
    json!({
        "version": 1,
        "ringfeed": env!("CARGO_PKG_VERSION"),
        "cpu": fact("/proc/cpuinfo", "model name"),
        "architecture": std::env::consts::ARCH,
        "vector_instructions": vectors,
        "usable_cores": crate::process::cores(),
        "memory": fact("/proc/meminfo", "MemTotal"),
        "kernel": system.as_ref().map(|system| system.release().to_string_lossy()),
    })
}
