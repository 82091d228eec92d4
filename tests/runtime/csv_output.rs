//! A pipeline's `write` routine leaves out no field, and leaves nothing of an earlier run.

use std::path::Path;

use ringfeed::BoxError;
use ringfeed::pipeline::{Item, Pipeline, Queue, Routine, Spec, Turn};
use serde::Deserialize;

/// Emits `rows` items. All but the first have the field `late`.
#[derive(Deserialize)]
struct Uneven {
    rows: u64,
}

impl Routine for Uneven {
    fn is_source(&self) -> bool {
        true
    }

    fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        let item = Item::new().with("row", turn.number() as i64);
        match turn.number() {
            row if row == self.rows => turn.end(),
            0 => turn.emit(item),
            _ => turn.emit(item.with("late", "x")),
        }
        Ok(())
    }
}

fn written(file: &Path, rows: i64, write: Spec) -> ringfeed::Result<String> {
    Pipeline::new()
        .register("uneven", |uneven: Uneven| Ok(uneven))
        .queue("rows", Queue::new(5))
        .routine("uneven", Spec::new("uneven").set("rows", rows).output("rows"))
        .routine("write", write.set("path", file).input("rows"))
        .run()?;
    Ok(std::fs::read_to_string(file).unwrap())
}

tests!(
    fn a_field_that_the_first_row_lacked_is_refused_unless_the_columns_are_chosen() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let error = written(file.path(), 2, Spec::new("write")).unwrap_err().to_string();
        assert!(error.contains("no column `late`") && error.contains("set `columns`"), "{error}");
        assert_eq!(
            written(file.path(), 2, Spec::new("write").set("columns", ["row"])).unwrap(),
            "row\n0\n1\n"
        );
    }

    fn a_stream_with_no_rows_empties_the_file_of_an_earlier_run() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(written(file.path(), 1, Spec::new("write")).unwrap(), "row\n0\n");
        assert_eq!(written(file.path(), 0, Spec::new("write")).unwrap(), "");
    }
);
