//! What a task of an event loop waits for, after an attempt that would have had to wait.

use pickling_queue::__binding as core;
use pyo3::prelude::*;

use crate::descriptor::Descriptor;
use crate::error::{Failure, Obstacle};

/// The seconds to sleep for a lock, which has no descriptor to wait on.
const NAP: f64 = 0.001;

/// Until a descriptor is readable, until some seconds have passed, or whichever is first.
#[pyclass(frozen, get_all, module = "pickling_queue._native")]
pub(crate) struct Pause {
    /// The first is the one to wait for. Any other must stay open meanwhile.
    descriptors: Vec<Py<Descriptor>>,
    seconds: Option<f64>,
}

#[pymethods]
impl Pause {
    #[new]
    fn lasting(seconds: f64) -> Self {
        Self { descriptors: Vec::new(), seconds: Some(seconds) }
    }
}

impl Pause {
    /// `None` if the attempt has succeeded. `for_peer` is asked if it lacked a message or room.
    pub(crate) fn after<E: Failure>(
        py: Python<'_>,
        attempt: Result<(), E>,
        for_peer: impl FnOnce() -> Result<core::Pause, E>,
    ) -> PyResult<Option<Self>> {
        let Err(error) = attempt else { return Ok(None) };
        let pause = match error.obstacle() {
            Some(Obstacle::Peer) => for_peer().map_err(E::raise)?,
            Some(Obstacle::Lock) => core::Pause::Nap,
            None => return Err(error.raise()),
        };
        Ok(Some(match pause {
            core::Pause::None => Self::lasting(0.0),
            core::Pause::Nap => Self::lasting(NAP),
            core::Pause::Until { fd, patience, kept } => {
                let all = [fd?].into_iter().chain(kept).map(|fd| Py::new(py, Descriptor::from(fd)));
                let seconds = patience.map(|time| time.as_secs_f64());
                Self { descriptors: all.collect::<PyResult<_>>()?, seconds }
            }
        }))
    }
}
