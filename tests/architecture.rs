//! The modules depend on each other in one direction.

use std::path::{Path, PathBuf};

/// The crate's modules. Each may use only those before it.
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

/// Every Rust file at or below `path`.
fn sources(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|extension| extension == "rs") => vec![path.to_owned()],
        Err(_) => Vec::new(),
    }
}

/// What one file's code says, apart from the items that only tests have.
#[derive(Default)]
struct Scan {
    /// The names at the crate's root that its paths start with.
    used: Vec<String>,
    /// The modules that it declares for tests only, whose code is in other files.
    test_modules: Vec<String>,
}

impl Scan {
    /// Scans the code of a module that is `depth` levels below the crate's root.
    fn of(code: &str, depth: usize) -> Self {
        let mut scan = Self::default();
        scan.add(&tokens(code), depth);
        scan
    }

    fn add(&mut self, mut rest: &[&str], depth: usize) {
        while !rest.is_empty() {
            rest = match rest {
                ["#", "[", "cfg", "(", "test", ")", ..]
                | ["#", "[", "cfg", "(", "all", "(", "test", ..]
                | ["#", "[", "cfg", "(", "all", "(", "any", "(", "test", ",", "fuzzing", ")", ..] => {
                    let (item, after) = rest.split_at(item_len(rest));
                    if let [.., "mod", name, ";"] = item {
                        self.test_modules.push(name.to_string());
                    }
                    after
                }
                ["mod", _, "{", ..] => {
                    let (item, after) = rest.split_at(item_len(rest));
                    self.add(&item[3..], depth + 1);
                    after
                }
                _ => {
                    if let Some(path) = after_root(rest, depth) {
                        self.add_first_names(path);
                    }
                    &rest[1..]
                }
            };
        }
    }

    /// Adds the name that `path` starts with, or the first name of each path in a group such as `{a::b, c}`.
    fn add_first_names(&mut self, path: &[&str]) {
        if path[0] != "{" {
            return self.used.push(path[0].to_owned());
        }
        let mut rest = &path[1..item_len(path) - 1];
        while !rest.is_empty() {
            if rest[0] != "," {
                self.add_first_names(rest);
            }
            rest = &rest[item_len(rest)..];
        }
    }
}

/// The words and the single marks of `code`, without its comments, strings and characters.
fn tokens(mut code: &str) -> Vec<&str> {
    let is_in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let mut tokens = Vec::new();
    while let Some(first) = code.chars().next() {
        let word_len = code.find(|letter| !is_in_word(letter)).unwrap_or(code.len());
        let len = ignored_len(code).unwrap_or_else(|| {
            tokens.push(&code[..word_len.max(first.len_utf8())]);
            word_len.max(first.len_utf8())
        });
        code = code[len..].trim_start();
    }
    tokens
}

/// The length of the comment, string or character that `code` starts with, if it starts with one.
fn ignored_len(code: &str) -> Option<usize> {
    let up_to = |start: usize, end: &str| Some(start + code[start..].find(end)? + end.len());
    match code.as_bytes() {
        [b'/', b'/', ..] => up_to(2, "\n"),
        [b'/', b'*', ..] => up_to(2, "*/"),
        [b'r', b'"', ..] | [b'b', b'r', b'"', ..] => up_to(code.find('"')? + 1, "\""),
        [b'r', b'#', b'"' | b'#', ..] | [b'b', b'r', b'#', ..] => {
            let (hashes, quote) = (code.find('#')?, code.find('"')?);
            up_to(quote + 1, &format!("\"{}", &code[hashes..quote]))
        }
        [b'"', ..] => {
            let mut at = 1;
            while code.as_bytes()[at] != b'"' {
                at += if code.as_bytes()[at] == b'\\' { 2 } else { 1 };
            }
            Some(at + 1)
        }
        [b'\'', b'\\', ..] => up_to(3, "'"),
        [b'\'', _, b'\'', ..] => Some(3),
        _ => None,
    }
}

