//! A folder of images, with a subfolder for each class.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;
use xxhash_rust::xxh3::Xxh3;

use super::ImageFormat;
use super::name_list::NameList;
use super::progress::ProgressThrottle;
use super::store::{Column, ColumnKind, Store};
use crate::error::{Error, ReadError, Result};
use crate::storage::{
    Access, Ahead, CacheNeed, Cell, Finder, Location, REQUESTS, RemoteFolder, Split, broken_link,
    hash_some_files, is_junk, is_url, look_up, map_in_order, unless_missing,
};
use crate::tensor::DType;

/// A folder that directly holds images.
struct LeafFolder {
    /// The folder's path from the root.
    path: PathBuf,
    class: usize,
}

pub(super) struct ImageFolder {
    root: PathBuf,
    /// The listing of a remote folder, and the place in it of each of `names`.
    remote: Option<(RemoteFolder, Vec<u32>)>,
    leaves: Vec<LeafFolder>,
    /// The files' names, as they were found.
    names: NameList,
    /// Each sample's indices into `leaves` and `names`, in torchvision's order.
    samples: Vec<[u32; 2]>,
    /// The indices of each [`FileClass::Fallback`], during the listing.
    fallbacks: Vec<[u32; 2]>,
    columns: Vec<Column>,
    /// How many files are no samples, and the first of them.
    left_out: Option<(usize, PathBuf)>,
}

/// Whether a file is a sample.
#[derive(PartialEq)]
enum FileClass {
    Sample,
    /// An image that torchvision would not take, such as a GIF. It is a sample if there are no others.
    Fallback,
    NoImage,
}

fn has_image_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| ImageFormat::is_extension(extension.as_bytes()))
}

/// Finds out whether a file is a sample. It is opened only if its extension does not say.
fn classify(file: &Location) -> Result<FileClass> {
    let path = &file.path;
    if has_image_extension(path) {
        return Ok(FileClass::Sample);
    }
    if !file.is_remote() && !look_up(path)?.is_some_and(|found| found.is_file()) {
        return Ok(FileClass::NoImage);
    }
    let mut start = [0; ImageFormat::SIGNATURE];
    let read = file.try_open(Access::Exact).and_then(|file| file.read_exact_at(&mut start, 0));
    let read = unless_missing(read.map_err(|cause| Error::reading(path, cause)))?;
    Ok(match read.and_then(|()| ImageFormat::of(&start)) {
        Some(ImageFormat::Jpeg | ImageFormat::Png | ImageFormat::WebP | ImageFormat::Bmp) => {
            FileClass::Sample
        }
        Some(_) => FileClass::Fallback,
        None => FileClass::NoImage,
    })
}

impl ImageFolder {
    /// Lists the images below `root`. If no subfolder holds any, or `root` is an image itself, there are no
    /// labels.
    pub fn open(root: &Path, finder: &Finder, progress: &mut ProgressThrottle<'_, '_>) -> Result<Self> {
        let mut folder = Self {
            root: PathBuf::new(),
            remote: None,
            leaves: Vec::new(),
            names: NameList::default(),
            samples: Vec::new(),
            fallbacks: Vec::new(),
            columns: vec![Column::new("image", ColumnKind::Image)],
            left_out: None,
        };
        let mut classes = if is_url(root) {
            folder.list_remote(root, finder, progress)?
        } else {
            folder.list_local(root, progress)?
        };
        if folder.samples.is_empty() {
            folder.samples = std::mem::take(&mut folder.fallbacks);
        }
        for fallback in std::mem::take(&mut folder.fallbacks) {
            folder.note_left_out(&folder.path(fallback));
        }
        if folder.samples.is_empty() {
            return Err(Error::in_file(
                &folder.root,
                format_args!("there are no {} images here", ImageFormat::NAMES),
            ));
        }
        classes.sort();
        folder.label(&classes);
        let Self { leaves, names, samples, .. } = &mut folder;
        let key =
            |&[leaf, name]: &[u32; 2]| (leaves[leaf as usize].path.as_os_str(), names.get(name as usize));
        samples.sort_unstable_by(|one, other| {
            let class = |sample: &[u32; 2]| leaves[sample[0] as usize].class;
            class(one).cmp(&class(other)).then_with(|| key(one).cmp(&key(other)))
        });
        Ok(folder)
    }

