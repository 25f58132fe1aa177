//! State that the GIL guards. A mutex would add two atomic operations to each use, and a small message
//! has a dozen uses.

use std::cell::{RefCell, RefMut};

use pyo3::Python;

#[derive(Default)]
pub(crate) struct GilCell<T>(RefCell<T>);

// SAFETY: the cell's flag is touched only under the GIL, which this module declares that it needs.
// Borrowing takes proof of the GIL, and a `RefMut` cannot be moved into `Python::detach`.
unsafe impl<T: Send> Sync for GilCell<T> {}

impl<T> GilCell<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    /// The caller must neither run Python code nor give up the GIL until it lets go.
    #[inline(always)]
    pub(crate) fn borrow(&self, _gil: Python<'_>) -> RefMut<'_, T> {
        self.0.borrow_mut()
    }

    /// For state that may stay borrowed while other threads run.
    #[inline(always)]
    pub(crate) fn try_borrow(&self, _gil: Python<'_>) -> Option<RefMut<'_, T>> {
        self.0.try_borrow_mut().ok()
    }
}
