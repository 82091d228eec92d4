//! The policies that choose among changes and their strengths: AutoAugment, RandAugment, TrivialAugment and AugMix.

use serde::{Deserialize, Serialize};

use self::Change::*;
use super::warp::Affine;
use super::{Drawing, Drawn};
use crate::transforms::Op;
use crate::transforms::arguments::require;
use crate::transforms::plan::{Holder, ImagePlan};
use crate::transforms::step::{Library, Sampling};

/// What a policy can do to an image, by torchvision's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Identity,
    ShearX,
    ShearY,
    TranslateX,
    TranslateY,
    Rotate,
    Brightness,
    Color,
    Contrast,
    Sharpness,
    Posterize,
    Solarize,
    AutoContrast,
    Equalize,
    Invert,
}

/// The changes of RandAugment and TrivialAugment, in the order in which they are drawn.
const USUAL: [Change; 14] = [
    Identity,
    ShearX,
    ShearY,
    TranslateX,
    TranslateY,
    Rotate,
    Brightness,
    Color,
    Contrast,
    Sharpness,
    Posterize,
    Solarize,
    AutoContrast,
    Equalize,
];

/// The changes of AugMix, in the order in which they are drawn. The last four can be left out.
const MIXED: [Change; 13] = [
    ShearX,
    ShearY,
    TranslateX,
    TranslateY,
    Rotate,
    Posterize,
    Solarize,
    AutoContrast,
    Equalize,
    Brightness,
    Color,
    Contrast,
    Sharpness,
];

/// The number of strengths in AutoAugment and AugMix.
const BINS: usize = 10;

/// The most changes in a row, and the most chains of them.
const MOST_CHANGES: usize = 1000;

/// A way to choose changes. A strength is one of a number of `bins`, counted from 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Augment {
    /// One of these pairs of changes, each of which has a probability and perhaps a strength.
    Auto { pairs: Vec<[(Change, f64, Option<usize>); 2]> },
    /// `count` random changes of one strength.
    Rand { count: usize, strength: usize, bins: usize },
    /// One random change of a random strength.
    TrivialWide { bins: usize },
    /// A blend of the image and of `width` chains of changes, whose strengths are below `severity`. Without a
    /// `depth`, a chain has one to three.
    Mix { severity: usize, width: usize, depth: Option<usize>, alpha: f64, has_all_changes: bool },
}

impl Augment {
    pub(in crate::transforms) fn check(&self) -> Result<(), &'static str> {
        let check_bins = |bins| require((2..=1 << 16).contains(&bins), "there must be 2 to 65536 magnitudes");
        match *self {
            Self::Auto { ref pairs } => {
                let is_sound = |&(change, _, strength): &(Change, f64, Option<usize>)| {
                    strength.map_or(!change.has_strength(), |strength| strength < BINS)
                };
                require(
                    !pairs.is_empty() && pairs.iter().flatten().all(is_sound),
                    "a policy's magnitudes must be 0 to 9",
                )
            }
            Self::Rand { count, strength, bins } => {
                require(count <= MOST_CHANGES, "num_ops must be 0 to 1000")?;
                check_bins(bins)
                    .and(require(strength < bins, "the magnitude must be below the number of bins"))
            }
            Self::TrivialWide { bins } => check_bins(bins),
            Self::Mix { severity, width, depth, alpha, .. } => {
                require((1..=BINS).contains(&severity), "severity must be 1 to 10")?;
                require((1..=MOST_CHANGES).contains(&width), "mixture_width must be 1 to 1000")?;
                require(depth.is_none_or(|depth| depth <= MOST_CHANGES), "chain_depth must be at most 1000")?;
                require((1e-9..=1e9).contains(&alpha), "alpha must be positive")
            }
        }
    }
}

impl Change {
    pub(in crate::transforms) fn has_strength(self) -> bool {
        !matches!(self, Identity | AutoContrast | Equalize | Invert)
    }

    fn has_sign(self) -> bool {
        self.has_strength() && !matches!(self, Posterize | Solarize)
    }
}

