//! NumPy arrays as bytes, and bytes as NumPy arrays.

use std::ffi::c_int;
use std::ptr::null_mut;

use numpy::npyffi::{
    _PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE, NPY_ORDER, NPY_TYPES, NpyTypes, get_type_object,
};
use numpy::{PY_ARRAY_API, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyIndexError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use ringfeed::{DType, Tensor};
use serde::{Deserialize, Serialize};

pub type Array<'py> = Bound<'py, PyUntypedArray>;

/// A type of number that both NumPy and torch have.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Number {
    /// NumPy's type number.
    code: c_int,
    /// The bytes of one number.
    pub size: usize,
}

impl Number {
    /// Returns `None` if torch has no such type, or if the byte order is not this machine's.
    pub fn of(dtype: &Bound<'_, PyArrayDescr>) -> Option<Self> {
        let is_shared =
            b"?bBhHiIlLqefdFD".contains(&dtype.char()) && dtype.is_native_byteorder() != Some(false);
        is_shared.then(|| Self { code: dtype.num(), size: dtype.itemsize() })
    }

    /// The type that NumPy calls `name`.
    pub fn named(py: Python<'_>, name: &str) -> PyResult<Self> {
        PyArrayDescr::new(py, name).map(|dtype| Self { code: dtype.num(), size: dtype.itemsize() })
    }

    /// NumPy's type for one of the crate's.
    pub fn of_dtype(py: Python<'_>, dtype: DType) -> PyResult<Self> {
        let name = DTYPES.iter().find(|(own, _)| *own == dtype).map(|(_, name)| name);
        Self::named(py, name.ok_or_else(|| PyTypeError::new_err(format!("NumPy has no {dtype}")))?)
    }

    /// Whether this is `uint8`.
    pub fn is_byte(self) -> bool {
        self.code == NPY_TYPES::NPY_UBYTE as c_int
    }

    /// Whether this is `float32`.
    pub fn is_float(self) -> bool {
        self.code == NPY_TYPES::NPY_FLOAT as c_int
    }

    /// The type of a NumPy scalar such as `np.int64(3)`.
    pub fn of_scalar(value: &Bound<'_, PyAny>) -> Option<Self> {
        let py = value.py();
        // SAFETY: the descriptor is asked for only once the value is known to be a NumPy scalar,
        // and is a new reference.
        let dtype = unsafe {
            let scalar = get_type_object(py, NpyTypes::PyGenericArrType_Type);
            if pyo3::ffi::PyObject_TypeCheck(value.as_ptr(), scalar) == 0 {
                return None;
            }
            let dtype = PY_ARRAY_API.PyArray_DescrFromScalar(py, value.as_ptr());
            Bound::from_owned_ptr_or_err(py, dtype.cast()).ok()?.cast_into_unchecked::<PyArrayDescr>()
        };
        Self::of(&dtype).filter(|_| value.get_type().is(dtype.typeobj()))
    }

    /// Appends the bytes of `value`.
    ///
    /// # Safety
    ///
    /// `value` must be of the Python type for which `of_scalar` returned `self`.
    pub unsafe fn append(self, value: &Bound<'_, PyAny>, bytes: &mut Vec<u8>) {
        let mut room = [0u8; 16];
        // SAFETY: the largest of these numbers has 16 bytes.
        unsafe { PY_ARRAY_API.PyArray_ScalarAsCtype(value.py(), value.as_ptr(), room.as_mut_ptr().cast()) };
        bytes.extend_from_slice(&room[..self.size]);
    }

