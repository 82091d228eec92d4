//! What the names of files, arrays and columns say about their contents.

use crate::storage::Split;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ArrayRole {
    Features,
    Labels,
}

/// Whether a column's header says that it holds the labels.
pub(super) fn is_label_name(name: &str) -> bool {
    ["label", "labels", "class", "target", "y"].iter().any(|known| name.eq_ignore_ascii_case(known))
}

/// Whether a column's header is a usual name for what is to be predicted, though not for labels as such.
pub(super) fn is_outcome_name(name: &str) -> bool {
    const OUTCOMES: [&str; 10] = [
        "outcome",
        "survived",
        "churn",
        "churned",
        "exited",
        "attrition",
        "diagnosis",
        "fraud",
        "is_fraud",
        "isfraud",
    ];
    OUTCOMES.iter().any(|known| name.eq_ignore_ascii_case(known))
}

/// Whether a column's header says that it identifies the rows, as `id`, `user_id` and `PassengerId` do.
pub(super) fn is_id_name(name: &str) -> bool {
    let last_word = name.rsplit(|letter: char| !letter.is_alphanumeric()).next().unwrap_or_default();
    let stem = name.strip_suffix("Id").or(name.strip_suffix("ID"));
    ["id", "passengerid", "rowid", "rownumber"].iter().any(|known| last_word.eq_ignore_ascii_case(known))
        || name.eq_ignore_ascii_case("index")
        || stem.is_some_and(|stem| stem.ends_with(char::is_lowercase))
}

/// Whether a file in a folder is meant as a text table or an array.
pub(super) fn is_table_file(name: &str) -> bool {
    let name = name.to_lowercase();
    let name = name.trim_end_matches(".gz");
    let is_data = [".npy", ".csv", ".tsv", ".idx", "ubyte"].iter().any(|ending| name.ends_with(ending));
    is_data && !name.starts_with(['.', '~'])
}

/// Whether a file in a folder is meant as a table, and holds more than labels or notes on other files.
pub(super) fn is_feature_file(name: &str) -> bool {
    let is_notes =
        ["meta", "annotation", "class", "submission"].iter().any(|word| name.to_lowercase().contains(word));
    is_table_file(name)
        && classify(name).1 != Some(ArrayRole::Labels)
        && (!is_notes || classify(name).0.is_some())
}

/// The `names` that mention `split`.
pub(super) fn of_split(names: &[String], split: Split) -> Vec<String> {
    names.iter().filter(|name| classify(name).0 == Some(split)).cloned().collect()
}

fn classify(name: &str) -> (Option<Split>, Option<ArrayRole>) {
    let (mut split, mut part) = (None, None);
    for word in name.to_lowercase().split(|letter: char| !letter.is_alphanumeric()) {
        // "xtrain" and "trainY" are two words each.
        let letter = ["x", "y"].into_iter().find(|letter| word.starts_with(letter) || word.ends_with(letter));
        let stem = letter.map_or(word, |letter| word.trim_matches(|found| letter.starts_with(found)));
        let named = Split::of_word(stem);
        split = named.or(split);
        match letter.filter(|_| named.is_some()).unwrap_or(word) {
            "y" | "label" | "labels" | "target" | "targets" | "idx1" => part = Some(ArrayRole::Labels),
            "x" | "image" | "images" | "features" | "inputs" | "data" | "idx3" => {
                part = part.or(Some(ArrayRole::Features))
            }
            _ => {}
        }
    }
    (split, part)
}

/// One split's entries in a folder or an archive.
pub(super) struct Pair<'a> {
    pub features: &'a str,
    pub labels: Option<&'a str>,
}

/// Finds `split` among `names`. Where no name mentions a split, all are the training data.
pub(super) fn find(names: &[String], split: Split) -> Result<Option<Pair<'_>>, String> {
    // What `numpy.savez(file, x, y)` writes.
    if names == ["arr_0", "arr_1"] {
        return Ok((split == Split::Train).then(|| Pair { features: &names[0], labels: Some(&names[1]) }));
    }
    let classified: Vec<_> = names.iter().map(|name| (name.as_str(), classify(name))).collect();
    let has_train = classified.iter().any(|(_, (split, _))| *split == Some(Split::Train));
    let with = |part| {
        let is_wanted = |found: Option<Split>| {
            found == Some(split) || found.is_none() && split == Split::Train && !has_train
        };
        let found = classified.iter().filter(|(_, found)| is_wanted(found.0) && found.1 == part);
        // scikit-learn's `target_names` and the like describe the data and are not part of it.
        found
            .map(|(name, _)| *name)
            .filter(|name| !name.to_lowercase().contains("_names"))
            .collect::<Vec<_>>()
    };
    let features =
        Some(with(Some(ArrayRole::Features))).filter(|found| !found.is_empty()).unwrap_or_else(|| with(None));
    match (features.as_slice(), with(Some(ArrayRole::Labels)).as_slice()) {
        ([], []) => Ok(None),
        (&[features], []) => Ok(Some(Pair { features, labels: None })),
        (&[features], &[labels]) => Ok(Some(Pair { features, labels: Some(labels) })),
        ([], labels) => Err(format!("there are no features to go with {}", labels.join(", "))),
        (features, labels) => {
            Err(format!("cannot tell which of {} to use", [features, labels].concat().join(", ")))
        }
    }
}

/// The entry that holds labels, in an archive that was given for them.
pub(super) fn find_labels(names: &[String]) -> Option<&String> {
    let mut labels =
        names.iter().filter(|name| names.len() == 1 || classify(name).1 == Some(ArrayRole::Labels));
    labels.next().filter(|_| labels.next().is_none())
}