/// The number of tokens in the item, statement, field or path that `tokens` start with.
fn item_len(tokens: &[&str]) -> usize {
    let mut open = 0;
    for (index, &token) in tokens.iter().enumerate() {
        match token {
            "(" | "[" | "{" => open += 1,
            ")" | "]" | "}" => open -= 1,
            _ => {}
        }
        if open < 0 || open == 0 && matches!(token, "}" | ";" | ",") {
            return index + 1;
        }
    }
    tokens.len()
}

/// What follows `crate::`, or the `depth` times `super::` that lead there, if `tokens` start so.
fn after_root<'a>(tokens: &'a [&'a str], depth: usize) -> Option<&'a [&'a str]> {
    match tokens {
        ["crate", ":", ":", rest @ ..] => Some(rest),
        ["super", ":", ":", rest @ ..] if depth == 1 => Some(rest),
        ["super", ":", ":", rest @ ..] => after_root(rest, depth - 1),
        _ => None,
    }
}

/// The names in `used` that code in `module` must not use.
fn forbidden<'a>(module: &str, used: &'a [String]) -> Vec<&'a str> {
    let rank = ORDER.iter().position(|known| *known == module);
    let allowed = &ORDER[..=rank.unwrap_or_else(|| panic!("add {module} to ORDER"))];
    used.iter().map(String::as_str).filter(|name| !allowed.contains(name)).collect()
}

#[test]
fn each_module_uses_only_those_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut scans = Vec::new();
    for file in sources(&root) {
        let mut module = file.strip_prefix(&root).unwrap().with_extension("");
        if module.ends_with("mod") || module == Path::new("lib") {
            module.pop();
        }
        let scan = Scan::of(&std::fs::read_to_string(&file).unwrap(), module.iter().count().max(1));
        scans.push((module, scan));
    }
    let test_modules: Vec<_> = scans
        .iter()
        .flat_map(|(module, scan)| scan.test_modules.iter().map(|name| module.join(name)))
        .collect();
    let mut uses = 0;
    for (module, scan) in &scans {
        // The crate's root may use everything.
        let Some(top) = module.iter().next() else { continue };
        if !test_modules.iter().any(|test_module| module.starts_with(test_module)) {
            let found = forbidden(top.to_str().unwrap(), &scan.used);
            assert!(found.is_empty(), "{} uses {found:?}, which it comes before", module.display());
            uses += scan.used.len();
        }
    }
    assert!(uses > 100);
}

#[test]
fn a_use_of_a_later_module_is_found_in_any_form() {
    for code in [
        "use crate::cli::main;",
        "use crate::{error::Error, cli::{self, main}};",
        "use super::super::cli;",
        "mod inner { use super::super::super::cli; }",
        "fn run() { println!(\"{}\", crate::cli::NAME); }",
        "#[cfg(test)] mod tests { fn run() {} } use crate::cli;",
        "#[cfg(test)] pub use json::rows; use crate::cli;",
        "#[cfg(test)] use std::{fs, io}; use crate::cli;",
        r##"const MARKS: (char, &str, &str) = ('"', "\"", r#"""#); use crate::cli;"##,
        "#[cfg(not(test))] use crate::cli;",
    ] {
        assert_eq!(forbidden("shm", &Scan::of(code, 2).used), ["cli"], "{code}");
    }
}

#[test]
fn tests_comments_and_strings_may_name_any_module() {
    let code = r#"
        /// See [`crate::cli`].
        pub(crate) const NAME: &str = "crate::cli";
        use super::ring;
        use crate::error::Error;
        #[cfg(test)] mod tests { use crate::cli; }
        #[cfg(all(test, feature = "cli"))] mod fuzz;
    "#;
    let scan = Scan::of(code, 2);
    assert_eq!((scan.used, scan.test_modules), (vec!["error".to_owned()], vec!["fuzz".to_owned()]));
}
