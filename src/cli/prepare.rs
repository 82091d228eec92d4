//! From settings to data sets and a model.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::loader::{Dataset, OnError};
use crate::model::Score;
use crate::run::Checkpoint;
use crate::tables::{self, Encoding, Examples, Purpose, Table, Target, hold_out};
use crate::train::Saved;
use crate::train::config::{Config, ScheduleName};

/// The rules for columns that are printed. The model's file has them all.
const SHOWN_RULES: usize = 100;

/// The data of a run, split and scaled.
pub(super) struct Prepared {
    pub encoding: Arc<Encoding>,
    pub train: Examples,
    pub validation: Option<Examples>,
    pub test: Option<Examples>,
}

/// The encoding of the run in `folder`. What is wrong with its checkpoints is said when the trainer reads them.
fn stored_encoding(folder: &Path) -> Option<Encoding> {
    let checkpoint = Checkpoint::<Saved>::read_latest(folder, &mut |_| {}).ok()??;
    Encoding::deserialize(&checkpoint.state.identity.model).ok().filter(Encoding::is_consistent)
}

/// Reads the data, and records in `config` the defaults that it used. A run that `resumes` keeps the
/// classes, the rules and the scaling that it has stored.
pub(super) fn prepare(config: &mut Config, resumes: bool) -> Result<Prepared> {
    if config.test_labels.is_some() && config.test.is_none() {
        return Err(Error::invalid("--test-labels needs --test"));
    }
    if config.vocabulary.is_some() && config.window.is_none() {
        return Err(Error::invalid("--vocabulary needs --window"));
    }
    let stored = config.out.as_deref().filter(|_| resumes).and_then(stored_encoding);
    let hints = match &stored {
        Some(stored) => stored.as_before(config.hints()),
        None => config.hints(),
    };
    let cache = config.cache_bytes()?;
    let mut tables =
        tables::open(config.data.as_deref(), config.labels.as_deref(), &hints, Purpose::Training)?;
    if let Some(path) = &config.test {
        let hints = hints.like(&tables.main);
        tables.test =
            Some(tables::open(Some(path), config.test_labels.as_deref(), &hints, Purpose::Testing)?.main);
    }
    tables.all().try_for_each(Table::check_values)?;
    if config.policy() == OnError::Fail {
        tables.all().try_for_each(Table::check_rows)?;
    }
    if config.transform.is_some() && !tables.main.has_images() {
        return Err(Error::in_file(
            &tables.main.source,
            "--transform is for image files, and this holds none",
        ));
    }
    config.transform = tables.main.media.transform.clone();
    config.token_type = hints.media.token_type;

    let (seed, mut rows) = (*config.seed.get_or_insert(0), (0..tables.main.rows()).collect());
    let mut split = |own: &Option<Table>, setting: &mut Option<f64>, default, flag| match own {
        Some(_) => Ok(None),
        None => match *setting.get_or_insert(default) {
            0.0 => Ok(None),
            share if (0.0..1.0).contains(&share) => hold_out(&mut rows, share, seed).map(Some),
            share => Err(Error::invalid(format_args!("{flag} must be at least 0 and below 1, not {share}"))),
        },
    };
    let test_rows = split(&tables.test, &mut config.test_fraction, 0.2, "--test-fraction")?;
    // Without a plateau schedule the default of 0 is not recorded, so that a copy of the file that
    // switches to one gets that schedule's default.
    let is_recorded = config.schedule == Some(ScheduleName::Plateau) || config.validation_fraction.is_some();
    let validation_rows = match is_recorded {
        true => split(&tables.validation, &mut config.validation_fraction, 0.1, "--validation-fraction")?,
        false => None,
    };

    let task = *config.task.get_or_insert_default();
    let encoding = Arc::new(match stored.filter(|stored| stored.suits(&tables.main, task, &hints)) {
        Some(stored) => stored,
        None => Encoding::fit(&tables.main, &rows, task, &hints)?,
    });
    if let Some(test) = &tables.test {
        warn_of_scale(&encoding, test);
    }
    for warning in encoding.warnings(&tables.main) {
        say!("warning: {warning}");
    }
    let all = Examples::new(&Arc::new(tables.main), &encoding)?;
    let part = |own: Option<Table>, rows: Option<Vec<usize>>| match own {
        Some(table) => Examples::new(&Arc::new(table), &encoding).map(Some),
        None => Ok(rows.map(|rows| all.only(rows))),
    };
    let (validation, test) = (part(tables.validation, validation_rows)?, part(tables.test, test_rows)?);
    let train = if rows.len() == all.len() { all } else { all.only(rows) };
    // Each split gets its share of the cache.
    let samples: usize =
        [Some(&train), validation.as_ref(), test.as_ref()].iter().flatten().map(|data| data.len()).sum();
    let cached = |data: Examples| {
        let share = data.len() as f64 / samples as f64;
        data.cached((cache as f64 * share) as usize)
    };
    let (validation, test) = (validation.map(cached).transpose()?, test.map(cached).transpose()?);
    Ok(Prepared { encoding, train: cached(train.augmented())?, validation, test })
}

impl Prepared {
    /// Says what was found, so that a wrong guess about a file is seen at once.
    pub fn announce(&self) {
        let sizes = [
            ("training", Some(&self.train)),
            ("validation", self.validation.as_ref()),
            ("test", self.test.as_ref()),
        ];
        let sizes: Vec<_> =
            sizes.iter().filter_map(|(name, data)| Some(format!("{} {name}", (*data)?.len()))).collect();
        let column =
            self.encoding.label_column().map(|name| format!(" in column {name}")).unwrap_or_default();
        let task = match &self.encoding.target {
            Target::Classes(classes) => format!("{} classes{column}", classes.len()),
            Target::Targets(_) => format!("regression on {} target(s){column}", self.encoding.outputs()),
        };
        let transform =
            self.train.table().media.transform.as_ref().map(|steps| format!(" from images ({steps})"));
        say!(
            "{} samples; {} features{}; {task}",
            sizes.join(", "),
            self.encoding.inputs,
            transform.unwrap_or_default()
        );
        if let Some(name) = self.encoding.label_column().filter(|_| self.train.table().is_label_a_guess) {
            say!("  column `{name}`: the label, because no other is text; --label-column names another");
        }
        let rules = self.encoding.rules();
        for rule in rules.iter().take(SHOWN_RULES) {
            say!("  {rule}");
        }
        if rules.len() > SHOWN_RULES {
            say!("  and {} more rules, which the model's metadata lists", rules.len() - SHOWN_RULES);
        }
    }
}

pub(super) fn warn_of_scale(encoding: &Encoding, table: &Table) {
    if encoding.finds_prescaled(table) {
        let warning = "the training data's values run from 0 to 255, and these look scaled down already";
        say!("warning: {}: {warning}", table.source.display());
    }
}

/// A score in words. A regression's loss is in units of the targets' variance.
pub(super) fn describe(name: &str, score: Score) -> String {
    match score.accuracy {
        Some(accuracy) => format!("{name} accuracy {accuracy:.4}"),
        None => format!("{name} loss {:.4}", score.loss),
    }
}
