//! Tells whether a path holds images, shards, Parquet, safetensors or tokens, and finds its splits.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folders::{INSPECTED_ENTRIES, entries, folders, some_files};
use super::naming;
use super::{Hints, Purpose};
use crate::error::{Error, Result, warn};
use crate::formats::{Found, ImageFormat, OpenStore, ProgressTimer, StoreFormat, Windows, tensor_names};
use crate::storage::{
    Access, Compression, Cursor, FileSuffixes, Finder, Location, PathKind, Split, divide, is_url,
    unless_missing,
};

const MANY_IMAGES: usize = 100;
const BY_SUFFIX: [(FileSuffixes, StoreFormat); 3] = [
    (FileSuffixes::PARQUET, StoreFormat::Parquet),
    (FileSuffixes::TAR, StoreFormat::Shards),
    (FileSuffixes::SAFETENSORS, StoreFormat::Safetensors),
];

/// One split of a data set.
pub struct Part {
    pub split: Split,
    pub format: StoreFormat,
    /// The path that messages name.
    pub source: PathBuf,
    pub store: Arc<OpenStore>,
    /// The columns that are no part of the data, whether or not the store has them.
    pub(super) excluded: Vec<String>,
}

/// The splits at `path` that `purpose` needs, the main one first. There are none if it holds a text
/// table or NumPy's or IDX arrays.
pub fn parts(path: &Path, hints: &Hints, purpose: Purpose) -> Result<Vec<Part>> {
    let finder = Finder::of_command();
    let Some(format) = format_of(path, hints)? else { return Ok(Vec::new()) };
    let mut found = match format.suffixes() {
        None => image_splits(path)?,
        Some(_) if finder.kind(path)? == Some(PathKind::File) => {
            vec![(Split::Train, vec![finder.file(path)?])]
        }
        Some(suffixes) => file_splits(path, suffixes)?,
    };
    let mut columns = [None, None, None];
    if let (StoreFormat::Safetensors, [(_, files)]) = (format, &found[..]) {
        let (files, names) = (files.clone(), tensor_names(&files[0])?);
        let splits: Vec<_> =
            Split::ALL.into_iter().filter(|&split| !naming::of_split(&names, split).is_empty()).collect();
        if !splits.is_empty() {
            for &split in &splits {
                columns[split as usize] = Some(naming::of_split(&names, split));
            }
            let is_unused = |name: &&String| {
                !columns.iter().flatten().any(|used| used.contains(name)) && !is_ignored(name, hints)
            };
            for name in names.iter().filter(is_unused).filter(|_| !hints.has_known_features()) {
                warn(&format!("the tensor `{name}` of {} names no split, so it is not used", path.display()));
            }
            found = splits.into_iter().map(|split| (split, files.clone())).collect();
        }
    }
    if purpose != Purpose::Training {
        // The test split, or else the validation split.
        found.drain(..found.len() - 1);
    }
    let open = |(split, mut files): (Split, Vec<Location>)| {
        let source = if let [only] = &files[..] { only.path.clone() } else { path.to_owned() };
        let mut timer = ProgressTimer::new();
        let report = &mut |found| {
            if let Some(line) = timer.due(found) {
                warn(&line);
            }
            Ok(())
        };
        let (wanted, mut excluded) = (columns[split as usize].clone(), Vec::new());
        let wanted = match format {
            StoreFormat::Safetensors => wanted_tensors(&files, wanted, hints, &mut excluded)?,
            StoreFormat::Parquet => {
                if has_split_key(&files[0].path) {
                    excluded.push("split".to_owned());
                }
                // A field within a list of structs is a column only if it is asked for.
                let label = hints.label_column.iter();
                hints.known_columns().map(|names| names.iter().chain(label).cloned().collect())
            }
            // Members that cannot be read then fail only if their column is used.
            _ => (hints.has_known_features() || !hints.ignore_columns.is_empty()).then(Vec::new),
        };
        for file in &mut files {
            file.path = absolute(&file.path)?;
        }
        let found = Found { roots: &[absolute(path)?], files: &files, is_lone: files.len() == 1 };
        let store = format.open_found(found, wanted.as_deref(), finder, report)?;
        store.print_warnings();
        Ok(Part { split, format, source, store, excluded })
    };
    found.into_iter().map(open).collect()
}

fn absolute(path: &Path) -> Result<PathBuf> {
    if is_url(path) {
        return Ok(path.to_owned());
    }
    std::path::absolute(path).map_err(|cause| Error::reading(path, cause))
}

fn is_ignored(name: &str, hints: &Hints) -> bool {
    hints.ignore_columns.iter().any(|ignored| ignored.trim().eq_ignore_ascii_case(name))
}

/// The tensors to open: those of the split, or else all, less the ignored ones, which go into `excluded`.
fn wanted_tensors(
    files: &[Location],
    of_split: Option<Vec<String>>,
    hints: &Hints,
    excluded: &mut Vec<String>,
) -> Result<Option<Vec<String>>> {
    if hints.ignore_columns.is_empty() {
        return Ok(of_split);
    }
    let mut all = BTreeSet::new();
    for file in files {
        all.extend(tensor_names(file)?);
    }
    excluded.extend(all.iter().filter(|name| is_ignored(name, hints)).cloned());
    let mut wanted = of_split.unwrap_or_else(|| all.into_iter().collect());
    wanted.retain(|name| !is_ignored(name, hints));
    Ok(Some(wanted))
}

/// Whether a folder such as `split=train` gives a column, which would tell a model only which split it sees.
fn has_split_key(file: &Path) -> bool {
    file.iter().any(|name| name.to_string_lossy().to_lowercase().starts_with("split="))
}

