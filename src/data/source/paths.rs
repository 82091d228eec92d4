//! From the paths and patterns that a user gave to a list of files.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::error::{Error, ReadError, Result};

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
            "val" | "valid" | "validation" | "dev" | "eval" => Some(Self::Validation),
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

    /// The files that a path stands for, in order: itself, a folder's files of this format, or what its
    /// braces and wildcards match. Each comes with the split that it names beyond what the user typed.
    pub(crate) fn list(self, path: &Path) -> Result<Vec<(PathBuf, Option<Split>)>> {
        let path = std::path::absolute(local(path)?).map_err(|cause| Error::reading(path, cause))?;
        let mut typed = path.as_path();
        while !is_folder(typed)?
            && let Some(parent) = typed.parent()
        {
            typed = parent;
        }
        let mut files = Vec::new();
        for path in matches(&path, typed)? {
            match path.metadata().map_err(|cause| Error::reading(&path, cause))? {
                found if found.is_dir() => files.extend(self.below(&path)?),
                found if found.is_file() => files.push(path),
                _ => return Err(Error::in_file(&path, "it must be a file, to be read in any order")),
            }
        }
        let with_split = |file: PathBuf| {
            let split = Split::of_path(file.strip_prefix(typed).unwrap_or(&file));
            (file, split)
        };
        Ok(files.into_iter().map(with_split).collect())
    }

    fn below(self, folder: &Path) -> Result<Vec<PathBuf>> {
        let walk = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
        let mut files = Vec::new();
        for entry in walk.into_iter().filter_entry(|entry| !is_litter(entry.file_name())) {
            let path = match entry {
                Ok(entry) if entry.file_type().is_dir() => continue,
                Ok(entry) => entry.into_path(),
                Err(ref cause) if let Some(path) = broken_link(cause) => path.to_owned(),
                Err(cause) => return Err(Error::reading(folder, cause)),
            };
            if self.ends(path.as_os_str()) {
                files.push(path);
            }
        }
        // An archive that was unpacked where it lay is listed once.
        files.dedup_by(|later, earlier| later.with_extension("") == *earlier);
        if files.is_empty() {
            return Err(Error::in_file(folder, format_args!("the folder holds no {} files", self.0[0])));
        }
        Ok(files)
    }

    /// The files of `wanted` among those of `paths`. Without it, no one path may stand for several splits.
    pub(crate) fn expand(self, paths: &[PathBuf], wanted: Option<Split>) -> Result<Vec<PathBuf>> {
        let first = paths.first().ok_or_else(|| Error::invalid("no files were given"))?;
        let splits = |files: &[(PathBuf, Option<Split>)]| {
            let splits: BTreeSet<_> = files.iter().filter_map(|(_, split)| *split).collect();
            Vec::from_iter(splits.into_iter().map(Split::name))
        };
        let mut files = Vec::new();
        for path in paths {
            let found = self.list(path)?;
            if let (None, several @ [_, _, ..]) = (wanted, &splits(&found)[..]) {
                let problem =
                    format_args!("it holds the splits {}; choose one with `split`", several.join(", "));
                return Err(Error::in_file(path, problem));
            }
            files.extend(found);
        }
        let present = splits(&files);
        files.retain(|(_, split)| wanted.is_none() || *split == wanted);
        match (&files[..], &present[..]) {
            ([], []) => {
                Err(Error::in_file(first, "no file's name says which split it is; leave `split` out"))
            }
            ([], _) => {
                Err(Error::in_file(first, format_args!("it holds only the splits {}", present.join(", "))))
            }
            _ => Ok(files.into_iter().map(|(path, _)| path).collect()),
        }
    }
}

fn local(path: &Path) -> Result<&Path> {
    let is_remote = path.to_str().is_some_and(|text| text.contains("://") || text.starts_with("pipe:"));
    let problem = "only files on this machine can be read; download or mount it";
    if is_remote && !path.exists() { Err(Error::in_file(path, problem)) } else { Ok(path) }
}

