//! Rows that arrive in memory, to be given to a trained model.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::array::{Array, Header};
use super::columns::LabelPresence;
use super::contents::Contents;
use super::features::for_each_token;
use super::input::{Input, bytes_of};
use super::table::Values;
use super::{Encoding, Table, delimited, features::Features, npy};
use crate::error::ReadError;
use crate::formats::NumberType;
use crate::loader::source::Value;
use crate::tensor::DType;

/// Rows of features as the training data had them, checked against an encoding.
pub struct Rows {
    array: Array,
    contents: Arc<Contents>,
}

impl Encoding {
    /// The numbers in a row, which for tokens and categories are fewer than the inputs.
    pub fn width(&self) -> usize {
        self.media.window.map_or(self.features(), |window| window as usize)
    }

    /// Whether the training data was a table with names or rules for its columns, so that a value in a
    /// request may be text or missing.
    pub fn takes_cells(&self) -> bool {
        self.columns.is_some() || !self.rules().is_empty()
    }

    /// What takes the cells of rows that are like the training data's.
    pub fn contents(&self) -> Contents {
        Contents::new(&self.readings())
    }

    /// The shape of one input: an image after its transform, or else a flat row.
    pub fn shape(&self) -> Vec<usize> {
        let transform = self.media.plain_transform().ok().flatten();
        let image =
            transform.and_then(|transform| Some(transform.output().shape(transform.fixed_size()?).into()));
        image.unwrap_or(vec![self.width()])
    }

    /// The numbers that a predictor gives for a row.
    pub fn answer_width(&self) -> usize {
        if let super::Target::Classes(_) = self.target { 2 } else { self.outputs() }
    }
}

impl Rows {
    /// Makes rows of a tensor's elements.
    pub fn of(dtype: DType, shape: Vec<usize>, bytes: Vec<u8>, encoding: &Encoding) -> Result<Self, String> {
        if dtype == DType::Bf16 {
            return Err("bf16 values cannot be read; convert them to f32".to_owned());
        }
        let header = Header::native(NumberType::Plain(dtype), shape);
        header.data_len()?;
        Self::new(Array::new(header, Bytes::from_owner(bytes)), None, encoding)
    }

    /// Makes rows of values that were written as text, and that `contents` has taken. Those of a table are
    /// rounded as its file's were.
    pub fn of_values(
        mut values: Vec<f64>,
        shape: Vec<usize>,
        contents: Contents,
        encoding: &Encoding,
    ) -> Result<Self, String> {
        if encoding.takes_cells() {
            for value in &mut values {
                *value = f64::from(*value as f32);
            }
        }
        let header = Header::native(NumberType::F64, shape);
        header.data_len()?;
        Self::new(Array::new(header, bytes_of(values)), Some(Arc::new(contents)), encoding)
    }

    /// Makes one row of its cells.
    pub fn of_cells(cells: &[&str], encoding: &Encoding) -> Result<Self, String> {
        let mut contents = encoding.contents();
        let take = |(place, cell): (usize, &&str)| {
            contents.take_text(place, cell).map_err(|problem| format!("value {place} (from 0) {problem}"))
        };
        let values = cells.iter().enumerate().map(take).collect::<Result<_, _>>()?;
        Self::of_values(values, vec![1, cells.len()], contents, encoding)
    }

    /// Reads the rows in the contents of a CSV or TSV file.
    pub fn of_text(text: &str, encoding: &Encoding) -> Result<Self, String> {
        let input = Input { path: "the CSV body".into(), bytes: Bytes::from_owner(text.to_owned()) };
        let table = delimited::read_table(&input, &encoding.hints(), LabelPresence::IfPresent);
        let Table { features: Features::Array(array), contents, .. } =
            table.map_err(|error| error.to_string())?
        else {
            return Err("the CSV body holds no rows".to_owned());
        };
        Self::new(array, contents, encoding)
    }

    /// Reads the rows in the contents of a `.npy` file.
    pub fn of_npy(
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
        encoding: &Encoding,
    ) -> Result<Self, String> {
        match npy::read(&Input { path: "the .npy body".into(), bytes: Bytes::from_owner(bytes) })
            .map_err(|error| error.to_string())?
        {
            Values::Numbers(array) => Self::new(array, None, encoding),
            Values::Names { .. } | Values::LastTokens { .. } => {
                Err("the array holds text, where features must be numbers".to_owned())
            }
        }
    }