fn format_of(path: &Path, hints: &Hints) -> Result<Option<StoreFormat>> {
    if let Some(window) = hints.media.window {
        let dtype = hints.media.token_dtype();
        return Ok(Some(StoreFormat::Tokens(Windows {
            dtype,
            length: window as usize + 1,
            stride: window as usize,
        })));
    }
    let by_suffix =
        BY_SUFFIX.iter().find(|(suffixes, _)| suffixes.matches(path.as_os_str())).map(|(_, format)| *format);
    match Finder::of_command().kind(path)? {
        Some(PathKind::Folder) => folder_format(path),
        Some(PathKind::File) => Ok(file_format(path)?.or(by_suffix)),
        // A pipe can be read only once.
        Some(PathKind::Other) => Ok(None),
        None => Ok(by_suffix),
    }
}

fn start_of(file: &Location) -> io::Result<Vec<u8>> {
    let (open, mut start) = (file.try_open(Access::Exact)?, Vec::new());
    let bytes = || BufReader::new(Cursor::new(&open, 0));
    bytes().take(512).read_to_end(&mut start)?;
    if let Some(compression) = Compression::of(&start) {
        start.clear();
        compression.decoder(bytes())?.take(512).read_to_end(&mut start)?;
    }
    Ok(start)
}

fn file_format(path: &Path) -> Result<Option<StoreFormat>> {
    let file = Finder::of_command().file(path)?;
    let start = unless_missing(start_of(&file).map_err(|cause| Error::reading(path, cause)))?;
    Ok(match &start.unwrap_or_default()[..] {
        [b'P', b'A', b'R', b'1', ..0x20, ..] => Some(StoreFormat::Parquet),
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => Some(StoreFormat::Safetensors),
        start if start.get(257..262) == Some(b"ustar") && start.contains(&0) => Some(StoreFormat::Shards),
        start => ImageFormat::of(start).map(|_| StoreFormat::Images),
    })
}

/// The format of a folder. Tables at the top outrank all but many images: a few plots do not make an image
/// folder, nor does a list of labels unmake one.
fn folder_format(folder: &Path) -> Result<Option<StoreFormat>> {
    let mut has_tables = false;
    for top in [folder.to_owned(), folder.join("raw")] {
        for path in entries(&top)?.take(INSPECTED_ENTRIES) {
            has_tables |= naming::is_feature_file(&path?.file_name().unwrap_or_default().to_string_lossy());
        }
    }
    let (mut images, mut others) = (0, [0; BY_SUFFIX.len()]);
    for path in some_files(folder, has_tables)? {
        images += usize::from(
            path.extension().is_some_and(|extension| ImageFormat::is_extension(extension.as_bytes())),
        );
        for (count, (suffixes, _)) in others.iter_mut().zip(BY_SUFFIX) {
            *count += usize::from(suffixes.matches(path.as_os_str()));
        }
    }
    let commonest = others.into_iter().zip(BY_SUFFIX).rev().max_by_key(|(count, _)| *count);
    let Some((most, (_, format))) = commonest else { return Ok(None) };
    if images > MANY_IMAGES || !has_tables && images > 3 * most {
        return Ok(Some(StoreFormat::Images));
    }
    Ok((most > 0 && !has_tables).then_some(format))
}

/// `folder`, or the only folder in it. Unpacking an archive often leaves one around the classes or the splits.
fn unwrapped(folder: &Path) -> Result<PathBuf> {
    match &folders(folder, 2)?[..] {
        [only] if !only.is_symlink() && !folders(only, 1)?.is_empty() => unwrapped(only),
        _ => Ok(folder.to_owned()),
    }
}

/// The splits of a folder of images. `train` is a split if it holds folders or has only splits beside it.
/// Otherwise it is a class of vehicles.
fn image_splits(root: &Path) -> Result<Vec<(Split, Vec<Location>)>> {
    let root = &unwrapped(root)?;
    let mut all = folders(root, usize::MAX)?;
    all.sort();
    let named = all
        .iter()
        .filter_map(|path| Some((Split::of_name(&path.file_name()?.to_string_lossy())?, vec![path.clone()])));
    let mut splits: Vec<_> = named.collect();
    splits.sort_by_key(|(split, _)| *split);
    let is_all = splits.len() == all.len();
    splits.dedup_by_key(|(split, _)| *split);
    match splits.first() {
        Some((_, first)) if is_all && splits.len() > 1 || !folders(&first[0], 1)?.is_empty() => {
            for unused in all.iter().filter(|folder| !splits.iter().any(|(_, used)| used[0] == **folder)) {
                warn(&format!(
                    "{} is not used, because {} is taken for a split",
                    unused.display(),
                    first[0].display()
                ));
            }
            splits
                .into_iter()
                .map(|(split, folder)| Ok((split, vec![Location::local(unwrapped(&folder[0])?)])))
                .collect()
        }
        _ => Ok(vec![(Split::Train, vec![Location::local(root)])]),
    }
}

/// The splits of the files that `path` stands for.
fn file_splits(path: &Path, suffixes: FileSuffixes) -> Result<Vec<(Split, Vec<Location>)>> {
    let files = suffixes.list(path, Finder::of_command())?;
    let splits = divide(&files).map_err(|problem| Error::in_file(path, problem))?;
    let used: HashSet<_> = splits.iter().flat_map(|(_, files)| files).map(|file| &file.path).collect();
    let unused = files.iter().filter(|file| !used.contains(&file.location.path));
    for name in unused.filter_map(|file| file.split.as_deref()).collect::<BTreeSet<_>>() {
        warn(&format!("the split `{name}` of {} is not used", path.display()));
    }
    Ok(splits)
}
