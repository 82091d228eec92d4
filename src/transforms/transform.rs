//! The steps from a decoded image to a tensor.

use serde::{Deserialize, Serialize};

use super::output::{Scaling, Unit};
use super::{Border, Filter, Output, Size, Step};

/// What a [`Source`](crate::Source) does to each image. The steps have torchvision's meanings and
/// run in the order given; resizing is bilinear and antialiased.
///
/// With no steps, an image is `u8` RGB of shape `[3, height, width]`.
///
/// ```
/// use ringfeed::{ColorJitter, Erasing, Transform};
///
/// let jitter = Transform::new().color_jitter(ColorJitter::up_to(0.4, 0.4, 0.4, 0.1));
/// let transform = Transform::new()
///     .random_resized_crop(224, 224)
///     .random_apply(0.8, jitter)
///     .normalize([0.5; 3], [0.25; 3])
///     .random_erasing(0.25, Erasing::default());
/// assert_eq!(transform.check(), Ok(()));
/// ```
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

    pub(super) fn then(mut self, step: Step) -> Self {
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

    /// Adds `padding` pixels at the left, the top, the right and the bottom.
    pub fn pad(self, padding: [usize; 4], border: Border) -> Self {
        self.then(Step::Pad { padding, border })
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

    /// Gives `f32`: `(value / 255 - mean) / std` in each channel, after all other steps but erasing.
    pub fn normalize(mut self, mean: [f32; 3], std: [f32; 3]) -> Self {
        self.normal = Some([mean, std]);
        self
    }

    /// Gives the shape `[height, width, channels]`.
    pub fn channels_last(mut self) -> Self {
        self.is_channels_last = true;
        self
    }

    /// What is done for scoring and predicting: crops are central, and the other random steps are left out.
    pub(crate) fn without_chance(&self) -> Self {
        Self { steps: self.steps.iter().flat_map(without_chance).collect(), ..self.clone() }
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
        Output {
            channels: channels_after(&self.steps, 3),
            scaling: self.normal.map(|normal| Scaling { unit: Unit::Divided, normal: Some(normal) }),
            is_channels_last: self.is_channels_last,
            patches: Vec::new(),
        }
    }
}

/// The channels that checked `steps` leave of an image that has `channels`.
pub(super) fn channels_after(steps: &[Step], channels: usize) -> usize {
    steps.iter().fold(channels, |channels, step| match step {
        Step::Grayscale { channels } => *channels,
        Step::Compose { steps } => channels_after(steps, channels),
        _ => channels,
    })
}

/// The steps that stand in for `step` when nothing is left to chance.
fn without_chance(step: &Step) -> Vec<Step> {
    match (step, step.fixed_size(None)) {
        (Step::Compose { steps } | Step::Order { steps }, _) => {
            steps.iter().flat_map(without_chance).collect()
        }
        (&Step::RandomCrop { size, .. }, _) => vec![Step::CenterCrop { size }],
        _ if !step.is_random() => vec![step.clone()],
        (_, Some(size)) => vec![
            Step::Scale { side: size.height.max(size.width), limit: None, filter: Filter::Bilinear },
            Step::CenterCrop { size },
        ],
        (_, None) => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transforms::{Erasing, Rotation};

    #[test]
    fn scoring_keeps_the_size_and_the_certain_steps() {
        let new = Transform::new;
        let crops = [(1.0, new().random_resized_crop(8, 8)), (1.0, new().resize(8, 8))];
        let transform = new()
            .random_rotation(Rotation::up_to(9.0))
            .random_choice(crops)
            .random_order([new().pad([1; 4], Border::Edge), new().random_invert(0.5)])
            .random_erasing(0.5, Erasing::default());
        assert_eq!(
            transform.without_chance(),
            new().resize_shorter(8).center_crop(8, 8).pad([1; 4], Border::Edge)
        );
    }

    #[test]
    fn the_size_is_fixed_only_if_chance_cannot_change_it() {
        let (start, padded) =
            (|| Transform::new().resize(8, 6), || Transform::new().pad([1, 2, 3, 4], Border::Edge));
        assert_eq!(start().random_rotation(Rotation::up_to(9.0)).fixed_size(), Some(Size::new(8, 6)));
        assert_eq!(start().random_choice([(1.0, padded())]).fixed_size(), Some(Size::new(14, 10)));
        assert_eq!(start().random_apply(0.5, padded()).fixed_size(), None);
        assert_eq!(
            start().random_rotation(Rotation { expand: true, ..Rotation::up_to(9.0) }).fixed_size(),
            None
        );
    }
}
