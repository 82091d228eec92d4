//! `Text` and `Pack` through the crate's own interface. The Python tests compare them with transformers.

use ringfeed::{DType, Dataset, ErrorKind, Loader, OnError, Pack, Packing, Text};

fn fields(pack: Pack) -> [Vec<i64>; 3] {
    let mut loader = Loader::builder().batch_size(pack.len()).workers(1).open(pack).unwrap();
    let batch = loader.epoch().next().unwrap().unwrap();
    ["input_ids", "labels", "position_ids"].map(|name| batch.slice(name).unwrap().to_vec())
}

tests!(
    fn sequences_and_token_files_give_the_same_rows() {
        let folder = tempfile::tempdir().unwrap();
        let (file, builder) = (
            folder.path().join("a.bin"),
            Pack::builder(4, Some(0)).storage(ringfeed::Storage::new().cache(folder.path())),
        );
        std::fs::write(&file, [8, 0, 5, 6, 7, 0, 9, 0]).unwrap();
        for (packing, expected) in [
            (
                Packing::Concatenate,
                [[8, 0, 5, 6, 7, 0, 9, 0], [-100, 0, -100, 6, -100, 0, -100, 0], [0, 1, 0, 1, 0, 1, 0, 1]],
            ),
            (
                Packing::BestFit,
                [[8, 0, 9, 0, 5, 6, 7, 0], [-100, 0, -100, 0, -100, 6, 7, 0], [0, 1, 0, 1, 0, 1, 2, 3]],
            ),
        ] {
            let builder = builder.clone().packing(packing);
            assert_eq!(fields(builder.clone().sequences([&[8][..], &[5, 6, 7, 0], &[9]]).unwrap()), expected);
            assert_eq!(fields(builder.token_files([&file], DType::U8).unwrap()), expected);
        }
        assert_eq!(builder.sequences([[-1]]).unwrap_err().kind(), ErrorKind::Invalid);
    }

    fn a_loader_can_fork_straight_after_tokenising() {
        let folder = tempfile::tempdir().unwrap();
        let [lines, tokenizer] = ["a.jsonl", "tokenizer.json"].map(|name| folder.path().join(name));
        std::fs::write(&lines, "{\"body\": \"a b\"}\n{\n{\"body\": \"b\"}").unwrap();
        let model = r#"{"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2}, "unk_token": "?"}"#;
        let parts = r#""version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}"#;
        std::fs::write(&tokenizer, format!(r#"{{{parts}, "model": {model}}}"#)).unwrap();
        let builder = || {
            Text::builder([&lines], &tokenizer)
                .column("body")
                .storage(ringfeed::Storage::new().cache(folder.path()))
        };
        assert!(builder().open().unwrap_err().to_string().starts_with("line 2 of"));
        assert!(builder().on_error(OnError::Skip(0)).open().is_err());
        let text = builder().on_error(OnError::Skip(1)).open().unwrap();
        assert_eq!((text.len(), text.skipped(), text.document(0).unwrap()), (2, 1, vec![1, 2]));
        assert!(text.document(2).is_err());
        assert_eq!(fields(Pack::builder(3, Some(9)).text(&text).unwrap())[0], [1, 2, 9, 2, 9, 9]);
    }
);
