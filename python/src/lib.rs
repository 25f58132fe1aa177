//! The native part of the `pickling_queue` package: channels of pickles, blocks of shared memory, and
//! a [`codec`] for the commonest messages. Other pickling is left to the package, so no Python code
//! runs below a Rust frame but for signal handlers, a progress bar, and a stream that is being saved to.

mod arena;
mod assigned;
#[allow(unsafe_code)]
mod block;
mod broadcast;
mod cache;
mod codec;
#[allow(unsafe_code)]
mod copy;
#[allow(unsafe_code)]
mod descriptor;
mod dtypes;
mod error;
mod events;
mod files;
#[allow(unsafe_code)]
mod gil_cell;
mod handle;
mod message;
mod pause;
mod pool;
mod queue;
mod receiving;
mod seat;
mod sending;
mod streams;
mod unpickle;
mod voucher;
mod wait;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use pickling_queue::__binding as core;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::arena::{set_memory_limit, stats, tidy, trim};
    #[pymodule_export]
    use crate::assigned::Assigned;
    #[pymodule_export]
    use crate::block::{Block, find_shared, has_loans, has_shared, return_loan, take_loan};
    #[pymodule_export]
    use crate::broadcast::{Broadcast, Subscriber};
    #[pymodule_export]
    use crate::cache::Store;
    #[pymodule_export]
    use crate::codec::{Encoder, know_torch};
    #[pymodule_export]
    use crate::copy::{bytes_at, checksum, checksum_at, crc_of_integers, gather, is_copy_of};
    #[pymodule_export]
    use crate::descriptor::Descriptor;
    #[pymodule_export]
    use crate::dtypes::element_types;
    #[pymodule_export]
    use crate::events::{Flag, Tasks};
    #[pymodule_export]
    use crate::files::{Pickled, load, metadata_in};
    #[pymodule_export]
    use crate::message::Message;
    #[pymodule_export]
    use crate::pause::Pause;
    #[pymodule_export]
    use crate::pool::{Death, Engine, Event, usable_cores, usable_memory};
    #[pymodule_export]
    use crate::queue::Queue;
    #[pymodule_export]
    use crate::seat::{Seat, end_with_parent, shield_from_ctrl_c, shield_from_sigterm};
    #[pymodule_export]
    use crate::sending::Unsent;
    #[pymodule_export]
    use crate::unpickle::{Machine, fits};
    #[pymodule_export]
    use crate::voucher::Voucher;

    #[pymodule_export]
    const MAX_DESCRIPTORS: usize = core::MAX_DESCRIPTORS;
    #[pymodule_export]
    const SHARED_FROM: usize = core::SHARED_FROM;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::codec::Known::learn(module.py())
    }
}
