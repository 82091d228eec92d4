//! Which split each file of a data set belongs to, as its folders and its name say.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::Location;

/// The split that is scored if there is no test split, and tuned on if there is no validation split.
const EVAL: &str = "eval";
/// Files that lie beside the splits and hold no samples of them.
const SIDE_FILES: [&str; 2] = ["metadata", "sample_submission"];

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
    #[cfg(feature = "cli")]
    pub(crate) const ALL: [Self; 3] = [Self::Train, Self::Validation, Self::Test];

    pub(crate) fn name(self) -> &'static str {
        ["train", "validation", "test"][self as usize]
    }

    /// The split that a word in lower case names.
    pub fn of_word(word: &str) -> Option<Self> {
        match word {
            "train" | "training" => Some(Self::Train),
            "val" | "valid" | "validation" | "dev" | "eval" | "evaluation" => Some(Self::Validation),
            "test" | "testing" | "t10k" => Some(Self::Test),
            _ => None,
        }
    }

    /// The last split that the words of a name say.
    pub(crate) fn of_name(name: &str) -> Option<Self> {
        words(&name.to_lowercase()).rev().find_map(Self::of_word)
    }
}

fn words(name: &str) -> impl DoubleEndedIterator<Item = &str> {
    name.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty())
}

fn lower_case(name: Option<&OsStr>) -> String {
    name.unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The one spelling that all the words for a split share.
fn usual_name(word: &str) -> Option<&'static str> {
    if matches!(word, "eval" | "evaluation") { Some(EVAL) } else { Split::of_word(word).map(Split::name) }
}

/// A split in the name of a file or a folder.
#[derive(Clone)]
struct Mention {
    split: String,
    /// Whether the name says nothing else, as `train-003` does and `dev_forums` does not.
    is_plain: bool,
}

impl Mention {
    fn in_file(path: &Path) -> Option<Self> {
        let stem = lower_case(path.file_stem());
        let split = words(&stem).rev().find_map(usual_name)?.to_owned();
        Some(Self { split, is_plain: words(&stem).filter(|&word| word != "of").count() == 1 })
    }

    fn in_folder(path: &Path) -> Option<Self> {
        let name = lower_case(path.file_name());
        // In a partition such as `is_train=0`, only the value can be a split.
        let (key, value) = name.split_once('=').unwrap_or(("", &name));
        if key == "split" {
            return Some(Self { split: usual_name(value).unwrap_or(value).to_owned(), is_plain: true });
        }
        let mut splits = words(value).filter_map(usual_name);
        let split = splits.next()?;
        let is_plain = words(&name).count() == 1;
        splits.all(|other| other == split).then(|| Self { split: split.to_owned(), is_plain })
    }
}

/// The splits that are mentioned in and below one folder on the way to the files.
#[derive(Default)]
struct FolderMentions {
    mention: Option<Mention>,
    /// The splits that the folder's direct subfolders mention.
    children: BTreeSet<String>,
    /// The splits that any name below the folder mentions.
    below: BTreeSet<String>,
    /// The splits that a name below the folder mentions plainly.
    plainly_below: BTreeSet<String>,
    /// Whether a subfolder at any depth plainly mentions a split.
    has_split_folder: bool,
}

/// A file that a path stands for.
pub struct ListedFile {
    pub location: Location,
    /// The deepest folder that the user spelled out on the way to it.
    pub(super) typed: PathBuf,
    /// The name of its split.
    pub split: Option<String>,
}

fn folders_of(files: &[ListedFile]) -> HashMap<&Path, FolderMentions> {
    let mut folders = HashMap::new();
    for file in files {
        let mut mentions = Vec::from_iter(Mention::in_file(&file.location.path));
        let (mut child, mut has_split_folder) = (None::<Mention>, false);
        for path in file.location.path.ancestors().skip(1) {
            let new = || FolderMentions { mention: Mention::in_folder(path), ..FolderMentions::default() };
            let folder = folders.entry(path).or_insert_with(new);
            for mention in &mentions {
                folder.below.insert(mention.split.clone());
                if mention.is_plain {
                    folder.plainly_below.insert(mention.split.clone());
                }
            }
            if let Some(mention) = child {
                folder.children.insert(mention.split);
            }
            folder.has_split_folder |= has_split_folder;
            child = folder.mention.clone();
            has_split_folder |= child.as_ref().is_some_and(|mention| mention.is_plain);
            mentions.extend(child.clone());
        }
    }
    folders
}