/// What a policy's changes do at their greatest strength.
struct Limits {
    bins: usize,
    shear: f64,
    /// Pixels across and down.
    shift: [f64; 2],
    degrees: f64,
    /// The distance from 1 of the factor for a colour or for sharpness.
    factor: f64,
    /// The bits that posterising keeps at the least strength and at the greatest.
    bits: [u8; 2],
}

impl Limits {
    /// The limits of AutoAugment and RandAugment, for an image of these sides.
    fn usual(bins: usize, sides: [f64; 2]) -> Self {
        let shift = sides.map(|side| 150.0 / 331.0 * side);
        Self { bins, shear: 0.3, shift, degrees: 30.0, factor: 0.9, bits: [8, 4] }
    }

    /// The value at `strength` of evenly spaced ones, rounded as by `torch.linspace`, which counts from the nearer end.
    fn spaced(&self, first: f64, last: f64, strength: usize) -> f64 {
        let (first, last) = (first as f32, last as f32);
        let step = f64::from((last - first) / (self.bins - 1) as f32);
        let value = if strength < self.bins / 2 {
            f64::from(first) + step * strength as f64
        } else {
            f64::from(last) - step * (self.bins - 1 - strength) as f64
        };
        f64::from(value as f32)
    }

    /// The amount of `change` at `strength`, without its sign.
    fn amount(&self, change: Change, strength: usize, library: Library) -> f64 {
        let is_first = library == Library::TorchvisionV1;
        match change {
            ShearX | ShearY => self.spaced(0.0, self.shear, strength),
            TranslateX => self.spaced(0.0, self.shift[0], strength).trunc(),
            TranslateY => self.spaced(0.0, self.shift[1], strength).trunc(),
            Rotate => self.spaced(0.0, self.degrees, strength),
            Brightness | Color | Contrast | Sharpness => self.spaced(0.0, self.factor, strength),
            Posterize => {
                let [most, least] = self.bits.map(f32::from);
                let lost = strength as f32 / ((self.bins - 1) as f64 / f64::from(most - least)) as f32;
                f64::from(if is_first {
                    most - lost.round_ties_even()
                } else {
                    (most - lost).round_ties_even()
                })
            }
            Solarize if is_first => self.spaced(255.0, 0.0, strength),
            Solarize => 255.0 * self.spaced(1.0, 0.0, strength),
            Identity | AutoContrast | Equalize | Invert => 0.0,
        }
    }
}

