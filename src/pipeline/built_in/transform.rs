//! `transform`: from an image file's contents to a tensor.

use std::path::PathBuf;

use serde::Deserialize;

use crate::error::BoxError;
use crate::loader::source::Value as Decoded;
use crate::pipeline::{Routine, Turn, Value};
use crate::serve::Predictor;
use crate::tensor::Tensor;
use crate::transforms::Transform;

#[derive(Deserialize)]
pub(super) struct Decode {
    /// The steps, as `--transform` takes them.
    steps: Option<String>,
    /// A run whose transform for predicting is used instead.
    run: Option<PathBuf>,
    field: Option<String>,
    #[serde(default)]
    exif_rotate: bool,
    #[serde(default)]
    seed: u64,
    #[serde(skip)]
    transform: Transform,
}

impl Decode {
    pub fn checked(self) -> Result<Self, BoxError> {
        if self.steps.is_some() && self.run.is_some() {
            return Err("give it `steps` or `run`, not both".into());
        }
        Ok(Self { transform: Transform::parse(self.steps.as_deref().unwrap_or_default())?, ..self })
    }
}

impl Routine for Decode {
    fn set_up(&mut self, _: &[u8]) -> Result<(), BoxError> {
        if let Some(run) = &self.run {
            let media = Predictor::load(run)?.encoding.media.clone();
            self.transform = media
                .plain_transform()?
                .ok_or_else(|| format!("{} was not trained on image files", run.display()))?;
            self.exif_rotate |= media.exif_rotate == Some(true);
        }
        Ok(())
    }

    fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        let (item, name) = (turn.take()?, self.field.as_deref().unwrap_or("image"));
        let Value::Bytes(bytes) = item.get(name)? else {
            return Err(format!("`{name}` is not one image file's contents").into());
        };
        let image = Decoded::of_file(
            bytes,
            &self.transform,
            self.exif_rotate,
            self.seed.rotate_left(32) ^ turn.number(),
        )?;
        let dtype = self.transform.output().dtype();
        let tensor = Tensor::from_bytes(dtype, &image.shape(), image.to_bytes(dtype))?;
        turn.emit(item.with(name, tensor));
        Ok(())
    }
}