/// What is at `path`, or `None` if nothing is. Unlike `Path::exists`, it fails if the system cannot tell.
pub fn look_up(path: &Path) -> Result<Option<Metadata>> {
    unless_missing(path.metadata().map_err(|cause| Error::reading(path, cause)))
}

/// Like `Path::is_dir`, but it fails if the system cannot tell.
pub fn is_folder(path: &Path) -> Result<bool> {
    Ok(look_up(path)?.is_some_and(|found| found.is_dir()))
}

/// `None` in place of an error that a file is to blame for. A failure of the system stays an error.
pub fn unless_missing<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.is_system_failure() => Err(error),
        outcome => Ok(outcome.ok()),
    }
}

/// The link that leads nowhere, if that is why a walk failed.
pub(super) fn broken_link(error: &walkdir::Error) -> Option<&Path> {
    let is_missing = matches!(ReadError::caused_by(error, ""), ReadError::Corrupt { errno: Some(_), .. });
    error.path().filter(|path| is_missing && error.depth() > 0 && path.is_symlink() && !path.exists())
}

/// Expands `shard-{000..127}.tar` and `*.parquet` below `folder`, unless a file has that very name.
fn matches(path: &Path, folder: &Path) -> Result<Vec<PathBuf>> {
    let exists = look_up(path)?.is_some();
    let rest = path.strip_prefix(folder).ok().and_then(Path::to_str).filter(|_| !exists);
    let Some(pattern) = rest else { return Ok(vec![path.to_owned()]) };
    let range = |braces: &str| {
        let (first, last) = braces.split('}').next()?.split_once("..")?;
        Some((last.split("..").next()?.parse::<f64>().ok()? - first.parse::<f64>().ok()?).abs() + 1.0)
    };
    if pattern.split('{').skip(1).filter_map(range).product::<f64>() > MAX_EXPANSION {
        return Err(Error::in_file(path, format_args!("the pattern stands for over {MAX_EXPANSION} files")));
    }
    let mut found = Vec::new();
    for pattern in bracoxide::explode(pattern).unwrap_or_else(|_| vec![pattern.to_owned()]) {
        let (before, plain) = (found.len(), folder.join(&pattern));
        if look_up(&plain)?.is_none() {
            check_folders(folder, &pattern)?;
            found.extend(wildcard_matches(folder, &pattern)?);
        }
        // The caller reports it if it is missing.
        found.extend((found.len() == before).then_some(plain));
    }
    Ok(found)
}

/// What `pattern` matches below `folder`, apart from litter.
fn wildcard_matches(folder: &Path, pattern: &str) -> Result<Vec<PathBuf>> {
    let is_wanted = |path: &Path| !path.strip_prefix(folder).is_ok_and(|rest| rest.iter().any(is_litter));
    let (mut found, literal) = (Vec::new(), glob::Pattern::escape(&folder.to_string_lossy()));
    for entry in glob::glob(&format!("{literal}/{pattern}")).into_iter().flatten() {
        match entry {
            Ok(path) if is_wanted(&path) => found.push(path),
            Err(cause) if is_wanted(cause.path()) => {
                let failure = ReadError::caused_by(cause.error(), cause.error());
                failure.damage().map_err(|failure| failure.about(cause.path().display()))?;
            }
            _ => {}
        }
    }
    Ok(found)
}

/// Fails if the system cannot look into a folder on the pattern's way. The glob crate takes it for empty.
fn check_folders(folder: &Path, pattern: &str) -> Result<()> {
    for (slash, _) in pattern.match_indices('/') {
        let next = pattern[slash + 1..].split('/').next().unwrap_or_default();
        for path in wildcard_matches(folder, &pattern[..slash])? {
            look_up(&path.join(next))?;
        }
    }
    Ok(())
}
