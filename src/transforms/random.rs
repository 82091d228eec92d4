//! Settles a transform's random choices for one image, before any pixel is decoded.
//!
//! A resumed run must draw what it would have drawn, so the use of random numbers must never change.

use std::ops::Range;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::{Backend, Border, Filter, Op, Raster, Size, Step, Transform, render};

const BLACK: Border = Border::Constant([0; 3]);

pub(super) enum Action {
    Crop((isize, isize), Size, Border),
    Resize(Size, Filter),
    FlipHorizontally,
    FlipVertically,
    Grey,
}

/// What is done to one image: a transform with its random choices settled.
pub struct ImagePlan {
    pub(super) actions: Vec<Action>,
    /// The size of the image.
    pub input: Size,
    /// The size of the result.
    pub size: Size,
}

struct StepRng(Pcg64Mcg);

impl StepRng {
    fn between(&mut self, [low, high]: [f64; 2]) -> f64 {
        low + (high - low) * (self.0.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Draws a number from 0 to `last`, both included.
    fn up_to(&mut self, last: usize) -> isize {
        ((u128::from(self.0.next_u64()) * (last as u128 + 1)) >> 64) as isize
    }
}

impl ImagePlan {
    /// What `transform` does to an image of this size under `seed`. Fails if the transform or the size is invalid.
    pub fn new(transform: &Transform, height: usize, width: usize, seed: u64) -> Result<Self, String> {
        transform.check()?;
        Self::of_steps(&transform.steps, Size::new(height, width).checked()?, seed)
    }

    /// What `steps`, which have been checked, do to an image of `input` pixels under `seed`.
    pub(crate) fn of_steps(steps: &[Step], input: Size, seed: u64) -> Result<Self, String> {
        let mut plan = Self { actions: Vec::new(), input, size: input };
        let mut rng = StepRng(Pcg64Mcg::seed_from_u64(seed));
        for step in steps {
            plan.add_step(step, &mut rng)?;
            plan.size.checked()?;
        }
        Ok(plan)
    }

    fn add(&mut self, action: Action) {
        if let Action::Crop(_, size, _) | Action::Resize(size, _) = action {
            self.size = size;
        }
        self.actions.push(action);
    }

    fn add_step(&mut self, step: &Step, rng: &mut StepRng) -> Result<(), String> {
        let Size { height, width } = self.size;
        match *step {
            Step::Scale { side, limit, filter } => {
                self.add(Action::Resize(scaled(self.size, side, limit), filter))
            }
            Step::Resize { size, filter } => self.add(Action::Resize(size, filter)),
            Step::CenterCrop { size } => {
                let start = |whole: usize, part: usize| match whole.checked_sub(part) {
                    Some(rest) => (rest as f64 / 2.0).round_ties_even() as isize,
                    None => -((part - whole) as isize / 2),
                };
                self.add(Action::Crop((start(height, size.height), start(width, size.width)), size, BLACK));
            }
            Step::RandomResizedCrop { size, scale, ratio, filter } => {
                self.add(random_part(self.size, scale, ratio, rng));
                self.add(Action::Resize(size, filter));
            }
            Step::RandomCrop { size, padding: [left, top, right, bottom], pads_if_needed, border } => {
                let mut start = |before: usize, padded: usize, part: usize| {
                    let lack = if pads_if_needed { part.saturating_sub(padded) } else { 0 };
                    Some(rng.up_to((padded + 2 * lack).checked_sub(part)?) - (before + lack) as isize)
                };
                let down = start(top, top + height + bottom, size.height);
                let corner = down.zip(start(left, left + width + right, size.width));
                let too_small =
                    || format!("an image of {} is too small for a random crop of {size}", self.size);
                self.add(Action::Crop(corner.ok_or_else(too_small)?, size, border));
            }
            Step::HorizontalFlip { probability } => {
                if rng.between([0.0, 1.0]) < probability {
                    self.add(Action::FlipHorizontally);
                }
            }
            Step::VerticalFlip { probability } => {
                if rng.between([0.0, 1.0]) < probability {
                    self.add(Action::FlipVertically);
                }
            }
            Step::Grayscale { .. } => self.add(Action::Grey),
        }
        Ok(())
    }

    /// The input's rows that the result depends on.
    pub fn rows(&self) -> Range<usize> {
        match self.actions.first() {
            Some(&Action::Crop((top @ 0.., _), size, _))
                if top as usize + size.height <= self.input.height =>
            {
                top as usize..top as usize + size.height
            }
            _ => 0..self.input.height,
        }
    }

    /// The result for an RGB image.
    pub fn apply(&self, raster: Raster) -> Raster {
        let ops = self.actions.iter().map(|action| match *action {
            Action::Crop(corner, size, border) => Op::Crop { corner, size, border },
            Action::Resize(size, filter) => Op::Resize { size, filter },
            Action::FlipHorizontally => Op::FlipHorizontally,
            Action::FlipVertically => Op::FlipVertically,
            Action::Grey => Op::Grey(Backend::Pillow),
        });
        render(raster, &ops.collect::<Vec<_>>())
    }
}

fn scaled(Size { height, width }: Size, side: usize, limit: Option<usize>) -> Size {
    let long = side * height.max(width) / height.min(width);
    let (short, long) =
        limit.filter(|&limit| long > limit).map_or((side, long), |limit| (limit * side / long, limit));
    if width <= height { Size::new(long, short.max(1)) } else { Size::new(short.max(1), long) }
}

/// Chooses a random crop. After ten tries at a part that fits, it takes the largest central one whose ratio is
/// allowed.
fn random_part(Size { height, width }: Size, scale: [f64; 2], ratio: [f64; 2], rng: &mut StepRng) -> Action {
    let whole = |length: f64| length.round_ties_even() as usize;
    for _ in 0..10 {
        let area = (height * width) as f64 * rng.between(scale);
        let ratio = rng.between(ratio.map(f64::ln)).exp();
        let part = Size::new(whole((area / ratio).sqrt()), whole((area * ratio).sqrt()));
        if (1..=height).contains(&part.height) && (1..=width).contains(&part.width) {
            return Action::Crop(
                (rng.up_to(height - part.height), rng.up_to(width - part.width)),
                part,
                BLACK,
            );
        }
    }
    let part = Size::new(
        whole(width as f64 / ratio[0]).clamp(1, height),
        whole(height as f64 * ratio[1]).clamp(1, width),
    );
    Action::Crop((((height - part.height) / 2) as isize, ((width - part.width) / 2) as isize), part, BLACK)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_draws_what_stored_runs_drew() {
        let steps = Transform::new().random_resized_crop(8, 8).random_horizontal_flip(0.5).steps;
        let drawn = [0, 1, 2].map(|seed| ImagePlan::of_steps(&steps, Size::new(375, 500), seed).unwrap());
        assert_eq!(
            drawn.map(|plan| (plan.rows(), plan.actions.len())),
            [(46..291, 3), (31..322, 3), (107..364, 2)]
        );
    }
}