    /// Makes one row of the contents of an image file.
    pub fn of_image(bytes: &[u8], encoding: &Encoding) -> Result<Self, String> {
        let transform = encoding.media.plain_transform().map_err(|error| error.to_string())?;
        let transform = transform.ok_or("this is an image, and the model was not trained on image files")?;
        let image = Value::of_file(bytes, &transform, encoding.media.exif_rotate == Some(true), 0)
            .map_err(|failure| failure.to_string())?;
        let dtype = transform.output().dtype();
        Self::of(dtype, image.shape(), image.to_bytes(dtype), encoding)
    }

    /// Checks `array` against `encoding`. The first axis counts the rows, unless the whole array is one. Only
    /// with `contents` is NaN a gap.
    fn new(array: Array, contents: Option<Arc<Contents>>, encoding: &Encoding) -> Result<Self, String> {
        if let Some(contents) = &contents {
            encoding.check_gaps(contents)?;
        }
        let (width, shape) = (encoding.width(), array.shape().to_vec());
        let array = match array.width() {
            found if found == width => array,
            found if found * array.rows() == width => array.into_row(),
            _ => return Err(format!("the shape is {shape:?}, and the model needs rows of {width} values")),
        };
        if let [_, rows, columns, 3] = *array.shape()
            && encoding.shape() == [3, rows, columns]
            && (rows, columns) != (3, 3)
        {
            return Err(format!("the shape is {shape:?}, and the model needs the channels first"));
        }
        let vocabulary = encoding.media.window.map(|window| encoding.inputs / window as usize);
        if vocabulary.is_some() || array.number().is_float() {
            let is_usable = |value: &f64| match vocabulary {
                Some(tokens) => value.fract() == 0.0 && (0.0..tokens as f64).contains(value),
                None => (*value as f32).is_finite() || value.is_nan() && contents.is_some(),
            };
            let mut values = vec![0.0; width];
            for row in 0..array.rows() {
                array.read(row, 0, &mut values);
                if let Some(at) = values.iter().position(|value| !is_usable(value)) {
                    return Err(format!(
                        "value {at} of row {row} (both from 0) is {:?}, which the model cannot take",
                        values[at]
                    ));
                }
            }
        }
        Ok(Self { array, contents: contents.unwrap_or_default() })
    }

    pub fn count(&self) -> usize {
        self.array.rows()
    }

    /// Appends the model's inputs for `rows`.
    pub fn scale(&self, rows: Range<usize>, encoding: &Encoding, inputs: &mut Vec<f32>) {
        let mut values = vec![0.0; self.array.width()];
        for row in rows {
            self.array.read(row, 0, &mut values);
            let start = inputs.len();
            inputs.resize(start + encoding.inputs, 0.0);
            if encoding.media.window.is_some() {
                let places = inputs[start..].chunks_exact_mut(encoding.inputs / values.len());
                for (one_hot, &token) in places.zip(&values) {
                    one_hot[token as usize] = 1.0;
                }
            } else {
                encoding.encode(&self.contents, &values, &mut inputs[start..]);
            }
        }
    }
}

/// One row of a table.
pub enum Raw {
    /// The contents of its file.
    Image(Vec<u8>),
    Numbers(Vec<f64>),
    /// The row of a table that has text or gaps. A gap is empty.
    Cells(Vec<String>),
}

impl Table {
    /// A row's features as they were read.
    pub fn raw(&self, row: usize) -> Result<Raw, ReadError> {
        if let Some(problem) = self.unreadable.get(&row) {
            return Err(problem.as_str().into());
        }
        let mut values = Vec::new();
        match &self.features {
            Features::Image { plain, .. } => {
                return plain.stored(row, 0, |cell| Ok(Raw::Image(cell.bytes.clone())));
            }
            Features::Tokens { reader, .. } => {
                super::features::for_each_in_row(reader, row, |token| values.push(token))?;
                values.pop();
            }
            features => {
                values.resize(features.width(), 0.0);
                features.read(row, &mut values)?;
            }
        }
        let Some(contents) = self.contents.as_ref().filter(|contents| !contents.is_plain()) else {
            return Ok(Raw::Numbers(values));
        };
        Ok(Raw::Cells(
            values.iter().enumerate().map(|(place, &value)| contents.text(place, value).into()).collect(),
        ))
    }

    /// A row's label, if it is a name or one number.
    pub fn label(&self, row: usize) -> Option<String> {
        match self.labels.as_ref().filter(|_| !self.unlabelled.contains_key(&row))? {
            Values::Names { names, codes } => Some(names[codes[row] as usize].clone()),
            Values::LastTokens { vocabulary, .. } => {
                let last = for_each_token(self.features.reader()?, row, *vocabulary, |_| {});
                last.ok().map(|token| token.to_string())
            }
            Values::Numbers(array) => {
                let mut value = [0.0];
                array.read(row, 0, &mut value);
                (array.width() == 1).then(|| value[0].to_string())
            }
        }
    }
}