    /// Adds the files below `root`, and returns the names of the folders that are directly in it.
    fn list_local(&mut self, root: &Path, progress: &mut ProgressThrottle<'_, '_>) -> Result<Vec<OsString>> {
        let root = std::path::absolute(root).map_err(|cause| Error::reading(root, cause))?;
        let is_file = !root.metadata().map_err(|cause| Error::reading(&root, cause))?.is_dir();
        self.root = root.parent().filter(|_| is_file).unwrap_or(&root).to_owned();
        let mut classes = Vec::new();
        let walk = WalkDir::new(&root).min_depth(usize::from(!is_file)).follow_links(true);
        for entry in walk.into_iter().filter_entry(|entry| entry.depth() == 0 || !is_junk(entry.file_name()))
        {
            match entry {
                Ok(entry) if entry.file_type().is_file() => self.add_local(entry.into_path())?,
                // Opening a pipe would wait for ever.
                Ok(entry) if !entry.file_type().is_dir() => {}
                Ok(entry) if entry.depth() == 1 => classes.push(entry.file_name().to_owned()),
                Ok(_) => {}
                // It is a sample that fails when it is read, so that the numbering stays as it was.
                Err(ref cause) if let Some(path) = broken_link(cause) => self.add_local(path.to_owned())?,
                // Its images are found the direct way.
                Err(cause) if cause.loop_ancestor().is_some() => {}
                Err(cause) => return Err(Error::reading(&root, cause)),
            }
            progress.found(self.samples.len())?;
        }
        Ok(classes)
    }

    /// Adds the files below the URL `root`, and returns the names of the folders that are directly in it.
    fn list_remote(
        &mut self,
        root: &Path,
        finder: &Finder,
        progress: &mut ProgressThrottle<'_, '_>,
    ) -> Result<Vec<OsString>> {
        let (remote, paths) = RemoteFolder::list(root, finder)?;
        let (mut classes, mut places) = (Vec::<OsString>::new(), Vec::new());
        self.root = remote.path();
        let files = Vec::from_iter(
            paths.iter().map(Path::new).enumerate().filter(|(_, path)| !path.iter().any(is_junk)),
        );
        // Only the files that have to be opened are worth a thread.
        let unclear = Vec::from_iter(files.iter().filter(|(_, path)| !has_image_extension(path)));
        let mut opened = Vec::new();
        map_in_order(
            &unclear,
            REQUESTS,
            |(place, path)| classify(&remote.file(*place, path)),
            |done| {
                opened.extend(done.map(|(_, class)| class));
                progress.found(0)
            },
        )?;
        let mut opened = opened.into_iter();
        for (place, path) in files {
            let top = path.parent().and_then(|folders| folders.iter().next());
            classes
                .extend(top.filter(|top| classes.last().is_none_or(|last| last != top)).map(OsString::from));
            let class = if has_image_extension(path) { None } else { opened.next() };
            self.add(&self.root.join(path), class.unwrap_or(FileClass::Sample));
            places.resize(self.names.len(), place as u32);
        }
        self.remote = Some((remote, places));
        Ok(classes)
    }

    fn add_local(&mut self, path: PathBuf) -> Result<()> {
        let file = Location::local(path);
        classify(&file).map(|class| self.add(&file.path, class))
    }

    fn add(&mut self, path: &Path, class: FileClass) {
        let (Some(parent), Some(name), false) =
            (path.parent(), path.file_name(), class == FileClass::NoImage)
        else {
            self.note_left_out(path);
            return;
        };
        let parent = parent.strip_prefix(&self.root).unwrap_or(parent);
        if self.leaves.last().is_none_or(|leaf| leaf.path != parent) {
            self.leaves.push(LeafFolder { path: parent.to_owned(), class: 0 });
        }
        let list = if class == FileClass::Sample { &mut self.samples } else { &mut self.fallbacks };
        list.push([self.leaves.len() as u32 - 1, self.names.len() as u32]);
        self.names.push(name.as_bytes());
    }

    /// Notes a file that is no sample, if it may have been meant as one.
    fn note_left_out(&mut self, path: &Path) {
        let is_picture = |extension: &OsStr| {
            ["jpg", "jpeg", "png", "webp", "bmp", "gif", "heic", "heif", "avif", "jxl", "dcm"]
                .iter()
                .any(|known| extension.eq_ignore_ascii_case(known))
        };
        if path.extension().is_some_and(is_picture) {
            self.left_out.get_or_insert_with(|| (0, path.to_owned())).0 += 1;
        }
    }

