//! The decisions that the Python loader shares with the crate's.

use pyo3::prelude::*;
use ringfeed::internals::policy;

/// Python's workers are slower than the crate's, so on two cores both are worth using.
#[pyfunction]
pub fn automatic_workers(cores: usize) -> usize {
    policy::automatic_workers(cores, 2)
}

#[pyfunction]
pub fn memory_budget() -> u64 {
    policy::memory_budget()
}

#[pyclass(frozen, module = "ringfeed._native", eq)]
#[derive(Clone, Copy, PartialEq)]
pub enum Charge {
    #[pyo3(name = "REPEAT")]
    Repeat,
    #[pyo3(name = "NEW")]
    New,
    #[pyo3(name = "OVER_BUDGET")]
    OverBudget,
}

/// `budget` is a float, because `max_skipped` may be `math.inf`.
#[pyfunction]
pub fn charge(was_skipped: bool, spent: usize, budget: f64) -> Charge {
    match policy::Charge::of(was_skipped, spent, budget.ceil() as usize) {
        policy::Charge::Repeat => Charge::Repeat,
        policy::Charge::New => Charge::New,
        policy::Charge::OverBudget => Charge::OverBudget,
    }
}

#[pyfunction]
pub fn substitute_places(is_good: Vec<bool>) -> Vec<(usize, usize)> {
    let mut substitutes = Vec::new();
    for hole in (0..is_good.len()).filter(|&place| !is_good[place]) {
        if let Some(good) = policy::substitute_places(hole, is_good.len()).find(|&place| is_good[place]) {
            substitutes.push((hole, good));
        }
    }
    substitutes
}
