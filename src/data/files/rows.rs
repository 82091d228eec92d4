//! Rows that arrive in memory, to be given to a trained model.

use std::ops::Range;

use super::array::{Array, Header, Number};
use super::input::{Bytes, Input};
use super::table::Values;
use super::{Encoding, Table, features::Features, npy};
use crate::data::source::Value;
use crate::error::ReadError;
use crate::tensor::DType;

/// Rows of features as the training data had them, checked against an encoding.
pub struct Rows(Array);

impl Encoding {
    /// The numbers in a row, which for tokens are fewer than the inputs.
    pub fn width(&self) -> usize {
        self.media.window.map_or(self.inputs, |window| window as usize)
    }

    /// That of an image after its transform, or else of a flat row.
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
    /// From a tensor's elements.
    pub fn of(dtype: DType, shape: Vec<usize>, bytes: Vec<u8>, encoding: &Encoding) -> Result<Self, String> {
        let number = match dtype {
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => Number::Unsigned(dtype.size()),
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => Number::Signed(dtype.size()),
            DType::F16 | DType::F32 | DType::F64 => Number::Float(dtype.size()),
            DType::Bf16 => return Err("bf16 values cannot be read; convert them to f32".to_owned()),
        };
        let header = Header::native(number, shape);
        header.data_len()?;
        Self::new(Array::new(header, Bytes::new(bytes)), encoding)
    }

    /// From numbers that were written as text. Those of a table are rounded as its file's were.
    pub fn of_numbers(mut values: Vec<f64>, shape: Vec<usize>, encoding: &Encoding) -> Result<Self, String> {
        if encoding.columns.is_some() {
            values.iter_mut().for_each(|value| *value = f64::from(*value as f32));
        }
        let header = Header::native(Number::Float(8), shape);
        header.data_len()?;
        Self::new(Array::new(header, Bytes::of(values)), encoding)
    }

    /// From the contents of a `.npy` file.
    pub fn of_npy(
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
        encoding: &Encoding,
    ) -> Result<Self, String> {
        match npy::read(&Input { path: "the .npy body".into(), bytes: Bytes::new(bytes) })
            .map_err(|error| error.to_string())?
        {
            Values::Numbers(array) => Self::new(array, encoding),
            Values::Names { .. } => Err("the array holds text, where features must be numbers".to_owned()),
        }
    }

    /// From the contents of an image file.
    pub fn of_image(bytes: &[u8], encoding: &Encoding) -> Result<Self, String> {
        let transform = encoding.media.plain_transform().map_err(|error| error.to_string())?;
        let transform = transform.ok_or("this is an image, and the model was not trained on image files")?;
        let image = Value::of_file(bytes, &transform, encoding.media.exif_rotate == Some(true), 0)
            .map_err(|failure| failure.to_string())?;
        let dtype = transform.output().dtype();
        Self::of(dtype, image.shape(), image.to_bytes(dtype), encoding)
    }

    /// The first axis counts the rows, unless the whole array is one.
    fn new(array: Array, encoding: &Encoding) -> Result<Self, String> {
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
        if vocabulary.is_some() || matches!(array.number(), Number::Float(_)) {
            let is_usable = |value: &f64| match vocabulary {
                Some(tokens) => value.fract() == 0.0 && (0.0..tokens as f64).contains(value),
                None => (*value as f32).is_finite(),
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
        Ok(Self(array))
    }

    pub fn count(&self) -> usize {
        self.0.rows()
    }

    /// Appends the model's inputs for `rows`.
    pub fn scale(&self, rows: Range<usize>, encoding: &Encoding, inputs: &mut Vec<f32>) {
        let mut values = vec![0.0; self.0.width()];
        for row in rows {
            self.0.read(row, 0, &mut values);
            let start = inputs.len();
            if encoding.media.window.is_some() {
                inputs.resize(start + encoding.inputs, 0.0);
                let places = inputs[start..].chunks_exact_mut(encoding.inputs / values.len());
                places.zip(&values).for_each(|(place, &token)| place[token as usize] = 1.0);
            } else {
                inputs.extend(
                    values.iter().enumerate().map(|(column, &value)| encoding.scaling.apply(column, value)),
                );
            }
        }
    }
}

/// One row of a table.
pub enum Raw {
    /// The contents of its file.
    Image(Vec<u8>),
    Numbers(Vec<f64>),
}

impl Table {
    /// A row's features as they were read.
    pub fn raw(&self, row: usize) -> Result<Raw, ReadError> {
        self.unreadable.get(&row).cloned().map_or(Ok(()), Err)?;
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
        Ok(Raw::Numbers(values))
    }

    /// A row's label, if it is a name or one number.
    pub fn label(&self, row: usize) -> Option<String> {
        match self.labels.as_ref().filter(|_| !self.unlabelled.contains_key(&row))? {
            Values::Names { names, codes } => Some(names[codes[row] as usize].clone()),
            Values::Numbers(array) => {
                let mut value = [0.0];
                array.read(row, 0, &mut value);
                (array.width() == 1).then(|| value[0].to_string())
            }
        }
    }
}
