//! The crate's errors, as Python's exceptions.

use std::io;

use pickling_queue::__binding::{Failed, KeptJob, Why};
use pickling_queue::channel::NameError;
use pickling_queue::memory::MemoryError;
use pickling_queue::{GetError, PutError};
use pyo3::exceptions::{
    PyBrokenPipeError, PyEOFError, PyFileExistsError, PyFileNotFoundError, PyOSError,
    PyPermissionError, PyTimeoutError, PyValueError,
};
use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(concurrent.futures, CancelledError);
import_exception!(concurrent.futures.process, BrokenProcessPool);
import_exception!(queue, Empty);
import_exception!(queue, Full);
import_exception!(pickling_queue._errors, Busy);
import_exception!(pickling_queue._errors, QueueRefused);
import_exception!(pickling_queue._errors, SharedMemoryError);
import_exception!(pickling_queue._errors, ShutDown);
import_exception!(pickling_queue._errors, TooManyDescriptors);

/// What an attempt would have had to wait for.
#[derive(PartialEq, Eq)]
pub(crate) enum Obstacle {
    Lock,
    /// A message, or room for one.
    Peer,
}

pub(crate) trait Failure: Send {
    /// `None` if more time would not help.
    fn obstacle(&self) -> Option<Obstacle> {
        None
    }

    fn raise(self) -> PyErr;
}

impl Failure for PutError {
    fn obstacle(&self) -> Option<Obstacle> {
        match self {
            Self::Busy => Some(Obstacle::Lock),
            Self::Full => Some(Obstacle::Peer),
            _ => None,
        }
    }

    fn raise(self) -> PyErr {
        match self {
            Self::Full | Self::Timeout => Full::new_err(()),
            Self::Busy => Busy::new_err(self.to_string()),
            Self::Disconnected => PyBrokenPipeError::new_err(self.to_string()),
            Self::Shutdown => ShutDown::new_err(self.to_string()),
            Self::Memory(error) => error.raise(),
            Self::Io(ref cause) if cause.kind() == io::ErrorKind::QuotaExceeded => {
                TooManyDescriptors::new_err(self.to_string())
            }
            _ => PyOSError::new_err(self.to_string()),
        }
    }
}

impl Failure for GetError {
    fn obstacle(&self) -> Option<Obstacle> {
        match self {
            Self::Busy => Some(Obstacle::Lock),
            Self::Empty => Some(Obstacle::Peer),
            Self::Memory(error) => error.obstacle(),
            _ => None,
        }
    }

    fn raise(self) -> PyErr {
        match self {
            Self::Empty | Self::Timeout => Empty::new_err(()),
            Self::Busy => Busy::new_err(self.to_string()),
            Self::Disconnected | Self::SenderDied => PyEOFError::new_err(self.to_string()),
            Self::Shutdown => ShutDown::new_err(self.to_string()),
            Self::Memory(error) => error.raise(),
            Self::Io(ref cause) => os_error(cause, self.to_string()),
            _ => PyOSError::new_err(self.to_string()),
        }
    }
}

impl Failure for MemoryError {
    fn obstacle(&self) -> Option<Obstacle> {
        matches!(self, Self::Busy).then_some(Obstacle::Lock)
    }

    fn raise(self) -> PyErr {
        match self {
            Self::Busy => Busy::new_err(self.to_string()),
            Self::BadLimit(_) | Self::Incompatible(_) | Self::Subscription(_) => {
                PyValueError::new_err(self.to_string())
            }
            Self::Os(ref cause) => os_error(cause, self.to_string()),
            _ => SharedMemoryError::new_err(self.to_string()),
        }
    }
}

impl Failure for NameError {
    fn obstacle(&self) -> Option<Obstacle> {
        if let Self::Memory(error) = self { error.obstacle() } else { None }
    }

    fn raise(self) -> PyErr {
        match self {
            Self::Invalid(_) => PyValueError::new_err(self.to_string()),
            Self::Taken(_) => PyFileExistsError::new_err(self.to_string()),
            Self::NotFound(_) => PyFileNotFoundError::new_err(self.to_string()),
            Self::Refused(_) => PyPermissionError::new_err(self.to_string()),
            Self::Memory(error) => error.raise(),
            Self::Io(ref cause) => os_error(cause, self.to_string()),
            _ => PyOSError::new_err(self.to_string()),
        }
    }
}

/// The driver puts the job's name in front of the text.
impl Failure for Failed<KeptJob> {
    fn raise(self) -> PyErr {
        match self.why {
            Why::Cancelled => CancelledError::new_err("was stopped with its pool"),
            Why::TimedOut(timeout) => {
                let worker = self.pid.map_or("its worker".into(), |pid| format!("process {pid}"));
                let seconds = timeout.as_secs_f32();
                PyTimeoutError::new_err(format!(
                    "did not finish within {seconds} s, and {worker} was killed"
                ))
            }
            Why::Unsent(cause) => QueueRefused::new_err(format!("could not be sent: {cause}")),
            Why::NoWorkers(cause) => BrokenProcessPool::new_err(format!(
                "found no worker, since none could be set up: {cause}"
            )),
        }
    }
}

/// Keeps the `errno`, from which Python picks a subclass.
fn os_error(cause: &io::Error, message: String) -> PyErr {
    match cause.raw_os_error() {
        Some(errno) => PyOSError::new_err((errno, message)),
        None => PyOSError::new_err(message),
    }
}
