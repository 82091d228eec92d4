//! The steps that turn, shear and distort.

use super::{Drawing, Drawn};
use crate::transforms::step::{Bounds, Library, Sampling};
use crate::transforms::{Backend, Filter, Op, Size, Warp};

/// An affine map about a centre. Pairs are across and down, and angles are in degrees.
pub(super) struct Affine {
    /// A turn with the clock.
    pub angle: f64,
    pub shift: [f64; 2],
    pub scale: f64,
    pub shear: [f64; 2],
}

impl Affine {
    pub const IDENTITY: Self = Self { angle: 0.0, shift: [0.0; 2], scale: 1.0, shear: [0.0; 2] };

    /// The two rows of the matrix from the result to the input.
    fn inverse(&self, center: [f64; 2]) -> [[f64; 3]; 2] {
        let (turn, [across, down]) = (self.angle.to_radians(), self.shear.map(f64::to_radians));
        let (sine, cosine) = (turn - down).sin_cos();
        let rows = [
            [-sine * across.tan() / down.cos() + turn.cos(), cosine * across.tan() / down.cos() + turn.sin()],
            [-sine / down.cos(), cosine / down.cos()],
        ];
        let from = [0, 1].map(|axis| -center[axis] - self.shift[axis]);
        [0, 1].map(|axis| {
            let [x, y] = rows[axis].map(|factor| factor / self.scale);
            [x, y, x * from[0] + y * from[1] + center[axis]]
        })
    }
}

fn mapped(rows: [[f64; 3]; 2], [x, y]: [f64; 2]) -> [f64; 2] {
    rows.map(|row| row[0] * x + row[1] * y + row[2])
}

