//! The flags with which `bench` and `check` find data, as `train` would.

use std::path::PathBuf;

use crate::error::Result;
use crate::formats::ColumnKind;
use crate::loader::source::Reader;
use crate::tables::{self, ClassCase, Part, Purpose, TokenType};
use crate::train::config::Config;

#[derive(clap::Args)]
pub(super) struct DataFlags {
    /// The labels, if DATA does not hold them
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    labels: Option<PathBuf>,
    /// The column with the labels
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    label_column: Option<String>,
    /// Columns that are not read
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "Data")]
    ignore_columns: Option<Vec<String>>,
    /// Columns that are categories even though they hold numbers
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "Data")]
    category_columns: Option<Vec<String>>,
    /// What classes are whose names differ only in letter case
    #[arg(long, value_name = "CHOICE", ignore_case = true, help_heading = "Data")]
    class_case: Option<ClassCase>,
    /// What is done to images, such as random-resized-crop=224,flip,normalize
    #[arg(long, value_name = "STEPS", help_heading = "Data")]
    transform: Option<String>,
    /// Turn images upright as their EXIF tag says
    #[arg(long, help_heading = "Data")]
    exif_rotate: bool,
    /// Read DATA as tokens, this many to a sample and one more as its label
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Data")]
    window: Option<u32>,
    /// The tokens' type, needed for a file that does not state it
    #[arg(long, value_name = "TYPE", ignore_case = true, requires = "window", help_heading = "Data")]
    token_type: Option<TokenType>,
}

impl DataFlags {
    /// The settings that these flags stand for, with nothing held out.
    pub fn config(&self, data: Option<PathBuf>) -> Config {
        let mut config = Config::default();
        (config.data, config.labels, config.test_fraction) = (data, self.labels.clone(), Some(0.0));
        (config.label_column, config.ignore_columns) =
            (self.label_column.clone(), self.ignore_columns.clone());
        (config.category_columns, config.class_case) = (self.category_columns.clone(), self.class_case);
        (config.transform, config.exif_rotate) = (self.transform.clone(), Some(self.exif_rotate));
        (config.window, config.token_type) = (self.window, self.token_type);
        config
    }
}

/// The splits of images, shards, Parquet, safetensors or tokens. Other data has none.
pub(super) fn parts(config: &Config) -> Result<Vec<Part>> {
    let Some(path) = &config.data else { return Ok(Vec::new()) };
    tables::parts(path, &config.hints(), Purpose::Training)
}

/// `reader` with the transform in `config`, or with `train`'s default, which is then recorded there.
pub(super) fn transformed(reader: &Reader, config: &mut Config) -> Result<Reader> {
    let mut media = config.hints().media;
    let has_images = reader.fields().iter().any(|field| field.kind == ColumnKind::Image);
    let reader = if has_images { media.apply(reader)? } else { reader.clone() };
    config.transform = media.transform;
    Ok(reader)
}
