//! `Source` through the crate's own interface. The Python tests compare its results with Pillow's.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ringfeed::{BoxFormat, ColumnRole, DType, Loader, OnError, Source, Transform};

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

fn png(width: u32, colour: png::ColorType, pixels: &[u8]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width, 1);
    encoder.set_color(colour);
    encoder.write_header().unwrap().write_image_data(pixels).unwrap();
    file
}

/// A shard of one sample: a photo of two pixels, its mask, and a box around its left half.
fn annotated_shard() -> tempfile::NamedTempFile {
    let header = format!("{:<117}\n", "{'descr': '|u1', 'fortran_order': False, 'shape': (4,), }");
    let members = [
        ("a.png", png(2, png::ColorType::Rgb, &[200, 0, 0, 0, 0, 200])),
        ("a.parts.png", png(2, png::ColorType::Grayscale, &[20, 3])),
        ("a.box.npy", [b"\x93NUMPY\x01\0\x76\0", header.as_bytes(), &[0, 0, 1, 1]].concat()),
    ];
    let mut shard = tar::Builder::new(tempfile::NamedTempFile::with_suffix(".tar").unwrap());
    for (name, bytes) in members {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        shard.append_data(&mut header, name, &bytes[..]).unwrap();
    }
    shard.into_inner().unwrap()
}

tests!(
    fn a_decoders_panic_is_an_error_and_reaches_the_programs_own_hook() {
        static PANICS: AtomicUsize = AtomicUsize::new(0);
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(|_| _ = PANICS.fetch_add(1, Relaxed)));
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/damaged/negative-offset.parquet");
        let error = match Source::parquet([path]).open() {
            Ok(source) => Loader::builder().workers(0).open(source).unwrap().epoch().find_map(Result::err),
            Err(error) => Some(error),
        };
        std::panic::set_hook(usual);
        assert!(error.unwrap().to_string().contains("cannot be read"));
        assert!(PANICS.load(Relaxed) > 0);
    }

    fn a_mask_keeps_its_values_and_a_box_needs_a_role_to_follow_its_image() {
        let shard = annotated_shard();
        let transform =
            Transform::new().resize(1, 4).random_horizontal_flip(1.0).normalize([0.5; 3], [0.5; 3]);
        let builder = || Source::tar_shards([shard.path()]).transform(transform.clone());
        assert!(builder().open().unwrap_err().to_string().contains("`box.npy` looks like boxes"));
        let source = builder().role("box.npy", ColumnRole::Boxes(BoxFormat::Xyxy)).open().unwrap();
        let batch = Loader::builder().batch_size(1).open(source).unwrap().epoch().next().unwrap().unwrap();
        assert_eq!(batch.slice::<u8>("parts").unwrap(), [3, 3, 20, 20]);
        assert_eq!(batch.slice::<f32>("box.npy").unwrap(), [2.0, 0.0, 4.0, 1.0]);
    }

    fn listed_images_come_in_their_order_with_their_labels() {
        let paths = ["light/0.png", "dark/0.png"].map(|name| format!("{IMAGES}/{name}"));
        assert!(Source::images(&paths, [7]).open().unwrap_err().to_string().contains("2 paths and 1 labels"));
        let source = Source::images(&paths, [7, 2]).transform(Transform::new().resize(1, 1)).open().unwrap();
        let batch = Loader::builder().batch_size(2).open(source).unwrap().epoch().next().unwrap().unwrap();
        assert_eq!(batch.slice::<i64>("label").unwrap(), [7, 2]);
        let pixels = batch.slice::<u8>("image").unwrap();
        assert!(pixels[0] > pixels[3]);
    }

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
