//! A transform as the command line, `config.toml` and a stored model spell it.

use std::str::FromStr;

use super::{Affine, AugMix, AutoAugmentPolicy, Border, ColorJitter, Erasing, Rotation, Sampling, Transform};

const STEPS: &str = "the steps are resize=SIDE, resize=HxW, center-crop=SIZE, random-resized-crop=SIZE, \
                     random-crop=SIZE:PADDING, pad=PIXELS, flip, vertical-flip, rotate=DEGREES, \
                     affine=DEGREES:SHIFT, perspective=DISTORTION, color-jitter=B/C/S/H, grayscale, \
                     random-grayscale, blur=KERNEL, sharpness=FACTOR, solarize=THRESHOLD, posterize=BITS, \
                     equalize, autocontrast, invert, auto-augment=POLICY, rand-augment=COUNT:MAGNITUDE, \
                     trivial-augment, augmix, erase and normalize=MEAN:STD";
const IMAGENET: [[f32; 3]; 2] = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];

fn size(text: &str) -> Option<(usize, usize)> {
    let (height, width) = text.split_once(['x', '×']).unwrap_or((text, text));
    Some((height.parse().ok()?, width.parse().ok()?))
}

/// One number, or three with slashes between them.
fn channels(text: &str) -> Option<[f32; 3]> {
    match text.split('/').map(|part| part.parse().ok()).collect::<Option<Vec<_>>>()?[..] {
        [all] => Some([all; 3]),
        [red, green, blue] => Some([red, green, blue]),
        _ => None,
    }
}

/// The number in `text`, or `default` if there is no text.
fn number_or<T: FromStr>(text: &str, default: T) -> Option<T> {
    if text.is_empty() { Some(default) } else { text.parse().ok() }
}

/// One amount for brightness, contrast and saturation, or those three and the hue's with slashes between them.
fn jitter(text: &str) -> Option<ColorJitter> {
    match text.split('/').map(|part| part.parse().ok()).collect::<Option<Vec<_>>>()?[..] {
        [all] => Some(ColorJitter::up_to(all, all, all, 0.0)),
        [brightness, contrast, saturation, hue] => {
            Some(ColorJitter::up_to(brightness, contrast, saturation, hue))
        }
        _ => None,
    }
}