/// The split of all that is in the folder at `path`, if it is a split's folder.
///
/// Many a folder is called `test` or `dev-data` and is no split. One beside another split's folder is.
fn split_of_folder<'a>(
    path: &Path,
    typed: &Path,
    folders: &'a HashMap<&Path, FolderMentions>,
) -> Option<&'a str> {
    let folder = &folders[path];
    let Mention { split, is_plain } = folder.mention.as_ref()?;
    let has_other_split_beside = folders[path.parent()?].children.len() > 1;
    let is_split = match (has_other_split_beside, *is_plain) {
        (true, true) => true,
        (true, false) => folder.plainly_below.len() < 2,
        (false, _) if !path.starts_with(typed) => false,
        (false, true) if split == Split::Train.name() => folder.plainly_below.len() < 2,
        (false, true) => folder.below.len() < 2,
        (false, false) => path != typed && folder.below.len() < 2 && !folder.has_split_folder,
    };
    is_split.then_some(split)
}

/// The `NAME` of `NAME-00000-of-00004.parquet`, which is how Hugging Face stores a split of any name.
fn shard_prefix(path: &Path) -> Option<String> {
    let stem = lower_case(path.file_stem());
    let (before, count) = stem.split_once("-of-")?;
    let (prefix, number) = before.split_once('-')?;
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    (is_number(number) && is_number(count.get(..5)?)).then(|| prefix.to_owned())
}

/// Gives each file its split. The outermost split's folder decides, and otherwise the file's name.
pub(super) fn assign(files: &mut [ListedFile]) {
    let folders = folders_of(files);
    let by_folder = |file: &ListedFile| {
        let splits = file
            .location
            .path
            .ancestors()
            .skip(1)
            .filter_map(|path| split_of_folder(path, &file.typed, &folders));
        splits.last().map(str::to_owned)
    };
    let by_folder: Vec<_> = files.iter().map(by_folder).collect();
    let mut prefixes: HashMap<_, BTreeSet<_>> = HashMap::new();
    for (file, by_folder) in files.iter_mut().zip(&by_folder) {
        file.split = by_folder.clone().or_else(|| Some(Mention::in_file(&file.location.path)?.split));
        let group = (file.location.path.with_file_name(""), file.split.clone());
        prefixes.entry(group).or_default().extend(shard_prefix(&file.location.path));
    }
    let has_splits = files.iter().any(|file| file.split.is_some());
    for (file, _) in files.iter_mut().zip(by_folder).filter(|(_, by_folder)| by_folder.is_none()) {
        let folder = file.location.path.with_file_name("");
        // `train_sft` is the training split, unless `train_gen` lies beside it.
        let has_namesakes = prefixes[&(folder.clone(), file.split.clone())].len() > 1;
        let stem = lower_case(file.location.path.file_stem());
        let is_own_split = match file.split {
            _ if has_namesakes && folder.ends_with("data") => true,
            Some(_) => has_namesakes && words(&stem).next().and_then(Split::of_word).is_some(),
            None => has_splits,
        };
        if let Some(prefix) = shard_prefix(&file.location.path).filter(|_| is_own_split) {
            file.split = Some(prefix);
        } else if has_splits && SIDE_FILES.contains(&stem.as_str()) {
            file.split = Some(stem);
        }
    }
    // What is not set aside for tuning or scoring is the training data, unless other files are named so.
    let kinds: BTreeSet<_> = names(files).into_iter().filter_map(Split::of_name).collect();
    if !kinds.is_empty() && !kinds.contains(&Split::Train) {
        for file in files {
            file.split.get_or_insert_with(|| Split::Train.name().to_owned());
        }
    }
}

/// The names of the files' splits, the training split first.
pub(super) fn names(files: &[ListedFile]) -> Vec<&str> {
    let names: BTreeSet<_> = files.iter().filter_map(|file| file.split.as_deref()).collect();
    let mut names = Vec::from_iter(names);
    names.sort_by_key(|name| Split::of_name(name).map_or(usize::MAX, |split| split as usize));
    names
}