impl Drawing<'_> {
    fn sides(&self) -> [f64; 2] {
        [self.plan.size.width as f64, self.plan.size.height as f64]
    }

    fn warp(&mut self, size: Size, matrix: [f64; 8], Sampling { filter, fill }: Sampling) -> Drawn {
        if filter == Filter::Bicubic && self.backend() == Backend::Tensor {
            return Err("a tensor has no bicubic warp".into());
        }
        self.add(Op::Warp(Warp { size, matrix, filter, fill }, self.backend()))
    }

    fn warp_affinely(
        &mut self,
        size: Size,
        [[a, b, c], [d, e, f]]: [[f64; 3]; 2],
        sampling: Sampling,
    ) -> Drawn {
        self.warp(size, [a, b, c, d, e, f, 0.0, 0.0], sampling)
    }

    pub(super) fn affine(&mut self, affine: &Affine, center: Option<[f64; 2]>, sampling: Sampling) -> Drawn {
        let center = center.unwrap_or(self.sides().map(|side| side / 2.0));
        self.warp_affinely(self.plan.size, affine.inverse(center), sampling)
    }

    pub(super) fn random_affine(
        &mut self,
        degrees: Bounds,
        translate: Option<[f64; 2]>,
        scale: Option<Bounds>,
        shears: &[Bounds],
    ) -> Affine {
        let (mut affine, sides) =
            (Affine { angle: self.generator.between(degrees), ..Affine::IDENTITY }, self.sides());
        if let Some(shares) = translate {
            let limits = [0, 1].map(|axis| shares[axis] * sides[axis]);
            affine.shift = limits.map(|limit| self.generator.between([-limit, limit]).round_ties_even());
        }
        if let Some(scale) = scale {
            affine.scale = self.generator.between(scale);
        }
        for (shear, &bounds) in affine.shear.iter_mut().zip(shears) {
            *shear = self.generator.between(bounds);
        }
        affine
    }

    /// Turns the image against the clock by `angle` degrees.
    pub(super) fn rotate(
        &mut self,
        angle: f64,
        expands: bool,
        center: Option<[f64; 2]>,
        sampling: Sampling,
    ) -> Drawn {
        let (angle, [width, height]) = (angle.rem_euclid(360.0), self.sides());
        if center.is_none() {
            let may_transpose = expands || width == height;
            let quarter_turns: Option<&[Op]> = match angle {
                0.0 => Some(&[]),
                90.0 if may_transpose => Some(&[Op::Transpose, Op::FlipVertically]),
                180.0 => Some(&[Op::FlipHorizontally, Op::FlipVertically]),
                270.0 if may_transpose => Some(&[Op::Transpose, Op::FlipHorizontally]),
                _ => None,
            };
            if let Some(ops) = quarter_turns {
                self.plan.is_interleaved &= self.library == Library::TorchvisionV2;
                if ops.contains(&Op::Transpose)
                    && self.library == Library::TorchvisionV2
                    && self.backend() == Backend::Tensor
                {
                    return Err("torch turns a tensor by a right angle with no copy".into());
                }
                return ops.iter().try_for_each(|op| self.add(op.clone()));
            }
        }
        let center = center.unwrap_or([width / 2.0, height / 2.0]);
        // As in Pillow, rounding makes the sines of right angles whole.
        let [sine, cosine] =
            <[f64; 2]>::from((-angle.to_radians()).sin_cos()).map(|value| (value * 1e15).round() / 1e15);
        let mut rows = [[cosine, sine, 0.0], [-sine, cosine, 0.0]];
        let moved = mapped(rows, center.map(|at| -at));
        [rows[0][2], rows[1][2]] = [moved[0] + center[0], moved[1] + center[1]];
        if !expands {
            return self.warp_affinely(self.plan.size, rows, sampling);
        }
        let corners =
            [[0.0, 0.0], [width, 0.0], [width, height], [0.0, height]].map(|corner| mapped(rows, corner));
        let [across, down] = [0, 1].map(|axis| {
            let places = corners.map(|corner| corner[axis]).into_iter();
            places.clone().fold(f64::MIN, f64::max).ceil() - places.fold(f64::MAX, f64::min).floor()
        });
        [rows[0][2], rows[1][2]] = mapped(rows, [-(across - width) / 2.0, -(down - height) / 2.0]);
        self.warp_affinely(Size::new(down as usize, across as usize), rows, sampling)
    }

    pub(super) fn perspective(&mut self, distortion: f64, sampling: Sampling) -> Drawn {
        let sides = [self.plan.size.width, self.plan.size.height];
        let choices = sides.map(|side| (distortion * (side / 2) as f64) as usize + 1);
        // For each corner: where it is, and where it goes.
        let moves = [[false, false], [true, false], [true, true], [false, true]].map(|is_far| {
            let from = [0, 1].map(|axis| if is_far[axis] { sides[axis] - 1 } else { 0 });
            let to = [0, 1].map(|axis| {
                let first = if is_far[axis] { sides[axis] - choices[axis] } else { 0 };
                first + self.generator.below(choices[axis])
            });
            [from, to].map(|point| point.map(|at| at as f64))
        });
        match projection(moves) {
            Some(matrix) => {
                self.warp(self.plan.size, matrix.map(|factor| self.generator.rounded(factor)), sampling)
            }
            None if self.library == Library::Ringfeed => Ok(()),
            None => Err("the corners that it drew lie on one line".into()),
        }
    }
}

/// The matrix of a [`Warp`] that moves four points, if there is one. It is found by Gaussian elimination.
fn projection(moves: [[[f64; 2]; 2]; 4]) -> Option<[f64; 8]> {
    let mut equations = moves.map(|[[u, v], [x, y]]| {
        [[x, y, 1.0, 0.0, 0.0, 0.0, -u * x, -u * y, u], [0.0, 0.0, 0.0, x, y, 1.0, -v * x, -v * y, v]]
    });
    let rows = equations.as_flattened_mut();
    for column in 0..8 {
        let best = (column..8)
            .max_by(|&one, &other| rows[one][column].abs().total_cmp(&rows[other][column].abs()))?;
        let pivot = rows[best][column];
        if pivot.abs() < 1e-9 {
            return None;
        }
        rows.swap(column, best);
        let unit = rows[column].map(|factor| factor / pivot);
        for row in rows.iter_mut() {
            *row = std::array::from_fn(|place| row[place] - row[column] * unit[place]);
        }
        rows[column] = unit;
    }
    Some(std::array::from_fn(|place| rows[place][8]))
}
