//! Images that are given as a list of paths, with a label for each.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::name_list::NameList;
use super::store::{Column, ColumnKind, Store};
use crate::error::{Error, ReadError, Result};
use crate::storage::{
    Ahead, CacheNeed, Cell, Finder, Location, RemoteFiles, hash_names, hash_some_files, is_url, look_up,
    without_secrets,
};

/// The number of first files that are looked up. If none of them exists, the paths are wrong, not the samples.
const LOOKED_UP: usize = 1000;

/// The labels of a list of images: an array with a row for each image.
pub struct ImageLabels {
    /// [`ColumnKind::Numbers`] or [`ColumnKind::Flags`].
    pub kind: ColumnKind,
    /// The elements, and a shape that starts with the number of images.
    pub values: Cell,
    /// The names of the classes, if the numbers stand for classes.
    pub classes: Vec<String>,
}

pub(super) struct ImageList {
    paths: NameList,
    remote: RemoteFiles,
    labels: Cell,
    columns: Vec<Column>,
}

impl ImageList {
    pub fn open(paths: &[PathBuf], labels: Option<ImageLabels>, finder: &Finder) -> Result<Self> {
        let first = paths.first().ok_or_else(|| Error::invalid("there are no paths"))?;
        let mut listed = Self {
            paths: NameList::default(),
            remote: RemoteFiles::default(),
            labels: Cell::default(),
            columns: vec![Column::new("image", ColumnKind::Image)],
        };
        if let Some(ImageLabels { kind, values, classes }) = labels {
            let (images, count) = (paths.len(), values.shape.first().copied().unwrap_or(1));
            if count != images {
                return Err(Error::invalid(format_args!("there are {images} paths and {count} labels")));
            }
            listed.columns.push(Column { classes, ..Column::new("label", kind) });
            listed.labels = values;
        }
        for url in paths.iter().filter(|path| is_url(path)) {
            listed.remote.add(url, finder)?;
        }
        let exists = |path: &PathBuf| {
            if is_url(path) { listed.remote.exists(path) } else { Ok(look_up(path)?.is_some()) }
        };
        if paths.iter().take(LOOKED_UP).map(exists).find(|exists| exists != &Ok(false)).transpose()?.is_none()
        {
            let problem = "neither this image nor those after it exist; are the paths from another folder?";
            return Err(Error::in_file(&without_secrets(first), problem).with_errno(Some(libc::ENOENT)));
        }
        let here = std::env::current_dir().unwrap_or_default();
        for path in paths {
            listed
                .paths
                .push(if is_url(path) { path.clone() } else { here.join(path) }.as_os_str().as_bytes());
        }
        Ok(listed)
    }

    fn path(&self, row: usize) -> &Path {
        Path::new(OsStr::from_bytes(self.paths.get(row)))
    }

    fn location(&self, row: usize) -> Result<Location, ReadError> {
        let path = self.path(row);
        if is_url(path) { self.remote.file(path) } else { Ok(Location::local(path)) }
    }
}

impl Store for ImageList {
    fn rows(&self) -> usize {
        self.paths.len()
    }

    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError> {
        if column == 0 {
            return cell.fill_whole(&self.location(row)?);
        }
        let len = self.labels.bytes.len() / self.rows();
        cell.set(&self.labels.bytes[row * len..][..len]);
        cell.shape.extend(&self.labels.shape[1..]);
        Ok(())
    }

    fn describe(&self, row: usize) -> String {
        without_secrets(self.path(row)).display().to_string()
    }

    fn file(&self, row: usize) -> Option<PathBuf> {
        Some(self.path(row).to_owned())
    }

    fn cache_need(&self) -> Option<CacheNeed> {
        self.remote.cache_need()
    }

    fn fetch_ahead(&self, row: usize, column: usize, ahead: &mut Ahead) {
        if column == 0 && is_url(self.path(row)) {
            self.remote.fetch_ahead(self.path(row), ahead);
        }
    }

    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        let shown = |path| if is_url(path) { Cow::from(without_secrets(path)) } else { path.into() };
        hash_names(&(0..self.rows()).map(|row| shown(self.path(row))).collect::<Vec<_>>(), hasher);
        hasher.update(&self.labels.bytes);
        Ok(())
    }

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        let find = |row| self.location(row).map_err(|failure| failure.about(self.describe(row)));
        hash_some_files(self.rows(), self.cache_need().is_some(), find, hasher)
    }
}
