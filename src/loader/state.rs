//! Where a loader is.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Delivery;
use super::batching::Batching;
use super::policy::Charge;
use super::replay::BatchDigest;
use super::sampler_order::OrderDigest;
use crate::error::{Error, Result, warn};
use crate::formats::Mixing;

/// The format of a state without a sampler. Format 1 has neither `checks` nor `mixing`.
const VERSION: u32 = 2;
/// The format of a state with a sampler. It adds `order`, which an older release would ignore.
const VERSION_WITH_SAMPLER: u32 = 3;
/// The format of a state with a shuffle by shards. It adds `shards` to format 2.
const VERSION_WITH_SHARDS: u32 = 4;

/// The advice in a bad sample's error, if the program has its own way to turn skipping on, as the command has.
pub(crate) static SKIP_REMEDY: OnceLock<&str> = OnceLock::new();

pub(crate) fn skip_remedy() -> &'static str {
    SKIP_REMEDY.get().unwrap_or(&"set `on_error` to `OnError::Skip` to go on without it")
}

/// A loader's or stream's place, to be stored with serde and given to
/// [`LoaderBuilder::resume`](crate::LoaderBuilder::resume).
///
/// A state's size does not depend on the data. It holds for any number of workers and, with ordered
/// delivery, for any rank. It is refused at another world size, with another sampler, and on data that has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoaderState {
    version: u32,
    pub(super) batching: Batching,
    pub(super) epoch: u64,
    /// One past the highest batch number delivered in this epoch.
    pub(super) next: u64,
    /// The numbers below `next` that are still to come, which only first-ready delivery leaves.
    pub(super) missing: BTreeSet<u64>,
    /// The samples that have been charged to the skip budget.
    pub(super) skipped: BTreeSet<u64>,
    pub(super) checks: Checks,
    /// How this epoch is shuffled, if the data is read in blocks.
    mixing: Mixing,
    /// What the sampler gave for the epoch of the last batch, if there is a sampler.
    pub(super) order: Option<OrderDigest>,
    shards: Option<ShardCheck>,
}

/// What the order of a shuffle by shards depends on, beside the other options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ShardCheck {
    /// How many shards are mixed at a time.
    pub count: u64,
    /// The digest of where the shards end, or `None` if that is not to be compared.
    pub digest: Option<u64>,
}

fn version_of(order: Option<OrderDigest>, shards: Option<ShardCheck>) -> u32 {
    match (order, shards) {
        (Some(_), _) => VERSION_WITH_SAMPLER,
        (None, Some(_)) => VERSION_WITH_SHARDS,
        (None, None) => VERSION,
    }
}

/// What a resume compares, beside the options. Whatever is `None` is not compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Checks {
    /// The data set's [`content_digest`](crate::Dataset::content_digest).
    pub content_digest: Option<u64>,
    /// The only rank that the place within the epoch holds for, after first-ready delivery.
    pub rank: Option<u64>,
    /// The batch that a stream delivered first.
    pub first_batch: Option<BatchDigest>,
    /// The batch that a stream delivered last.
    pub last_batch: Option<BatchDigest>,
}

impl LoaderState {
    pub(super) fn new(batching: Batching, order: Option<OrderDigest>, shards: Option<ShardCheck>) -> Self {
        Self {
            version: version_of(order, shards),
            batching,
            epoch: 0,
            next: 0,
            missing: BTreeSet::new(),
            skipped: BTreeSet::new(),
            checks: Checks::default(),
            mixing: Mixing::Spread,
            order,
            shards,
        }
    }

    /// This loader's state before the first batch of `epoch`.
    pub(super) fn at_start_of(&self, epoch: u64) -> Self {
        Self { epoch, next: 0, missing: BTreeSet::new(), mixing: Mixing::Spread, ..self.clone() }
    }

    /// Makes a resume compare only the options.
    pub(super) fn forget_digests(&mut self) {
        self.checks = Checks { rank: self.checks.rank, ..Checks::default() };
        if let Some(order) = &mut self.order {
            order.digest = None;
        }
        if let Some(shards) = &mut self.shards {
            shards.digest = None;
        }
    }

    /// The epoch that the next batch belongs to.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// How many batches of the current [`epoch`](Self::epoch) have been delivered.
    pub fn delivered(&self) -> u64 {
        self.next.saturating_sub(self.missing.len() as u64)
    }

    /// The samples that were skipped under [`OnError::Skip`](crate::OnError::Skip).
    pub fn skipped(&self) -> impl ExactSizeIterator<Item = u64> {
        self.skipped.iter().copied()
    }

    pub(crate) fn seed(&self) -> u64 {
        self.batching.seed
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.batching.batch_size as usize
    }

