//! From the paths and patterns that a user gave to a list of files.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::pattern::matches;
use super::splits::{self, ListedFile};
use super::{Finder, Location, is_url, remote, without_secrets};
use crate::error::{Error, ReadError, Result};

/// Whether a file or folder is hidden, or is one that an operating system or a tool leaves.
pub fn is_junk(name: &OsStr) -> bool {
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

/// The suffixes that the names of one format's files end with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileSuffixes(&'static [&'static str]);

impl FileSuffixes {
    pub(crate) const TAR: Self = Self(&[".tar", ".tar.gz", ".tgz", ".tar.zst", ".tar.zstd", ".tzst"]);
    pub(crate) const PARQUET: Self = Self(&[".parquet", ".pq"]);
    pub(crate) const SAFETENSORS: Self = Self(&[".safetensors"]);
    pub(crate) const TOKENS: Self = Self(&[".bin", ".npy"]);
    #[rustfmt::skip]
    pub(crate) const TEXT: Self = Self(&[
        ".jsonl", ".jsonl.gz", ".jsonl.zst", ".jsonl.zstd", ".json", ".json.gz", ".json.zst", ".json.zstd",
        ".ndjson", ".ndjson.gz", ".ndjson.zst", ".ndjson.zstd", ".txt", ".txt.gz", ".txt.zst", ".txt.zstd",
        ".parquet", ".pq",
        // These are listed so that they are refused, and not left out.
        ".jsonl.bz2", ".jsonl.xz", ".json.bz2", ".json.xz", ".txt.bz2", ".txt.xz",
    ]);

    pub(crate) fn matches(self, name: &OsStr) -> bool {
        let name = name.to_string_lossy().to_lowercase();
        self.0.iter().any(|suffix| name.ends_with(suffix))
    }

    /// Whether a file or folder that the user did not name is no part of this format's data.
    pub(crate) fn skips(self, name: &OsStr) -> bool {
        is_junk(name)
            || self == Self::PARQUET && name.as_bytes().starts_with(b"_")
            || self == Self::TOKENS && is_sample_index(name)
            || self == Self::TEXT && is_about_the_data(name)
    }

    /// The files that a path stands for, in order and each with its split: itself, a folder's files of
    /// this format, or what its braces and wildcards match.
    #[cfg(feature = "cli")]
    pub(crate) fn list(self, path: &Path, finder: &Finder) -> Result<Vec<ListedFile>> {
        let (_, mut files) = self.find(&[path.to_owned()], finder)?.remove(0);
        splits::assign(&mut files);
        Ok(files)
    }

    /// The files of the split `wanted` among those of `paths`. Without it, all of them, provided that
    /// the paths spell out every split that they mix.
    pub(crate) fn expand(
        self,
        paths: &[PathBuf],
        wanted: Option<&str>,
        finder: &Finder,
    ) -> Result<Vec<Location>> {
        let first = &without_secrets(paths.first().ok_or_else(|| Error::invalid("no files were given"))?);
        let (mut files, mut runs) = (Vec::new(), Vec::new());
        for (path, found) in self.find(paths, finder)? {
            runs.push((path, files.len()..files.len() + found.len()));
            files.extend(found);
        }
        splits::assign(&mut files);
        if let Some(wanted) = wanted {
            return splits::choose(&files, wanted).map_err(|problem| Error::in_file(first, problem));
        }
        let is_mixed = splits::names(&files).len() > 1;
        for (path, run) in runs {
            splits::check_asked_for(&path, &files[run], is_mixed)
                .map_err(|problem| Error::in_file(&path, problem))?;
        }
        Ok(files.into_iter().map(|file| file.location).collect())
    }

    /// Each of `paths` as messages name it, with its files. The stores are asked about all URLs at once.
    fn find(self, paths: &[PathBuf], finder: &Finder) -> Result<Vec<(PathBuf, Vec<ListedFile>)>> {
        let urls = Vec::from_iter(paths.iter().map(PathBuf::as_path).filter(|path| is_url(path)));
        let mut remote = remote::find(&urls, self, finder)?.into_iter();
        let find = |path: &PathBuf| {
            if is_url(path) {
                return Ok((without_secrets(path), remote.next().expect("each URL has its files")));
            }
            let path = self.resolve(path)?;
            self.files_of(&path).map(|files| (path, files))
        };
        paths.iter().map(find).collect()
    }

    /// What is wrong with a folder that has no files of this format.
    pub(super) fn empty_folder(self) -> String {
        format!("the folder holds no {} files", self.0[0])
    }

    /// The absolute path that the user means.
    fn resolve(self, path: &Path) -> Result<PathBuf> {
        if path.as_os_str().as_bytes().starts_with(b"pipe:") && !path.exists() {
            return Err(Error::invalid(
                "a `pipe:` command cannot be read in any order; give the file's path or URL",
            ));
        }
        let path = std::path::absolute(path).map_err(|cause| Error::reading(path, cause))?;
        if self == Self::TOKENS { data_of_prefix(path) } else { Ok(path) }
    }

    fn files_of(self, path: &Path) -> Result<Vec<ListedFile>> {
        let mut typed = path;
        while !is_folder(typed)?
            && let Some(parent) = typed.parent()
        {
            typed = parent;
        }
        let mut files = Vec::new();
        for path in matches(path, typed, self)? {
            match path.metadata().map_err(|cause| Error::reading(&path, cause))? {
                found if found.is_dir() => files.extend(self.below(&path)?),
                found if found.is_file() => files.push(path),
                _ => return Err(Error::in_file(&path, "it must be a file, to be read in any order")),
            }
        }
        // A pattern may match both a folder and what is in it.
        let mut seen = HashSet::new();
        files.retain(|file| seen.insert(file.clone()));
        let listed =
            |path| ListedFile { location: Location::local(path), typed: typed.to_owned(), split: None };
        Ok(files.into_iter().map(listed).collect())
    }

    fn below(self, folder: &Path) -> Result<Vec<PathBuf>> {
        let walk = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
        let mut files = Vec::new();
        for entry in walk.into_iter().filter_entry(|entry| !self.skips(entry.file_name())) {
            let path = match entry {
                Ok(entry) if entry.file_type().is_dir() => continue,
                Ok(entry) => entry.into_path(),
                Err(ref cause) if let Some(path) = broken_link(cause) => path.to_owned(),
                Err(cause) => return Err(Error::reading(folder, cause)),
            };
            if self.matches(path.as_os_str()) {
                files.push(path);
            }
        }
        files.dedup_by(|later, earlier| is_packed_twin(later, earlier));
        if files.is_empty() {
            return Err(Error::in_file(folder, self.empty_folder()));
        }
        Ok(files)
    }
}

/// Whether a file is one of those that describe a data set of text, and lie beside it.
fn is_about_the_data(name: &OsStr) -> bool {
    let known = ["dataset_info.json", "dataset_infos.json", "license.txt", "licence.txt", "readme.txt"];
    known.iter().any(|known| name.eq_ignore_ascii_case(known))
}

/// Whether `later` is the archive that `earlier` was unpacked from where it lay. A folder's listing leaves it out.
pub(super) fn is_packed_twin(later: &Path, earlier: &Path) -> bool {
    later.with_extension("") == earlier
}

/// What is at `path`, or `None` if nothing is. Unlike `Path::exists`, it fails if the system cannot tell.
pub fn look_up(path: &Path) -> Result<Option<Metadata>> {
    unless_missing(path.metadata().map_err(|cause| Error::reading(path, cause)))
}

/// Whether `path` is a folder. Unlike `Path::is_dir`, this fails if the system cannot tell.
pub fn is_folder(path: &Path) -> Result<bool> {
    Ok(look_up(path)?.is_some_and(|found| found.is_dir()))
}

/// Turns an error that a file is to blame for into `None`. A failure of the system stays an error.
pub fn unless_missing<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.is_system_failure() => Err(error),
        outcome => Ok(outcome.ok()),
    }
}

/// The link that leads nowhere, if that is why a walk failed.
pub fn broken_link(error: &walkdir::Error) -> Option<&Path> {
    let is_missing = matches!(ReadError::caused_by(error, ""), ReadError::Corrupt { errno: Some(_), .. });
    error.path().filter(|path| is_missing && error.depth() > 0 && path.is_symlink() && !path.exists())
}

/// The `.bin` file, if `path` is the prefix by which Megatron names it and its index. Otherwise `path`.
fn data_of_prefix(path: PathBuf) -> Result<PathBuf> {
    let [data, index] = ["bin", "idx"].map(|extension| path.with_added_extension(extension));
    let is_prefix = look_up(&path)?.is_none() && look_up(&data)?.is_some() && look_up(&index)?.is_some();
    Ok(if is_prefix { data } else { path })
}

/// Whether a file is named like the arrays of sample numbers that Megatron saves beside the tokens.
pub fn is_sample_index(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    let Some(stem) = name.strip_suffix("_idx.npy").or_else(|| name.strip_suffix("_index.npy")) else {
        return false;
    };
    ["doc", "document", "sample", "shuffle", "dataset"].iter().any(|what| stem.ends_with(what))
}
