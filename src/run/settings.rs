//! What the settings of every kind of run have in common: files like `config.toml`, and layering.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::storage::{Finder, is_url};

const VERSION: i64 = 1;

/// The widths of the hidden layers. As a flag, `none` gives a linear model.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Widths(pub Vec<usize>);

impl std::str::FromStr for Widths {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let widths =
            text.split([',', ' ']).filter(|width| !width.is_empty() && !text.eq_ignore_ascii_case("none"));
        widths
            .map(str::parse)
            .collect::<Result<_, _>>()
            .map(Self)
            .map_err(|_| "expected widths such as 256,128, or `none`")
    }
}

/// The value of a flag that takes seconds.
pub fn seconds(flag: &str, value: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(value)
        .map_err(|_| Error::invalid(format_args!("{flag} takes seconds, not {value}")))
}

/// The values of `--checkpoint-every` and `--deadline`.
pub struct Timing {
    pub checkpoint_every: Duration,
    pub deadline: Option<Duration>,
}

impl Timing {
    /// Checks the two settings, and records the default of one that is not set.
    pub fn new(checkpoint_every: &mut Option<f64>, deadline: &mut Option<f64>) -> Result<Self> {
        let checkpoint_every = seconds("--checkpoint-every", *checkpoint_every.get_or_insert(60.0))?;
        let deadline = seconds("--deadline", *deadline.get_or_insert(300.0))?;
        Ok(Self { checkpoint_every, deadline: Some(deadline).filter(|limit| !limit.is_zero()) })
    }
}

/// A settings file's text, of up to 1 MiB.
pub fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    let read = std::fs::File::open(path).and_then(|file| {
        let mut file = file.take(1 << 20);
        encoding_rs_io::DecodeReaderBytesBuilder::new()
            .strip_bom(true)
            .build(&mut file)
            .read_to_string(&mut text)?;
        if file.limit() == 0 { Err(std::io::Error::other("it exceeds the limit of 1 MiB")) } else { Ok(()) }
    });
    read.map_err(|cause| Error::in_file(path, cause))?;
    Ok(text)
}

/// The subcommand whose run has the `config.toml` at `path`.
pub fn command_of(path: &Path) -> &'static str {
    let table = read_text(path).ok().and_then(|text| text.parse::<toml::Table>().ok());
    if table.is_some_and(|table| table.contains_key("env")) { "rl" } else { "train" }
}

/// A struct of optional fields, `version` and `out` among them, that is both flags and a file.
pub trait Settings: Serialize + DeserializeOwned + Clone {
    const COMMAND: &str;
    /// The name of the argument that says what to learn from.
    const SUBJECT: &str;
    /// The keys that a resume must not change.
    const FIXED_KEYS: &[&str];

    /// The run's folder.
    fn out(&mut self) -> &mut Option<PathBuf>;

    /// Whether the settings say what to learn from.
    fn names_its_subject(&self) -> bool;

    /// The paths of the data.
    fn data_paths(&mut self) -> Vec<&mut PathBuf> {
        Vec::new()
    }

    /// Makes relative paths start at `folder`. The data's become absolute, so that the run can be resumed from anywhere.
    fn anchored(mut self, folder: &Path) -> Result<Self> {
        Finder::of_command().hide_secrets(self.data_paths())?;
        for path in self.data_paths().into_iter().filter(|path| !is_url(path)) {
            *path = std::path::absolute(folder.join(&path)).map_err(|cause| Error::in_file(path, cause))?;
        }
        if let Some(out) = self.out() {
            *out = folder.join(&out);
        }
        Ok(self)
    }

    /// Reads a file. Its relative paths start at its own folder.
    fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let version = text.parse::<toml::Table>().ok().and_then(|table| table.get("version")?.as_integer());
        if let Some(version) = version.filter(|&version| version > VERSION) {
            return Err(Error::in_file(path, format_args!("format {version} needs a newer ringfeed")));
        }
        let config: Self =
            toml::from_str(&text).map_err(|cause| Error::in_file(path, cause.to_string().trim_end()))?;
        config.anchored(path.parent().unwrap_or(Path::new("")))
    }

    /// The keys that are set.
    fn to_table(&self) -> Result<toml::Table> {
        toml::Table::try_from(self)
            .map_err(|cause| Error::invalid(format_args!("cannot record the settings: {cause}")))
    }

    /// These settings, with `base`'s wherever these say nothing.
    fn over(&self, base: &Self) -> Result<Self> {
        let mut table = base.to_table()?;
        table.extend(self.to_table()?);
        table.try_into().map_err(Error::invalid)
    }

    /// The text of `config.toml`. It leaves the folder out, so that it can start another run.
    fn to_text(&self) -> Result<String> {
        let mut table = self.to_table()?;
        table.remove("out");
        table.insert("version".to_owned(), VERSION.into());
        // Back through the struct, which keeps the keys in the order of the help.
        toml::to_string(&table.try_into::<Self>().map_err(Error::invalid)?).map_err(Error::invalid)
    }
}
