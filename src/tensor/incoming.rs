//! What reading any form of a tensor gives.

use super::TensorMut;
use super::layout::Layout;
use crate::pickle::{ReducerError, scope};

/// A view and its storage, as they came in. The view is known to fit.
pub(super) struct Incoming<D> {
    pub layout: Layout,
    pub data: D,
    pub big_endian: bool,
    /// Whether the sender has it in torch's own shared memory, of which this is a copy.
    pub was_shared: bool,
}

impl<D> Incoming<D> {
    pub(super) fn new(layout: Layout, data: D) -> Self {
        Self { layout, data, big_endian: false, was_shared: false }
    }
}

impl<D: AsRef<[u8]>> Incoming<D> {
    /// Accounts for a copy of the elements, of which zero strides can make any number.
    pub(super) fn spend(&self) -> Result<(), ReducerError> {
        Ok(scope::spend(self.layout.byte_len() as u64)?)
    }

    /// Fills `out` with the elements, row-major and little-endian.
    pub(super) fn gather(&self, out: &mut [u8]) {
        self.layout.gather(self.data.as_ref(), out);
        if self.big_endian {
            self.layout.dtype().element_type().swap(out);
        }
    }

    pub(super) fn copy(&self) -> Result<TensorMut, ReducerError> {
        self.spend()?;
        Ok(TensorMut::filled(self.layout.dtype(), self.layout.shape(), |out| self.gather(out))?)
    }
}
