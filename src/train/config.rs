//! The settings of `ringfeed train`. One struct is both its flags and its `config.toml`.

use std::path::PathBuf;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::loader::OnError;
use crate::run::settings::{Settings, Widths};
use crate::tables::{ClassCase, Hints, Media, Task, TokenType};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerName {
    #[serde(alias = "Adam", alias = "ADAM")]
    Adam,
    #[serde(alias = "SGD")]
    Sgd,
    #[serde(alias = "RMSProp", alias = "RMSprop")]
    Rmsprop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ScheduleName {
    Constant,
    Cosine,
    Plateau,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum PolicyName {
    Fail,
    Skip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum StrategyName {
    /// One learner; a seed gives one result on any machine of a type
    Single,
    /// Several learners share each batch and each update
    Sync,
    /// A parameter server applies each learner's gradient as it arrives
    Async,
    /// Samples are drawn by the norms of their gradients
    Importance,
    /// `single` or `sync`, by the cores and the model's size
    Auto,
}

/// Every field is optional, so that flags can be laid over a file, and that over a stored run.
#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[arg(skip)]
    version: Option<u32>,

    /// A folder of images, or IDX, NumPy, CSV, tar, Parquet, safetensors or token files [default: built-in digits]
    pub data: Option<PathBuf>,
    /// The labels, if DATA does not hold them
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    pub labels: Option<PathBuf>,
    /// The column with the labels: its name or, in CSV, `first`, `last` or a place from 1
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    pub label_column: Option<String>,
    /// Columns that are not features, such as an id
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "Data")]
    pub ignore_columns: Option<Vec<String>>,
    /// Columns that are categories even though they hold numbers, such as a postcode
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "Data")]
    pub category_columns: Option<Vec<String>>,
    /// What classes are whose names differ only in letter case [default: merge a rare spelling, or else ask]
    #[arg(long, value_name = "CHOICE", ignore_case = true, help_heading = "Data")]
    pub class_case: Option<ClassCase>,
    /// The test data, if DATA does not hold it
    #[arg(long, value_name = "DATA", help_heading = "Data")]
    pub test: Option<PathBuf>,
    /// The test labels, if the test data does not hold them
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    pub test_labels: Option<PathBuf>,
    /// The share of rows held out when there is no test data [default: 0.2]
    #[arg(long, value_name = "SHARE", help_heading = "Data")]
    pub test_fraction: Option<f64>,
    /// The share of training rows held out for validation [default: 0, or 0.1 with a plateau schedule]
    #[arg(long, value_name = "SHARE", help_heading = "Data")]
    pub validation_fraction: Option<f64>,
    /// What is done to images, such as random-crop=32:4,flip [default: their own size up to 64x64, or else 32x32]
    #[arg(long, value_name = "STEPS", help_heading = "Data")]
    pub transform: Option<String>,
    /// Turn images upright as their EXIF tag says
    #[arg(long, num_args = 0, default_missing_value = "true", help_heading = "Data")]
    pub exif_rotate: Option<bool>,
    /// Keep this much of the decoded images in memory, such as 4GB
    #[arg(long, value_name = "SIZE", help_heading = "Data")]
    pub cache: Option<String>,
    /// Read DATA as tokens, and predict each from this many before it
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Data")]
    pub window: Option<u32>,
    /// The tokens' type, needed for a file that does not state it
    #[arg(long, value_name = "TYPE", ignore_case = true, help_heading = "Data")]
    pub token_type: Option<TokenType>,
    /// The tokens are all below this, so that none is read ahead of training [default: the highest + 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..), help_heading = "Data")]
    pub vocabulary: Option<u32>,
    /// What a sample that cannot be read does: end the run, or give its place to another [default: fail]
    #[arg(long, value_name = "POLICY", ignore_case = true, help_heading = "Data")]
    pub on_error: Option<PolicyName>,
    /// The different samples that may be skipped [default: 100]
    #[arg(long, value_name = "N", help_heading = "Data")]
    pub max_skipped: Option<u32>,

    /// What to predict [default: auto]
    #[arg(long, ignore_case = true, help_heading = "Model")]
    pub task: Option<Task>,
    /// The hidden layers, or `none` [default: 256,128,100]
    #[arg(long, value_name = "WIDTHS", help_heading = "Model")]
    pub hidden: Option<Widths>,

    /// The update rule [default: adam]
    #[arg(long, ignore_case = true, help_heading = "Training")]
    pub optimizer: Option<OptimizerName>,
    /// The learning rate [default: 0.001, or 0.05 for sgd]
    #[arg(long, value_name = "X", help_heading = "Training")]
    pub lr: Option<f64>,
    /// The momentum of sgd [default: 0]
    #[arg(long, value_name = "X", help_heading = "Training")]
    pub momentum: Option<f64>,
    /// Make that momentum Nesterov's
    #[arg(long, num_args = 0, default_missing_value = "true", help_heading = "Training")]
    pub nesterov: Option<bool>,
    /// The L2 penalty [default: 0]
    #[arg(long, value_name = "X", help_heading = "Training")]
    pub weight_decay: Option<f64>,
    /// Scale the gradient down to at most this norm
    #[arg(long, value_name = "X", help_heading = "Training")]
    pub clip_norm: Option<f64>,
    /// How the learning rate changes [default: constant]
    #[arg(long, ignore_case = true, help_heading = "Training")]
    pub schedule: Option<ScheduleName>,
    /// The epochs without a better validation loss that a plateau schedule bears [default: 2]
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub plateau_patience: Option<u32>,
    /// What it then multiplies the rate by [default: 0.5]
    #[arg(long, value_name = "X", help_heading = "Training")]
    pub plateau_factor: Option<f64>,
    /// The samples in a step [default: 256, or less for under 4,096 rows]
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub batch_size: Option<u32>,
    /// The passes over the data [default: 20]
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub epochs: Option<u32>,
    /// Decides the split, the starting weights and the order [default: 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..=i64::MAX as u64), help_heading = "Training")]
    pub seed: Option<u64>,

    /// How the work is divided [default: single]
    #[arg(long, ignore_case = true, help_heading = "Strategy")]
    pub strategy: Option<StrategyName>,
    /// The learners of sync or async [default: cores, or cores - 1 from 2; up to 8]
    #[arg(long, value_name = "N", help_heading = "Strategy")]
    pub learners: Option<u32>,
    /// Refuse an async gradient that is more updates behind [default: 4 for each learner]
    #[arg(long, value_name = "N", help_heading = "Strategy")]
    pub max_staleness: Option<u32>,
    /// Replace a parameter server that does nothing for this long [default: 5]
    #[arg(long, value_name = "SECONDS", help_heading = "Strategy")]
    pub server_timeout: Option<f64>,

    /// The scorer processes [default: half of the cores, from 1 to 8]
    #[arg(long, value_name = "N", help_heading = "Sampling by importance")]
    pub scorers: Option<u32>,
    /// What is added to each gradient norm; more is closer to uniform [default: half of the mean norm]
    #[arg(long, value_name = "C", help_heading = "Sampling by importance")]
    pub smoothing: Option<f64>,
    /// The steps between publishing the parameters [default: 10]
    #[arg(long, value_name = "N", help_heading = "Sampling by importance")]
    pub publish_every: Option<u32>,
    /// The steps between refreshing the weights [default: 20]
    #[arg(long, value_name = "N", help_heading = "Sampling by importance")]
    pub refresh_every: Option<u32>,
    /// A scorer's blocks between looks for newer parameters [default: 1]
    #[arg(long, value_name = "N", help_heading = "Sampling by importance")]
    pub fetch_every: Option<u32>,
    /// The examples in a block [default: 256]
    #[arg(long, value_name = "N", help_heading = "Sampling by importance")]
    pub block_size: Option<u32>,
    /// The blocks scored of training, validation and test data [default: 20:1:1]
    #[arg(long, value_name = "A:B:C", help_heading = "Sampling by importance")]
    pub score_ratio: Option<String>,
    /// Do not use a norm that is older than this [default: no limit]
    #[arg(long, value_name = "SECONDS", help_heading = "Sampling by importance")]
    pub stale_seconds: Option<f64>,
    /// Do not use a norm that is more steps behind [default: no limit]
    #[arg(long, value_name = "N", help_heading = "Sampling by importance")]
    pub stale_steps: Option<u32>,
    /// Draw uniformly while a smaller share of the norms is usable [default: 0.5]
    #[arg(long, value_name = "SHARE", help_heading = "Sampling by importance")]
    pub min_usable: Option<f64>,
    /// Wait for that share instead
    #[arg(long, num_args = 0, default_missing_value = "true", help_heading = "Sampling by importance")]
    pub wait_for_weights: Option<bool>,
    /// The chance that a step draws uniformly anyway [default: 0]
    #[arg(long, value_name = "P", help_heading = "Sampling by importance")]
    pub uniform_probability: Option<f64>,
    /// At each refresh, wait until every norm is of the present parameters
    #[arg(long, num_args = 0, default_missing_value = "true", help_heading = "Sampling by importance")]
    pub exact: Option<bool>,

    /// The run's folder [default: a new one under runs/]
    #[arg(long, value_name = "DIR", help_heading = "Run")]
    pub out: Option<PathBuf>,
    /// The prefetcher processes; 0 reads in the learner [default: cores - 1, from 1 to 16]
    #[arg(long, value_name = "N", help_heading = "Run")]
    pub workers: Option<u32>,
    /// Each learner's threads; they do not change the result [default: its share of the cores, up to 4]
    #[arg(long, value_name = "N", help_heading = "Run")]
    pub threads: Option<u32>,
    /// The time between checkpoints [default: 60]
    #[arg(long, value_name = "SECONDS", help_heading = "Run")]
    pub checkpoint_every: Option<f64>,
    /// The steps between lines of metrics [default: 10]
    #[arg(long, value_name = "N", help_heading = "Run")]
    pub log_every: Option<u32>,
    /// Replace a process that spends this long on one sample or step; 0 never does [default: 300]
    #[arg(long, value_name = "SECONDS", help_heading = "Run")]
    pub deadline: Option<f64>,
}

