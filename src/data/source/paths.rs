//! From the paths and patterns that a user gave to a list of files.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::error::{Error, Result};

/// The most paths that a pattern's braces can stand for.
const MAX_EXPANSION: f64 = 1e6;

/// Whether a file or folder is hidden, or is one that an operating system or a tool leaves.
pub fn is_litter(name: &OsStr) -> bool {
    let known = [
        "__MACOSX",
        "__pycache__",
        "@eaDir",
        "#recycle",
        "$RECYCLE.BIN",
        "System Volume Information",
        "lost+found",
        "Thumbs.db",
        "desktop.ini",
    ];
    name.as_bytes().starts_with(b".") || known.iter().any(|known| name.eq_ignore_ascii_case(known))
}

/// A part of a data set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Split {
    /// What is learned from.
    Train,
    /// What is tuned on.
    Validation,
    /// What is scored.
    Test,
}

impl Split {
    pub(crate) const ALL: [Self; 3] = [Self::Train, Self::Validation, Self::Test];

    pub(crate) fn name(self) -> &'static str {
        ["train", "validation", "test"][self as usize]
    }

    /// The split that a word in lower case names.
    pub fn of_word(word: &str) -> Option<Self> {
        match word {
            "train" | "training" => Some(Self::Train),
            "val" | "valid" | "validation" | "dev" => Some(Self::Validation),
            "test" | "testing" | "t10k" => Some(Self::Test),
            _ => None,
        }
    }

    /// The last split that a path's words name.
    pub(crate) fn of_path(path: &Path) -> Option<Self> {
        path.to_string_lossy()
            .to_lowercase()
            .rsplit(|letter: char| !letter.is_alphabetic())
            .find_map(Self::of_word)
    }
}

/// The extensions of one format's files, in lower case.
#[derive(Clone, Copy)]
pub struct Ending(&'static [&'static str]);

impl Ending {
    pub(crate) const TAR: Self = Self(&[".tar", ".tar.gz", ".tgz"]);
    pub(crate) const PARQUET: Self = Self(&[".parquet", ".pq"]);
    pub(crate) const SAFETENSORS: Self = Self(&[".safetensors"]);
    pub(crate) const TOKENS: Self = Self(&[".bin", ".npy"]);

    pub(crate) fn ends(self, name: &OsStr) -> bool {
        let name = name.to_string_lossy().to_lowercase();
        self.0.iter().any(|ending| name.ends_with(ending))
    }

    /// The files of this format below `folder`, in order, each with the split that its path names.
    pub(crate) fn list(self, folder: &Path) -> Result<Vec<(PathBuf, Option<Split>)>> {
        let walk = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
        let mut files = Vec::new();
        for entry in walk.into_iter().filter_entry(|entry| !is_litter(entry.file_name())) {
            let path = match entry {
                Ok(entry) if !entry.file_type().is_dir() && self.ends(entry.file_name()) => entry.into_path(),
                Ok(_) => continue,
                Err(cause) => match broken_link(&cause) {
                    Some(path) if self.ends(path.as_os_str()) => path.to_owned(),
                    Some(_) => continue,
                    None => return Err(Error::in_file(folder, cause)),
                },
            };
            let split = Split::of_path(path.strip_prefix(folder).unwrap_or(&path));
            files.push((path, split));
        }
        // An archive that was unpacked where it lay is listed once.
        files.dedup_by(|later, earlier| later.0.with_extension("") == earlier.0);
        if files.is_empty() {
            return Err(Error::in_file(folder, format_args!("the folder holds no {} files", self.0[0])));
        }
        Ok(files)
    }

    /// The files that `paths` stand for: themselves, a folder's files of `split`, or what their
    /// braces and wildcards match.
    pub(crate) fn expand(self, paths: &[PathBuf], split: Option<Split>) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for path in paths {
            for path in matches(path)? {
                let path = std::path::absolute(&path).map_err(|cause| Error::in_file(&path, cause))?;
                match path.metadata().map_err(|cause| Error::in_file(&path, cause))? {
                    found if found.is_dir() => files.extend(self.of_split(&path, split)?),
                    found if found.is_file() => files.push(path),
                    _ => return Err(Error::in_file(&path, "it must be a file, to be read in any order")),
                }
            }
        }
        if files.is_empty() { Err(Error::invalid("no files were given")) } else { Ok(files) }
    }

    fn of_split(self, folder: &Path, wanted: Option<Split>) -> Result<impl Iterator<Item = PathBuf> + use<>> {
        let files = self.list(folder)?;
        let splits: BTreeSet<_> = files.iter().filter_map(|(_, split)| *split).collect();
        let listing = Vec::from_iter(splits.iter().map(|split| split.name())).join(", ");
        let problem = match wanted {
            None if splits.len() > 1 => {
                format!("the folder holds the splits {listing}; choose one with `split`")
            }
            Some(_) if splits.is_empty() => {
                "no file's name says which split it is; leave `split` out".to_owned()
            }
            Some(wanted) if !splits.contains(&wanted) => {
                format!("the folder holds only the splits {listing}")
            }
            _ => {
                let is_wanted = move |split| wanted.is_none() || split == wanted;
                return Ok(files
                    .into_iter()
                    .filter_map(move |(path, split)| is_wanted(split).then_some(path)));
            }
        };
        Err(Error::in_file(folder, problem))
    }
}

/// The link that leads nowhere, if that is why a walk failed.
pub(super) fn broken_link(error: &walkdir::Error) -> Option<&Path> {
    error.path().filter(|path| {
        error.depth() > 0 && error.loop_ancestor().is_none() && path.is_symlink() && !path.exists()
    })
}

/// Expands `shard-{000..127}.tar` and `*.parquet`, unless a file has that very name.
fn matches(path: &Path) -> Result<Vec<PathBuf>> {
    let Some(pattern) = path.to_str().filter(|_| !path.exists()) else { return Ok(vec![path.to_owned()]) };
    if pattern.contains("://") || pattern.starts_with("pipe:") {
        return Err(Error::in_file(path, "only files on this machine can be read; download or mount it"));
    }
    let range = |braces: &str| {
        let (first, last) = braces.split('}').next()?.split_once("..")?;
        Some((last.split("..").next()?.parse::<f64>().ok()? - first.parse::<f64>().ok()?).abs() + 1.0)
    };
    if pattern.split('{').skip(1).filter_map(range).product::<f64>() > MAX_EXPANSION {
        return Err(Error::in_file(path, format_args!("the pattern stands for over {MAX_EXPANSION} files")));
    }
    let mut found = Vec::new();
    for pattern in bracoxide::explode(pattern).unwrap_or_else(|_| vec![pattern.to_owned()]) {
        let before = found.len();
        if !Path::new(&pattern).exists() {
            let paths = glob::glob(&pattern).into_iter().flatten().flatten();
            found.extend(paths.filter(|path| !path.file_name().is_some_and(is_litter)));
        }
        // The caller reports it if it is missing.
        found.extend((found.len() == before).then(|| pattern.into()));
    }
    Ok(found)
}
