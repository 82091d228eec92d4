//! Checks the arguments of steps.

use super::step::{Bounds, Conversion, Sampling};
use super::{Filter, Size, Step};

/// The longest side or padding that a step can ask for.
const MAX_SIDE: usize = 1 << 16;

impl Step {
    /// Fails if an argument of the step, or of one inside it, makes no sense.
    pub fn check(&self) -> Result<(), &'static str> {
        self.inner().iter().try_for_each(Self::check)?;
        match *self {
            Self::Scale { side, limit, .. } => {
                require(limit.is_none_or(|limit| limit > side), "max_size must be above the size")?;
                check_size(Size::new(side, side))
            }
            Self::Resize { size, .. } | Self::CenterCrop { size } => check_size(size),
            Self::RandomResizedCrop { size, scale, ratio, .. } => {
                check_part(scale, ratio).and(check_size(size))
            }
            Self::RandomCrop { size, padding, .. } => check_padding(padding).and(check_size(size)),
            Self::Pad { padding, .. } => check_padding(padding),
            Self::HorizontalFlip { probability }
            | Self::VerticalFlip { probability }
            | Self::Apply { probability, .. } => {
                require(is_share(probability), "a probability must be 0 to 1")
            }
            Self::Rotation { degrees, center, sampling, .. } => check_warp(&[degrees], center, sampling),
            Self::Affine { degrees, translate, scale, ref shear, center, sampling } => {
                require(
                    translate.into_iter().flatten().all(is_share),
                    "translate must be two shares from 0 to 1",
                )?;
                require(
                    scale.is_none_or(are_positive),
                    "scale must be two positive numbers, the lower first",
                )?;
                require(shear.len() <= 2, "shear must have bounds for at most two axes")?;
                check_warp(&[&[degrees], &shear[..]].concat(), center, sampling)
            }
            Self::Perspective { distortion, sampling } => {
                require(is_share(distortion), "distortion_scale must be 0 to 1")?;
                check_warp(&[], None, sampling)
            }
            Self::Grayscale { channels } => {
                require(matches!(channels, 1 | 3), "there must be 1 or 3 channels")
            }
            Self::ColorJitter { brightness, contrast, saturation, hue } => {
                let mut factors = [brightness, contrast, saturation].into_iter().flatten();
                let problem =
                    "brightness, contrast and saturation must each be two numbers from 0, the lower first";
                require(factors.all(|bounds| lie_within(bounds, 0.0, LARGEST)), problem)?;
                require(
                    hue.is_none_or(|hue| lie_within(hue, -0.5, 0.5)),
                    "hue must be two numbers from -0.5 to 0.5, the lower first",
                )
            }
            Self::GaussianBlur { kernel, sigma } => {
                require(kernel.height % 2 == 1 && kernel.width % 2 == 1, "a kernel's sides must be odd")?;
                require(are_positive(sigma), "sigma must be two positive numbers, the lower first")?;
                check_size(kernel)
            }
            Self::Sharpness { factor } => {
                require((0.0..=LARGEST).contains(&factor), "sharpness must not be negative")
            }
            Self::Solarize { threshold } => {
                require((0.0..=256.0).contains(&threshold), "a threshold must be 0 to 256")
            }
            Self::Posterize { bits } => require((1..=8).contains(&bits), "there must be 1 to 8 bits"),
            Self::Augment { ref policy, sampling } => policy.check().and(check_warp(&[], None, sampling)),
            Self::Erase { scale, ratio, .. } => check_part(scale, ratio),
            Self::Choice { ref weights, ref steps } => {
                let are_sound = weights.iter().all(|weight| (0.0..=LARGEST).contains(weight))
                    && weights.iter().any(|&weight| weight > 0.0);
                require(
                    are_sound && weights.len() == steps.len(),
                    "a choice needs a weight from 0 for each step, and one above 0",
                )
            }
            Self::Convert(Conversion::Normalize { mean, std, .. }) => check_normal([mean, std]),
            Self::Desaturate {}
            | Self::Equalize {}
            | Self::Autocontrast {}
            | Self::Invert {}
            | Self::Compose { .. }
            | Self::Order { .. }
            | Self::Foreign { .. }
            | Self::OnPillow { .. }
            | Self::Convert(_) => Ok(()),
        }
    }
}

/// The largest factor, angle or weight. It keeps every product finite in `f32`.
const LARGEST: f64 = 1e9;

pub(super) fn require(holds: bool, problem: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(problem) }
}

fn is_share(value: f64) -> bool {
    (0.0..=1.0).contains(&value)
}

fn lie_within([low, high]: Bounds, lowest: f64, highest: f64) -> bool {
    lowest <= low && low <= high && high <= highest
}

fn are_positive(bounds: Bounds) -> bool {
    lie_within(bounds, 1.0 / LARGEST, LARGEST)
}

fn check_size(Size { height, width }: Size) -> Result<(), &'static str> {
    require([height, width].iter().all(|side| (1..=MAX_SIDE).contains(side)), "a size must be 1 to 65536")
}

fn check_padding(padding: [usize; 4]) -> Result<(), &'static str> {
    require(padding.iter().all(|&padding| padding <= MAX_SIDE), "padding must be 0 to 65536")
}

fn check_part(scale: Bounds, ratio: Bounds) -> Result<(), &'static str> {
    require(
        lie_within(scale, 0.0, LARGEST) && are_positive(ratio),
        "scale and ratio must each be two positive numbers, the lower first",
    )
}

fn check_warp(angles: &[Bounds], center: Option<[f64; 2]>, sampling: Sampling) -> Result<(), &'static str> {
    require(
        angles.iter().all(|&bounds| lie_within(bounds, -LARGEST, LARGEST)),
        "degrees must be two numbers, the lower first",
    )?;
    require(
        center.into_iter().flatten().all(|at| at.abs() <= LARGEST),
        "a center must be two finite numbers",
    )?;
    require(sampling.filter != Filter::Lanczos, "a warp's interpolation must be nearest, bilinear or bicubic")
}

pub(super) fn check_normal([mean, std]: [[f32; 3]; 2]) -> Result<(), &'static str> {
    let are_sound = mean.iter().all(|mean| mean.is_finite()) && std.iter().all(|std| std.is_normal());
    require(are_sound, "the means must be finite, and the standard deviations not zero")
}
