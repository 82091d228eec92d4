//! `ringfeed bench`: how fast batches reach a consumer that reads every byte of them.

use std::hint::black_box;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::json;

use super::data::{DataFlags, parts, transformed};
use super::prepare::prepare;
use super::print;
use crate::error::{Attempt, Error, Result};
use crate::jobs::percentile;
use crate::loader::source::Source;
use crate::loader::{Dataset, Loader, LoaderBuilder, OnError};
use crate::process::{Helper, cores};
use crate::tensor::Batch;
use crate::train::config::{Config, PolicyName};

/// A setting is as good as the best if it reaches this share of it.
const GOOD_ENOUGH: f64 = 0.95;
/// The waits kept for percentiles.
const MAX_WAITS: usize = 1 << 20;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Data as for `train` [default: built-in digits]
    data: Option<PathBuf>,
    /// The worker counts to try [default: 1, 2, 4, ... up to the cores]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    workers: Vec<usize>,
    /// The batch sizes to try
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "64,256,1024")]
    batch_size: Vec<usize>,
    /// The time for each measurement
    #[arg(long, value_name = "SECONDS", default_value = "0.5")]
    seconds: f64,
    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,
    /// Keep this much of the decoded images in memory, such as 4GB
    #[arg(long, value_name = "SIZE", help_heading = "Data")]
    cache: Option<String>,
    /// What a sample that cannot be read does [default: fail]
    #[arg(long, value_name = "POLICY", ignore_case = true, help_heading = "Data")]
    on_error: Option<PolicyName>,
    #[command(flatten)]
    flags: DataFlags,
}

/// How batches get to the consumer: through the loader, with or without workers, or by a baseline.
#[derive(Clone, Copy, Serialize)]
#[serde(into = "&str")]
enum Method {
    Workers,
    InProcess,
    Pipe,
    Memcpy,
}

impl From<Method> for &str {
    fn from(method: Method) -> Self {
        match method {
            Method::Workers => "ringfeed",
            Method::InProcess => "in-process",
            Method::Pipe => "pipe",
            Method::Memcpy => "memcpy",
        }
    }
}

#[derive(Serialize)]
struct Measurement {
    method: Method,
    workers: usize,
    batch_size: usize,
    samples_per_second: f64,
    gb_per_second: f64,
    wait_p50_us: f64,
    wait_p90_us: f64,
    wait_p99_us: f64,
}

type Data = Arc<dyn Dataset + Send + Sync>;

/// One batch size of one data set.
struct Bench<'a> {
    data: &'a Data,
    policy: OnError,
    batch_size: usize,
    duration: Duration,
}

pub(super) fn run(arguments: &Arguments) -> Result<()> {
    let duration = Duration::try_from_secs_f64(arguments.seconds).ok().filter(|duration| !duration.is_zero());
    let duration = duration.ok_or_else(|| Error::invalid("--seconds must be above zero"))?;
    let mut config = arguments.flags.config(arguments.data.clone());
    (config.cache, config.on_error, config.max_skipped) =
        (arguments.cache.clone(), arguments.on_error, Some(u32::MAX));
    let data = open(&mut config)?;
    let mut counts = arguments.workers.clone();
    if counts.is_empty() {
        counts.extend((0..8).map(|power| (1 << power).min(cores())));
    }
    counts.retain(|&workers| workers > 0);
    counts.dedup();
    let mut sizes: Vec<_> = arguments.batch_size.iter().map(|&size| size.min(data.len())).collect();
    sizes.dedup();

    let mut results = Vec::new();
    for batch_size in sizes {
        say!("measuring batches of {batch_size}");
        let bench = Bench { data: &data, policy: config.policy(), batch_size, duration };
        for &workers in &counts {
            results.push(bench.loader(Method::Workers, workers)?);
        }
        results.extend([bench.loader(Method::InProcess, 0)?, bench.pipe()?, bench.memcpy()?]);
    }
    report(&results, arguments.json)
}

/// Opens the data. A source is read as it is, so it needs no labels. Other data is read as `train` would read it.
fn open(config: &mut Config) -> Result<Data> {
    let Some(part) = parts(config)?.into_iter().next() else {
        let prepared = prepare(config, false)?;
        prepared.announce();
        return Ok(Arc::new(prepared.train));
    };
    let (reader, cache) = (transformed(&part.everything(&config.hints())?, config)?, config.cache_bytes()?);
    let source = Source::of(reader.with(|options| options.cache = cache)?)?;
    let layout = source.layout();
    let fields: Vec<_> =
        layout.fields().take(8).map(|(name, dtype, shape)| format!("{name}: {dtype} {shape:?}")).collect();
    say!("{} samples; {}", source.len(), fields.join(", "));
    Ok(Arc::new(source))
}

