//! Changes each pixel by its own three values: grey, saturation and hue.

use super::lanes::{ONE_APART, truncate, vectorised};
use crate::transforms::raster::Pixel;
use crate::transforms::{Backend, Raster};

/// Replaces each pixel by the little-endian word that `change` makes of its red, green and blue.
#[inline(always)]
pub fn change_pixels(raster: &mut Raster, change: impl Fn([i32; 3]) -> u32) {
    for run in raster.runs_mut() {
        for pixel in run {
            *pixel = change(channels(*pixel)).to_le_bytes();
        }
    }
}

/// Red, green and blue. From one word, the compiler loads a vector of pixels at once.
#[inline(always)]
pub fn channels(pixel: Pixel) -> [i32; 3] {
    let word = i32::from_le_bytes(pixel);
    [word & 0xFF, word >> 8 & 0xFF, word >> 16 & 0xFF]
}

/// The luma of ITU-R 601. Pillow rounds it to the nearest, and torchvision's kernel for tensors rounds it down.
#[inline(always)]
pub fn luma([red, green, blue]: [i32; 3], backend: Backend) -> u32 {
    match backend {
        // Half of green's weight fits the quick multiplication of 16 bits.
        Backend::Pillow => (19595 * red + 19235 * (2 * green) + 7471 * blue + 0x8000) as u32 >> 16,
        Backend::Tensor => {
            truncate((blue as f32).mul_add(0.114, (green as f32).mul_add(0.587, red as f32 * 0.2989)))
        }
    }
}

/// Moves `value` away from `base` by `factor`, as Pillow's `Image.blend` or torchvision's kernels do.
#[inline(always)]
pub fn blend(base: f32, value: f32, factor: f64, backend: Backend) -> u32 {
    truncate(match backend {
        Backend::Pillow => base + factor as f32 * (value - base),
        Backend::Tensor => base.mul_add((1.0 - factor) as f32, value * factor as f32),
    })
}

/// Applies [`blend`] to red, green and blue, and gives them as a little-endian word.
#[inline(always)]
pub fn blend_pixel(base: f32, [red, green, blue]: [i32; 3], factor: f64, backend: Backend) -> u32 {
    blend(base, red as f32, factor, backend)
        | blend(base, green as f32, factor, backend) << 8
        | blend(base, blue as f32, factor, backend) << 16
}

pub fn make_grey(raster: &mut Raster, backend: Backend) {
    #[inline(always)]
    fn run(raster: &mut Raster, backend: Backend) {
        change_pixels(
            raster,
            #[inline(always)]
            |pixel| luma(pixel, backend) * 0x01_0101,
        );
    }
    match backend {
        Backend::Pillow => vectorised!(|_| run(raster, Backend::Pillow)),
        Backend::Tensor => vectorised!(|_| run(raster, Backend::Tensor)),
    }
}

pub fn saturate(raster: &mut Raster, factor: f64, backend: Backend) {
    #[inline(always)]
    fn run(raster: &mut Raster, factor: f64, backend: Backend) {
        change_pixels(
            raster,
            #[inline(always)]
            |pixel| blend_pixel(luma(pixel, backend) as i32 as f32, pixel, factor, backend),
        );
    }
    match backend {
        Backend::Pillow => vectorised!(|_| run(raster, factor, Backend::Pillow)),
        Backend::Tensor => vectorised!(|_| run(raster, factor, Backend::Tensor)),
    }
}

pub fn turn_hue(raster: &mut Raster, turn: f64, backend: Backend) {
    let (steps, turn) = ((turn * 255.0) as i32 & 0xFF, turn as f32);
    match backend {
        Backend::Pillow => vectorised!(|_| change_pixels(
            raster,
            #[inline(always)]
            move |pixel| turn_as_bytes(pixel, steps)
        )),
        Backend::Tensor => vectorised!(|_| change_pixels(
            raster,
            #[inline(always)]
            move |pixel| turn_as_floats(pixel, turn)
        )),
    }
}

