//! The steps from a decoded image to a tensor.

use serde::{Deserialize, Serialize};

use super::{Output, Size};

/// The longest side or padding that a step can ask for.
const MAX_SIDE: usize = 1 << 16;

/// How pixels are interpolated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Filter {
    Nearest,
    Bilinear,
    Bicubic,
    Lanczos,
}

/// What lies outside an image. The names are NumPy's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Border {
    Constant([u8; 3]),
    Edge,
    Reflect,
    Symmetric,
}

/// One step, with torchvision's meaning.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// The shorter side becomes `side`, or less if the longer would exceed `limit`.
    Scale {
        side: usize,
        limit: Option<usize>,
        filter: Filter,
    },
    Resize {
        size: Size,
        filter: Filter,
    },
    CenterCrop {
        size: Size,
    },
    RandomResizedCrop {
        size: Size,
        scale: [f64; 2],
        ratio: [f64; 2],
        filter: Filter,
    },
    /// A random part of the padded image. `padding` is left, top, right and bottom.
    RandomCrop {
        size: Size,
        padding: [usize; 4],
        pads_if_needed: bool,
        border: Border,
    },
    HorizontalFlip {
        probability: f64,
    },
    VerticalFlip {
        probability: f64,
    },
    Grayscale {
        channels: usize,
    },
}

impl Step {
    pub fn is_random(&self) -> bool {
        !matches!(
            self,
            Self::Scale { .. } | Self::Resize { .. } | Self::CenterCrop { .. } | Self::Grayscale { .. }
        )
    }

    fn check(&self) -> Result<(), &'static str> {
        let require = |holds: bool, problem| if holds { Ok(()) } else { Err(problem) };
        let sides = |sides: &[usize]| {
            require(sides.iter().all(|side| (1..=MAX_SIDE).contains(side)), "a size must be 1 to 65536")
        };
        match *self {
            Self::Scale { side, limit, .. } => {
                require(limit.is_none_or(|limit| limit > side), "max_size must be above the size")?;
                sides(&[side])
            }
            Self::Resize { size, .. } | Self::CenterCrop { size } => sides(&[size.height, size.width]),
            Self::RandomResizedCrop { size, scale, ratio, .. } => {
                let is_range = |[low, high]: [f64; 2]| 0.0 <= low && low <= high && high.is_finite();
                let problem = "scale and ratio must each be two positive numbers, the lower first";
                require(is_range(scale) && is_range(ratio) && ratio[0] > 0.0, problem)?;
                sides(&[size.height, size.width])
            }
            Self::RandomCrop { size, padding, .. } => {
                require(padding.iter().all(|&padding| padding <= MAX_SIDE), "padding must be 0 to 65536")?;
                sides(&[size.height, size.width])
            }
            Self::HorizontalFlip { probability } | Self::VerticalFlip { probability } => {
                require((0.0..=1.0).contains(&probability), "a probability must be 0 to 1")
            }
            Self::Grayscale { channels } => {
                require(matches!(channels, 1 | 3), "there must be 1 or 3 channels")
            }
        }
    }
}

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
        self.steps.iter().fold(None, |fixed, step| match *step {
            Step::Resize { size, .. }
            | Step::CenterCrop { size }
            | Step::RandomResizedCrop { size, .. }
            | Step::RandomCrop { size, .. } => Some(size),
            Step::Scale { .. } => None,
            _ => fixed,
        })
    }

    /// Whether a step crops, flips or scales.
    pub(crate) fn moves_pixels(&self) -> bool {
        self.steps.iter().any(|step| !matches!(step, Step::Grayscale { .. }))
    }

    pub(crate) fn output(&self) -> Output {
        let channels = self.steps.iter().rev().find_map(|step| match step {
            Step::Grayscale { channels } => Some(*channels),
            _ => None,
        });
        Output {
            channels: channels.unwrap_or(3),
            normal: self.normal,
            is_channels_last: self.is_channels_last,
        }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        self.steps.iter().try_for_each(Step::check)?;
        let Some([mean, std]) = self.normal else { return Ok(()) };
        if !mean.iter().all(|mean| mean.is_finite()) || !std.iter().all(|std| std.is_normal()) {
            return Err("the means must be finite, and the standard deviations not zero".into());
        }
        if self.output().channels == 1 && (mean != [mean[0]; 3] || std != [std[0]; 3]) {
            return Err("a grey image takes one mean and one standard deviation".into());
        }
        Ok(())
    }
}