impl Bench<'_> {
    fn options(&self, workers: usize) -> LoaderBuilder {
        Loader::builder()
            .batch_size(self.batch_size)
            .shuffle(true)
            .drop_last(true)
            .workers(workers)
            .on_error(self.policy)
    }

    fn batch_bytes(&self) -> usize {
        self.batch_size * self.data.layout().sample_bytes()
    }

    /// Repeats `fetch`, which is the wait, and `consume`, after a warm-up of a fifth of the time.
    fn measure<S, T>(
        &self,
        (method, workers): (Method, usize),
        mut state: S,
        fetch: impl Fn(&mut S) -> Result<T>,
        consume: impl Fn(&S, T),
    ) -> Result<Measurement> {
        let (mut waits, mut batches, mut seconds) = (Vec::new(), 0.0, 0.0);
        // Slow batches come in bursts, one from each worker, so whole rounds are counted.
        let round = workers.max(1) as f64;
        for limit in [self.duration / 5, self.duration] {
            let started = Instant::now();
            (waits, batches) = (Vec::new(), 0.0);
            while batches == 0.0 || batches % round != 0.0 || started.elapsed() < limit {
                let asked = Instant::now();
                let batch = fetch(&mut state)?;
                if waits.len() < MAX_WAITS {
                    waits.push(asked.elapsed().as_nanos() as u64);
                }
                consume(&state, batch);
                batches += 1.0;
            }
            seconds = started.elapsed().as_secs_f64();
        }
        let micros = |percent| percentile(waits.clone(), percent) as f64 / 1e3;
        Ok(Measurement {
            method,
            workers,
            batch_size: self.batch_size,
            samples_per_second: batches * self.batch_size as f64 / seconds,
            gb_per_second: batches * self.batch_bytes() as f64 / seconds / 1e9,
            wait_p50_us: micros(50),
            wait_p90_us: micros(90),
            wait_p99_us: micros(99),
        })
    }

    fn loader(&self, method: Method, workers: usize) -> Result<Measurement> {
        let loader = self.options(workers).open(self.data.clone())?;
        self.measure((method, workers), loader, Loader::next_batch, |_, batch| {
            batch.fields().for_each(|field| read_all(field.bytes()))
        })
    }

    /// Measures a baseline: one process builds the same batches and writes them to a pipe.
    fn pipe(&self) -> Result<Measurement> {
        let (reader, mut writer) = std::io::pipe().cannot("open a pipe")?;
        let (options, data) = (self.options(0), self.data.clone());
        let _producer = Helper::start(move || {
            let Ok(mut loader) = options.open(data) else { return };
            let mut send = |batch: Batch| batch.fields().all(|field| writer.write_all(field.bytes()).is_ok());
            while loader.next_batch().is_ok_and(&mut send) {}
        })?;
        let state = (reader, vec![0; self.batch_bytes()]);
        self.measure(
            (Method::Pipe, 1),
            state,
            |(reader, bytes)| reader.read_exact(bytes).cannot("read a pipe"),
            |(_, bytes), ()| read_all(bytes),
        )
    }

    /// Copies a finished batch within one process.
    fn memcpy(&self) -> Result<Measurement> {
        let state = (vec![1u8; self.batch_bytes()], vec![0; self.batch_bytes()]);
        let copy = |(from, to): &mut (Vec<u8>, Vec<u8>)| {
            to.copy_from_slice(black_box(from));
            Ok(())
        };
        self.measure((Method::Memcpy, 0), state, copy, |(_, to), ()| read_all(to))
    }
}

fn read_all(bytes: &[u8]) {
    let (words, rest) = bytes.as_chunks::<8>();
    let sum = words.iter().fold(0u64, |sum, word| sum.wrapping_add(u64::from_ne_bytes(*word)));
    black_box(rest.iter().fold(sum, |sum, &byte| sum.wrapping_add(byte.into())));
}

fn report(results: &[Measurement], as_json: bool) -> Result<()> {
    let settings =
        || results.iter().filter(|result| matches!(result.method, Method::Workers | Method::InProcess));
    // With no workers the learner would do this work itself, so workers win unless none was tried.
    let has_workers = settings().any(|result| result.workers > 0);
    let candidates = || settings().filter(|result| (result.workers > 0) == has_workers);
    let fastest = candidates().map(|result| result.samples_per_second).fold(0.0, f64::max);
    let good = candidates().filter(|result| result.samples_per_second >= GOOD_ENOUGH * fastest);
    let best = good
        .min_by_key(|result| (result.workers, result.batch_size))
        .ok_or_else(|| Error::invalid("nothing was measured"))?;
    let Measurement { workers, batch_size, samples_per_second: speed, .. } = best;
    if as_json {
        let recommended = json!({"workers": workers, "batch_size": batch_size});
        return print(json!({"samples_per_second": speed, "recommended": recommended, "results": results}));
    }
    print("method      workers   batch    samples/s    GB/s   wait p50      p90      p99 (µs)")?;
    for Measurement {
        method,
        workers,
        batch_size,
        samples_per_second,
        gb_per_second,
        wait_p50_us,
        wait_p90_us,
        wait_p99_us,
    } in results
    {
        let method: &str = (*method).into();
        print(format_args!(
            "{method:<11} {workers:>7} {batch_size:>7} {samples_per_second:>12.0} {gb_per_second:>7.2} \
             {wait_p50_us:>10.1} {wait_p90_us:>8.1} {wait_p99_us:>8.1}"
        ))?;
    }
    print(format_args!(
        "\nrecommended: --workers {workers} --batch-size {batch_size}, which feeds {speed:.0} samples/s"
    ))
}
