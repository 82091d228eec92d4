//! A folder of images, with a subfolder for each class.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;
use xxhash_rust::xxh3::Xxh3;

use super::Format;
use super::name_list::Names;
use super::store::{Column, Kind, Pace, Store};
use crate::error::{Error, ReadError, Result};
use crate::storage::Cell;
use crate::storage::digest::hash_some_files;
use crate::storage::paths::{broken_link, is_litter, look_up, unless_missing};
use crate::storage::splits::Split;
use crate::tensor::DType;

/// A folder that directly holds images.
struct Shelf {
    /// From the root.
    path: PathBuf,
    class: usize,
}

pub(crate) struct Folder {
    root: PathBuf,
    shelves: Vec<Shelf>,
    /// The files' names, as they were found.
    names: Names,
    /// Each sample's shelf and name, in torchvision's order.
    samples: Vec<[u32; 2]>,
    /// The same for each [`Choice::Spare`], during the listing.
    spares: Vec<[u32; 2]>,
    columns: Vec<Column>,
    /// How many files are no samples, and the first of them.
    strays: Option<(usize, PathBuf)>,
}

/// Whether a file is a sample.
#[derive(PartialEq)]
enum Choice {
    Sample,
    /// An image that torchvision would not take, such as a GIF. It is a sample if there are no others.
    Spare,
    NoImage,
}

/// Only a file whose extension does not say what it is gets opened.
fn choose(path: &Path) -> Result<Choice> {
    if path.extension().is_some_and(|extension| Format::is_extension(extension.as_bytes())) {
        return Ok(Choice::Sample);
    }
    if !look_up(path)?.is_some_and(|found| found.is_file()) {
        return Ok(Choice::NoImage);
    }
    let mut start = [0; Format::SIGNATURE];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut start));
    let read = unless_missing(read.map_err(|cause| Error::reading(path, cause)))?;
    Ok(match read.and_then(|()| Format::of(&start)) {
        Some(Format::Jpeg | Format::Png | Format::WebP | Format::Bmp) => Choice::Sample,
        Some(_) => Choice::Spare,
        None => Choice::NoImage,
    })
}

impl Folder {
    /// If no subfolder holds images, those beside them have no labels. So has `root`, if it is an image.
    pub fn open(root: &Path, pace: &mut Pace<'_, '_>) -> Result<Self> {
        let root = std::path::absolute(root).map_err(|cause| Error::reading(root, cause))?;
        let is_file = !root.metadata().map_err(|cause| Error::reading(&root, cause))?.is_dir();
        let mut folder = Self {
            root: root.parent().filter(|_| is_file).unwrap_or(&root).to_owned(),
            shelves: Vec::new(),
            names: Names::default(),
            samples: Vec::new(),
            spares: Vec::new(),
            columns: vec![Column::new("image", Kind::Image)],
            strays: None,
        };
        let mut classes = Vec::new();
        let walk = WalkDir::new(&root).min_depth(usize::from(!is_file)).follow_links(true);
        for entry in
            walk.into_iter().filter_entry(|entry| entry.depth() == 0 || !is_litter(entry.file_name()))
        {
            match entry {
                Ok(entry) if entry.file_type().is_file() => folder.add(entry.path())?,
                // Opening a pipe would wait for ever.
                Ok(entry) if !entry.file_type().is_dir() => {}
                Ok(entry) => classes.extend((entry.depth() == 1).then(|| entry.file_name().to_owned())),
                // It is a sample that fails when it is read, so that the numbering stays as it was.
                Err(ref cause) if let Some(path) = broken_link(cause) => folder.add(path)?,
                // Its images are found the direct way.
                Err(cause) if cause.loop_ancestor().is_some() => {}
                Err(cause) => return Err(Error::reading(&root, cause)),
            }
            pace.found(folder.samples.len())?;
        }
        if folder.samples.is_empty() {
            folder.samples = std::mem::take(&mut folder.spares);
        }
        for spare in std::mem::take(&mut folder.spares) {
            folder.pass_over(&folder.path(spare));
        }
        if folder.samples.is_empty() {
            return Err(Error::in_file(&root, format_args!("there are no {} images here", Format::NAMES)));
        }
        classes.sort();
        folder.label(&classes);
        let Self { shelves, names, samples, .. } = &mut folder;
        let key =
            |&[shelf, name]: &[u32; 2]| (shelves[shelf as usize].path.as_os_str(), names.get(name as usize));
        samples.sort_unstable_by(|one, other| {
            let class = |sample: &[u32; 2]| shelves[sample[0] as usize].class;
            class(one).cmp(&class(other)).then_with(|| key(one).cmp(&key(other)))
        });
        Ok(folder)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let choice = choose(path)?;
        let (Some(parent), Some(name), false) = (path.parent(), path.file_name(), choice == Choice::NoImage)
        else {
            self.pass_over(path);
            return Ok(());
        };
        let parent = parent.strip_prefix(&self.root).unwrap_or(parent);
        if self.shelves.last().is_none_or(|shelf| shelf.path != parent) {
            self.shelves.push(Shelf { path: parent.to_owned(), class: 0 });
        }
        let list = if choice == Choice::Sample { &mut self.samples } else { &mut self.spares };
        list.push([self.shelves.len() as u32 - 1, self.names.len() as u32]);
        self.names.push(name.as_bytes());
        Ok(())
    }