    /// How `epoch` is shuffled, if the data is read in blocks.
    pub(crate) fn mixing_in(&self, epoch: u64) -> Mixing {
        if epoch == self.epoch { self.mixing } else { Mixing::Spread }
    }

    /// The lowest batch number, from `from` on, that has not been delivered.
    pub(crate) fn first_due(&self, from: u64) -> u64 {
        self.missing.range(from..).next().copied().unwrap_or(self.next.max(from))
    }

    /// Records that batch `number` has been delivered, in an epoch of `batches`.
    pub(crate) fn mark_delivered(&mut self, number: u64, batches: u64) {
        self.missing.remove(&number);
        self.missing.extend(self.next..number);
        self.next = self.next.max(number + 1);
        if self.next == batches && self.missing.is_empty() {
            (self.epoch, self.next, self.mixing) = (self.epoch + 1, 0, Mixing::Spread);
        }
    }

    /// Charges a bad sample to the budget, or returns its error.
    pub(crate) fn charge(&mut self, failure: Error, budget: usize) -> Result<()> {
        let Some(index) = failure.sample() else { return Err(failure) };
        let remedy = match Charge::of(self.skipped.contains(&index), self.skipped.len(), budget) {
            _ if budget == 0 => skip_remedy().to_owned(),
            Charge::Repeat => return Ok(()),
            Charge::New => {
                warn(&format!("{failure}; skipping it"));
                self.skipped.insert(index);
                return Ok(());
            }
            Charge::OverBudget => format!("{budget} others were skipped already, which is the whole budget"),
        };
        Err(Error::in_sample(index, format_args!("{failure}; {remedy}")).with_errno(failure.raw_os_error()))
    }

    /// Fails unless a loader with `batching` and `batches` batches an epoch would continue this.
    pub(super) fn check(&self, batching: &Batching, batches: u64) -> Result<()> {
        if self.version != version_of(self.order, self.shards) {
            return refuse(format!("it has format {}, which needs a newer ringfeed", self.version));
        }
        let settings = |of: &Batching| {
            [
                ("number of samples", of.len.to_string()),
                ("batch size", of.batch_size.to_string()),
                ("shuffle setting", of.shuffle.to_string()),
                ("drop_last setting", of.drop_last.to_string()),
                ("seed", of.seed.to_string()),
            ]
        };
        for ((name, then), (_, now)) in settings(&self.batching).into_iter().zip(settings(batching)) {
            if then != now {
                return refuse(format!("the {name} was {then} and is now {now}"));
            }
        }
        let (then, now) = (self.batching.world_size, batching.world_size);
        if then != now {
            let remedy = format!("run {then} rank(s) again, or open the loader without the state");
            return refuse(format!("the world size was {then} and is now {now}; {remedy}"));
        }
        let is_inside = self.next <= batches && self.first_due(0) < batches;
        let has_keys = self.epoch.checked_add(1).and_then(|epochs| epochs.checked_mul(batches)).is_some();
        if !is_inside || !has_keys || self.missing.last().is_some_and(|&last| last >= self.next) {
            return refuse("its position is outside the data".to_owned());
        }
        Ok(())
    }

    /// Fails if the state was saved with a sampler and there is none now, or the other way round.
    pub(super) fn check_has_sampler(&self, has_sampler: bool) -> Result<()> {
        match (self.order, has_sampler) {
            (Some(_), false) => {
                refuse("it was saved with a sampler; give the loader the same one".to_owned())
            }
            (None, true) => refuse("it was saved without a sampler, and this loader has one".to_owned()),
            _ => Ok(()),
        }
    }

    /// Fails unless the sampler gives what it gave before for the epoch of `now`, and otherwise records that.
    pub(super) fn adopt_order(&mut self, now: OrderDigest) -> Result<()> {
        if self.order.is_some_and(|then| then.digest.is_some() && then != now) {
            return refuse(format!(
                "the sampler gives other indices for epoch {} than it did, or the data set has another length; \
                 restore them, start without the state, or use `resume_unchecked` to go on inexactly",
                now.epoch
            ));
        }
        self.order = Some(now);
        Ok(())
    }

    /// Fails unless the state was saved with this shuffle by shards, or also with none, and otherwise records it.
    pub(super) fn adopt_shards(&mut self, now: Option<ShardCheck>) -> Result<()> {
        let setting =
            |shards: Option<ShardCheck>| shards.map_or("off".to_owned(), |shards| shards.count.to_string());
        if setting(self.shards) != setting(now) {
            return refuse(format!(
                "`shuffle_shards` was {} and is now {}",
                setting(self.shards),
                setting(now)
            ));
        }
        if self.shards.is_some_and(|then| then.digest.is_some() && Some(then) != now) {
            let remedy =
                "restore them, start without the state, or use `resume_unchecked` to go on inexactly";
            return refuse(format!(
                "the data set's files or columns have changed since it was saved; {remedy}"
            ));
        }
        self.shards = now;
        Ok(())
    }

