//! Changes each pixel by its own three values: grey, saturation and hue.

use super::lanes::{to_integer, truncate, vectorised};
use crate::transforms::raster::Pixel;
use crate::transforms::{Backend, Raster};

/// Replaces each pixel's red, green and blue.
#[inline(always)]
fn change_pixels(raster: &mut Raster, change: impl Fn([i32; 3]) -> [u32; 3]) {
    for run in raster.runs_mut() {
        for pixel in run {
            let [red, green, blue] = change(channels(*pixel));
            *pixel = (red | green << 8 | blue << 16).to_le_bytes();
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

pub fn make_grey(raster: &mut Raster, backend: Backend) {
    #[inline(always)]
    fn run(raster: &mut Raster, backend: Backend) {
        change_pixels(
            raster,
            #[inline(always)]
            |pixel| [luma(pixel, backend); 3],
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
            |pixel @ [red, green, blue]| {
                let grey = luma(pixel, backend) as i32 as f32;
                [
                    blend(grey, red as f32, factor, backend),
                    blend(grey, green as f32, factor, backend),
                    blend(grey, blue as f32, factor, backend),
                ]
            },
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

/// Orders three values as red, green and blue for a hue in this sixth of the circle, where 6 is 0 again.
#[inline(always)]
fn arrange(sixth: i32, [high, middle, low]: [u32; 3]) -> [u32; 3] {
    // Each mask has a bit for each sixth.
    let choose = |highs: i32, lows: i32| {
        let other = if lows >> sixth & 1 != 0 { low } else { middle };
        if highs >> sixth & 1 != 0 { high } else { other }
    };
    [choose(0b110_0001, 0b000_1100), choose(0b000_0110, 0b011_0000), choose(0b001_1000, 0b100_0011)]
}

/// Adds `steps` to the hue in Pillow's HSV, which has a byte for each of the three.
#[inline(always)]
fn turn_as_bytes([red, green, blue]: [i32; 3], steps: i32) -> [u32; 3] {
    let (high, low) = (red.max(green).max(blue), red.min(green).min(blue));
    let (range, middle) = (high - low, red + green + blue - high - low);
    let (base, rising, falling) = match (red == high, green == high) {
        (true, _) => (0.0, green, blue),
        (false, true) => (2.0, blue, red),
        (false, false) => (4.0, red, green),
    };
    // A hue that lies exactly on a step goes the way that Pillow's roundings send it, so these are the same.
    let gap = (high - middle) as f32 / range.max(1) as f32;
    let sixths = if rising >= falling { (base + 1.0) - gap } else { (base - 1.0) + gap };
    let share = f64::from(sixths) * (1.0 / 6.0);
    let share = (if share < 0.0 { share + 1.0 } else { share }) as f32;
    let hue = to_integer((f64::from(share) * 255.0).floor());
    let saturation = ((255 * range) as f32 / high.max(1) as f32).floor();

    let position = 6 * ((hue + steps) & 0xFF);
    let sixth = (position * 257 + 257) >> 16;
    let past = position - 255 * sixth;
    let fade = if sixth & 1 == 0 { 255 - past } else { past };
    let depth = high as f32 * saturation;
    let (middle, low) =
        (high - rounded(depth * fade as f32, 1.0 / 65025.0), high - rounded(depth, 1.0 / 255.0));
    arrange(sixth & 7, [high as u32, middle as u32, low as u32])
}

/// The product, which must lie from 0 to 255, rounded once to the nearest integer.
#[inline(always)]
fn rounded(value: f32, factor: f32) -> i32 {
    // Floats of this size are one apart, so the sum's low bits are the integer.
    (value.mul_add(factor, (1 << 23) as f32).to_bits() & 0xFF) as i32
}

/// Adds `turn` to the hue in torchvision's HSV, which has floats from 0 to 1.
#[inline(always)]
fn turn_as_floats([red, green, blue]: [i32; 3], turn: f32) -> [u32; 3] {
    let (high, low) = (red.max(green).max(blue), red.min(green).min(blue));
    let unit = |value: i32| value as f32 * (1.0 / 255.0);
    let (value, range) = (unit(high), unit(high) - unit(low));
    let saturation = range / unit(high.max(1));
    let (base, rising, falling) = match (red == high, green == high) {
        (true, _) => (0.0, green, blue),
        (false, true) => (2.0, blue, red),
        (false, false) => (4.0, red, green),
    };
    let gap = (value - unit(rising.max(falling))) / if high == low { 1.0 } else { range };
    let sixths = if rising >= falling { (base + 1.0) - gap } else { (base + gap) - 1.0 };
    let wrap = |share: f32| share - share.floor();
    let position = wrap(wrap(sixths * (1.0 / 6.0) + 1.0) + turn) * 6.0;

    let sixth = truncate(position) as i32 & 7;
    let faded = saturation * (position - position.floor());
    let middle = if sixth & 1 == 0 { faded + (1.0 - saturation) } else { 1.0 - faded };
    let byte = |share: f32| truncate(share * value * 255.999);
    arrange(sixth, [high as u32, byte(middle), byte(1.0 - saturation)])
}
