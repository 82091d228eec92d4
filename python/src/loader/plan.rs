//! A transform's steps for images, masks and boxes that Python holds.

use numpy::{PyArray1, PyReadonlyArray1, PyReadonlyArray3};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringfeed::internals::Value;
use ringfeed::internals::images::ImagePlan;
use ringfeed::{AutoAugmentPolicy, ColumnRole, Transform};

use super::source::image_array;
use crate::raised;

/// A height and a width.
type Sides = (usize, usize);

pub fn transform_of(recipe: &str) -> PyResult<Transform> {
    serde_json::from_str(recipe)
        .map_err(|cause| PyValueError::new_err(format!("the transform is invalid: {cause}")))
}

#[pyfunction]
pub fn recipe_problem(recipe: &str) -> Option<String> {
    match serde_json::from_str::<Transform>(recipe) {
        Ok(transform) => transform.check().err(),
        Err(cause) => Some(cause.to_string()),
    }
}

#[pyfunction]
pub fn auto_augment_pairs(name: &str) -> Option<String> {
    let policy: AutoAugmentPolicy = serde_json::from_value(name.into()).ok()?;
    serde_json::to_string(&policy.pairs()).ok()
}

/// A transform with its random choices settled for one image.
#[pyclass(frozen, module = "ringfeed._native")]
pub struct TransformPlan {
    transform: Transform,
    plan: ImagePlan,
}

#[pymethods]
impl TransformPlan {
    #[new]
    fn new(recipe: &str, height: usize, width: usize, seed: u64) -> PyResult<Self> {
        let transform = transform_of(recipe)?;
        let plan = ImagePlan::new(&transform, height, width, seed).map_err(PyValueError::new_err)?;
        Ok(Self { transform, plan })
    }

    #[getter]
    fn size(&self) -> Sides {
        (self.plan.size.height, self.plan.size.width)
    }

    fn pixels<'py>(&self, rgb: PyReadonlyArray3<'py, u8>) -> PyResult<Bound<'py, PyAny>> {
        image_array(rgb.py(), &Value::of_pixels(rgb.as_slice()?, &self.plan, &self.transform))
    }

    fn floats<'py>(&self, planes: PyReadonlyArray1<'py, f32>) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let result = self.plan.apply_to_floats(planes.as_slice()?).map_err(PyValueError::new_err)?;
        Ok(PyArray1::from_vec(planes.py(), result))
    }

    fn mask<'py>(
        &self,
        planes: PyReadonlyArray1<'py, u8>,
        height: usize,
        width: usize,
        element: usize,
    ) -> PyResult<(Bound<'py, PyArray1<u8>>, Sides)> {
        let followed = self.plan.follow_mask(planes.as_slice()?, (height, width), element);
        let (bytes, size) = followed.map_err(PyValueError::new_err)?;
        Ok((PyArray1::from_vec(planes.py(), bytes), (size.height, size.width)))
    }

    fn boxes(&self, boxes: Vec<[f64; 4]>, role: &str) -> PyResult<Vec<[f64; 4]>> {
        let ColumnRole::Boxes(format) = role.parse().map_err(raised)? else {
            return Err(PyValueError::new_err(format!("`{role}` is no format of boxes")));
        };
        boxes
            .into_iter()
            .map(|one| self.plan.follow_box(format, one).map_err(PyValueError::new_err))
            .collect()
    }
}
