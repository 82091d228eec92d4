//! The distribution that the learner draws from.

use rand::{Rng, RngExt};

use super::Importance;
use super::table::{ScoreTable, Stamp};
use crate::log::now;

/// Whether a block's norms are used at `step`. Those of the present parameters always are, so a
/// learner that waits for them does not wait for ever.
fn is_usable(stamp: Stamp, options: &Importance, step: u64, time: f64) -> bool {
    let steps = step.saturating_sub(stamp.step);
    steps == 0 || steps <= options.stale_steps && time - stamp.time <= options.stale_time.as_secs_f64()
}

/// The share of the examples whose norms are usable.
pub(super) fn usable_share(table: &ScoreTable, options: &Importance, step: u64) -> f64 {
    let time = now();
    let usable = (0..table.blocks())
        .filter(|&block| table.stamp(block).is_some_and(|stamp| is_usable(stamp, options, step, time)));
    usable.map(|block| table.rows(block).len()).sum::<usize>() as f64 / table.len as f64
}

#[derive(Default)]
pub(super) struct Weights {
    /// Each example's ω.
    own: Vec<f32>,
    /// The sums of ω up to each example, itself included.
    sums: Vec<f64>,
    pub usable_share: f64,
    /// The mean stamp of the usable norms, as a step and a time.
    pub mean_stamp: Option<(f64, f64)>,
}

impl Weights {
    /// An example with no usable norm gets the mean ω, which is its uniform chance. So all are equal
    /// if too few are usable.
    pub fn refresh(&mut self, table: &ScoreTable, options: &Importance, step: u64) {
        let time = now();
        let (mut usable, mut total, mut step_sum, mut time_sum) = (0.0, 0.0, 0.0, 0.0);
        self.own.clear();
        for block in 0..table.blocks() {
            let rows = table.rows(block);
            let Some(stamp) = table.stamp(block).filter(|&stamp| is_usable(stamp, options, step, time))
            else {
                self.own.resize(rows.end, f32::NAN);
                continue;
            };
            self.own.extend(table.entries(block).map(|entry| entry.norm.abs()));
            let count = rows.len() as f64;
            total += self.own[rows].iter().map(|&weight| f64::from(weight)).sum::<f64>();
            usable += count;
            step_sum += count * stamp.step as f64;
            time_sum += count * stamp.time;
        }
        self.usable_share = usable / table.len as f64;
        self.mean_stamp = (usable > 0.0).then(|| (step_sum / usable, time_sum / usable));
        let mut mean = (total / usable) as f32;
        if usable == 0.0 || self.usable_share < options.min_usable {
            self.own.fill(1.0);
            mean = 1.0;
        }
        let smoothing = options.smoothing.map_or(mean / 2.0, |smoothing| smoothing as f32).max(1e-30);
        let mut sum = 0.0;
        self.sums.clear();
        self.sums.extend(self.own.iter_mut().map(|weight| {
            *weight = smoothing + if weight.is_nan() { mean } else { *weight };
            sum += f64::from(*weight);
            sum
        }));
    }

    fn total(&self) -> f64 {
        self.sums[self.sums.len() - 1]
    }

    /// An example, and what its loss is scaled by.
    pub fn draw(&self, random: &mut impl Rng) -> (u64, f32) {
        let point = random.random::<f64>() * self.total();
        let index = self.sums.partition_point(|&sum| sum <= point).min(self.own.len() - 1);
        (index as u64, (self.total() / self.own.len() as f64) as f32 / self.own[index])
    }

    /// The entropy, as a share of the uniform distribution's.
    pub fn entropy(&self) -> f64 {
        let weighted: f64 = self.own.iter().map(|&weight| f64::from(weight) * f64::from(weight.ln())).sum();
        if self.own.len() == 1 {
            1.0
        } else {
            (self.total().ln() - weighted / self.total()) / (self.own.len() as f64).ln()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::{Example, Score};
    use crate::random::{Purpose, random_stream};

    /// Blocks of two: scored at step 100, at step 50, and never.
    fn table() -> ScoreTable {
        let table = ScoreTable::create(6, 2).unwrap();
        let examples = |norms: [f64; 2]| norms.map(|norm| Example::new(Score::new(0.0), norm));
        table.write(0, &examples([0.0, 8.0]), 100);
        table.write(1, &examples([90.0, 0.0]), 50);
        // The stamps count milliseconds.
        std::thread::sleep(Duration::from_millis(2));
        table
    }

    fn weights(options: &Importance, step: u64) -> Weights {
        let mut weights = Weights::default();
        weights.refresh(&table(), options, step);
        assert_eq!(weights.usable_share, usable_share(&table(), options, step));
        weights
    }

    #[test]
    fn every_example_counts_equally_in_the_mean_whether_fresh_stale_or_unscored() {
        let weights = weights(&Importance::new().smoothing(1.0).stale_after_steps(20).min_usable(0.0), 110);
        assert_eq!(weights.own, [1.0, 9.0, 5.0, 5.0, 5.0, 5.0]);
        let (mut random, mut counts, mut scaled) =
            (random_stream(Purpose::Draw, 0, 0, 0), [0.0; 6], [0.0; 6]);
        for (index, scale) in (0..600_000).map(|_| weights.draw(&mut random)) {
            counts[index as usize] += 1.0f64;
            scaled[index as usize] += f64::from(scale);
        }
        assert!((counts[1] / counts[0] / 9.0 - 1.0).abs() < 0.03, "{counts:?}");
        assert!(scaled.iter().all(|sum| (sum / 100_000.0 - 1.0).abs() < 0.03), "{scaled:?}");
        let entropy: f64 = weights
            .own
            .iter()
            .map(|&weight| f64::from(weight) / 30.0)
            .map(|chance| -chance * chance.ln())
            .sum();
        assert!((weights.entropy() - entropy / 6f64.ln()).abs() < 1e-6);
    }

    #[test]
    fn the_limits_decide_what_is_usable_and_too_little_means_uniform() {
        let any = Importance::new().min_usable(0.0);
        let instant = any.clone().stale_after(Duration::ZERO);
        let cases = [
            (&any, 9999),
            (&any.clone().stale_after_steps(60), 110),
            (&any.clone().stale_after_steps(59), 110),
            (&instant, 100),
            (&instant, 101),
        ];
        assert_eq!(
            cases.map(|(options, step)| (weights(options, step).usable_share * 3.0).round()),
            [2.0, 2.0, 1.0, 1.0, 0.0]
        );
        assert_eq!(weights(&any.min_usable(0.7), 100).own, [1.5; 6]);
    }
}
