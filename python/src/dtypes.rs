//! The crate's table of element types.

use pickling_queue::__binding::ELEMENT_TYPES;
use pyo3::prelude::*;

/// Each one's name, its size in bytes, and NumPy's code for it if NumPy has it.
#[pyfunction]
pub(crate) fn element_types() -> Vec<(&'static str, usize, Option<&'static str>)> {
    ELEMENT_TYPES.iter().map(|it| (it.name, it.size, it.numpy_code)).collect()
}
