//! Sending blocks where no ticket can hold them: on a queue of another arena, or on a connection.

use std::os::fd::{AsRawFd, RawFd};

use pickling_queue::__binding as core;
use pyo3::prelude::*;

use crate::block::Block;
use crate::descriptor::Descriptor;
use crate::error::Failure;

/// A descriptor that keeps blocks of one arena alive on their way.
#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Voucher(core::Voucher);

#[pymethods]
impl Voucher {
    /// One for the arena that `block` lies in.
    #[new]
    fn new(block: &Block) -> PyResult<Self> {
        core::Voucher::new(block.in_arena()?).map(Self).map_err(Failure::raise)
    }

    /// The one that has arrived as `descriptor`, which is taken.
    #[staticmethod]
    fn attach(descriptor: &mut Descriptor) -> PyResult<Self> {
        core::Voucher::from_fd(descriptor.take()?).map(Self).map_err(Failure::raise)
    }

    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.0.fd()?.as_raw_fd())
    }

    /// The number by which `redeem` gives `block`, unless that lies in another arena.
    fn add(&self, block: &Block) -> PyResult<Option<u32>> {
        self.0.add(block.in_arena()?).map_err(Failure::raise)
    }

    /// A block that is not shared was given up by its sender, and is redeemed once.
    fn redeem(&self, py: Python<'_>, number: u32) -> PyResult<Block> {
        Block::received(py, self.0.redeem(number).map_err(Failure::raise)?, true)
    }
}
