//! What a model makes of single samples, which sampling by importance needs.

use super::{Model, Score};
use crate::error::BoxError;
use crate::tensor::Batch;

/// One sample's score, and the size of its own loss's gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Example {
    /// The sample's loss and, as an accuracy of 0 or 1, whether it was classified correctly.
    pub score: Score,
    /// The Euclidean norm over all parameters.
    pub norm: f64,
}

impl Example {
    /// A sample with this score and gradient norm.
    pub fn new(score: Score, norm: f64) -> Self {
        Self { score, norm }
    }
}

/// Takes the gradient of each sample alone, and shows it to `take` with its row.
pub(super) fn one_by_one(
    model: &mut (impl Model + ?Sized),
    parameters: &[f32],
    batch: &Batch,
    mut take: impl FnMut(usize, &[f32]),
) -> Result<Vec<Example>, BoxError> {
    let mut gradient = vec![0.0; parameters.len()];
    let example = |row| {
        let score = model.gradient(parameters, &batch.select(&[row]), &mut gradient)?;
        take(row, &gradient);
        Ok(Example::new(score, squares(&gradient).sqrt()))
    };
    (0..batch.len()).map(example).collect()
}

/// The sum of the squares, in a fixed number of strands, which the compiler can turn into vectors.
pub(crate) fn squares(values: &[f32]) -> f64 {
    struct Squares<'a>(&'a [f32]);

    impl pulp::WithSimd for Squares<'_> {
        type Output = f64;

        #[inline(always)]
        fn with_simd<S: pulp::Simd>(self, _: S) -> f64 {
            let mut strands = [0.0; 16];
            let (whole, rest) = self.0.as_chunks::<16>();
            for chunk in whole {
                strands.iter_mut().zip(chunk).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
            }
            rest.iter().map(|&value| f64::from(value).powi(2)).chain(strands).sum()
        }
    }
    pulp::Arch::new().dispatch(Squares(values))
}
