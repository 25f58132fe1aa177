//! Making Python's objects of a file's pickle or value.
//!
//! The [`Machine`] makes built-in data itself. For anything else it stops with a *request*: a function
//! and its arguments. `_files/unpickler.py` makes that call, and resumes it with the result.
//!
//! Each callable of the file has a *rule*, which the package chooses: the functions that call it, and
//! that fill the object it makes. So nothing is ever done to an object but what its maker's rule allows.

mod allowance;
mod machine;
mod memo;
mod requests;

pub(crate) use machine::Machine;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

pyo3::import_exception!(pickling_queue._errors, FileError);

fn refused(cause: impl std::fmt::Display) -> PyErr {
    FileError::new_err(cause.to_string())
}

/// Whether elements of `size` bytes at these strides lie within `len` bytes. All count bytes.
#[pyfunction]
pub(crate) fn fits(
    shape: &Bound<'_, PyTuple>,
    strides: &Bound<'_, PyTuple>,
    offset: i64,
    size: i64,
    len: i64,
) -> PyResult<bool> {
    let (mut first, mut last, mut is_empty) = (i128::from(offset), i128::from(offset), false);
    if shape.len() != strides.len() || shape.len() > 64 {
        return Ok(false);
    }
    for (count, stride) in shape.iter_borrowed().zip(strides.iter_borrowed()) {
        let (count, stride) = (count.extract::<i64>()?, stride.extract::<i64>()?);
        let reach = (i128::from(count) - 1) * i128::from(stride);
        let end = if reach < 0 { &mut first } else { &mut last };
        (*end, is_empty) = (end.saturating_add(reach), is_empty || count == 0);
    }
    let is_inside = first >= 0 && last.saturating_add(size.into()) <= len.into();
    Ok(if is_empty { (0..=len).contains(&offset) } else { is_inside })
}
