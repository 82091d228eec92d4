//! The modules depend on each other in one direction.

use std::path::{Path, PathBuf};

/// Each may use only those before it.
const ORDER: &[&str] = &[
    "error",
    "shm",
    "tensor",
    "process",
    "net",
    "log",
    "dispatch",
    "jobs",
    "random",
    "storage",
    "formats",
    "transforms",
    "loader",
    "tables",
    "env",
    "model",
    "run",
    "train",
    "rl",
    "serve",
    "pipeline",
    "bridge",
    "observe",
    "cli",
];

fn sources(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => {
            Vec::from_iter(path.extension().is_some_and(|ending| ending == "rs").then(|| path.to_owned()))
        }
    }
}

#[test]
fn each_module_uses_only_those_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut uses = 0;
    for file in
        sources(&root).into_iter().filter(|file| !file.ends_with("lib.rs") && !file.ends_with("fuzz.rs"))
    {
        let module = file
            .strip_prefix(&root)
            .unwrap()
            .iter()
            .next()
            .unwrap()
            .to_str()
            .unwrap()
            .trim_end_matches(".rs");
        let rank = ORDER
            .iter()
            .position(|known| *known == module)
            .unwrap_or_else(|| panic!("add {module} to ORDER"));
        let text = std::fs::read_to_string(&file).unwrap();
        let code =
            text.split("#[cfg(test)]").next().unwrap().lines().filter(|line| !line.trim().starts_with("//"));
        for path in code.flat_map(|line| line.split("crate::").skip(1)) {
            let used = path.split(|letter: char| !letter.is_alphanumeric()).next().unwrap();
            assert!(ORDER[..=rank].contains(&used), "{} uses crate::{used}", file.display());
            uses += 1;
        }
    }
    assert!(uses > 100);
}