    /// A new array that owns its memory, all of which `fill` must write.
    pub fn filled<'py>(
        self,
        py: Python<'py>,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> PyResult<()>,
    ) -> PyResult<Array<'py>> {
        // SAFETY: NumPy allocates this many bytes, and nothing else knows of them yet.
        unsafe {
            let array = self.array(py, shape, null_mut())?;
            fill(std::slice::from_raw_parts_mut(data(&array), array.len() * self.size))?;
            Ok(array)
        }
    }

    /// An array over `start`, which keeps `owner` alive.
    ///
    /// # Safety
    ///
    /// The memory must be large enough, writable, and used by nothing else while `owner` lives.
    pub unsafe fn view<'py>(
        self,
        owner: Bound<'py, PyAny>,
        shape: &[usize],
        start: *mut u8,
    ) -> PyResult<Array<'py>> {
        let py = owner.py();
        // SAFETY: passed on to the caller. A new array has no base yet, so setting it cannot fail.
        unsafe {
            let array = self.array(py, shape, start)?;
            PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_array_ptr(), owner.into_ptr());
            Ok(array)
        }
    }

    /// An array over `start`, or over new memory if `start` is null.
    ///
    /// # Safety
    ///
    /// A `start` that is not null must be as `view` requires.
    unsafe fn array<'py>(self, py: Python<'py>, shape: &[usize], start: *mut u8) -> PyResult<Array<'py>> {
        // Without memory, any flag would ask for Fortran order.
        let flags = if start.is_null() { 0 } else { NPY_ARRAY_WRITEABLE };
        // SAFETY: NumPy takes over the descriptor and only reads the shape. `start` is the caller's.
        unsafe {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                get_type_object(py, NpyTypes::PyArray_Type),
                PY_ARRAY_API.PyArray_DescrFromType(py, self.code),
                shape.len() as c_int,
                shape.as_ptr().cast_mut().cast(),
                null_mut(),
                start.cast(),
                flags,
                null_mut(),
            );
            Ok(Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked())
        }
    }
}

