//! The steps from a decoded image to a tensor.

use serde::{Deserialize, Serialize};

use super::output::{Scaling, Unit};
use super::step::check_normal;
use super::{Border, Filter, Output, Size, Step};

/// What a [`Source`](crate::Source) does to each image. The steps have torchvision's meanings and
/// run in the order given; resizing is bilinear and antialiased.
///
/// With no steps, an image is `u8` RGB of shape `[3, height, width]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[must_use]
pub struct Transform {
    pub(crate) steps: Vec<Step>,
    /// Each channel's mean and standard deviation, on a scale of 0 to 1.
    pub(crate) normal: Option<[[f32; 3]; 2]>,
    pub(crate) is_channels_last: bool,
}

impl Transform {
    /// Makes a transform with no steps.
    pub fn new() -> Self {
        Self::default()
    }

    fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// Scales the image so that its shorter side is `side`.
    pub fn resize_shorter(self, side: usize) -> Self {
        self.then(Step::Scale { side, limit: None, filter: Filter::Bilinear })
    }

    /// Scales the image to exactly this size.
    pub fn resize(self, height: usize, width: usize) -> Self {
        self.then(Step::Resize { size: Size::new(height, width), filter: Filter::Bilinear })
    }

    /// Keeps the middle. A smaller image is padded with black.
    pub fn center_crop(self, height: usize, width: usize) -> Self {
        self.then(Step::CenterCrop { size: Size::new(height, width) })
    }

    /// Scales a random part to this size. The part has 8% to 100% of the area, and sides in a ratio
    /// of 3:4 to 4:3.
    pub fn random_resized_crop(self, height: usize, width: usize) -> Self {
        self.random_resized_crop_within(height, width, 0.08..=1.0, 0.75..=4.0 / 3.0)
    }

    /// Scales a random part to this size. The part has a share of the area within `area`, and a ratio of width
    /// to height within `ratio`.
    pub fn random_resized_crop_within(
        self,
        height: usize,
        width: usize,
        area: std::ops::RangeInclusive<f64>,
        ratio: std::ops::RangeInclusive<f64>,
    ) -> Self {
        let [scale, ratio] = [area, ratio].map(|range| range.into_inner().into());
        self.then(Step::RandomResizedCrop {
            size: Size::new(height, width),
            scale,
            ratio,
            filter: Filter::Bilinear,
        })
    }

    /// Adds `padding` black pixels on every side, and keeps a random part of this size.
    pub fn random_crop(self, height: usize, width: usize, padding: usize) -> Self {
        let (size, border) = (Size::new(height, width), Border::Constant([0; 3]));
        self.then(Step::RandomCrop { size, padding: [padding; 4], pads_if_needed: false, border })
    }

    /// Swaps left and right, with this probability.
    pub fn random_horizontal_flip(self, probability: f64) -> Self {
        self.then(Step::HorizontalFlip { probability })
    }

    /// Swaps top and bottom, with this probability.
    pub fn random_vertical_flip(self, probability: f64) -> Self {
        self.then(Step::VerticalFlip { probability })
    }

    /// Leaves one channel.
    pub fn grayscale(self) -> Self {
        self.then(Step::Grayscale { channels: 1 })
    }

    /// Gives `f32`: `(value / 255 - mean) / std` in each channel, after all other steps.
    pub fn normalize(mut self, mean: [f32; 3], std: [f32; 3]) -> Self {
        self.normal = Some([mean, std]);
        self
    }

    /// Gives the shape `[height, width, channels]`.
    pub fn channels_last(mut self) -> Self {
        self.is_channels_last = true;
        self
    }

    /// What is done for scoring and predicting: crops are central, and nothing is flipped.
    pub(crate) fn without_chance(&self) -> Self {
        let steps = self.steps.iter().flat_map(|step| match *step {
            Step::RandomResizedCrop { size, .. } => vec![
                Step::Scale { side: size.height.max(size.width), limit: None, filter: Filter::Bilinear },
                Step::CenterCrop { size },
            ],
            Step::RandomCrop { size, .. } => vec![Step::CenterCrop { size }],
            _ if step.is_random() => Vec::new(),
            _ => vec![step.clone()],
        });
        Self { steps: steps.collect(), ..self.clone() }
    }

    /// The size of every result, if the steps fix it.
    pub(crate) fn fixed_size(&self) -> Option<Size> {
        self.steps.iter().fold(None, |size, step| step.fixed_size(size))
    }

    /// Whether a step crops, flips, scales or warps.
    pub(crate) fn moves_pixels(&self) -> bool {
        self.steps.iter().any(Step::moves_pixels)
    }

    pub(crate) fn output(&self) -> Output {
        let channels = self.steps.iter().rev().find_map(|step| match step {
            Step::Grayscale { channels } => Some(*channels),
            _ => None,
        });
        Output {
            channels: channels.unwrap_or(3),
            scaling: self.normal.map(|normal| Scaling { unit: Unit::Divided, normal: Some(normal) }),
            is_channels_last: self.is_channels_last,
            patches: Vec::new(),
        }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        self.steps.iter().try_for_each(Step::check)?;
        let Some([mean, std]) = self.normal else { return Ok(()) };
        check_normal([mean, std])?;
        if self.output().channels == 1 && (mean != [mean[0]; 3] || std != [std[0]; 3]) {
            return Err("a grey image takes one mean and one standard deviation".into());
        }
        Ok(())
    }
}
