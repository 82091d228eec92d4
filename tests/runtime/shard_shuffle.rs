//! The shuffle that mixes a few shards at a time.

use std::collections::BTreeSet;
use std::path::Path;

use ringfeed::{Concat, DType, Dataset, Loader, LoaderBuilder, LoaderState, Mix, MixOptions, Source, Subset};

/// The first rows of epoch 0 of `tokens(_, 0..40)`, with seed 3 and four shards. The Python tests expect them too.
const FIRST_ROWS: [i64; 8] = [1744, 144, 490, 1923, 1743, 125, 498, 1907];

/// Files of 50 windows of one token. Window `n` of file `f` is the token `50 * f + n`.
fn tokens(folder: &Path, files: std::ops::Range<u16>) -> Source {
    let write = |file: u16| {
        let path = folder.join(format!("{file:03}.bin"));
        std::fs::write(&path, Vec::from_iter((50 * file..50 * file + 50).flat_map(u16::to_le_bytes)))
            .unwrap();
        path
    };
    Source::tokens(files.map(write), Some(DType::U16), 1, 1).open().unwrap()
}

fn options() -> LoaderBuilder {
    Loader::builder().batch_size(10).seed(3).workers(2).shuffle_shards(4)
}

fn rows(loader: &mut Loader, batches: usize) -> Vec<i64> {
    loader.epoch().take(batches).flat_map(|batch| batch.unwrap().slice("tokens").unwrap().to_vec()).collect()
}

fn epoch(options: LoaderBuilder, dataset: impl Dataset + Send + 'static) -> Vec<i64> {
    rows(&mut options.open(dataset).unwrap(), usize::MAX)
}

fn files(rows: &[i64]) -> BTreeSet<i64> {
    rows.iter().map(|row| row / 50).collect()
}

fn refusal(options: LoaderBuilder, dataset: impl Dataset + Send + 'static) -> String {
    options.open(dataset).err().unwrap().to_string()
}

tests!(
    fn each_rank_reads_its_own_shards_a_few_at_a_time() {
        let folder = tempfile::tempdir().unwrap();
        let whole = epoch(options(), tokens(folder.path(), 0..40));
        assert_eq!(whole[..8], FIRST_ROWS);
        assert!(whole.len() == 2000 && BTreeSet::from_iter(whole.clone()).into_iter().eq(0..2000));
        assert!(whole.chunks(40).all(|stretch| (4..=6).contains(&files(stretch).len())));
        for rank in 0..2 {
            let own = epoch(options().shard(rank, 2), tokens(folder.path(), 0..40));
            assert!(own.iter().eq(whole.iter().skip(rank).step_by(2)));
            assert_eq!(files(&own).len(), 20);
        }
    }

    fn a_state_goes_on_only_with_the_same_shuffle() {
        let folder = tempfile::tempdir().unwrap();
        let mut loader = options().open(tokens(folder.path(), 0..8)).unwrap();
        let first = rows(&mut loader, usize::MAX);
        let (mut second, state) = (rows(&mut loader, 7), loader.state());
        let rest = rows(&mut loader, usize::MAX);
        drop(loader);
        let named: LoaderState = serde_json::from_str(&serde_json::to_string(&state).unwrap()).unwrap();
        let packed: LoaderState = postcard::from_bytes(&postcard::to_allocvec(&state).unwrap()).unwrap();
        assert!(named == state && packed == state);
        assert_eq!(epoch(options().workers(0).resume(named), tokens(folder.path(), 0..8)), rest);
        second.extend(rest);
        assert!(first != second && first.len() == second.len());

        let other = options().shuffle_shards(8).resume(state.clone());
        assert!(refusal(other, tokens(folder.path(), 0..8)).contains("`shuffle_shards` was 4 and is now 8"));
        let plain = Loader::builder().batch_size(10).seed(3).shuffle(true).resume(state);
        assert!(refusal(plain, tokens(folder.path(), 0..8)).contains("was 4 and is now off"));
    }

    fn joined_chosen_and_mixed_samples_keep_their_shards() {
        let folder = tempfile::tempdir().unwrap();
        let halves = || [tokens(folder.path(), 0..20), tokens(folder.path(), 20..40)];
        assert_eq!(epoch(options(), Concat::new(halves()).unwrap())[..8], FIRST_ROWS);

        let even =
            epoch(options(), Subset::new(Concat::new(halves()).unwrap(), (0..2000).step_by(2)).unwrap());
        assert!(BTreeSet::from_iter(even.clone()).into_iter().eq((0..2000).step_by(2)));
        assert!(even.chunks(20).all(|stretch| files(stretch).len() <= 6));

        let mixed = epoch(options(), Mix::new(halves(), &MixOptions::default()).unwrap());
        assert!(mixed.len() == 2000 && BTreeSet::from_iter(mixed.clone()).into_iter().eq(0..2000));
        assert!(mixed.chunks(80).all(|stretch| files(stretch).len() <= 12));
    }

    fn what_has_no_usable_shards_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let falling = Subset::new(tokens(folder.path(), 0..2), [7, 3]).unwrap();
        assert!(refusal(options(), falling).contains("sort them"));
        assert!(refusal(options().shuffle_shards(0), tokens(folder.path(), 0..2)).contains("1 to 65536"));
        let images =
            Source::image_folder(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/images-v1/data"));
        assert!(refusal(options(), images.open().unwrap()).contains("has no shards"));
    }
);
