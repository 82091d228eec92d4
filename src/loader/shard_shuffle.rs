//! The shuffle that reads a few shards at a time, for one data set or for the sources of a mix.
//!
//! Stored loader states rely on it: its results must never change.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::digest::digest_words;
use super::interleaving::Interleaving;
use super::mixture::Mixture;
use super::shard_order::{ShardOrder, dealt_to};
use crate::error::{Error, Result};
use crate::formats::ShardTable;

/// The most shards that can be mixed at a time.
const MAX_LANES: u64 = 1 << 16;

/// How a data set's samples lie in shards.
#[derive(Clone, Debug)]
pub enum Sharding {
    /// Each shard is a run of samples.
    Rows(ShardTable),
    /// A mix, and the shards of those of its sources that have any.
    Mixed(Arc<Mixture>, Vec<Option<ShardTable>>),
}

impl Sharding {
    /// Fails unless so many shards can be mixed at a time.
    pub fn check_count(count: u64) -> Result<()> {
        if (1..=MAX_LANES).contains(&count) {
            return Ok(());
        }
        Err(Error::invalid(format_args!("the shards to mix at a time must be 1 to {MAX_LANES}, not {count}")))
    }

    /// The share of the shards that is open while `count` are mixed at a time.
    pub fn open_share(&self, count: u64) -> f64 {
        let tables = match self {
            Self::Rows(table) => vec![table],
            Self::Mixed(_, tables) => tables.iter().flatten().collect(),
        };
        let shards = Vec::from_iter(tables.iter().map(|table| table.shards().count() as u64));
        shards.iter().map(|&all| all.min(count)).sum::<u64>() as f64
            / shards.iter().sum::<u64>().max(1) as f64
    }

    fn table(&self) -> Result<&ShardTable> {
        match self {
            Self::Rows(table) => Ok(table),
            Self::Mixed(..) => Err(Error::invalid(
                "cannot shuffle by shards if a mix is part of another data set; make one mix of all the sources",
            )),
        }
    }

    /// The sharding of a subset with these indices. Fails unless they rise.
    pub fn of_indices(&self, indices: &[usize]) -> Result<Self> {
        if !indices.is_sorted() {
            return Err(Error::invalid(
                "cannot shuffle a subset by shards unless its indices rise; sort them",
            ));
        }
        self.of_rows(|row| indices.partition_point(|&index| (index as u64) < row) as u64)
    }

    /// The sharding of a subset with rising indices. `count_below` says how many of them are below a number.
    pub fn of_rows(&self, count_below: impl Fn(u64) -> u64) -> Result<Self> {
        Ok(Self::Rows(self.table()?.of_rows(count_below)))
    }

    /// The sharding of several data sets one after the other, if they have shards. Fails if only some do.
    pub fn joined(parts: &[Option<Self>]) -> Result<Option<Self>> {
        if parts.iter().all(Option::is_none) {
            return Ok(None);
        }
        let mut whole = ShardTable::default();
        for (number, part) in parts.iter().enumerate() {
            let Some(part) = part else {
                return Err(Error::invalid(format_args!(
                    "cannot shuffle joined data sets by shards, since part {number} has none; join them with `Mix`"
                )));
            };
            whole.append(part.table()?);
        }
        Ok(Some(Self::Rows(whole)))
    }

    /// The sharding of a mix, if any of its sources has shards.
    pub fn mixed(mixture: &Arc<Mixture>, sources: &[Option<Self>]) -> Result<Option<Self>> {
        if sources.iter().all(Option::is_none) {
            return Ok(None);
        }
        let mut tables = Vec::new();
        for source in sources {
            tables.push(source.as_ref().map(Self::table).transpose()?.cloned());
        }
        Ok(Some(Self::Mixed(Arc::clone(mixture), tables)))
    }

    /// A number that changes with the shards.
    pub fn digest(&self) -> u64 {
        let of_table = |table: &ShardTable| digest_words(table.words());
        match self {
            Self::Rows(table) => of_table(table),
            Self::Mixed(_, tables) => {
                digest_words(tables.iter().map(|table| table.as_ref().map_or(0, of_table)))
            }
        }
    }
}

