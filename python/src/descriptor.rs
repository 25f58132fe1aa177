//! Descriptors that close themselves unless someone takes them.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[pyclass(module = "pickling_queue._native")]
pub(crate) struct Descriptor(Option<OwnedFd>);

impl From<OwnedFd> for Descriptor {
    fn from(descriptor: OwnedFd) -> Self {
        Self(Some(descriptor))
    }
}

impl Descriptor {
    pub(crate) fn take(&mut self) -> PyResult<OwnedFd> {
        self.0.take().ok_or_else(taken)
    }

    pub(crate) fn file_size(&mut self) -> PyResult<u64> {
        let file = File::from(self.take()?);
        let metadata = file.metadata();
        self.0 = Some(file.into());
        Ok(metadata?.len())
    }
}

pub(crate) fn take_all<'py>(
    descriptors: impl IntoIterator<Item = Bound<'py, Descriptor>>,
) -> PyResult<Vec<OwnedFd>> {
    descriptors.into_iter().map(|descriptor| descriptor.try_borrow_mut()?.take()).collect()
}

#[pymethods]
impl Descriptor {
    /// Owns a duplicate of `fd`.
    #[staticmethod]
    fn copy(fd: RawFd) -> PyResult<Self> {
        // SAFETY: it is not negative. If it is not open either, the one call on it fails.
        let fd = unsafe { BorrowedFd::borrow_raw(checked(fd)?) };
        Ok(fd.try_clone_to_owned()?.into())
    }

    /// Owns `fd` itself, which the caller must own until now.
    #[staticmethod]
    fn adopt(fd: RawFd) -> PyResult<Self> {
        // SAFETY: the caller vouches for it, as with Python's own `os.close`.
        Ok(unsafe { OwnedFd::from_raw_fd(checked(fd)?) }.into())
    }

    /// Owns a new, empty file in memory. conda's Python has no `os.memfd_create`.
    #[staticmethod]
    fn anonymous_file() -> PyResult<Self> {
        Ok(pickling_queue::__binding::anonymous_file()?.into())
    }

    fn fileno(&self) -> PyResult<RawFd> {
        self.0.as_ref().map(AsRawFd::as_raw_fd).ok_or_else(taken)
    }

    /// Does nothing if it has been taken.
    fn close(&mut self) {
        self.0 = None;
    }

    /// Leaves it to the caller to close.
    fn detach(&mut self) -> PyResult<RawFd> {
        self.take().map(IntoRawFd::into_raw_fd)
    }
}

fn checked(fd: RawFd) -> PyResult<RawFd> {
    if fd < 0 { Err(PyValueError::new_err("the file or socket is closed")) } else { Ok(fd) }
}

fn taken() -> PyErr {
    PyValueError::new_err("the descriptor has been taken already")
}
