//! Changes each value by a curve that is the same for the whole image: brightness, contrast, tables and the like.

use super::colour::{blend_pixel, change_pixels, channels, luma};
use super::lanes::{Lanes, Tables, vectorised};
use crate::transforms::raster::{PIXEL, Pixel, View};
use crate::transforms::{Backend, Op, Raster, Size};

/// The most formulas in a row that are quicker to evaluate for each value than to look up.
const MAX_FORMULAS: usize = 3;

/// A function from a value to a value.
#[allow(clippy::large_enum_variant, reason = "a box would cost an allocation for each image")]
pub enum Curve {
    /// Moves each value away from `base` by `factor`.
    Blend {
        base: f32,
        factor: f64,
        backend: Backend,
    },
    /// Keeps the bits of this mask.
    Mask(u8),
    /// Inverts the values from this one up, which lies from 0 to 256.
    InvertFrom(u16),
    Tables(Tables),
}

impl Curve {
    /// The curve of an op that needs no look at the image.
    pub fn of(op: &Op) -> Option<Self> {
        match *op {
            Op::Brightness(factor, backend) => Some(Self::Blend { base: 0.0, factor, backend }),
            Op::Posterize(bits) => Some(Self::Mask((0xFF00u16 >> bits.min(8)) as u8)),
            Op::Solarize(threshold) => Some(Self::InvertFrom(threshold.ceil().clamp(0.0, 256.0) as u16)),
            Op::Invert => Some(Self::InvertFrom(0)),
            Op::Lookup(ref tables) => Some(Self::Tables(**tables)),
            _ => None,
        }
    }

    pub fn contrast(image: View, factor: f64, backend: Backend) -> Self {
        let count = (image.size.height * image.size.width) as f64;
        let base = match backend {
            Backend::Pillow => {
                let total = vectorised!(|_| sum(
                    image,
                    #[inline(always)]
                    |pixel| luma(pixel, Backend::Pillow)
                ));
                (total as f64 / count + 0.5).floor()
            }
            // The weights add up to less than one, and torchvision does not apply them to a single channel.
            Backend::Tensor if is_grey(image) => {
                vectorised!(|_| sum(image, |[red, ..]| red as u32)) as f64 / count
            }
            Backend::Tensor => {
                vectorised!(|_| sum(
                    image,
                    #[inline(always)]
                    |pixel| luma(pixel, Backend::Tensor)
                )) as f64
                    / count
            }
        };
        Self::Blend { base: base as f32, factor, backend }
    }

    pub fn autocontrast(image: View, backend: Backend) -> Self {
        let (lows, highs) = vectorised!(|_| extremes(image));
        Self::Tables(std::array::from_fn(|channel| {
            let (low, range) = (lows[channel], highs[channel] - lows[channel]);
            let gain = 255.0 / f64::from(range);
            std::array::from_fn(|value| match backend {
                _ if range == 0 => value as u8,
                Backend::Pillow => (value as f64 * gain - f64::from(low) * gain) as u8,
                Backend::Tensor => {
                    ((value as f32 - f32::from(low)) / (f32::from(range) * (1.0 / 255.0))) as u8
                }
            })
        }))
    }

    pub fn equalize(image: View) -> Self {
        Self::Tables(histograms(image).map(|counts| {
            let highest = counts.iter().rfind(|&&count| count > 0).unwrap_or(&0);
            let step = (counts.iter().sum::<u32>() - highest) / 255;
            let mut below = step / 2;
            std::array::from_fn(|value| {
                let level = below.checked_div(step).map_or(value as u8, |level| level.min(255) as u8);
                below += counts[value];
                level
            })
        }))
    }

    /// Applies this curve, and takes the curves that follow it from the front of `ops` if one table is quicker.
    pub fn apply(&self, raster: &mut Raster, ops: &mut &[Op]) {
        let rest = ops.iter().map_while(Self::of);
        let count = rest.clone().count();
        let is_table = |curve: &Self| matches!(curve, Self::Tables(_));
        if count == 0
            || (count < MAX_FORMULAS && !is_table(self) && !rest.clone().any(|curve| is_table(&curve)))
        {
            return self.apply_alone(raster);
        }
        let mut ramp = Raster::new(Size::new(1, 256));
        ramp.pixels_mut().iter_mut().zip(0..=255).for_each(|(pixel, value)| *pixel = [value; PIXEL]);
        self.apply_alone(&mut ramp);
        rest.for_each(|curve| curve.apply_alone(&mut ramp));
        let ramp = ramp.view().row(0);
        look_up(raster, &std::array::from_fn(|channel| std::array::from_fn(|value| ramp[value][channel])));
        *ops = &ops[count..];
    }

