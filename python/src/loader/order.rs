//! The crate's shuffles and mixtures, for `_datasets/order.py`, `_datasets/shard_sampler.py` and `_datasets/mix.py`.

use std::num::NonZeroU64;
use std::sync::Arc;

use numpy::PyArray1;
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use ringfeed::MixOptions;
use ringfeed::internals::{self, ShardShuffle, Sharding, Shuffle};

use super::source::Source;
use crate::raised;

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Order(Shuffle);

#[pymethods]
impl Order {
    #[new]
    fn new(len: u64) -> Self {
        Self(Shuffle::Plain(len))
    }

    #[staticmethod]
    fn of_source(source: &Source) -> Self {
        Self(Shuffle::of_rows(source.0.rows(), source.0.blocks()))
    }

    fn __len__(&self) -> usize {
        self.0.positions() as usize
    }

    fn indices<'py>(
        &self,
        py: Python<'py>,
        seed: u64,
        epoch: u64,
        positions: (u64, u64, usize),
    ) -> PyResult<Bound<'py, PyArray1<u64>>> {
        let (len, (start, stop, step)) = (self.0.positions(), positions);
        if step == 0 || (len == 0 && start < stop) {
            return Err(PyValueError::new_err("the order has no such positions"));
        }
        let mut positions = Vec::from_iter((start..stop).step_by(step).map(|position| position % len));
        if !positions.is_empty() {
            self.0.apply(seed, epoch, &mut positions);
        }
        Ok(PyArray1::from_vec(py, positions))
    }
}

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Shards(Sharding);

fn shardings(parts: &[Option<Bound<'_, Shards>>]) -> Vec<Option<Sharding>> {
    parts.iter().map(|part| part.as_ref().map(|part| part.get().0.clone())).collect()
}

#[pymethods]
impl Shards {
    #[staticmethod]
    fn of_source(source: &Source, count: u64) -> PyResult<Option<Self>> {
        Sharding::check_count(count).map_err(raised)?;
        Ok(source.0.sharding(count).map(Self))
    }

    #[staticmethod]
    fn joined(parts: Vec<Option<Bound<'_, Self>>>) -> PyResult<Option<Self>> {
        Ok(Sharding::joined(&shardings(&parts)).map_err(raised)?.map(Self))
    }

    #[staticmethod]
    fn mixed(mixture: &Mixture, sources: Vec<Option<Bound<'_, Self>>>) -> PyResult<Option<Self>> {
        Ok(Sharding::mixed(&mixture.0, &shardings(&sources)).map_err(raised)?.map(Self))
    }

    fn of_indices(&self, indices: Vec<usize>) -> PyResult<Self> {
        self.0.of_indices(&indices).map(Self).map_err(raised)
    }

    fn of_range(&self, start: u64, stop: u64, step: NonZeroU64) -> PyResult<Self> {
        let count_below = |row: u64| row.min(stop).saturating_sub(start).div_ceil(step.get());
        self.0.of_rows(count_below).map(Self).map_err(raised)
    }

    fn digest(&self) -> u64 {
        self.0.digest()
    }

    fn open_share(&self, count: u64) -> f64 {
        self.0.open_share(count)
    }

    fn order(&self, count: u64) -> PyResult<Order> {
        Sharding::check_count(count).map_err(raised)?;
        Ok(Order(Shuffle::Shards(Arc::new(ShardShuffle::new(self.0.clone(), count)))))
    }
}

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Mixture(Arc<internals::Mixture>);

#[pymethods]
impl Mixture {
    #[new]
    fn new(
        sources: Vec<Bound<'_, Order>>,
        weights: Option<Vec<f64>>,
        len: Option<usize>,
        seed: u64,
    ) -> PyResult<Self> {
        let sources = sources.iter().map(|source| source.get().0.clone()).collect();
        let mixture = internals::Mixture::new(sources, &MixOptions { weights, len, seed });
        Ok(Self(Arc::new(mixture.map_err(raised)?)))
    }

    fn __len__(&self) -> usize {
        self.0.positions() as usize
    }

    fn order(&self) -> Order {
        Order(Shuffle::Mixture(Arc::clone(&self.0)))
    }

    fn counts(&self) -> Vec<u64> {
        self.0.counts()
    }

    fn passes(&self) -> Vec<f64> {
        self.0.passes()
    }

    fn digest(&self) -> u64 {
        self.0.digest()
    }

    fn locate(&self, index: i128) -> PyResult<(usize, u64)> {
        let len = self.0.positions();
        let from_start = u64::try_from(if index < 0 { index + i128::from(len) } else { index });
        let found = from_start.ok().and_then(|index| self.0.locate(index));
        found.ok_or_else(|| PyIndexError::new_err(format!("there is no sample {index} among {len}")))
    }

    fn locate_all(&self, indices: Vec<i64>) -> PyResult<(Vec<usize>, Vec<u64>)> {
        indices.into_iter().map(|index| self.locate(index.into())).collect()
    }
}