/// The orders of one table. An order takes time to make, so the latest are kept.
struct Orders {
    table: ShardTable,
    lanes: u64,
    /// Two, since a mix's lanes do not all begin a source's next pass at the same position.
    recent: Mutex<VecDeque<Arc<ShardOrder>>>,
}

impl Orders {
    fn get(&self, key: u64) -> Arc<ShardOrder> {
        // Nothing waits for the lock, since a fork may have left it with a thread that does not exist.
        if let Ok(recent) = self.recent.try_lock()
            && let Some(order) = recent.iter().find(|order| order.key() == key)
        {
            return Arc::clone(order);
        }
        let order = Arc::new(ShardOrder::new(&self.table, self.lanes, key));
        if let Ok(mut recent) = self.recent.try_lock() {
            recent.truncate(1);
            recent.push_front(Arc::clone(&order));
        }
        order
    }
}

/// The shuffle of a mix. An epoch's draws from all sources are dealt to the lanes, one source after another, and
/// each lane interleaves its own. So a lane of the mix stays with one lane of each source throughout a pass.
struct MixedLanes {
    mixture: Arc<Mixture>,
    sources: Vec<Option<Orders>>,
    /// The draws that an epoch takes from the sources before each source, and then from all.
    starts: Vec<u64>,
    lanes: Vec<Interleaving>,
}

impl MixedLanes {
    fn new(mixture: Arc<Mixture>, sources: Vec<Option<Orders>>, lanes: u64) -> Self {
        let mut starts = vec![0];
        for count in mixture.counts() {
            starts.push(starts[starts.len() - 1] + count);
        }
        let interleaving = |lane| {
            let count = |pair: &[u64]| dealt_to(lane, lanes, pair[1]) - dealt_to(lane, lanes, pair[0]);
            Interleaving::new(&Vec::from_iter(starts.windows(2).map(count)))
        };
        Self { mixture, sources, lanes: (0..lanes).map(interleaving).collect(), starts }
    }

    fn get(&self, seed: u64, epoch: u64, position: u64) -> u64 {
        let lanes = self.lanes.len() as u64;
        let (lane, key) = (position % lanes, digest_words([seed, self.mixture.seed()]));
        let (source, turn) =
            self.lanes[lane as usize].split(digest_words([key, epoch, lane]), position / lanes);
        let start = self.starts[source];
        let number = (dealt_to(lane, lanes, start) + turn) * lanes + lane - start;
        let Some(orders) = &self.sources[source] else {
            return self.mixture.index_of_draw(source, epoch, number);
        };
        let (pass, place) = self.mixture.pass_of_draw(source, epoch, number);
        let row = orders.get(digest_words([key, source as u64, pass])).get(place);
        self.mixture.index_of_row(source, row)
    }
}

enum Kind {
    Rows(Orders),
    Mixed(MixedLanes),
}

/// Computes the index at any position of any epoch, in an order that mixes a few shards at a time.
pub struct ShardShuffle(Kind);

impl ShardShuffle {
    /// The shuffle that mixes `count` shards at a time, which [`Sharding::check_count`] has accepted.
    pub fn new(sharding: Sharding, count: u64) -> Self {
        let orders = |table| Orders { table, lanes: count, recent: Mutex::default() };
        Self(match sharding {
            Sharding::Rows(table) => Kind::Rows(orders(table)),
            Sharding::Mixed(mixture, tables) => {
                let sources = tables.into_iter().map(|table| table.map(orders)).collect();
                Kind::Mixed(MixedLanes::new(mixture, sources, count))
            }
        })
    }

    pub(super) fn positions(&self) -> u64 {
        match &self.0 {
            Kind::Rows(orders) => orders.table.rows(),
            Kind::Mixed(mixed) => mixed.mixture.positions(),
        }
    }

    /// Replaces each of an epoch's positions with the index there.
    pub(super) fn apply(&self, seed: u64, epoch: u64, positions: &mut [u64]) {
        match &self.0 {
            Kind::Rows(orders) => {
                let order = orders.get(digest_words([seed, epoch]));
                for position in positions {
                    *position = order.get(*position);
                }
            }
            Kind::Mixed(mixed) => {
                for position in positions {
                    *position = mixed.get(seed, epoch, *position);
                }
            }
        }
    }
}

impl std::fmt::Debug for ShardShuffle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ShardShuffle").field("len", &self.positions()).finish_non_exhaustive()
    }
}