    fn apply_alone(&self, raster: &mut Raster) {
        match *self {
            Self::Blend { base, factor, backend: Backend::Pillow } => {
                vectorised!(|_| blend_values(raster, base, factor, Backend::Pillow))
            }
            Self::Blend { base, factor, backend: Backend::Tensor } => {
                vectorised!(|_| blend_values(raster, base, factor, Backend::Tensor))
            }
            Self::Mask(mask) => vectorised!(|_| change_values(raster, move |value| value & mask)),
            Self::InvertFrom(first) => {
                let Ok(first) = u8::try_from(first) else { return };
                vectorised!(|_| change_values(raster, move |value| if value < first {
                    value
                } else {
                    !value
                }))
            }
            Self::Tables(ref tables) => look_up(raster, tables),
        }
    }
}

#[inline(always)]
fn change_values(raster: &mut Raster, change: impl Fn(u8) -> u8) {
    for run in raster.runs_mut() {
        for value in run.as_flattened_mut() {
            *value = change(*value);
        }
    }
}

#[inline(always)]
fn blend_values(raster: &mut Raster, base: f32, factor: f64, backend: Backend) {
    change_pixels(
        raster,
        #[inline(always)]
        |pixel| blend_pixel(base, pixel, factor, backend),
    );
}

fn look_up(raster: &mut Raster, tables: &Tables) {
    for run in raster.runs_mut() {
        vectorised!(|lanes| lanes.look_up(run, tables));
    }
}

fn is_grey(image: View) -> bool {
    image.rows().all(|row| row.iter().all(|&[red, green, blue, _]| red == green && green == blue))
}

/// Adds up `term`, which must be a byte, over all pixels.
#[inline(always)]
fn sum(image: View, term: impl Fn([i32; 3]) -> u32) -> u64 {
    let mut total = 0;
    for row in image.rows() {
        for part in row.chunks(1 << 24) {
            let mut subtotal = 0u32;
            for &pixel in part {
                subtotal = subtotal.wrapping_add(term(channels(pixel)));
            }
            total += u64::from(subtotal);
        }
    }
    total
}

/// The lowest and the highest value of each channel.
#[inline(always)]
fn extremes(image: View) -> (Pixel, Pixel) {
    // A block holds a whole number of pixels, so each of its bytes only ever meets one channel.
    const BLOCK: usize = 64;
    let (mut lows, mut highs) = ([u8::MAX; BLOCK], [0; BLOCK]);
    for row in image.rows() {
        let (blocks, rest) = row.as_flattened().as_chunks::<BLOCK>();
        for block in blocks {
            for at in 0..BLOCK {
                (lows[at], highs[at]) = (lows[at].min(block[at]), highs[at].max(block[at]));
            }
        }
        for (at, &value) in rest.iter().enumerate() {
            (lows[at], highs[at]) = (lows[at].min(value), highs[at].max(value));
        }
    }
    let fold = |block: [u8; BLOCK], pick: fn(u8, u8) -> u8| {
        std::array::from_fn(|channel| {
            block[channel..].iter().step_by(PIXEL).copied().fold(block[channel], pick)
        })
    };
    (fold(lows, u8::min), fold(highs, u8::max))
}

fn histograms(image: View) -> [[u32; 256]; 3] {
    // Neighbours are often equal, and would wait for each other's increments if they shared a histogram.
    let mut parts = [[[0u32; 256]; 3]; 4];
    let mut count = |part: usize, pixel: Pixel| {
        for (counts, value) in parts[part].iter_mut().zip(channels(pixel)) {
            counts[value as usize] += 1;
        }
    };
    for row in image.rows() {
        let (fours, rest) = row.as_chunks::<4>();
        for four in fours {
            (0..4).for_each(|part| count(part, four[part]));
        }
        rest.iter().for_each(|&pixel| count(0, pixel));
    }
    std::array::from_fn(|channel| {
        std::array::from_fn(|value| parts.iter().map(|part| part[channel][value]).sum())
    })
}