impl Config {
    /// What the settings say about reading the data.
    pub fn hints(&self) -> Hints {
        let mut hints =
            Hints::new(self.label_column.clone(), self.ignore_columns.clone().unwrap_or_default());
        hints.category_columns = self.category_columns.clone().unwrap_or_default();
        (hints.class_case, hints.has_label_file) = (self.class_case, self.labels.is_some());
        // Only settings that a run stored have a version, and there no token type means `u16`.
        let is_new_token_run = self.window.is_some() && self.version.is_none();
        hints.media = Media {
            transform: self.transform.clone(),
            exif_rotate: self.exif_rotate.filter(|&rotates| rotates),
            window: self.window,
            token_type: self.token_type.or(is_new_token_run.then_some(TokenType::Stated)),
            vocabulary: self.vocabulary,
        };
        hints
    }

    /// What a bad sample does.
    pub fn policy(&self) -> OnError {
        match self.on_error {
            Some(PolicyName::Skip) => OnError::Skip(self.max_skipped.unwrap_or(100) as usize),
            _ => OnError::Fail,
        }
    }

    /// The cache's budget in bytes.
    pub fn cache_bytes(&self) -> Result<usize> {
        let Some(text) = &self.cache else { return Ok(0) };
        match text.parse::<bytesize::ByteSize>() {
            Ok(size) => Ok(size.as_u64() as usize),
            Err(_) => {
                Err(Error::invalid(format_args!("--cache takes a size such as 500MB or 4GiB, not `{text}`")))
            }
        }
    }
}

impl Settings for Config {
    const COMMAND: &str = "train";
    const SUBJECT: &str = "DATA";
    const FIXED_KEYS: &[&str] = &[
        "hidden",
        "optimizer",
        "batch_size",
        "seed",
        "test_fraction",
        "validation_fraction",
        "transform",
        "window",
        "vocabulary",
        "category_columns",
        "class_case",
    ];

    fn out(&mut self) -> &mut Option<PathBuf> {
        &mut self.out
    }

    fn names_its_subject(&self) -> bool {
        self.data.is_some()
    }

    fn data_paths(&mut self) -> Vec<&mut PathBuf> {
        [&mut self.data, &mut self.labels, &mut self.test, &mut self.test_labels]
            .into_iter()
            .flatten()
            .collect()
    }
}