    /// Notes a file that is no sample, if it may have been meant as one.
    fn pass_over(&mut self, path: &Path) {
        let is_picture = |extension: &OsStr| {
            ["jpg", "jpeg", "png", "webp", "bmp", "gif", "heic", "heif", "avif", "jxl", "dcm"]
                .iter()
                .any(|known| extension.eq_ignore_ascii_case(known))
        };
        if path.extension().is_some_and(is_picture) {
            self.strays.get_or_insert_with(|| (0, path.to_owned())).0 += 1;
        }
    }

    fn label(&mut self, classes: &[std::ffi::OsString]) {
        let is_top = |shelf: &Shelf| shelf.path.as_os_str().is_empty();
        if self.shelves.iter().all(is_top) {
            return;
        }
        for shelf in &mut self.shelves {
            let class = shelf.path.iter().next().unwrap_or_default();
            shelf.class = classes.partition_point(|other| other.as_os_str() < class);
        }
        let loose: Vec<_> =
            self.samples.extract_if(.., |sample| is_top(&self.shelves[sample[0] as usize])).collect();
        loose.into_iter().for_each(|sample| self.pass_over(&self.path(sample)));
        let classes = classes
            .iter()
            .map(|class| {
                class.to_str().map_or_else(|| class.as_bytes().escape_ascii().to_string(), String::from)
            })
            .collect();
        self.columns.push(Column { classes, ..Column::new("label", Kind::Numbers(DType::I64)) });
    }

    fn path(&self, [shelf, name]: [u32; 2]) -> PathBuf {
        self.root
            .join(&self.shelves[shelf as usize].path)
            .join(OsStr::from_bytes(self.names.get(name as usize)))
    }
}

impl Store for Folder {
    fn rows(&self) -> usize {
        self.samples.len()
    }

    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError> {
        let sample = self.samples[row];
        if column == 1 {
            cell.set(&(self.shelves[sample[0] as usize].class as i64).to_ne_bytes());
            return Ok(());
        }
        cell.fill_whole(&self.path(sample))
    }

    fn describe(&self, row: usize) -> String {
        self.path(self.samples[row]).display().to_string()
    }

    fn file(&self, row: usize) -> Option<PathBuf> {
        Some(self.path(self.samples[row]))
    }

    /// Only the names, so that a run can go on once a damaged file has been replaced.
    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        for &[shelf, name] in &self.samples {
            let shelf = self.shelves[shelf as usize].path.as_os_str().as_bytes();
            [shelf, b"/", self.names.get(name as usize), b"\0"].iter().for_each(|part| hasher.update(part));
        }
        Ok(())
    }

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        hash_some_files(self.rows(), |row| self.path(self.samples[row]), hasher)
    }

    fn doubts(&self) -> Vec<String> {
        let classes = self.columns.get(1).map_or(&[][..], |column| &column.classes);
        let mut is_used = vec![false; classes.len()];
        self.shelves
            .iter()
            .filter(|shelf| !shelf.path.as_os_str().is_empty())
            .for_each(|shelf| is_used[shelf.class] = true);
        let empty = classes.iter().zip(is_used).filter(|(_, is_used)| !is_used).take(5);
        let empty = empty.map(|(class, _)| {
            format!("{} holds no images, but counts as a class", self.root.join(class).display())
        });
        let strays = self.strays.iter().map(|(count, first)| {
            let why = "they are outside the classes' folders, or of a format that torchvision does not list";
            format!("{count} image(s) such as {} are left out: {why}", first.display())
        });
        let are_splits =
            classes.len() > 1 && classes.iter().all(|class| Split::of_word(&class.to_lowercase()).is_some());
        let splits = are_splits
            .then(|| format!("the classes are {}; is one of those folders the root?", classes.join(", ")));
        empty.chain(strays).chain(splits).collect()
    }
}