/// Fails if some files have a split and another has none, since choosing a split would lose that one.
fn check_assigned(files: &[ListedFile]) -> Result<(), String> {
    match files.iter().find(|file| file.split.is_none()) {
        Some(file) => Err(format!(
            "{} belongs to none of the splits ({}); move it into a split's folder, or give a pattern that \
             leaves it out",
            file.location.path.display(),
            names(files).join(", ")
        )),
        None => Ok(()),
    }
}

/// The one of `names` that serves as `split`.
fn name_of<'a>(split: Split, names: &[&'a str]) -> Option<&'a str> {
    let named = |wanted: &str| names.iter().copied().find(|&name| name == wanted);
    named(split.name()).or_else(|| named(EVAL).filter(|_| split != Split::Train))
}

/// The files of the split that the user asked for.
pub(super) fn choose(files: &[ListedFile], wanted: &str) -> Result<Vec<Location>, String> {
    let (names, wanted) = (names(files), wanted.to_lowercase());
    if names.is_empty() {
        return Err("no file's name says which split it is; leave `split` out".to_owned());
    }
    check_assigned(files)?;
    let name = match Split::of_word(&wanted) {
        Some(split) if !names.contains(&wanted.as_str()) => name_of(split, &names).unwrap_or(&wanted),
        _ => &wanted,
    };
    let is_word = Split::of_word(&wanted).is_some();
    let is_wanted = |file: &&ListedFile| {
        file.split.as_deref() == Some(name)
            || !is_word && shard_prefix(&file.location.path).as_deref() == Some(name)
    };
    let chosen: Vec<_> = files.iter().filter(is_wanted).map(|file| file.location.clone()).collect();
    if chosen.is_empty() {
        return Err(format!("it holds only the splits {}, and no `{wanted}`", names.join(", ")));
    }
    Ok(chosen)
}

/// The files of the training, validation and test splits, of those that there are.
#[cfg(feature = "cli")]
pub fn divide(files: &[ListedFile]) -> Result<Vec<(Split, Vec<Location>)>, String> {
    let names = names(files);
    if names.len() < 2 && files.iter().all(|file| file.split == files[0].split) {
        let split = names.first().and_then(|name| Split::of_name(name)).unwrap_or(Split::Train);
        return Ok(vec![(split, files.iter().map(|file| file.location.clone()).collect())]);
    }
    check_assigned(files)?;
    let (mut parts, mut unused) = (Vec::new(), names.clone());
    for split in Split::ALL {
        if let Some(name) = name_of(split, &unused) {
            unused.retain(|&other| other != name);
            parts.push((split, choose(files, name)?));
            continue;
        }
        let may_be_it = |name: &&str| Split::of_name(name).unwrap_or(Split::Train) == split;
        if unused.iter().any(may_be_it) {
            let (names, split) = (names.join(", "), split.name());
            return Err(format!(
                "cannot tell which of {names} is the {split} split; give a pattern that leaves the others out"
            ));
        }
    }
    Ok(parts)
}

/// Fails unless the user, who typed `path` and chose no split, knows what splits its `files` are of.
///
/// `is_mixed` says that the other paths bring another split.
pub(super) fn check_asked_for(path: &Path, files: &[ListedFile], is_mixed: bool) -> Result<(), String> {
    let remedy = "choose one with `split`, or list a pattern for each split to read them together";
    let name = match names(files)[..] {
        [] => return Ok(()),
        [name] => name,
        ref several => return Err(format!("it holds the splits {}; {remedy}", several.join(", "))),
    };
    let (first, split) = (&files[0], Split::of_name(name));
    // The folders above the data, such as a home folder, count only if they are named for the split alone.
    let above = first.typed.parent().unwrap_or(Path::new(""));
    let spelled = lower_case(Some(path.strip_prefix(above).unwrap_or(path).as_os_str()));
    let is_split_folder =
        |folder| Mention::in_folder(folder).is_some_and(|found| found.is_plain && found.split == name);
    let is_spelled = first.location.path == path
        || words(&spelled).any(|word| Split::of_word(word) == split)
        || above.ancestors().any(is_split_folder);
    if is_mixed && !is_spelled && split.is_some_and(|split| split != Split::Train) {
        return Err(format!("it holds the {name} split, and the other paths hold another; {remedy}"));
    }
    Ok(())
}
