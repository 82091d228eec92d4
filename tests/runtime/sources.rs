//! `Source` through the crate's own interface. The Python tests compare its results with Pillow's.

use ringfeed::{DType, Loader, OnError, Source, Transform};

use crate::support::*;

const IMAGES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/images-v1/data");

fn batches(source: Source, workers: usize, mut between: impl FnMut()) -> Vec<(Vec<u64>, Vec<u8>)> {
    let mut loader = Loader::builder().batch_size(3).shuffle(true).workers(workers).open(source).unwrap();
    let mut found = Vec::new();
    for _ in 0..3 {
        for batch in loader.epoch().map(Result::unwrap) {
            let labels = batch.indices().iter().map(|&index| index as i64 / 5);
            assert!(labels.eq(batch.slice::<i64>("label").unwrap().iter().copied()));
            assert_eq!(batch.view::<u8>("image").unwrap().shape()[1..], [3, 4, 6]);
            found.push((batch.indices().to_vec(), batch.slice("image").unwrap().to_vec()));
            between();
        }
    }
    found
}

tests!(
    fn augmented_images_depend_on_neither_the_cache_nor_the_workers_nor_their_deaths() {
        let transform = Transform::new().random_resized_crop(4, 6).random_horizontal_flip(0.5);
        let open =
            |cache| Source::image_folder(IMAGES).transform(transform.clone()).cache(cache).open().unwrap();
        assert_eq!(open(0).classes(), ["dark", "light"]);
        assert_eq!(batches(open(1 << 20), 2, || kill_own("rf:prefetch-1")), batches(open(0), 0, || ()));
    }

    fn a_damaged_image_is_named_or_left_out() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("cats")).unwrap();
        std::fs::copy(format!("{IMAGES}/dark/0.png"), folder.path().join("cats/good.png")).unwrap();
        std::fs::write(folder.path().join("cats/torn.jpg"), b"\xff\xd8\xff").unwrap();
        let first = |policy| {
            let source = Source::image_folder(folder.path()).open().unwrap();
            Loader::builder().batch_size(2).on_error(policy).open(source).unwrap().epoch().next().unwrap()
        };
        assert!(first(OnError::Fail).unwrap_err().to_string().contains("cats/torn.jpg"));
        assert_eq!(first(OnError::Skip(1)).unwrap().indices(), [0]);
    }

    fn a_token_file_is_cut_into_windows() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, (0..9u16).flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
        let source = Source::tokens([file.path()], DType::U16, 4, 2).open().unwrap();
        let batch = Loader::builder().batch_size(9).open(source).unwrap().epoch().next().unwrap().unwrap();
        assert_eq!(batch.slice::<i64>("tokens").unwrap(), [0, 1, 2, 3, 2, 3, 4, 5, 4, 5, 6, 7]);
    }
);
