//! The steps that scale, crop and pad.

use super::{Drawing, Drawn};
use crate::transforms::plan::Holder;
use crate::transforms::step::{Bounds, Library};
use crate::transforms::{Border, Filter, Op, Size};

const BLACK: Border = Border::Constant([0; 3]);

/// How often a random rectangle is drawn before the search for one that fits is given up.
pub(super) const TRIES: usize = 10;

/// How far a drawn length may be from torch's, as a share. Its logarithm and exponential can differ in the last bit.
const DOUBT: f64 = 2e-7;

impl Drawing<'_> {
    pub(super) fn resize(&mut self, size: Size, filter: Filter) -> Drawn {
        if size == self.plan.size && self.library != Library::Ringfeed {
            return Ok(());
        }
        self.add(Op::Resize { size, filter })
    }

    pub(super) fn scale(&mut self, side: usize, limit: Option<usize>, filter: Filter) -> Drawn {
        let Size { height, width } = self.plan.size;
        let long = side * height.max(width) / height.min(width);
        let (mut short, long) =
            limit.filter(|&limit| long > limit).map_or((side, long), |limit| (limit * side / long, limit));
        if self.library == Library::Ringfeed {
            short = short.max(1);
        }
        self.resize(if width <= height { Size::new(long, short) } else { Size::new(short, long) }, filter)
    }

    fn crop(&mut self, corner: (isize, isize), size: Size, border: Border) -> Drawn {
        self.add(Op::Crop { corner, size, border })
    }

    pub(super) fn center_crop(&mut self, size: Size) -> Drawn {
        let start = |whole: usize, part: usize| match whole.checked_sub(part) {
            Some(rest) => (rest as f64 / 2.0).round_ties_even() as isize,
            None => -((part - whole) as isize / 2),
        };
        self.crop(
            (start(self.plan.size.height, size.height), start(self.plan.size.width, size.width)),
            size,
            BLACK,
        )
    }

    pub(super) fn pad(&mut self, padding: [usize; 4], border: Border) -> Drawn {
        let [left, top, ..] = padding;
        let size = self.padded_size(padding, border)?;
        self.crop((-(top as isize), -(left as isize)), size, border)
    }

    /// The image's size with `padding`. Fails if its library would not pad so.
    fn padded_size(&self, [left, top, right, bottom]: [usize; 4], border: Border) -> Drawn<Size> {
        let Size { height, width } = self.plan.size;
        let is_wide = left.max(right) >= width || top.max(bottom) >= height;
        if is_wide
            && matches!(border, Border::Reflect | Border::Symmetric)
            && self.plan.holder != Holder::Pillow
        {
            return Err("it mirrors a tensor more than once".into());
        }
        Ok(Size::new(top + height + bottom, left + width + right))
    }

    pub(super) fn random_crop(
        &mut self,
        size: Size,
        mut padding: [usize; 4],
        pads_if_needed: bool,
        border: Border,
    ) -> Drawn {
        let (input, mut padded) = (self.plan.size, self.padded_size(padding, border)?);
        let (down, across) =
            (size.height.saturating_sub(padded.height), size.width.saturating_sub(padded.width));
        if down > 0 || across > 0 {
            if !pads_if_needed {
                return Err(format!("an image of {input} is too small for a random crop of {size}"));
            }
            // This library pads twice, so that the second padding mirrors the first.
            if self.library == Library::TorchvisionV1 {
                self.pad(std::mem::take(&mut padding), border)?;
            }
            padding = std::array::from_fn(|side| padding[side] + [across, down][side % 2]);
            padded = self.padded_size(padding, border)?;
        }
        // Padding makes a new tensor, even if the crop then misses it.
        self.plan.is_interleaved &= padding == [0; 4];
        let mut start = |room: usize, before: usize| {
            let draws = match self.library {
                Library::Ringfeed => true,
                Library::TorchvisionV1 => padded != size,
                Library::TorchvisionV2 => room > 0,
            };
            (if draws { self.generator.below(room + 1) } else { 0 }) as isize - before as isize
        };
        let corner =
            (start(padded.height - size.height, padding[1]), start(padded.width - size.width, padding[0]));
        self.crop(corner, size, border)
    }

    /// Draws the two sides of a rectangle, which has a share of the image's area within `scale`. The first side
    /// divided by the second is within `ratio`.
    pub(super) fn random_sides(&mut self, scale: Bounds, ratio: Bounds) -> Drawn<(usize, usize)> {
        let Size { height, width } = self.plan.size;
        let area = (height * width) as f64 * self.generator.between(scale);
        let exponent = self.generator.between(ratio.map(|bound| self.generator.rounded(bound).ln()));
        let ratio = self.generator.rounded(exponent.exp());
        let sides = [(area * ratio).sqrt(), (area / ratio).sqrt()];
        let doubt = DOUBT * exponent.abs().max(1.0);
        if self.library != Library::Ringfeed
            && sides.iter().any(|side| (side.fract() - 0.5).abs() < side * doubt)
        {
            return Err("a side that it drew is too near to a half to be sure of its rounding".into());
        }
        Ok(sides.map(|side| side.round_ties_even() as usize).into())
    }

    /// Draws the top and the left of a `part` that fits into the image.
    pub(super) fn random_corner(&mut self, part: Size) -> (usize, usize) {
        let Size { height, width } = self.plan.size;
        (self.generator.below(height - part.height + 1), self.generator.below(width - part.width + 1))
    }

    /// Crops at random. If no drawn part fits, it takes the largest central one whose ratio is allowed.
    pub(super) fn random_part(&mut self, scale: Bounds, ratio: Bounds) -> Drawn {
        let Size { height, width } = self.plan.size;
        for _ in 0..TRIES {
            let (across, down) = self.random_sides(scale, ratio)?;
            if (1..=height).contains(&down) && (1..=width).contains(&across) {
                let part = Size::new(down, across);
                let (top, left) = self.random_corner(part);
                return self.crop((top as isize, left as isize), part, BLACK);
            }
        }
        let whole = |length: f64| length.round_ties_even() as usize;
        let part = Size::new(
            whole(width as f64 / ratio[0]).clamp(1, height),
            whole(height as f64 * ratio[1]).clamp(1, width),
        );
        self.crop((((height - part.height) / 2) as isize, ((width - part.width) / 2) as isize), part, BLACK)
    }
}