fn data(array: &Array<'_>) -> *mut u8 {
    // SAFETY: the type guarantees an array object.
    unsafe { (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast() }
}

/// The elements in C order of an image whose three channels come first in its shape and last in memory, as
/// torchvision makes them of a Pillow image. NumPy would take several times as long.
fn planes_of(array: &Array<'_>) -> Option<Vec<u8>> {
    fn split<const SIZE: usize>(pixels: &[u8]) -> Vec<u8> {
        let pixels = pixels.as_chunks::<SIZE>().0.as_chunks::<3>().0;
        let mut planes = Vec::with_capacity(3 * pixels.len());
        for channel in 0..3 {
            planes.extend(pixels.iter().map(|pixel| pixel[channel]));
        }
        planes.into_flattened()
    }
    let (&[3, height @ (1..), width @ (1..)], size @ (1 | 4)) = (array.shape(), array.dtype().itemsize())
    else {
        return None;
    };
    if array.strides() != [size, 3 * size * width, 3 * size].map(|stride| stride as isize) {
        return None;
    }
    // SAFETY: with these strides the elements have no gaps, and no Python code runs while they are copied.
    let pixels = unsafe { std::slice::from_raw_parts(data(array), 3 * size * height * width) };
    Some(if size == 1 { split::<1>(pixels) } else { split::<4>(pixels) })
}

/// Shows `read` the elements in C order.
///
/// # Safety
///
/// `read` must neither run Python code nor release the interpreter lock, since Python could change or free the
/// elements.
pub unsafe fn with_bytes<T>(array: &Array<'_>, read: impl FnOnce(&[u8]) -> T) -> PyResult<T> {
    let py = array.py();
    if !array.is_c_contiguous() {
        if let Some(planes) = planes_of(array) {
            return Ok(read(&planes));
        }
        // SAFETY: returns a new reference to an array, or sets an error.
        let copy = unsafe {
            let copy = PY_ARRAY_API.PyArray_NewCopy(py, array.as_array_ptr(), NPY_ORDER::NPY_CORDER);
            Bound::from_owned_ptr_or_err(py, copy)?.cast_into_unchecked()
        };
        // SAFETY: passed on to the caller.
        return unsafe { with_bytes(&copy, read) };
    }
    Ok(match array.len() * array.dtype().itemsize() {
        0 => read(&[]),
        // SAFETY: a contiguous array's elements, which the interpreter lock keeps in place.
        len => read(unsafe { std::slice::from_raw_parts(data(array), len) }),
    })
}

/// Shows `read` the elements of one row, in C order.
///
/// # Safety
///
/// `read` must be as `with_bytes` requires.
pub unsafe fn with_row<T>(array: &Array<'_>, row: usize, read: impl FnOnce(&[u8]) -> T) -> PyResult<T> {
    let (shape, strides) = (array.shape(), array.strides());
    if shape.first().is_none_or(|&rows| row >= rows) {
        return Err(PyIndexError::new_err(format!("the array has no row {row}")));
    }
    let mut len = array.dtype().itemsize();
    for (&side, &stride) in shape[1..].iter().zip(&strides[1..]).rev() {
        if side == 0 || (side > 1 && stride != len as isize) {
            // SAFETY: passed on to the caller.
            return unsafe { with_bytes(array.get_item(row)?.cast()?, read) };
        }
        len *= side;
    }
    // SAFETY: the row exists and is contiguous, and the interpreter lock keeps it in place.
    Ok(read(unsafe { std::slice::from_raw_parts(data(array).offset(row as isize * strides[0]), len) }))
}

/// Asks the processor to bring the start of a row into its cache.
pub fn prefetch_row(array: &Array<'_>, row: usize) {
    #[cfg(target_arch = "x86_64")]
    if let Some(&stride) = array.strides().first() {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        let start = data(array).wrapping_offset(stride.wrapping_mul(row as isize));
        for offset in (0..stride.clamp(1, 4096)).step_by(64) {
            // SAFETY: a prefetch reads nothing, so any address will do.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_offset(offset).cast()) };
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (array, row);
}

/// Replaces the elements of a contiguous array of numbers with `parts`, one after the other.
pub fn overwrite<'a>(array: &Array<'_>, parts: impl IntoIterator<Item = &'a [u8]>) -> PyResult<()> {
    let (dtype, mut written) = (array.dtype(), 0);
    let (len, misfit) = (array.len() * dtype.itemsize(), || PyValueError::new_err("the array does not fit"));
    if !array.is_c_contiguous() || dtype.has_object() {
        return Err(misfit());
    }
    for part in parts {
        if part.len() > len - written {
            return Err(misfit());
        }
        // SAFETY: the array has that many more bytes of plain numbers.
        unsafe { data(array).add(written).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
        written += part.len();
    }
    if written == len { Ok(()) } else { Err(misfit()) }
}

/// NumPy's names for the crate's types.
const DTYPES: [(DType, &str); 11] = [
    (DType::U8, "uint8"),
    (DType::U16, "uint16"),
    (DType::U32, "uint32"),
    (DType::U64, "uint64"),
    (DType::I8, "int8"),
    (DType::I16, "int16"),
    (DType::I32, "int32"),
    (DType::I64, "int64"),
    (DType::F16, "float16"),
    (DType::F32, "float32"),
    (DType::F64, "float64"),
];

/// The crate's type for an array's elements.
pub fn dtype_of(array: &Array<'_>) -> PyResult<DType> {
    let (py, dtype) = (array.py(), array.dtype());
    let found = DTYPES.iter().find(|(own, name)| {
        own.size() == dtype.itemsize() && PyArrayDescr::new(py, name).is_ok_and(|own| own.is_equiv_to(&dtype))
    });
    found
        .map(|(own, _)| *own)
        .ok_or_else(|| PyTypeError::new_err(format!("an array of {dtype} cannot be sent")))
}

/// Keeps the memory of a tensor that has become an array.
#[pyclass(frozen, module = "ringfeed._native")]
struct Elements(#[allow(dead_code)] Vec<u8>);

/// An array with the tensor's own memory.
pub fn from_tensor(py: Python<'_>, tensor: Tensor) -> PyResult<Array<'_>> {
    let (dtype, shape, mut bytes) = (tensor.dtype(), tensor.shape().to_vec(), tensor.into_bytes());
    let number = Number::of_dtype(py, dtype)?;
    if bytes.is_empty() {
        return number.filled(py, &shape, |_| Ok(()));
    }
    let start = bytes.as_mut_ptr();
    // SAFETY: a tensor's bytes fill its shape, and only the array uses them from here on.
    unsafe { number.view(Bound::new(py, Elements(bytes))?.into_any(), &shape, start) }
}

/// A tensor with a copy of the array's elements.
pub fn to_tensor(array: &Array<'_>) -> PyResult<Tensor> {
    // SAFETY: `to_vec` only copies.
    let bytes = unsafe { with_bytes(array, <[u8]>::to_vec) }?;
    Tensor::from_bytes(dtype_of(array)?, array.shape(), bytes).map_err(crate::raised)
}