    /// Fails if the state is of other data or holds only for another rank, and otherwise records both.
    pub(super) fn adopt(&mut self, content_digest: Option<u64>, rank: u64, delivery: Delivery) -> Result<()> {
        if self.checks.content_digest.zip(content_digest).is_some_and(|(then, now)| then != now) {
            let remedy =
                "restore them, start without the state, or use `resume_unchecked` to go on inexactly";
            return refuse(format!("the data set or its files have changed since it was saved; {remedy}"));
        }
        if let Some(owner) = self.checks.rank.filter(|&owner| owner != rank && self.next > 0) {
            return refuse(format!(
                "it is rank {owner}'s and this is rank {rank}; with first-ready delivery, save each rank's own"
            ));
        }
        let is_own = delivery == Delivery::FirstReady || !self.missing.is_empty();
        self.checks.content_digest = content_digest;
        self.checks.rank = if is_own && self.batching.world_size > 1 { Some(rank) } else { None };
        Ok(())
    }
}

fn refuse(problem: String) -> Result<()> {
    Err(Error::invalid(format_args!("cannot resume from this state: {problem}")))
}

impl Serialize for LoaderState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // Only a format that names the fields can do without one.
        let has_checks = self.checks != Checks::default() || !serializer.is_human_readable();
        let count = 7
            + usize::from(has_checks)
            + usize::from(self.order.is_some())
            + usize::from(self.shards.is_some());
        let mut fields = serializer.serialize_struct("LoaderState", count)?;
        fields.serialize_field("version", &self.version)?;
        fields.serialize_field("sampler", &self.batching)?;
        fields.serialize_field("epoch", &self.epoch)?;
        fields.serialize_field("next", &self.next)?;
        fields.serialize_field("missing", &self.missing)?;
        fields.serialize_field("skipped", &self.skipped)?;
        if has_checks {
            fields.serialize_field("checks", &self.checks)?;
        }
        fields.serialize_field("mixing", &self.mixing)?;
        if self.order.is_some() {
            fields.serialize_field("order", &self.order)?;
        }
        if self.shards.is_some() {
            fields.serialize_field("shards", &self.shards)?;
        }
        fields.end()
    }
}

/// A state's fields, in a format that names them.
#[derive(Deserialize)]
#[serde(remote = "LoaderState")]
struct NamedFields {
    version: u32,
    #[serde(rename = "sampler")]
    batching: Batching,
    epoch: u64,
    next: u64,
    missing: BTreeSet<u64>,
    skipped: BTreeSet<u64>,
    #[serde(default)]
    checks: Checks,
    #[serde(default = "spread")]
    mixing: Mixing,
    #[serde(default)]
    order: Option<OrderDigest>,
    #[serde(default)]
    shards: Option<ShardCheck>,
}

fn spread() -> Mixing {
    Mixing::Spread
}

/// Reads a state of any version. In a format that names no fields, such as bincode's, only
/// the version says how many there are.
struct AnyVersion;

impl<'de> Visitor<'de> for AnyVersion {
    type Value = LoaderState;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a loader's state")
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<LoaderState, A::Error> {
        NamedFields::deserialize(MapAccessDeserializer::new(fields))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<LoaderState, A::Error> {
        fn next<'de, T: Deserialize<'de>, A: SeqAccess<'de>>(fields: &mut A) -> Result<T, A::Error> {
            fields.next_element()?.ok_or_else(|| de::Error::custom("the loader's state is cut short"))
        }
        let version = next(&mut fields)?;
        Ok(LoaderState {
            version,
            batching: next(&mut fields)?,
            epoch: next(&mut fields)?,
            next: next(&mut fields)?,
            missing: next(&mut fields)?,
            skipped: next(&mut fields)?,
            checks: if version == 1 { Checks::default() } else { next(&mut fields)? },
            mixing: if version == 1 { Mixing::Spread } else { next(&mut fields)? },
            order: if version == VERSION_WITH_SAMPLER { next(&mut fields)? } else { None },
            shards: if version == VERSION_WITH_SHARDS { next(&mut fields)? } else { None },
        })
    }
}

impl<'de> Deserialize<'de> for LoaderState {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = &[
            "version", "sampler", "epoch", "next", "missing", "skipped", "checks", "mixing", "order",
            "shards",
        ];
        let state = deserializer.deserialize_struct("LoaderState", fields, AnyVersion)?;
        if state.version != 1 {
            return Ok(state);
        }
        // An epoch that has begun must go on in its order, or rows would be repeated and left out.
        let mixing = if state.next > 0 { Mixing::Local } else { Mixing::Spread };
        Ok(Self { version: VERSION, mixing, ..state })
    }
}
