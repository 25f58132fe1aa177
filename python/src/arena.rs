//! The arena as a whole: its limit, its figures and its cached pages.

use pickling_queue::__binding::{self as core, Deadline};
use pyo3::prelude::*;

use crate::error::Failure;
use crate::wait;

type Process = (u32, u64, usize);
type Queue = (u64, Option<String>, u32, usize, u64, Option<f64>);

#[pyfunction]
pub(crate) fn set_memory_limit(py: Python<'_>, bytes: u64) -> PyResult<()> {
    py.detach(|| pickling_queue::set_memory_limit(bytes)).map_err(Failure::raise)
}

/// The fields of `ArenaStats`, as tuples.
#[pyfunction]
pub(crate) fn stats(py: Python<'_>) -> PyResult<([u64; 3], Vec<Process>, Vec<Queue>)> {
    let all = py.detach(pickling_queue::stats).map_err(Failure::raise)?;
    let processes = all.processes.into_iter().map(|it| (it.pid, it.bytes, it.blocks));
    let queues = all.queues.into_iter().map(|it| {
        (it.id, it.name, it.creator, it.messages, it.bytes, it.oldest.map(|age| age.as_secs_f64()))
    });
    Ok((
        [all.bytes_in_use, all.bytes_cached, all.bytes_limit],
        processes.collect(),
        queues.collect(),
    ))
}

#[pyfunction]
pub(crate) fn trim(py: Python<'_>) -> PyResult<u64> {
    wait::for_locks(py, Deadline::Now, core::trim)
}

/// The seconds until it is worth calling again, if it will be.
#[pyfunction]
pub(crate) fn tidy(py: Python<'_>) -> Option<f64> {
    py.detach(core::tidy).map(|time| time.as_secs_f64())
}
