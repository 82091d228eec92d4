//! How images and tokens are read. It is stored with the model, so a change needs a migration.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::loader::source::{ReadOptions, Reader};
use crate::tensor::DType;
use crate::transforms::{Size, Transform};

/// The side that images are scaled to if no transform is given, unless the first has at most `OWN_PIXELS`.
const DEFAULT_SIDE: usize = 32;
const OWN_PIXELS: usize = 64 * 64;

/// The type of the numbers in a token file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum TokenType {
    #[value(alias = "uint8")]
    U8,
    #[value(alias = "uint16")]
    U16,
    #[value(alias = "uint32", alias = "int32", alias = "i32")]
    U32,
    #[value(alias = "int64")]
    I64,
    /// Each file has to state its type. This is what a run stores if the user gave none.
    #[value(skip)]
    Stated,
}

/// What the user said about images and tokens.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Media {
    pub transform: Option<String>,
    pub exif_rotate: Option<bool>,
    pub window: Option<u32>,
    pub token_type: Option<TokenType>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vocabulary: Option<u32>,
}

impl Media {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The type of the tokens in files that do not state theirs. A stored run or model that has no
    /// `token_type` at all was trained on `u16`.
    pub(super) fn token_dtype(&self) -> Option<DType> {
        match self.token_type {
            Some(TokenType::U8) => Some(DType::U8),
            Some(TokenType::U16) | None => Some(DType::U16),
            Some(TokenType::U32) => Some(DType::U32),
            Some(TokenType::I64) => Some(DType::I64),
            Some(TokenType::Stated) => None,
        }
    }

    /// What is done to an image for predicting, if the data was images.
    pub fn plain_transform(&self) -> Result<Option<Transform>> {
        let transform =
            self.transform.as_deref().map(Transform::parse).transpose().map_err(Error::invalid)?;
        Ok(transform.as_ref().map(Transform::without_chance))
    }

    /// `reader` with the transform, which is settled here if none was given.
    pub fn apply(&mut self, reader: &Reader) -> Result<Reader> {
        let follows_exif = self.exif_rotate.filter(|&rotate| rotate);
        let with = |transform| {
            reader.with(|options| *options = ReadOptions { transform, follows_exif, ..options.clone() })
        };
        let text = match &self.transform {
            Some(text) => text,
            None => self.transform.insert(default_transform(with(Transform::new())?.image_size())),
        };
        with(
            Transform::parse(text)
                .map_err(|problem| Error::invalid(format_args!("--transform: {problem}")))?,
        )
    }
}

fn default_transform(first: Option<Size>) -> String {
    match first {
        Some(size) if size.height * size.width <= OWN_PIXELS => format!("resize={size}"),
        _ => format!("resize={DEFAULT_SIDE},center-crop={DEFAULT_SIDE}"),
    }
}