    fn label(&mut self, classes: &[OsString]) {
        let is_top = |leaf: &LeafFolder| leaf.path.as_os_str().is_empty();
        if self.leaves.iter().all(is_top) {
            return;
        }
        for leaf in &mut self.leaves {
            let class = leaf.path.iter().next().unwrap_or_default();
            leaf.class = classes.partition_point(|other| other.as_os_str() < class);
        }
        let loose: Vec<_> =
            self.samples.extract_if(.., |sample| is_top(&self.leaves[sample[0] as usize])).collect();
        for sample in loose {
            self.note_left_out(&self.path(sample));
        }
        let classes = classes
            .iter()
            .map(|class| {
                class.to_str().map_or_else(|| class.as_bytes().escape_ascii().to_string(), String::from)
            })
            .collect();
        self.columns.push(Column { classes, ..Column::new("label", ColumnKind::Numbers(DType::I64)) });
    }

    fn path(&self, [leaf, name]: [u32; 2]) -> PathBuf {
        self.root
            .join(&self.leaves[leaf as usize].path)
            .join(OsStr::from_bytes(self.names.get(name as usize)))
    }

    fn location(&self, row: usize) -> Location {
        let (sample, path) = (self.samples[row], self.path(self.samples[row]));
        match &self.remote {
            Some((remote, places)) => remote
                .file(places[sample[1] as usize] as usize, path.strip_prefix(&self.root).unwrap_or(&path)),
            None => Location::local(path),
        }
    }
}

impl Store for ImageFolder {
    fn rows(&self) -> usize {
        self.samples.len()
    }

    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError> {
        let sample = self.samples[row];
        if column == 1 {
            cell.set(&(self.leaves[sample[0] as usize].class as i64).to_ne_bytes());
            return Ok(());
        }
        cell.fill_whole(&self.location(row))
    }

    fn describe(&self, row: usize) -> String {
        self.path(self.samples[row]).display().to_string()
    }

    fn cache_need(&self) -> Option<CacheNeed> {
        self.remote.as_ref().map(|(remote, _)| remote.cache_need())
    }

    fn fetch_ahead(&self, row: usize, column: usize, ahead: &mut Ahead) {
        if column == 0 {
            self.location(row).fetch_ahead(ahead);
        }
    }

    fn file(&self, row: usize) -> Option<PathBuf> {
        Some(self.path(self.samples[row]))
    }

    /// Adds only the files' names, so that a run can go on once a damaged file has been replaced.
    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        for &[leaf, name] in &self.samples {
            let leaf = self.leaves[leaf as usize].path.as_os_str().as_bytes();
            for part in [leaf, b"/", self.names.get(name as usize), b"\0"] {
                hasher.update(part);
            }
        }
        Ok(())
    }

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        hash_some_files(self.rows(), self.remote.is_some(), |row| Ok(self.location(row)), hasher)
    }

    fn warnings(&self, allows_empty_classes: bool) -> Vec<String> {
        let classes = self.columns.get(1).map_or(&[][..], |column| &column.classes);
        let mut warnings = Vec::new();
        if !allows_empty_classes {
            let mut is_used = vec![false; classes.len()];
            for leaf in self.leaves.iter().filter(|leaf| !leaf.path.as_os_str().is_empty()) {
                is_used[leaf.class] = true;
            }
            for (class, _) in classes.iter().zip(is_used).filter(|(_, is_used)| !is_used).take(5) {
                let folder = self.root.join(class);
                warnings.push(format!("{} holds no images, but counts as a class", folder.display()));
            }
        }
        if let Some((count, first)) = &self.left_out {
            let why = "they are outside the classes' folders, or of a format that torchvision does not list";
            warnings.push(format!("{count} image(s) such as {} are left out: {why}", first.display()));
        }
        if classes.len() > 1 && classes.iter().all(|class| Split::of_word(&class.to_lowercase()).is_some()) {
            warnings
                .push(format!("the classes are {}; is one of those folders the root?", classes.join(", ")));
        }
        warnings
    }
}
