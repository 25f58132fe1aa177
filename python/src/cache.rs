//! The store under `cached`.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::OnceLock;

use pickling_queue::__binding as core;
use pickling_queue::data::CacheError;
use pickling_queue::memory::MemoryError;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes};

use crate::copy::Exported;
use crate::descriptor::{self, Descriptor};
use crate::error::Failure;
use crate::wait;

/// The methods are those of the crate's `Store`, which documents them.
#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Store {
    store: core::Store,
    /// Made when it is first sent.
    lent: OnceLock<Vec<OwnedFd>>,
}

impl From<core::Store> for Store {
    fn from(store: core::Store) -> Self {
        Self { store, lent: OnceLock::new() }
    }
}

/// What a copy out of the store may fail with.
struct Raised(PyErr);

impl From<MemoryError> for Raised {
    fn from(error: MemoryError) -> Self {
        Self(error.raise())
    }
}

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, len: usize, max_bytes: Option<u64>) -> PyResult<Self> {
        py.detach(|| core::Store::new(len, max_bytes)).map(Self::from).map_err(Failure::raise)
    }

    #[staticmethod]
    fn named(
        py: Python<'_>,
        name: &str,
        identity: [u8; 32],
        len: usize,
        max_bytes: Option<u64>,
    ) -> PyResult<Self> {
        let opened = wait::heeding_signals(py, |goes_on| {
            core::Store::named(name, identity, (len, max_bytes), goes_on)
        })?;
        opened.map(Self::from).map_err(|error| match error {
            CacheError::Name(error) => error.raise(),
            CacheError::Memory(error) => error.raise(),
            other => PyValueError::new_err(other.to_string()),
        })
    }

    /// The one whose `lend` gave these, which are taken.
    #[staticmethod]
    fn attach(descriptors: Vec<Bound<'_, Descriptor>>) -> PyResult<Self> {
        core::Store::import(descriptor::take_all(descriptors)?)
            .map(Self::from)
            .map_err(Failure::raise)
    }

    /// Descriptors that stand for it. They stay open as long as it does.
    fn lend(&self) -> PyResult<Vec<RawFd>> {
        if self.lent.get().is_none() {
            let _ = self.lent.set(self.store.export().map_err(Failure::raise)?);
        }
        Ok(self.lent.get().into_iter().flatten().map(AsRawFd::as_raw_fd).collect())
    }

    fn insert(&self, index: usize, parts: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
        let exports = parts.iter().map(Exported::new).collect::<PyResult<Vec<_>>>()?;
        self.store.insert(index, &Vec::from_iter(exports.iter().map(AsRef::as_ref)));
        Ok(())
    }

    /// The first part is `bytes`, and each other a `bytearray`.
    fn get<'py>(&self, py: Python<'py>, index: usize) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
        let mut is_first = true;
        let parts = self.store.get(index, |len, copy| {
            let fill = |out: &mut [u8]| copy(out).map_err(Failure::raise);
            if std::mem::take(&mut is_first) {
                PyBytes::new_with(py, len, fill).map(Bound::into_any).map_err(Raised)
            } else {
                PyByteArray::new_with(py, len, fill).map(Bound::into_any).map_err(Raised)
            }
        });
        parts.map_err(|Raised(error)| error)
    }

    fn stats(&self) -> (u64, u64, u64, u64, u64) {
        let stats = self.store.stats();
        (stats.hits, stats.misses, stats.samples, stats.bytes, stats.max_bytes)
    }
}
