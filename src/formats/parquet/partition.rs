//! Columns that are stored only in the names of folders, such as `year=2024/`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::schema::{Content, FileColumn};

/// What Hive, Spark and pyarrow name the folder of the rows that have no value.
const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// The keys of each of `files`, which were found through the paths that were `given`. A key holds whole
/// numbers if all of its values are such, and text otherwise.
pub(super) fn keys(given: &[PathBuf], files: &[PathBuf]) -> Vec<Vec<FileColumn>> {
    let given: HashSet<_> = given.iter().map(PathBuf::as_path).collect();
    let shared = shared_root(files);
    let pairs_of = |file: &PathBuf| {
        // Of several paths that were given, each may be one partition.
        let root = file.ancestors().find(|above| given.len() == 1 && given.contains(above)).unwrap_or(shared);
        let folders = file.strip_prefix(root).ok().and_then(Path::parent).into_iter().flatten();
        folders.filter_map(|folder| pair(folder.to_str()?)).collect()
    };
    let pairs: Vec<Vec<_>> = files.iter().map(pairs_of).collect();
    let is_text = |(_, value): &&(String, String)| value != NULL && whole_number(value).is_none();
    let texts: HashSet<_> = pairs.iter().flatten().filter(is_text).map(|(key, _)| key).collect();
    let file_column = |(key, value): &(String, String)| {
        let content = match whole_number(value) {
            _ if value == NULL => Content::Null,
            Some(number) if !texts.contains(key) => Content::Counted { first: number.into(), step: 0 },
            _ => Content::Text(value.clone()),
        };
        FileColumn::new(key, content)
    };
    pairs.iter().map(|pairs| pairs.iter().map(file_column).collect()).collect()
}

/// The deepest folder that holds all files and is no partition itself.
fn shared_root(files: &[PathBuf]) -> &Path {
    let is_partition = |folder: &Path| folder.file_name().and_then(|name| pair(name.to_str()?)).is_some();
    let is_root = |folder: &&Path| !is_partition(folder) && files.iter().all(|file| file.starts_with(folder));
    files.first().and_then(|first| first.ancestors().skip(1).find(is_root)).unwrap_or(Path::new(""))
}

fn pair(folder: &str) -> Option<(String, String)> {
    let (key, value) = folder.split_once('=').filter(|(key, _)| !key.is_empty())?;
    Some((unescape(key), unescape(value)))
}

/// pyarrow takes a value for text if it has a plus sign, or does not fit 32 bits.
fn whole_number(value: &str) -> Option<i32> {
    value.parse().ok().filter(|_| !value.starts_with('+'))
}

/// Replaces each `%` and two hexadecimal digits with that byte.
fn unescape(text: &str) -> String {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    while let [first, after @ ..] = rest {
        rest = after;
        if let (b'%', [high, low, after @ ..]) = (first, after)
            && let Some((high, low)) = digit(high).zip(digit(low))
        {
            bytes.push((16 * high + low) as u8);
            rest = after;
        } else {
            bytes.push(*first);
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
