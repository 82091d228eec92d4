//! Feeds damaged copies of valid inputs to the parsers that are written here. None may panic, hang or
//! exhaust the memory. `RINGFEED_FUZZ_CASES` and `RINGFEED_FUZZ_SEED` turn this into the long test.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use crate::error::{Result, catch_panic};
use crate::loader::{Loader, OnError};
use crate::tables::{self, Encoding, Examples, Hints, Purpose, Rows, Task};

const SEEDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/fuzz");
const WORDS: [&[u8]; 16] = [
    b"\0\0\0\0",
    b"\xff\xff\xff\xff\xff\xff\xff\xff",
    b"\xff\xff\xff\x7f",
    b"\x80",
    b"-1",
    b"0",
    b"1e999",
    b"nan",
    b"99999999999999999999",
    b"4294967296",
    b"\"",
    b"\n",
    b",",
    b"[",
    b"]",
    "é".as_bytes(),
];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(format!("RINGFEED_FUZZ_{name}")).map_or(default, |value| value.parse().unwrap())
}

fn damage(bytes: &mut Vec<u8>, random: &mut Pcg64) {
    // Headers and footers are where the structure is.
    let reach = if random.random() { bytes.len().min(160) } else { bytes.len() };
    let reach = random.random_range(0..=reach);
    let at = if random.random_ratio(2, 3) { reach } else { bytes.len() - reach };
    let (word, end) =
        (WORDS[random.random_range(0..WORDS.len())], bytes.len().min(at + random.random_range(1..40)));
    match random.random_range(0..12) {
        0 => bytes.truncate(at),
        1 => drop(bytes.drain(at..end)),
        2 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
        3 => drop(bytes.splice(at..at, word.iter().copied())),
        4..=6 => bytes[at..].iter_mut().zip(word).for_each(|(byte, new)| *byte = *new),
        _ if at == bytes.len() => {}
        7..=8 => bytes[at] = random.random(),
        _ => bytes[at] ^= 1 << random.random_range(0..8),
    }
}

/// Gives `parse` the seed file, which it must accept, and then damaged copies under the same name.
fn fuzz<T>(name: &str, parse: impl Fn(&Path) -> Result<T>) {
    static KEPT: AtomicUsize = AtomicUsize::new(0);
    let (folder, seed) = (tempfile::tempdir().unwrap(), std::fs::read(Path::new(SEEDS).join(name)).unwrap());
    let (path, mut random, mut refused) =
        (folder.path().join(name), Pcg64::seed_from_u64(setting("SEED", 0)), 0);
    std::fs::write(&path, &seed).unwrap();
    parse(&path).unwrap();
    for _ in 0..setting("CASES", 150) {
        let mut bytes = seed.clone();
        for _ in 0..random.random_range(1..4) {
            damage(&mut bytes, &mut random);
        }
        std::fs::write(&path, &bytes).unwrap();
        match catch_panic(|| parse(&path).is_err()) {
            Ok(is_refused) => refused += u64::from(is_refused),
            Err(panic) => {
                let kept = std::env::temp_dir().join(format!("fuzz-{}-{name}", KEPT.fetch_add(1, Relaxed)));
                std::fs::write(&kept, bytes).unwrap();
                panic!("{} gives a panic: {panic}", kept.display());
            }
        }
    }
    println!("{name}: {refused} refused");
}

/// Does all that `train` does with its data, up to the first batches.
fn read(path: &Path) -> Result<Arc<Encoding>> {
    let mut hints = Hints::default();
    hints.media.window = path.to_string_lossy().contains("tokens").then_some(3);
    hints.media.transform = Some("resize=4x4".to_owned());
    let table = tables::open(Some(path), None, &hints, Purpose::Predicting)?.main;
    table.check_values()?;
    for row in 0..table.rows().min(20) {
        let _ = table.raw(row);
    }
    if !table.has_labels() {
        return Ok(encoding());
    }
    let encoding = Arc::new(Encoding::fit(&table, &Vec::from_iter(0..table.rows()), Task::Auto, &hints)?);
    let examples = Examples::new(&Arc::new(table), &encoding)?;
    let mut loader = Loader::builder().batch_size(4).workers(0).on_error(OnError::Fail).open(examples)?;
    for batch in loader.epoch().take(5) {
        batch?;
    }
    Ok(encoding)
}

/// The encoding of a table with the columns `a`, `b` and `c`.
fn encoding() -> Arc<Encoding> {
    static ENCODING: std::sync::OnceLock<Arc<Encoding>> = std::sync::OnceLock::new();
    Arc::clone(ENCODING.get_or_init(|| read(&Path::new(SEEDS).join("plain.csv")).unwrap()))
}

fn bytes(path: &Path) -> Vec<u8> {
    std::fs::read(path).unwrap()
}

macro_rules! targets {
    ($($test:ident: $($name:literal)* => $parse:expr;)*) => {$(
        #[test]
        fn $test() {
            $(fuzz($name, $parse);)*
        }
    )*};
}

targets! {
    text_tables: "plain.csv" "spreadsheet.csv" => read;
    arrays: "fortran.npy" "named.npz" "images.idx" => read;
    parquet: "numbers.parquet" "images.parquet" => read;
    shards_tensors_and_tokens: "shard.tar" "tensors.safetensors" "tokens.npy" "tokens.bin" => read;
    images: "baseline.jpg" "progressive.jpg" "palette.png" => |path| {
        let transform = crate::Transform::new().random_resized_crop(4, 4);
        crate::loader::source::Value::of_file(&bytes(path), &transform, true, 1).map_err(crate::Error::invalid)
    };
    transforms: "transform.txt" => |path| {
        let transform = crate::Transform::parse(&String::from_utf8_lossy(&bytes(path))).map_err(crate::Error::invalid)?;
        crate::transforms::ImagePlan::new(&transform, 30, 40, 1).map_err(crate::Error::invalid)
    };
    request_bodies: "rows.json" "records.json" "fortran.npy" => |path| {
        let (body, encoding) = (bytes(path), encoding());
        let rows = if body.starts_with(b"\x93") { Rows::of_npy(body, &encoding) } else { crate::serve::json_rows(&body, &encoding) };
        rows.map(|rows| rows.scale(0..rows.count(), &encoding, &mut Vec::new())).map_err(crate::Error::invalid)
    };
    pipelines: "pipeline.toml" => |path| crate::pipeline::Pipeline::load(path)?.check();
    reports: "metrics.jsonl" => |path| crate::observe::report::page(&[path.parent().unwrap().to_owned()]);
}
