//! Loaders in a program that has threads, as the standard test harness does.

use std::sync::mpsc;

use ringfeed::{BoxError, Dataset, Emitter, ErrorKind, Layout, Loader, Preprocess, Sample};

/// Each sample holds `factor × index` and the process that read it.
struct Multiples {
    factor: u64,
}

impl Dataset for Multiples {
    fn len(&self) -> usize {
        100
    }

    fn layout(&self) -> Layout {
        Layout::new().field::<u64>("value", &[]).field::<u32>("pid", &[])
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        sample.set("value", &[self.factor * index as u64])?;
        Ok(sample.set("pid", &[std::process::id()])?)
    }
}

impl Preprocess for Multiples {
    type Item = usize;

    fn layout(&self) -> Layout {
        Dataset::layout(self)
    }

    fn process(&self, item: usize, samples: &mut Emitter<'_>) -> Result<(), BoxError> {
        self.read(item, &mut samples.push()?)
    }
}

fn multiples(factor: u64) -> Result<Multiples, BoxError> {
    Ok(Multiples { factor })
}

fn values_from_workers(batches: impl Iterator<Item = ringfeed::Result<ringfeed::Batch>>) -> Vec<u64> {
    let batches: Vec<_> = batches.map(Result::unwrap).collect();
    assert!(batches.iter().all(|batch| !batch.slice("pid").unwrap().contains(&std::process::id())));
    batches.iter().flat_map(|batch| batch.slice("value").unwrap()).copied().collect()
}

#[test]
fn forking_with_threads_is_refused_with_the_remedy() {
    let (_keep, idle) = mpsc::channel::<()>();
    std::thread::spawn(move || idle.recv());
    let error = Loader::builder().workers(1).open(Multiples { factor: 1 }).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Process);
    assert!(error.to_string().contains("open_with"), "{error}");
}

#[test]
fn a_loader_outlives_the_thread_that_opened_it() {
    let open = || Loader::builder().batch_size(7).workers(2).open_with(multiples, 3).unwrap();
    let mut loader = std::thread::spawn(open).join().unwrap();
    for _ in 0..2 {
        assert!(values_from_workers(loader.epoch()).into_iter().eq((0..100).map(|index| 3 * index)));
    }
    assert_eq!(loader.restarts(), 0);
}

#[test]
fn a_stream_opens_with_threads() {
    let stream = Loader::builder().batch_size(4).workers(2).stream_with(5..30, multiples, 2).unwrap();
    assert!(values_from_workers(stream).into_iter().eq((5..30).map(|item| 2 * item)));
}

#[test]
fn a_failure_to_open_in_the_supervisor_reaches_the_program() {
    let only_here =
        |pid| if pid == std::process::id() { multiples(1) } else { Err("the disk is away".into()) };
    let mut loader = Loader::builder().workers(1).open_with(only_here, std::process::id()).unwrap();
    let outcomes: Vec<_> = loader.epoch().map(|batch| batch.unwrap_err().to_string()).collect();
    assert_eq!(outcomes, ["cannot open the data: the disk is away"]);
}
