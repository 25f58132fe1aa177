//! An assignment that is undone whatever happens.
//!
//! A signal handler may raise between any two steps of Python code, even those of a `finally`.

use pyo3::prelude::*;

/// `with Assigned(target, name, value):` sets an attribute for the length of the block. If it had
/// no value before, it is `None` afterwards.
#[pyclass(module = "pickling_queue._native")]
pub(crate) struct Assigned {
    target: Py<PyAny>,
    name: String,
    value: Py<PyAny>,
    earlier: Option<Py<PyAny>>,
}

impl Assigned {
    fn undo(&mut self, py: Python<'_>) -> PyResult<()> {
        self.earlier.take().map_or(Ok(()), |earlier| self.target.setattr(py, &*self.name, earlier))
    }
}

#[pymethods]
impl Assigned {
    #[new]
    fn new(target: Py<PyAny>, name: String, value: Py<PyAny>) -> Self {
        Self { target, name, value, earlier: None }
    }

    fn __enter__(&mut self, py: Python<'_>) -> PyResult<()> {
        let target = self.target.bind(py);
        let earlier = target.getattr_opt(&*self.name)?.map_or_else(|| py.None(), Bound::unbind);
        self.earlier = Some(earlier);
        target.setattr(&*self.name, &self.value)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&mut self, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.undo(_exception.py())
    }
}

/// For an exception between the block's last step and the call of `__exit__`.
impl Drop for Assigned {
    fn drop(&mut self) {
        if self.earlier.is_some() {
            Python::attach(|py| {
                let unwinding = PyErr::take(py);
                let _ = self.undo(py);
                unwinding.into_iter().for_each(|error| error.restore(py));
            });
        }
    }
}