impl Drawing<'_> {
    pub(super) fn augment(&mut self, policy: &Augment, sampling: Sampling) -> Drawn {
        let sides = [self.plan.size.width as f64, self.plan.size.height as f64];
        match *policy {
            Augment::Auto { ref pairs } => {
                let pair = pairs[self.generator.below(pairs.len())];
                self.change_twice(pair, &Limits::usual(BINS, sides), sampling)
            }
            Augment::Rand { count, strength, bins } => {
                for _ in 0..count {
                    let change = USUAL[self.generator.below(USUAL.len())];
                    self.change_either_way(change, strength, &Limits::usual(bins, sides), sampling)?;
                }
                Ok(())
            }
            Augment::TrivialWide { bins } => {
                let limits = Limits {
                    bins,
                    shear: 0.99,
                    shift: [32.0; 2],
                    degrees: 135.0,
                    factor: 0.99,
                    bits: [8, 2],
                };
                self.random_change(&USUAL, bins, &limits, sampling)
            }
            Augment::Mix { severity, width, depth, alpha, has_all_changes } => {
                let limits = Limits {
                    shift: sides.map(|side| side / 3.0),
                    bits: [4, 0],
                    ..Limits::usual(BINS, sides)
                };
                let changes = &MIXED[..if has_all_changes { MIXED.len() } else { MIXED.len() - 4 }];
                let (halves, shares) = (self.generator.shares(2, alpha), self.generator.shares(width, alpha));
                let mut chains = vec![(halves[0], Vec::new())];
                for share in shares {
                    // Torchvision mixes tensors, whatever it is given.
                    let mut plan =
                        ImagePlan::unchanged(self.plan.size, self.plan.output.channels, Holder::Tensor);
                    let mut chain = Drawing { plan: &mut plan, generator: &mut *self.generator, ..*self };
                    for _ in 0..depth.unwrap_or_else(|| 1 + chain.generator.below(3)) {
                        chain.random_change(changes, severity, &limits, sampling)?;
                    }
                    chains.push((share * halves[1], plan.ops));
                }
                self.add(Op::Mix(chains))
            }
        }
    }

    fn change_twice(
        &mut self,
        pair: [(Change, f64, Option<usize>); 2],
        limits: &Limits,
        sampling: Sampling,
    ) -> Drawn {
        let happens = |drawing: &mut Self, probability| {
            drawing.generator.unit() <= drawing.generator.rounded(probability)
        };
        if self.library != Library::TorchvisionV1 {
            for (change, probability, strength) in pair {
                if happens(self, probability) {
                    self.change_either_way(change, strength.unwrap_or(0), limits, sampling)?;
                }
            }
            return Ok(());
        }
        let happen = pair.map(|(_, probability, _)| happens(self, probability));
        let are_negative = pair.map(|(change, ..)| self.generator.below(2) == 0 && change.has_sign());
        for (place, (change, _, strength)) in pair.into_iter().enumerate() {
            if happen[place] {
                let amount = limits.amount(change, strength.unwrap_or(0), self.library);
                self.change(change, if are_negative[place] { -amount } else { amount }, sampling)?;
            }
        }
        Ok(())
    }

    /// Makes one of `changes`, at one of the first `strengths`.
    fn random_change(
        &mut self,
        changes: &[Change],
        strengths: usize,
        limits: &Limits,
        sampling: Sampling,
    ) -> Drawn {
        let change = changes[self.generator.below(changes.len())];
        let strength = if change.has_strength() { self.generator.below(strengths) } else { 0 };
        self.change_either_way(change, strength, limits, sampling)
    }

    /// Makes `change` with a random sign, if it has one.
    fn change_either_way(
        &mut self,
        change: Change,
        strength: usize,
        limits: &Limits,
        sampling: Sampling,
    ) -> Drawn {
        let is_negative = change.has_sign()
            && match self.library {
                Library::TorchvisionV1 => self.generator.below(2) == 1,
                _ => self.generator.unit() <= 0.5,
            };
        let amount = limits.amount(change, strength, self.library);
        self.change(change, if is_negative { -amount } else { amount }, sampling)
    }

    fn change(&mut self, change: Change, amount: f64, sampling: Sampling) -> Drawn {
        let (backend, degrees) = (self.backend(), amount.atan().to_degrees());
        let sheared = |shear| Affine { shear, ..Affine::IDENTITY };
        let shifted = |shift| Affine { shift, ..Affine::IDENTITY };
        match change {
            Identity => Ok(()),
            ShearX => self.affine(&sheared([degrees, 0.0]), Some([0.0; 2]), sampling),
            ShearY => self.affine(&sheared([0.0, degrees]), Some([0.0; 2]), sampling),
            TranslateX => self.affine(&shifted([amount, 0.0]), None, sampling),
            TranslateY => self.affine(&shifted([0.0, amount]), None, sampling),
            Rotate => self.rotate(amount, false, None, sampling),
            Brightness => self.add(Op::Brightness(1.0 + amount, backend)),
            Color => self.add_for_colours(Op::Saturation(1.0 + amount, backend)),
            Contrast => self.add(Op::Contrast(1.0 + amount, backend)),
            Sharpness => self.add(Op::Sharpness(1.0 + amount, backend)),
            Posterize => self.add(Op::Posterize(amount as u8)),
            Solarize => self.add(Op::Solarize(amount)),
            AutoContrast => self.add(Op::Autocontrast(backend)),
            Equalize => self.add(Op::Equalize),
            Invert => self.add(Op::Invert),
        }
    }
}
