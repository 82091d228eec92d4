//! `predict`: a trained run's answers in place of an item's features.

use std::path::PathBuf;

use serde::Deserialize;

use super::subject;
use crate::error::BoxError;
use crate::pipeline::{Routine, Turn, Value};
use crate::serve::Predictor;
use crate::tables::{Encoding, Rows, Target};
use crate::tensor::Tensor;

#[derive(Deserialize)]
pub(super) struct Predict {
    run: PathBuf,
    field: Option<String>,
    #[serde(skip)]
    predictor: Option<Predictor>,
}

/// The list as one row of a table, if it is all text.
fn cells_of(values: &[Value]) -> Option<Vec<&str>> {
    values
        .iter()
        .map(|value| if let Value::Text(cell) = value { Some(cell.as_str()) } else { None })
        .collect()
}

fn scale(value: Value, encoding: &Encoding, inputs: &mut Vec<f32>) -> Result<(), String> {
    let rows = match value {
        Value::List(ref values) if let Some(cells) = cells_of(values) => Rows::of_cells(&cells, encoding),
        Value::List(values) => {
            return values.into_iter().try_for_each(|value| scale(value, encoding, inputs));
        }
        Value::Bytes(bytes) => Rows::of_image(&bytes, encoding),
        Value::Tensor(tensor) => {
            Rows::of(tensor.dtype(), tensor.shape().to_vec(), tensor.into_bytes(), encoding)
        }
        Value::Text(_) => Err("a model cannot take text".to_owned()),
    }?;
    rows.scale(0..rows.count(), encoding, inputs);
    Ok(())
}

impl Routine for Predict {
    fn set_up(&mut self, _: &[u8]) -> Result<(), BoxError> {
        self.predictor = Some(Predictor::load(&self.run)?);
        Ok(())
    }

    fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        let mut item = turn.take()?;
        let predictor = self.predictor.as_mut().ok_or("it is not set up")?;
        let features = item.remove(subject(self.field.as_deref(), &item))?;
        let (encoding, mut inputs) = (predictor.encoding.clone(), Vec::new());
        let rows = if item.is_batch() { features.rows().unwrap_or(0) } else { 1 };
        scale(features, &encoding, &mut inputs)?;
        if rows == 0 || inputs.len() != rows * encoding.inputs {
            return Err(
                format!("the model needs {} values for each of its {rows} row(s)", encoding.width()).into()
            );
        }
        let (answers, width) = (predictor.answers(&inputs)?, encoding.answer_width());
        let column = |place: usize| answers.iter().skip(place).step_by(width).copied();
        let shape = if item.is_batch() { vec![rows] } else { Vec::new() };
        if let Target::Classes(classes) = &encoding.target {
            let mut names: Vec<_> =
                column(0).map(|class| Value::from(classes[class as usize].as_str())).collect();
            let names = if item.is_batch() { Value::List(names) } else { names.remove(0) };
            let chances = Tensor::new(&shape, &Vec::from_iter(column(1).map(|chance| chance as f32)))?;
            item = item.with("prediction", names).with("probability", chances);
        } else {
            for place in 0..width {
                let name = if width == 1 { "prediction".to_owned() } else { format!("prediction_{place}") };
                item = item.with(&name, Tensor::new(&shape, &Vec::from_iter(column(place)))?);
            }
        }
        turn.emit(item);
        Ok(())
    }
}