/// Orders three values as a pixel for a hue in this sixth of the circle, where 6 is 0 again.
#[inline(always)]
fn arrange(sixth: i32, [high, middle, low]: [u32; 3]) -> u32 {
    // Each third of the circle repeats the one before, one channel further on.
    let first_third = low << 16 | if sixth & 1 == 0 { high | middle << 8 } else { middle | high << 8 };
    let bits = (sixth as u32 & 6) * 4;
    first_third << bits | first_third >> (24 - bits)
}

/// The middle of the third of the circle in which the hue lies, in sixths, and the channels that rise and fall there.
#[inline(always)]
fn third([red, green, blue]: [i32; 3], high: i32) -> (f32, i32, i32) {
    match (red == high, green == high) {
        (true, _) => (0.0, green, blue),
        (false, true) => (2.0, blue, red),
        (false, false) => (4.0, red, green),
    }
}

/// Adds `steps` to the hue in Pillow's HSV, which has a byte for each of the three.
#[inline(always)]
fn turn_as_bytes(pixel @ [red, green, blue]: [i32; 3], steps: i32) -> u32 {
    const SIXTH: f32 = 1.0 / 6.0;
    const SIXTH_ERROR: f32 = (1.0 / 6.0 - SIXTH as f64) as f32;
    let (high, low) = (red.max(green).max(blue), red.min(green).min(blue));
    let ((base, rising, falling), range) = (third(pixel, high), (high - low) as f32);
    // A hue that lies exactly on a step goes the way that Pillow's roundings send it, so these are the same.
    let gap = (high - rising.max(falling)) as f32 / if range > 1.0 { range } else { 1.0 };
    let sign = if rising < falling { -1.0 } else { 1.0 };
    let sixths = gap.mul_add(-sign, base + sign);
    let share = sixths.mul_add(SIXTH, if sixths < 0.0 { 1.0 } else { sixths * SIXTH_ERROR });
    let hue = share.mul_add(255.0, ONE_APART - 0.5).to_bits().max(ONE_APART.to_bits()) as i32;
    let saturation = (255.0 * range / high.max(1) as f32).floor();

    let position = 6 * ((hue + steps) & 0xFF);
    let sixth = (position * 257 + 257) >> 16;
    let past = position - 255 * sixth;
    let fade = if sixth & 1 == 0 { 255 - past } else { past };
    let depth = high as f32 * saturation;
    let (middle, low) =
        (high - rounded(depth * fade as f32, 1.0 / 65025.0), high - rounded(depth, 1.0 / 255.0));
    arrange(sixth, [high as u32, middle as u32, low as u32])
}

/// The product, which must lie from 0 to 255, rounded once to the nearest integer.
#[inline(always)]
fn rounded(value: f32, factor: f32) -> i32 {
    (value.mul_add(factor, ONE_APART).to_bits() & 0xFF) as i32
}

/// Adds `turn` to the hue in torchvision's HSV, which has floats from 0 to 1.
#[inline(always)]
fn turn_as_floats(pixel @ [red, green, blue]: [i32; 3], turn: f32) -> u32 {
    let (high, low) = (red.max(green).max(blue), red.min(green).min(blue));
    let unit = |value: i32| value as f32 * (1.0 / 255.0);
    let (value, range) = (unit(high), unit(high) - unit(low));
    let saturation = range / unit(high.max(1));
    let (base, rising, falling) = third(pixel, high);
    let gap = (value - unit(rising.max(falling))) / if high == low { 1.0 } else { range };
    let sixths = if rising >= falling { (base + 1.0) - gap } else { (base + gap) - 1.0 };
    let wrap = |share: f32| share - share.floor();
    let position = wrap(wrap(sixths * (1.0 / 6.0) + 1.0) + turn) * 6.0;

    let sixth = truncate(position) as i32;
    let faded = saturation * (position - position.floor());
    let middle = if sixth & 1 == 0 { faded + (1.0 - saturation) } else { 1.0 - faded };
    let byte = |share: f32| truncate(share * value * 255.999);
    arrange(sixth, [high as u32, byte(middle), byte(1.0 - saturation)])
}
