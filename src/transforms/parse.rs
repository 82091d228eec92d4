//! A transform as the command line, `config.toml` and a stored model spell it.

use super::Transform;

const STEPS: &str = "the steps are resize=SIDE, resize=HxW, center-crop=SIZE, random-resized-crop=SIZE, \
                     random-crop=SIZE:PADDING, flip, vertical-flip, grayscale and normalize=MEAN:STD";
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
        let chance = || if value.is_empty() { Some(0.5) } else { value.parse().ok() };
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
            ("flip" | "randomhorizontalflip", _) => self.random_horizontal_flip(chance()?),
            ("verticalflip" | "randomverticalflip", _) => self.random_vertical_flip(chance()?),
            ("grayscale" | "greyscale", _) if value.is_empty() => self.grayscale(),
            ("normalize" | "normalise", _) if value.is_empty() => self.normalize(IMAGENET[0], IMAGENET[1]),
            ("normalize" | "normalise", _) => self.normalize(channels(first)?, channels(second)?),
            _ => return None,
        })
    }
}
