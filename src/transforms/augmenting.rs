//! The steps of a [`Transform`] that warp, change colours, erase, or hold other steps.

use std::ops::RangeInclusive;

use super::draw::Augment;
use super::step::{Bounds, Conversion};
use super::{
    Affine, AugMix, AutoAugmentPolicy, ColorJitter, Erasing, Rotation, Sampling, Size, Step, Transform,
};

/// The number of magnitudes in RandAugment and TrivialAugment.
const BINS: usize = 31;

fn bounds(range: RangeInclusive<f64>) -> Bounds {
    range.into_inner().into()
}

impl Transform {
    fn sometimes(self, probability: f64, step: Step) -> Self {
        self.then(Step::Apply { probability, steps: vec![step] })
    }

    /// Turns the image by a random angle.
    pub fn random_rotation(self, options: Rotation) -> Self {
        let Rotation { degrees, expand, center, sampling } = options;
        self.then(Step::Rotation { degrees: bounds(degrees), expands: expand, center, sampling })
    }

    /// Turns, shifts, scales and shears the image at random, and keeps its size.
    pub fn random_affine(self, options: Affine) -> Self {
        self.then(Step::Affine {
            degrees: bounds(options.degrees),
            translate: Some(options.translate),
            scale: Some(bounds(options.scale)),
            shear: options.shear.map(bounds).into(),
            center: options.center,
            sampling: options.sampling,
        })
    }

    /// With this probability, moves each corner inwards by up to `distortion` of the way to the middle.
    pub fn random_perspective(self, distortion: f64, probability: f64, sampling: Sampling) -> Self {
        self.sometimes(probability, Step::Perspective { distortion, sampling })
    }

    /// Changes the brightness, the contrast, the saturation and the hue by random amounts, in a random order.
    pub fn color_jitter(self, options: ColorJitter) -> Self {
        let unless = |range, neutral| Some(bounds(range)).filter(|&bounds| bounds != [neutral; 2]);
        self.then(Step::ColorJitter {
            brightness: unless(options.brightness, 1.0),
            contrast: unless(options.contrast, 1.0),
            saturation: unless(options.saturation, 1.0),
            hue: unless(options.hue, 0.0),
        })
    }

    /// Turns the image grey with this probability, and keeps its number of channels.
    pub fn random_grayscale(self, probability: f64) -> Self {
        self.sometimes(probability, Step::Desaturate {})
    }

    /// Blurs with a square kernel of this odd side, and a random standard deviation within `sigma`.
    pub fn gaussian_blur(self, kernel_side: usize, sigma: RangeInclusive<f64>) -> Self {
        self.then(Step::GaussianBlur { kernel: Size::new(kernel_side, kernel_side), sigma: bounds(sigma) })
    }

    /// Changes the sharpness with this probability. A `factor` of 0 blurs, 1 changes nothing, and 2 sharpens.
    pub fn random_adjust_sharpness(self, factor: f64, probability: f64) -> Self {
        self.sometimes(probability, Step::Sharpness { factor })
    }

    /// Inverts the values from `threshold` up, with this probability.
    pub fn random_solarize(self, threshold: u8, probability: f64) -> Self {
        self.sometimes(probability, Step::Solarize { threshold: threshold.into() })
    }

    /// Keeps the highest 1 to 8 `bits` of each value, with this probability.
    pub fn random_posterize(self, bits: u8, probability: f64) -> Self {
        self.sometimes(probability, Step::Posterize { bits })
    }

    /// Flattens each channel's histogram, with this probability.
    pub fn random_equalize(self, probability: f64) -> Self {
        self.sometimes(probability, Step::Equalize {})
    }

    /// Stretches each channel to the whole range, with this probability.
    pub fn random_autocontrast(self, probability: f64) -> Self {
        self.sometimes(probability, Step::Autocontrast {})
    }

    /// Inverts every value, with this probability.
    pub fn random_invert(self, probability: f64) -> Self {
        self.sometimes(probability, Step::Invert {})
    }

    /// Makes one of the pairs of changes that AutoAugment has learnt for a data set.
    pub fn auto_augment(self, policy: AutoAugmentPolicy, sampling: Sampling) -> Self {
        self.then(Step::Augment { policy: Augment::Auto { pairs: policy.pairs() }, sampling })
    }

    /// Makes `count` random changes of a `magnitude` from 0 to 30. Torchvision's defaults are 2 and 9.
    pub fn rand_augment(self, count: usize, magnitude: usize, sampling: Sampling) -> Self {
        self.then(Step::Augment {
            policy: Augment::Rand { count, strength: magnitude, bins: BINS },
            sampling,
        })
    }

    /// Makes one random change of a random magnitude.
    pub fn trivial_augment_wide(self, sampling: Sampling) -> Self {
        self.then(Step::Augment { policy: Augment::TrivialWide { bins: BINS }, sampling })
    }

    /// Blends the image with the results of several chains of random changes. Masks and boxes cannot follow this.
    pub fn augmix(self, options: AugMix) -> Self {
        let AugMix { severity, mixture_width: width, chain_depth: depth, alpha, all_ops, sampling } = options;
        let policy = Augment::Mix { severity, width, depth, alpha, has_all_changes: all_ops };
        self.then(Step::Augment { policy, sampling })
    }

    /// Overwrites a random rectangle with this probability. It must be the last step.
    ///
    /// It writes into the final tensor, so after [`normalize`](Self::normalize), wherever that stands. Without
    /// `normalize`, the values must be whole numbers from 0 to 255.
    pub fn random_erasing(self, probability: f64, options: Erasing) -> Self {
        let Erasing { scale, ratio, values } = options;
        self.sometimes(probability, Step::Erase { scale: bounds(scale), ratio: bounds(ratio), values })
    }

    /// Does all of `steps` with this probability, and otherwise none. They must keep the number of channels, and must
    /// not normalize.
    pub fn random_apply(mut self, probability: f64, steps: Self) -> Self {
        let step = self.adopt(steps);
        self.sometimes(probability, step)
    }

    /// Does one of `choices`, each as likely as its weight. They must keep the number of channels, and must not
    /// normalize.
    pub fn random_choice(mut self, choices: impl IntoIterator<Item = (f64, Self)>) -> Self {
        let (weights, steps) =
            choices.into_iter().map(|(weight, choice)| (weight, self.adopt(choice))).unzip();
        self.then(Step::Choice { weights, steps })
    }

    /// Does all of `parts` in a random order. They must keep the number of channels, and must not normalize.
    pub fn random_order(mut self, parts: impl IntoIterator<Item = Self>) -> Self {
        let steps = parts.into_iter().map(|part| self.adopt(part)).collect();
        self.then(Step::Order { steps })
    }

    /// Makes one step of `inner`, and takes over its layout. Its normalising becomes a step that `check` refuses.
    fn adopt(&mut self, mut inner: Self) -> Step {
        self.is_channels_last |= inner.is_channels_last;
        if let Some([mean, std]) = inner.normal {
            inner.steps.push(Step::Convert(Conversion::Normalize { mean, std }));
        }
        Step::Compose { steps: inner.steps }
    }
}
