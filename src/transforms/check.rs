//! Refuses a [`Transform`] whose steps cannot work together, before it meets an image.

use super::arguments::{check_normal, require};
use super::draw::Augment;
use super::follow::BLENDED;
use super::step::Conversion;
use super::{Border, Filter, Sampling, Step, Transform};

/// Success, or the reason for a refusal.
type Checked<T = ()> = Result<T, &'static str>;

impl Transform {
    /// Fails with the reason if an argument makes no sense, or if the steps cannot work in their order. Opening a
    /// [`Source`](crate::Source) checks this too.
    pub fn check(&self) -> Result<(), String> {
        self.steps.iter().try_for_each(Step::check)?;
        let start = Image { channels: 3, may_be_erased: false, ends_as_floats: self.normal.is_some() };
        let image = start.after_all(&self.steps)?;
        let Some([mean, std]) = self.normal else { return Ok(()) };
        check_normal([mean, std])?;
        if image.channels == 1 && (mean != [mean[0]; 3] || std != [std[0]; 3]) {
            return Err("a grey image takes one mean and one standard deviation".into());
        }
        Ok(())
    }

    /// Fails if masks and boxes cannot follow a step.
    pub(crate) fn check_following(&self) -> Checked {
        let blends = |step: &Step| matches!(step, Step::Augment { policy: Augment::Mix { .. }, .. });
        require(!self.steps.iter().any(|step| step.any(&blends)), BLENDED)
    }
}

fn erases(step: &Step) -> bool {
    step.any(&|step| matches!(step, Step::Erase { .. }))
}

/// What is known about every image between two steps.
#[derive(Clone, Copy)]
struct Image {
    channels: usize,
    may_be_erased: bool,
    ends_as_floats: bool,
}

impl Image {
    fn after_all(self, steps: &[Step]) -> Checked<Self> {
        steps.iter().try_fold(self, Self::after)
    }

    fn after(mut self, step: &Step) -> Checked<Self> {
        match *step {
            Step::Compose { ref steps } => return self.after_all(steps),
            Step::Apply { ref steps, .. } => self.check_branch(steps)?,
            Step::Choice { ref steps, .. } => steps.chunks(1).try_for_each(|one| self.check_branch(one))?,
            Step::Order { ref steps } => {
                let erasers = steps.iter().filter(|step| erases(step)).count();
                for one in steps.chunks(1) {
                    let may_be_erased = self.may_be_erased || erasers > usize::from(erases(&one[0]));
                    Self { may_be_erased, ..self }.check_branch(one)?;
                }
            }
            Step::Convert(Conversion::Normalize { .. }) => {
                return Err("normalizing cannot be left to chance; put it after the step that holds it");
            }
            Step::Foreign { .. } | Step::OnPillow { .. } | Step::Convert(_) => {
                return Err("a transform cannot hold the steps of another library");
            }
            Step::Erase { values, .. } => self.check_erasing(values)?,
            _ if self.may_be_erased => return Err("erasing must come after every step that changes pixels"),
            Step::Grayscale { channels } => self.channels = channels,
            Step::Augment {
                policy: Augment::Mix { .. },
                sampling: Sampling { filter: Filter::Bicubic, .. },
            } => {
                return Err("AugMix's interpolation must be nearest or bilinear");
            }
            Step::Pad { border: Border::Constant(fill), .. } => self.check_colour(fill)?,
            Step::Rotation { sampling, .. }
            | Step::Affine { sampling, .. }
            | Step::Perspective { sampling, .. }
            | Step::Augment { sampling, .. } => self.check_colour(sampling.fill.unwrap_or_default())?,
            _ => {}
        }
        self.may_be_erased |= erases(step);
        Ok(self)
    }

    /// Checks steps that chance may leave out or move.
    fn check_branch(self, steps: &[Step]) -> Checked {
        require(
            self.after_all(steps)?.channels == self.channels,
            "the number of channels cannot be left to chance; use random_grayscale, which keeps it",
        )
    }

    fn check_colour<T: Copy + PartialEq>(self, colour: [T; 3]) -> Checked {
        require(
            self.channels == 3 || colour == [colour[0]; 3],
            "a grey image takes one number to fill it with",
        )
    }

    fn check_erasing(self, values: Option<[f32; 3]>) -> Checked {
        let holds = |test: fn(f32) -> bool| values.is_some_and(|values| values.into_iter().all(test));
        require(values.is_none() || holds(f32::is_finite), "erasing takes finite values")?;
        require(
            self.ends_as_floats || holds(|value| f32::from(value as u8) == value),
            "erasing can write only whole numbers from 0 to 255 into bytes; normalize the image before it",
        )?;
        self.check_colour(values.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transforms::{AugMix, Erasing, ImagePlan};

    fn erasing() -> Transform {
        Transform::new().random_erasing(0.5, Erasing::default())
    }

    fn inverting() -> Transform {
        Transform::new().random_invert(0.5)
    }

    #[test]
    fn steps_that_some_draw_would_break_are_refused() {
        let new = Transform::new;
        let bicubic = Sampling { filter: Filter::Bicubic, fill: None };
        let problems = [
            (erasing().random_invert(0.5), "erasing must come after"),
            (new().random_apply(0.5, erasing()).grayscale(), "erasing must come after"),
            (new().random_order([inverting(), erasing()]), "erasing must come after"),
            (
                new().random_erasing(0.5, Erasing { values: None, ..Erasing::default() }),
                "normalize the image",
            ),
            (new().random_apply(0.5, new().grayscale()), "number of channels"),
            (new().random_choice([(1.0, new().normalize([0.0; 3], [1.0; 3]))]), "normalizing"),
            (new().random_choice([]), "a weight"),
            (new().grayscale().pad([1; 4], Border::Constant([1, 2, 3])), "a grey image"),
            (new().augmix(AugMix { sampling: bicubic, ..AugMix::default() }), "nearest or bilinear"),
            (new().then(Step::OnPillow { step: Box::new(Step::Invert {}) }), "another library"),
        ];
        for (transform, problem) in problems {
            assert!(transform.check().unwrap_err().contains(problem), "{transform:?}");
        }
    }

    #[test]
    fn steps_that_are_accepted_work_under_every_seed() {
        let new = Transform::new;
        let transforms = [
            new().random_choice([(1.0, erasing()), (2.0, inverting())]).random_apply(0.5, erasing()),
            inverting().random_order([erasing(), erasing()]),
            new().random_order([inverting().random_erasing(0.5, Erasing::default())]),
            new().grayscale().random_apply(0.5, new().grayscale()).augmix(AugMix::default()),
        ];
        for transform in transforms {
            for seed in 0..50 {
                let plan = ImagePlan::new(&transform, 9, 7, seed).unwrap();
                assert_eq!(plan.output.channels, transform.output().channels);
            }
        }
    }
}
