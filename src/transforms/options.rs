//! The options of those steps of a [`Transform`](super::Transform) that have several.

use std::ops::RangeInclusive;

use super::{Filter, Sampling};

impl Sampling {
    /// The nearest pixel, and black outside the image.
    pub const NEAREST: Self = Self { filter: Filter::Nearest, fill: None };
    /// Bilinear interpolation, and black outside the image.
    pub const BILINEAR: Self = Self { filter: Filter::Bilinear, fill: None };
}

/// The options of [`Transform::random_rotation`](super::Transform::random_rotation).
#[derive(Clone, Debug, PartialEq)]
pub struct Rotation {
    /// The bounds of the turn against the clock.
    pub degrees: RangeInclusive<f64>,
    /// Whether the result grows to hold the whole image. Its size then varies, so a crop or a resize must follow.
    pub expand: bool,
    /// The point that stays, in pixels from the left and from the top. Without one it is the middle.
    pub center: Option<[f64; 2]>,
    /// The interpolation, and the colour outside the image.
    pub sampling: Sampling,
}

impl Rotation {
    /// A turn about the middle by up to `degrees` either way, which takes the nearest pixels and keeps the size.
    pub fn up_to(degrees: f64) -> Self {
        Self { degrees: -degrees..=degrees, expand: false, center: None, sampling: Sampling::NEAREST }
    }
}

/// The options of [`Transform::random_affine`](super::Transform::random_affine).
#[derive(Clone, Debug, PartialEq)]
pub struct Affine {
    /// The bounds of the turn with the clock.
    pub degrees: RangeInclusive<f64>,
    /// The largest shifts across and down, as shares of the width and of the height.
    pub translate: [f64; 2],
    /// The bounds of the factor by which the image grows.
    pub scale: RangeInclusive<f64>,
    /// The bounds of the shears across and down, in degrees.
    pub shear: [RangeInclusive<f64>; 2],
    /// The centre of the turn, in pixels from the left and from the top. Without one it is the middle.
    pub center: Option<[f64; 2]>,
    /// The interpolation, and the colour outside the image.
    pub sampling: Sampling,
}

impl Affine {
    /// Only a turn about the middle by up to `degrees` either way, which takes the nearest pixels.
    pub fn up_to(degrees: f64) -> Self {
        Self {
            degrees: -degrees..=degrees,
            translate: [0.0; 2],
            scale: 1.0..=1.0,
            shear: [0.0..=0.0, 0.0..=0.0],
            center: None,
            sampling: Sampling::NEAREST,
        }
    }
}

/// The options of [`Transform::color_jitter`](super::Transform::color_jitter).
#[derive(Clone, Debug, PartialEq)]
pub struct ColorJitter {
    /// The bounds of the factor for the brightness. A factor of 1 changes nothing.
    pub brightness: RangeInclusive<f64>,
    /// The bounds of the factor for the contrast. A factor of 1 changes nothing.
    pub contrast: RangeInclusive<f64>,
    /// The bounds of the factor for the saturation. A factor of 1 changes nothing.
    pub saturation: RangeInclusive<f64>,
    /// The bounds of the hue's turn, as a share of the circle from -0.5 to 0.5.
    pub hue: RangeInclusive<f64>,
}

impl ColorJitter {
    /// Changes by up to these amounts either way.
    pub fn up_to(brightness: f64, contrast: f64, saturation: f64, hue: f64) -> Self {
        let [brightness, contrast, saturation] =
            [brightness, contrast, saturation].map(|amount| (1.0 - amount).max(0.0)..=1.0 + amount);
        Self { brightness, contrast, saturation, hue: -hue..=hue }
    }
}

/// The options of [`Transform::augmix`](super::Transform::augmix). The defaults are torchvision's.
#[derive(Clone, Debug, PartialEq)]
pub struct AugMix {
    /// The strength of the changes, from 1 to 10.
    pub severity: usize,
    /// The number of chains of changes.
    pub mixture_width: usize,
    /// The number of changes in a chain. Without one, each chain has one to three.
    pub chain_depth: Option<usize>,
    /// The parameter of the Dirichlet distributions from which the blend's weights are drawn.
    pub alpha: f64,
    /// Whether brightness, saturation, contrast and sharpness are among the changes.
    pub all_ops: bool,
    /// The interpolation, which must be nearest or bilinear, and the colour outside the image.
    pub sampling: Sampling,
}

impl Default for AugMix {
    fn default() -> Self {
        let sampling = Sampling::BILINEAR;
        Self { severity: 3, mixture_width: 3, chain_depth: None, alpha: 1.0, all_ops: true, sampling }
    }
}

/// The options of [`Transform::random_erasing`](super::Transform::random_erasing). The defaults are torchvision's.
#[derive(Clone, Debug, PartialEq)]
pub struct Erasing {
    /// The bounds of the rectangle's share of the area.
    pub scale: RangeInclusive<f64>,
    /// The bounds of the rectangle's height divided by its width.
    pub ratio: RangeInclusive<f64>,
    /// Each channel's value in the final tensor. Without values, the rectangle gets standard normal noise.
    pub values: Option<[f32; 3]>,
}

impl Default for Erasing {
    fn default() -> Self {
        Self { scale: 0.02..=0.33, ratio: 0.3..=3.3, values: Some([0.0; 3]) }
    }
}