impl Transform {
    /// Reads steps such as `random-crop=32:4,flip`, whatever their letter case and hyphens.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let mut steps = text.split([',', ';']).map(str::trim).filter(|step| !step.is_empty());
        let transform = steps.try_fold(Self::new(), |transform, step| {
            let plain = step.to_lowercase().replace(' ', "");
            let (name, value) = plain.split_once('=').unwrap_or((&plain, ""));
            let parsed = transform.with(&name.replace(['-', '_'], ""), value);
            parsed.ok_or_else(|| format!("`{step}` is not a step; {STEPS}"))
        })?;
        transform.check().map(|()| transform)
    }

    fn with(self, name: &str, value: &str) -> Option<Self> {
        let (first, second) = value.split_once(':').unwrap_or((value, ""));
        let chance = || number_or(value, 0.5);
        Some(match (name, size(value)) {
            ("none", _) if value.is_empty() => self,
            ("resize", Some((height, width))) if value.contains(['x', '×']) => self.resize(height, width),
            ("resize", Some((side, _))) => self.resize_shorter(side),
            ("centercrop" | "centrecrop", Some((height, width))) => self.center_crop(height, width),
            ("randomresizedcrop", Some((height, width))) => self.random_resized_crop(height, width),
            ("randomcrop", Some((height, width))) => self.random_crop(height, width, 0),
            ("randomcrop", None) => {
                let (height, width) = size(first)?;
                self.random_crop(height, width, second.parse().ok()?)
            }
            ("pad", _) => self.pad([value.parse().ok()?; 4], Border::Constant([0; 3])),
            ("flip" | "randomhorizontalflip", _) => self.random_horizontal_flip(chance()?),
            ("verticalflip" | "randomverticalflip", _) => self.random_vertical_flip(chance()?),
            ("grayscale" | "greyscale", _) if value.is_empty() => self.grayscale(),
            ("normalize" | "normalise", _) if value.is_empty() => self.normalize(IMAGENET[0], IMAGENET[1]),
            ("normalize" | "normalise", _) => self.normalize(channels(first)?, channels(second)?),
            _ => return self.with_augmenting(name, value),
        })
    }

    /// Adds a step that keeps the size. `ringfeed check` tries one seed, so a step that can fail on a small image,
    /// as a blur can, takes no probability.
    fn with_augmenting(self, name: &str, value: &str) -> Option<Self> {
        let (first, second) = value.split_once(':').unwrap_or((value, ""));
        let (chance, nearest) = (|text| number_or(text, 0.5), Sampling::NEAREST);
        Some(match name {
            "rotate" => self.random_rotation(Rotation::up_to(value.parse().ok()?)),
            "affine" => {
                let translate = [number_or(second, 0.0)?; 2];
                self.random_affine(Affine { translate, ..Affine::up_to(first.parse().ok()?) })
            }
            "perspective" => {
                self.random_perspective(number_or(first, 0.5)?, chance(second)?, Sampling::BILINEAR)
            }
            "colorjitter" | "colourjitter" => self.color_jitter(jitter(value)?),
            "randomgrayscale" | "randomgreyscale" => self.random_grayscale(number_or(value, 0.1)?),
            "blur" => self.gaussian_blur(value.parse().ok()?, 0.1..=2.0),
            "sharpness" => self.random_adjust_sharpness(first.parse().ok()?, chance(second)?),
            "solarize" | "solarise" => self.random_solarize(first.parse().ok()?, chance(second)?),
            "posterize" | "posterise" => self.random_posterize(first.parse().ok()?, chance(second)?),
            "equalize" | "equalise" => self.random_equalize(chance(value)?),
            "autocontrast" => self.random_autocontrast(chance(value)?),
            "invert" => self.random_invert(chance(value)?),
            "autoaugment" => match value {
                "" | "imagenet" => self.auto_augment(AutoAugmentPolicy::ImageNet, nearest),
                "cifar10" | "cifar-10" => self.auto_augment(AutoAugmentPolicy::Cifar10, nearest),
                "svhn" => self.auto_augment(AutoAugmentPolicy::Svhn, nearest),
                _ => return None,
            },
            "randaugment" => self.rand_augment(number_or(first, 2)?, number_or(second, 9)?, nearest),
            "trivialaugment" | "trivialaugmentwide" if value.is_empty() => self.trivial_augment_wide(nearest),
            "augmix" => self.augmix(AugMix { severity: number_or(value, 3)?, ..AugMix::default() }),
            "erase" => self.random_erasing(chance(value)?, Erasing::default()),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_step_means_its_method() {
        let (new, nearest) = (Transform::new, Sampling::NEAREST);
        let meanings = [
            ("pad=2", new().pad([2; 4], Border::Constant([0; 3]))),
            ("rotate=15", new().random_rotation(Rotation::up_to(15.0))),
            ("affine=5:0.1", new().random_affine(Affine { translate: [0.1; 2], ..Affine::up_to(5.0) })),
            ("perspective=0.2:1", new().random_perspective(0.2, 1.0, Sampling::BILINEAR)),
            ("color-jitter=0.4", new().color_jitter(ColorJitter::up_to(0.4, 0.4, 0.4, 0.0))),
            ("color-jitter=2/0/0.2/0.1", new().color_jitter(ColorJitter::up_to(2.0, 0.0, 0.2, 0.1))),
            ("random-grayscale,blur=5", new().random_grayscale(0.1).gaussian_blur(5, 0.1..=2.0)),
            (
                "sharpness=2,solarize=128:0.2",
                new().random_adjust_sharpness(2.0, 0.5).random_solarize(128, 0.2),
            ),
            ("posterize=4,equalize=1", new().random_posterize(4, 0.5).random_equalize(1.0)),
            ("autocontrast,invert=0.1", new().random_autocontrast(0.5).random_invert(0.1)),
            ("auto-augment=CIFAR10", new().auto_augment(AutoAugmentPolicy::Cifar10, nearest)),
            (
                "rand-augment=3:7,trivial-augment",
                new().rand_augment(3, 7, nearest).trivial_augment_wide(nearest),
            ),
            ("augmix,erase=0.25", new().augmix(AugMix::default()).random_erasing(0.25, Erasing::default())),
        ];
        for (text, meaning) in meanings {
            assert_eq!(Transform::parse(text).as_ref(), Ok(&meaning), "{text}");
            let scoring = Transform::parse(&format!("resize=8x8,{text}")).unwrap();
            assert_eq!(scoring.without_chance().fixed_size(), scoring.fixed_size(), "{text}");
        }
    }

    #[test]
    fn a_step_that_cannot_work_says_why() {
        let problems = [
            ("rotate", "is not a step"),
            ("rotate=nan", "degrees"),
            ("blur=4", "odd"),
            ("color-jitter=-1", "brightness"),
            ("auto-augment=mnist", "is not a step"),
            ("rand-augment=2:31", "magnitude"),
            ("erase,flip", "erasing must come after"),
        ];
        for (text, problem) in problems {
            assert!(Transform::parse(text).unwrap_err().contains(problem), "{text}");
        }
    }
}
