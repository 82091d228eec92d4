//! The command's tables and arrays, and the rows that `serve` is sent.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::saved;
use crate::error::{Error, Result};
use crate::loader::{Loader, OnError};
use crate::tables::{self, Encoding, Examples, Hints, Purpose, Rows, Task};

/// Does all that `train` does with its data, up to the first batches. Data without labels has no encoding.
fn read(path: &Path) -> Result<Option<Arc<Encoding>>> {
    let hints = Hints::default();
    let table = tables::open(Some(path), None, &hints, Purpose::Predicting)?.main;
    table.check_values()?;
    for row in 0..table.rows().min(20) {
        let _ = table.raw(row);
    }
    if !table.has_labels() {
        return Ok(None);
    }
    let encoding = Arc::new(Encoding::fit(&table, &Vec::from_iter(0..table.rows()), Task::Auto, &hints)?);
    let examples = Examples::new(&Arc::new(table), &encoding)?;
    let mut loader = Loader::builder().batch_size(4).workers(0).on_error(OnError::Fail).open(examples)?;
    for batch in loader.epoch().take(5) {
        batch?;
    }
    Ok(Some(encoding))
}

pub fn delimited(bytes: &[u8], folder: &Path) -> Result<()> {
    read(&saved(folder, "data.csv", bytes)).map(drop)
}

pub fn arrays(bytes: &[u8], folder: &Path) -> Result<()> {
    let name = match bytes {
        [b'P', b'K', ..] => "data.npz",
        [0, 0, ..] => "data.idx",
        _ => "data.npy",
    };
    read(&saved(folder, name, bytes)).map(drop)
}

pub fn request(bytes: &[u8], folder: &Path) -> Result<()> {
    static ENCODING: OnceLock<Arc<Encoding>> = OnceLock::new();
    let table = include_bytes!("../../tests/fixtures/fuzz/csv/plain.csv");
    let encoding = ENCODING.get_or_init(|| read(&saved(folder, "data.csv", table)).unwrap().unwrap());
    let rows = match bytes {
        [0x93, ..] => Rows::of_npy(bytes.to_vec(), encoding),
        _ => crate::serve::json_rows(bytes, encoding),
    };
    let rows = rows.map_err(Error::invalid)?;
    rows.scale(0..rows.count(), encoding, &mut Vec::new());
    Ok(())
}
