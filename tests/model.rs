//! The MLP against finite differences, and its promise to allocate nothing.

use std::alloc::{GlobalAlloc, System};
use std::cell::Cell;

use ringfeed::{Batch, BoxError, Dataset, Layout, Loader, Mlp, Model, Sample, Score};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

#[allow(unsafe_code)]
// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: std::alloc::Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: std::alloc::Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const INPUTS: usize = 70;

/// Noise with some zeros in it.
struct Noise {
    rows: usize,
    has_classes: bool,
}

impl Dataset for Noise {
    fn len(&self) -> usize {
        self.rows
    }

    fn layout(&self) -> Layout {
        let layout = Layout::new().field::<f32>("x", &[INPUTS]);
        if self.has_classes { layout.field::<i64>("y", &[]) } else { layout.field::<f32>("y", &[3]) }
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let noise = |at: usize| ((index * 131 + at * 17) as f32).sin();
        let x: Vec<_> = (0..INPUTS).map(|at| if at % 9 == index % 9 { 0.0 } else { noise(at) }).collect();
        sample.set("x", &x)?;
        match self.has_classes {
            true => Ok(sample.set("y", &[index as i64 % 3])?),
            false => Ok(sample.set("y", &[noise(100), noise(200), noise(300)])?),
        }
    }
}

fn batch(rows: usize, has_classes: bool) -> Batch {
    let mut loader = Loader::builder().batch_size(rows).workers(0).open(Noise { rows, has_classes }).unwrap();
    loader.epoch().next().unwrap().unwrap()
}

fn started(model: &Mlp) -> Vec<f32> {
    let mut parameters = vec![0.0; model.parameter_count()];
    model.initialize(1, &mut parameters);
    parameters
}

#[test]
fn gradients_match_finite_differences() {
    let classifier = Mlp::classifier(INPUTS, &[66, 9], 3).unwrap();
    let regressors = [&[66, 9][..], &[]].map(|hidden| (Mlp::regressor(INPUTS, hidden, 3).unwrap(), false));
    for (mut model, has_classes) in regressors.into_iter().chain([(classifier, true)]) {
        let (batch, mut parameters) = (batch(5, has_classes), started(&model));
        let mut gradient = vec![f32::NAN; parameters.len()];
        let loss = model.gradient(&parameters, &batch, &mut gradient).unwrap().loss;
        let mut kinks = 0;
        for index in 0..parameters.len() {
            let value = parameters[index];
            let [left, right] = [-2e-3, 2e-3].map(|step| {
                parameters[index] = value + step;
                (model.evaluate(&parameters, &batch).unwrap().loss - loss) / f64::from(step)
            });
            parameters[index] = value;
            let found = f64::from(gradient[index]);
            if ((left + right) / 2.0 - found).abs() > 1e-4 {
                // A ReLU switched within the step, so only one side shows the slope.
                assert!(
                    (left - found).abs().min((right - found).abs()) < 3e-3,
                    "{index}: {left} {found} {right}"
                );
                kinks += 1;
            }
        }
        let clear = gradient.iter().filter(|slope| slope.abs() > 3e-3).count();
        assert!(
            kinks * 20 < parameters.len() && clear * 3 > parameters.len(),
            "{model:?}: {kinks} kinks, {clear} clear"
        );
    }
}

/// A model with only the required methods, so that the others take one gradient for each sample.
struct Plain(Mlp);

impl Model for Plain {
    fn parameter_count(&self) -> usize {
        self.0.parameter_count()
    }

    fn initialize(&self, seed: u64, parameters: &mut [f32]) {
        self.0.initialize(seed, parameters);
    }

    fn gradient(&mut self, parameters: &[f32], batch: &Batch, into: &mut [f32]) -> Result<Score, BoxError> {
        self.0.gradient(parameters, batch, into)
    }

    fn evaluate(&mut self, parameters: &[f32], batch: &Batch) -> Result<Score, BoxError> {
        self.0.evaluate(parameters, batch)
    }
}

#[test]
fn norms_and_weighted_gradients_equal_those_of_single_samples() {
    for has_classes in [true, false] {
        let make =
            || if has_classes { Mlp::classifier } else { Mlp::regressor }(INPUTS, &[66, 9], 3).unwrap();
        let (mut model, mut plain, batch) = (make(), Plain(make()), batch(37, has_classes));
        let (parameters, weights) =
            (started(&model), (1..=37).map(|row| row as f32 / 9.0).collect::<Vec<_>>());
        let (mut found, mut expected) = (parameters.clone(), parameters.clone());
        let singles = plain.weighted_gradient(&parameters, &batch, &weights, &mut expected).unwrap();
        let weighted = model.weighted_gradient(&parameters, &batch, &weights, &mut found).unwrap();
        assert!(found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 1e-4));
        for examples in [weighted, model.assess(&parameters, &batch).unwrap()] {
            assert_eq!(examples.len(), 37);
            for (found, single) in examples.iter().zip(&singles) {
                assert!((found.norm / single.norm - 1.0).abs() < 1e-4, "{found:?} {single:?}");
                assert!((found.score.loss - single.score.loss).abs() < 1e-5);
                assert_eq!(found.score.accuracy, single.score.accuracy);
            }
        }
    }
}

#[test]
fn a_step_allocates_nothing() {
    let mut model = Mlp::classifier(INPUTS, &[300, 40], 3).unwrap();
    let (full, short, parameters) = (batch(300, true), batch(7, true), started(&model));
    let mut gradient = parameters.clone();
    let at_start = ALLOCATIONS.get();
    model.gradient(&parameters, &full, &mut gradient).unwrap();
    let warmed_up = ALLOCATIONS.get();
    for batch in [&full, &short, &full] {
        model.gradient(&parameters, batch, &mut gradient).unwrap();
    }
    assert!(warmed_up > at_start);
    assert_eq!(ALLOCATIONS.get(), warmed_up);
}

#[test]
fn a_batch_that_does_not_fit_the_model_is_an_error() {
    let message = |model: ringfeed::Result<Mlp>, has_classes| {
        let mut model = model.unwrap();
        model.evaluate(&started(&model), &batch(3, has_classes)).unwrap_err().to_string()
    };
    assert_eq!(message(Mlp::classifier(7, &[], 3), true), "the model needs 7 values of `x` a sample, not 70");
    assert_eq!(message(Mlp::classifier(INPUTS, &[], 2), true), "label 2 is not one of the classes 0 to 1");
    assert_eq!(message(Mlp::classifier(INPUTS, &[], 3), false), "field `y` holds f32, not i64");
}
