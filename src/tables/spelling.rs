//! Which spellings of a class, a category or a column's name mean the same.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

/// What classes are whose names differ only in letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ClassCase {
    /// Such names are one class
    Merge,
    /// Such names are different classes
    Keep,
}

/// The name with each accent written in one way, which is Unicode's NFC.
pub(super) fn composed(name: &str) -> Cow<'_, str> {
    if name.is_ascii() { name.into() } else { name.nfc().collect::<String>().into() }
}

/// What is left of a name without its letter case and its way of writing accents.
pub(super) fn folded(name: &str) -> String {
    composed(name).to_lowercase()
}

/// A text without what typing adds by accident: a full stop at its end, and the width of its letters.
pub(super) fn tidied(text: &str) -> String {
    text.trim_end_matches('.').nfkc().collect()
}

/// Finds a name in a list. A difference in spelling counts only where it tells two of the list apart.
#[derive(Clone)]
pub struct Matcher {
    /// The places by each level of `key`. `None` stands for a key that several names share.
    places: [HashMap<String, Option<usize>>; 4],
}

/// A name's spelling at a level from 0, the strictest. The last level makes `1.0` and `1` the same.
fn key(name: &str, level: usize) -> Option<Cow<'_, str>> {
    match level {
        0 => Some(name.into()),
        1 => Some(composed(name)),
        2 => Some(folded(name).into()),
        _ => super::cells::number(name).map(|value| value.to_string().into()),
    }
}

impl Matcher {
    pub fn new(names: &[String]) -> Self {
        let places = std::array::from_fn(|level| {
            let mut places = HashMap::new();
            for (place, name) in names.iter().enumerate() {
                if let Some(key) = key(name, level) {
                    places.entry(key.into_owned()).and_modify(|clash| *clash = None).or_insert(Some(place));
                }
            }
            places
        });
        Self { places }
    }

    /// The place of the name that `name` means.
    pub fn find(&self, name: &str) -> Option<usize> {
        *self.places.iter().enumerate().find_map(|(level, places)| places.get(&*key(name, level)?))?
    }
}

/// A name, and the number of rows that have it.
pub(super) type Counted<'a> = (&'a str, usize);

/// Groups the names that differ only in letter case, the commonest first. Those that differ only in how
/// an accent is written are counted as one, under the commoner spelling.
pub(super) fn by_case<'a>(names: impl Iterator<Item = Counted<'a>>) -> Vec<Vec<Counted<'a>>> {
    let mut names: Vec<_> = names.collect();
    names.sort_unstable_by_key(|&(name, count)| (Reverse(count), name));
    let mut spellings = HashMap::new();
    for (name, count) in names {
        spellings.entry(composed(name)).or_insert((name, 0)).1 += count;
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (name, count) in spellings.into_values() {
        groups.entry(folded(name)).or_default().push((name, count));
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    for group in &mut groups {
        group.sort_unstable_by_key(|&(name, count)| (Reverse(count), name));
    }
    groups
}

/// Whether a spelling on `count` rows is a typo for one that is on `usual` rows.
pub(super) fn is_typo(count: usize, usual: usize) -> bool {
    count == 1 || count < 10 && count * 4 <= usual || count * 100 < usual
}

/// The classes that labels with these names make, in order. Unless `case` says otherwise, single letters
/// stay apart, since `a` and `A` are different classes of handwriting.
pub(super) fn class_names<'a>(
    names: impl Iterator<Item = Counted<'a>>,
    case: Option<ClassCase>,
) -> Result<Vec<String>, String> {
    let mut classes = Vec::new();
    for group in by_case(names) {
        let (usual, usual_count) = group[0];
        let is_letter = composed(usual).chars().count() == 1;
        if case == Some(ClassCase::Keep) || case.is_none() && is_letter {
            classes.extend(group.iter().map(|(name, _)| name.to_string()));
            continue;
        }
        if let (None, Some(&(other, count))) = (case, group.get(1))
            && !is_typo(count, usual_count)
        {
            return Err(format!(
                "the labels `{usual}` ({usual_count} rows) and `{other}` ({count} rows) differ only in letter \
                 case; pass --class-case keep if they are two classes, or --class-case merge if they are one"
            ));
        }
        classes.push(usual.to_owned());
    }
    classes.sort_by_cached_key(|class| composed(class).into_owned());
    Ok(classes)
}
