//! Every example's latest score in shared memory, and the queue of blocks.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::Result;
use crate::log::now;
use crate::model::{Example, Score};
use crate::shm::{Segment, check_memory};

/// Two words: the norm and the one before it; the loss and the correctness.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct ScoreEntry {
    pub norm: f32,
    /// The norm before this one, or NaN.
    pub previous: f32,
    /// The loss, or NaN if the sample was skipped.
    loss: f32,
    /// The accuracy, or NaN if the model does not say.
    correct: f32,
}

impl ScoreEntry {
    /// The score, or `None` for a sample that was skipped.
    pub fn score(&self) -> Option<Score> {
        if self.loss.is_nan() {
            return None;
        }
        let score = Score::new(self.loss.into());
        Some(if self.correct.is_nan() { score } else { score.with_accuracy(self.correct.into()) })
    }
}

/// When a block's examples were scored.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    /// The learner's step that the parameters were of.
    pub step: u64,
    /// The time, in seconds since 1970.
    pub time: f64,
}

/// One split's scores: two words for each block's stamp, and then its entries.
pub(super) struct ScoreTable {
    segment: Segment,
    pub len: usize,
    block_size: usize,
}

impl ScoreTable {
    pub fn create(len: usize, block_size: usize) -> Result<Self> {
        let bytes = (len.div_ceil(block_size) + len) * size_of::<ScoreEntry>();
        // The learner's weights take as much again.
        check_memory(2 * bytes, "the examples' scores", "use another strategy")?;
        Ok(Self { segment: Segment::create("scores", bytes)?, len, block_size })
    }

    pub fn blocks(&self) -> usize {
        self.len.div_ceil(self.block_size)
    }

    pub fn rows(&self, block: usize) -> Range<usize> {
        block * self.block_size..self.len.min((block + 1) * self.block_size)
    }

    fn pairs(&self) -> &[[AtomicU64; 2]] {
        self.segment.slice(0, 2 * (self.blocks() + self.len)).as_chunks().0
    }

    fn cells(&self, block: usize) -> &[[AtomicU64; 2]] {
        &self.pairs()[self.blocks()..][self.rows(block)]
    }

    /// When the block was last scored, if ever. Pairs with the store in `write`.
    pub fn stamp(&self, block: usize) -> Option<Stamp> {
        let [step, time] = &self.pairs()[block];
        Some(Stamp { step: step.load(Acquire).checked_sub(1)?, time: f64::from_bits(time.load(Relaxed)) })
    }

    pub fn entries(&self, block: usize) -> impl Iterator<Item = ScoreEntry> {
        self.cells(block).iter().map(|words| bytemuck::cast(words.each_ref().map(|word| word.load(Relaxed))))
    }

    pub fn write(&self, block: usize, examples: &[Example], step: u64) {
        let is_first = self.stamp(block).is_none();
        for ((words, old), Example { score, norm }) in
            self.cells(block).iter().zip(self.entries(block)).zip(examples)
        {
            let entry = ScoreEntry {
                norm: *norm as f32,
                previous: if is_first { f32::NAN } else { old.norm },
                loss: score.loss as f32,
                correct: score.accuracy.unwrap_or(f64::NAN) as f32,
            };
            for (word, value) in words.iter().zip(bytemuck::cast::<_, [u64; 2]>(entry)) {
                word.store(value, Relaxed);
            }
        }
        let [stamp, time] = &self.pairs()[block];
        time.store(now().to_bits(), Relaxed);
        stamp.store(step + 1, Release);
    }
}

pub(super) struct ScoreTables {
    /// The tables of the training, validation and test data.
    pub splits: [ScoreTable; 3],
    /// The next turn, and then for each scorer 1 + the turn that it holds, or 0.
    queue: Segment,
}

impl ScoreTables {
    pub fn create(sizes: [usize; 3], block_size: usize, scorers: usize) -> Result<Self> {
        let [train, validation, test] = sizes.map(|len| ScoreTable::create(len, block_size.min(len.max(1))));
        let queue = Segment::create("blocks", (1 + scorers) * size_of::<u64>())?;
        Ok(Self { splits: [train?, validation?, test?], queue })
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        self.queue.get(index * size_of::<u64>())
    }

    /// The turn that `scorer` holds, or else the next. It is noted before it is taken, so that a
    /// scorer that dies leaves it to its replacement.
    pub fn take(&self, scorer: usize) -> u64 {
        let (next, held) = (self.word(0), self.word(1 + scorer));
        if let Some(turn) = held.load(Relaxed).checked_sub(1) {
            return turn;
        }
        let claim = |turn| {
            held.store(turn + 1, Relaxed);
            Some(turn + 1)
        };
        next.fetch_update(Release, Relaxed, claim).unwrap_or_default()
    }

    /// Ends the turn of `scorer`. Its block comes round again after all the others of its split.
    pub fn give_back(&self, scorer: usize) {
        self.word(1 + scorer).store(0, Relaxed);
    }

    /// A turn's split and block. A split with no data gets no turns.
    pub fn block_of(&self, turn: u64, ratio: [u32; 3]) -> (usize, usize) {
        let shares = [0, 1, 2].map(|split| u64::from(ratio[split]) * u64::from(self.splits[split].len > 0));
        let cycle: u64 = shares.iter().sum();
        let (mut split, mut place) = (0, turn % cycle);
        while place >= shares[split] {
            (split, place) = (split + 1, place - shares[split]);
        }
        (split, ((turn / cycle * shares[split] + place) % self.splits[split].blocks() as u64) as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_go_round_in_the_ratio_and_a_dead_scorers_is_taken_again() {
        let table = ScoreTables::create([25, 0, 20], 10, 2).unwrap();
        let places: Vec<_> = (0..8).map(|turn| table.block_of(turn, [2, 5, 1])).collect();
        assert_eq!(places, [(0, 0), (0, 1), (2, 0), (0, 2), (0, 0), (2, 1), (0, 1), (0, 2)]);
        assert_eq!([table.take(0), table.take(1), table.take(0)], [0, 1, 0]);
        table.give_back(0);
        assert_eq!(table.take(0), 2);
    }

    #[test]
    fn an_entry_keeps_the_norm_before_it() {
        let table = ScoreTable::create(3, 2).unwrap();
        let example = |norm| [Example::new(Score::new(0.5).with_accuracy(1.0), norm)];
        table.write(1, &example(3.0), 0);
        table.write(1, &example(4.0), 7);
        let entry = table.entries(1).next().unwrap();
        assert_eq!((entry.norm, entry.previous, entry.score()), (4.0, 3.0, Some(example(0.0)[0].score)));
        assert_eq!([0, 1].map(|block| table.stamp(block).map(|stamp| stamp.step)), [None, Some(7)]);
    }
}
