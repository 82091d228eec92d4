//! Tokenised text and packed rows, for `_datasets/text.py` and `_datasets/pack.py`.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use ringfeed::internals::Reader;
use ringfeed::internals::text::{
    Corpus, DocumentKind, Encoded, Encoder, PackInput, PackOptions, Packed, SequenceWriter, TextFiles,
    TextOptions, Tokenizer,
};
use ringfeed::{Error, ErrorKind, Packing};

use super::source::{Source, refused, token_type};
use super::storage::{StorageSettings, released, storage_of};
use crate::lock;

/// The column, what a document is, the split, whether bad lines are skipped, and the storage.
type Options = (Option<String>, String, Option<String>, bool, Option<StorageSettings>);
/// A row's length, whether the packing is best-fit, the end token, and the cache's folder.
type Rows = (usize, bool, Option<u32>, Option<PathBuf>);

/// What `Engines` in `_datasets/tokenizer.py` holds.
type Engines = (Option<PyBackedStr>, bool, Option<Py<PyAny>>, Vec<String>);

/// Keeps the first exception of the Python code that a job in Rust calls, on any thread.
#[derive(Default)]
struct Callbacks(Mutex<Option<PyErr>>);

impl Callbacks {
    fn call<T>(&self, code: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, Error> {
        Python::attach(|py| {
            py.check_signals().and_then(|()| code(py)).map_err(|exception| {
                lock(&self.0).get_or_insert(exception);
                Error::new(ErrorKind::Interrupted, "Python raised an exception")
            })
        })
    }

    /// Runs `job` without Python's lock, and raises the exception that ended it, if one did.
    fn run<T: Send>(py: Python<'_>, job: impl Send + FnOnce(&Self) -> Result<T, Error>) -> PyResult<T> {
        let callbacks = Self::default();
        let outcome = released(py, || job(&callbacks))?;
        let exception = lock(&callbacks.0).take();
        exception.map_or_else(|| outcome.map_err(refused), Err)
    }
}

/// What the user's tokenizer makes of one text.
#[derive(FromPyObject)]
enum Answer {
    Problem(String),
    Ids(Vec<u32>),
}

struct OwnEncoder<'a> {
    encode: &'a Py<PyAny>,
    callbacks: &'a Callbacks,
}

impl Encoder for OwnEncoder<'_> {
    fn encode(&self, texts: &[&str], take: &mut Encoded<'_>) -> Result<(), Error> {
        let answers: Vec<Answer> =
            self.callbacks.call(|py| self.encode.bind(py).call1((texts,))?.extract())?;
        if answers.len() != texts.len() {
            return Err(Error::new(ErrorKind::Invalid, "the tokenizer must give one sequence for each text"));
        }
        answers.into_iter().try_for_each(|answer| match answer {
            Answer::Problem(problem) => take(Err(problem)),
            Answer::Ids(ids) => take(Ok(&ids)),
        })
    }
}

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Documents(Arc<Corpus>);

#[pymethods]
impl Documents {
    #[staticmethod]
    fn of_text(
        py: Python<'_>,
        paths: Vec<PathBuf>,
        options: Options,
        key: &[u8],
        engines: Option<Py<PyAny>>,
        reports: (Py<PyAny>, Py<PyAny>),
    ) -> PyResult<Option<Self>> {
        let (column, kind, split, skips, storage) = options;
        let kind = match kind.as_str() {
            "file" => DocumentKind::File,
            "conversation" => DocumentKind::Conversation,
            _ => DocumentKind::Line,
        };
        Callbacks::run(py, |callbacks| {
            let files = TextFiles::list(
                &paths,
                TextOptions { column, kind, split, skips, storage: storage_of(storage) },
                key,
            )?;
            let cached = files.cached()?;
            let (None, Some(engines)) = (&cached, &engines) else { return Ok(cached.map(Self)) };
            let (definition, splits_special_tokens, encode, probes): Engines =
                callbacks.call(|py| engines.bind(py).call0()?.extract())?;
            let (progress, warn) = &reports;
            let own = encode.as_ref().map(|encode| OwnEncoder { encode, callbacks });
            let tokenizer = Tokenizer {
                definition: definition.as_deref(),
                splits_special_tokens,
                own: own.as_ref().map(|own| own as _),
                probes: &probes,
                warn: Some(&|warning| callbacks.call(|py| warn.call1(py, (warning,)).map(drop))),
            };
            let mut report = |done, total| callbacks.call(|py| progress.call1(py, (done, total)).map(drop));
            files.tokenise(&tokenizer, &mut report).map(|corpus| Some(Self(corpus)))
        })
    }

    #[staticmethod]
    fn of_sequences(sequences: &Bound<'_, PyAny>, rows: Rows) -> PyResult<Self> {
        let options = pack_options(&rows)?;
        let mut writer = SequenceWriter::new(rows.3.as_deref(), options.end_token).map_err(refused)?;
        for sequence in sequences.try_iter()? {
            let (ids, labels): (PyReadonlyArray1<'_, i64>, Option<PyReadonlyArray1<'_, i64>>) =
                sequence?.extract()?;
            let labels = labels.as_ref().map(PyReadonlyArray1::as_slice).transpose()?;
            writer.add(ids.as_slice()?, labels).map_err(refused)?;
        }
        writer.finish().map(Self).map_err(refused)
    }

    #[staticmethod]
    fn find_sequences(digest: u64, cache: Option<PathBuf>) -> PyResult<Option<Self>> {
        Ok(SequenceWriter::find(cache.as_deref(), digest).map_err(refused)?.map(Self))
    }

    fn source(&self) -> PyResult<Source> {
        Reader::of_store(Arc::clone(&self.0)).map(Source).map_err(refused)
    }

    fn digest(&self) -> u64 {
        self.0.digest()
    }

    fn skipped(&self) -> u64 {
        self.0.skipped()
    }

    fn lengths<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i64>> {
        let mut start = 0;
        PyArray1::from_iter(
            py,
            self.0.ends().iter().map(|&end| (end - std::mem::replace(&mut start, end)) as i64),
        )
    }
}

/// What is packed: documents, or the paths, the split, the type and the storage of token files.
#[derive(FromPyObject)]
pub enum Packable<'py> {
    Documents(Bound<'py, Documents>),
    TokenFiles(Vec<PathBuf>, Option<String>, Option<String>, Bound<'py, PyAny>),
}

fn pack_options(&(length, is_best_fit, end_token, _): &Rows) -> PyResult<PackOptions> {
    let packing = if is_best_fit { Packing::BestFit } else { Packing::Concatenate };
    let options = PackOptions { length, packing, end_token };
    options.check().map(|()| options).map_err(refused)
}

#[pyfunction]
pub fn pack(py: Python<'_>, data: Packable<'_>, rows: Rows) -> PyResult<(Source, u64)> {
    let options = pack_options(&rows)?;
    let input = match data {
        Packable::Documents(documents) => PackInput::corpus(Arc::clone(&documents.get().0)),
        Packable::TokenFiles(paths, split, dtype, storage) => {
            let dtype = dtype.as_deref().map(token_type).transpose()?;
            let storage = storage_of(storage.extract()?);
            released(py, || PackInput::token_files(&paths, split.as_deref(), dtype, storage))?
                .map_err(refused)?
        }
    };
    Callbacks::run(py, |callbacks| {
        let packed = Packed::open(input, options, rows.3.as_deref(), &mut || callbacks.call(|_| Ok(())))?;
        let tokens = packed.tokens();
        Ok((Source(Reader::of_store(packed)?), tokens))
    })
}
