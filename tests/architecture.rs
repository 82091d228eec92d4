//! The modules depend on each other in one direction.

use std::path::{Path, PathBuf};

use proc_macro2::Delimiter::Brace;
use proc_macro2::TokenTree::{Group, Ident, Punct};
use proc_macro2::{TokenStream, TokenTree};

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
        scan.add(code.parse().unwrap(), depth);
        scan
    }

    fn add(&mut self, code: TokenStream, depth: usize) {
        let tokens: Vec<_> = code.into_iter().collect();
        let mut rest = &tokens[..];
        while !rest.is_empty() {
            rest = match rest {
                [Punct(hash), Group(attribute), item @ ..]
                    if hash.as_char() == '#' && is_for_tests(attribute) =>
                {
                    let len = item.iter().position(ends_item).map_or(item.len(), |last| last + 1);
                    if let [.., Ident(keyword), Ident(name), Punct(_)] = &item[..len]
                        && keyword == "mod"
                    {
                        self.test_modules.push(name.to_string());
                    }
                    &item[len..]
                }
                [Ident(keyword), Ident(_), Group(body), after @ ..] if keyword == "mod" => {
                    self.add(body.stream(), depth + 1);
                    after
                }
                [Group(group), after @ ..] => {
                    self.add(group.stream(), depth);
                    after
                }
                _ => {
                    if let Some(first) = after_root(rest, depth) {
                        self.add_first_names(first);
                    }
                    &rest[1..]
                }
            };
        }
    }

    /// Adds the name that follows `crate::`, or the first name of each path in a group such as `{a::b, c}`.
    fn add_first_names(&mut self, first: &TokenTree) {
        let Group(group) = first else { return self.used.push(first.to_string()) };
        let tokens: Vec<_> = group.stream().into_iter().collect();
        for path in tokens.split(|token| is_mark(token, ',')).filter(|path| !path.is_empty()) {
            self.add_first_names(&path[0]);
        }
    }
}

fn is_mark(token: &TokenTree, mark: char) -> bool {
    matches!(token, Punct(punct) if punct.as_char() == mark)
}

fn is_for_tests(attribute: &proc_macro2::Group) -> bool {
    let text = attribute.to_string().replace(' ', "");
    text == "[cfg(test)]" || text.starts_with("[cfg(all(test,")
}

/// Whether `token` is the last of an item, a statement or a field.
fn ends_item(token: &TokenTree) -> bool {
    is_mark(token, ';') || is_mark(token, ',') || matches!(token, Group(body) if body.delimiter() == Brace)
}

/// The token after `crate::`, or after the `depth` times `super::` that lead there, if `tokens` start so.
fn after_root(mut tokens: &[TokenTree], mut depth: usize) -> Option<&TokenTree> {
    while let [Ident(name), colon, _, rest @ ..] = tokens
        && is_mark(colon, ':')
        && (name == "crate" || name == "super")
    {
        depth -= 1;
        if name == "crate" || depth == 0 {
            return rest.first();
        }
        tokens = rest;
    }
    None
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
