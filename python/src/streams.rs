//! Python's streams, for work that runs without the GIL.

use std::io::{self, BufRead, Read, Write};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

/// Reads from the package's `Parts`.
pub(crate) struct Reader {
    parts: Py<PyAny>,
    part: Option<PyBackedBytes>,
    /// How much of that is still to be read.
    unread: usize,
    /// What the stream raised, after which it is not called again.
    failure: Option<PyErr>,
}

impl Reader {
    pub(crate) fn new(parts: &Bound<'_, PyAny>) -> Self {
        Self { parts: parts.clone().unbind(), part: None, unread: 0, failure: None }
    }

    /// Gives back what was read ahead, or raises what the stream did.
    pub(crate) fn finish(self, py: Python<'_>) -> PyResult<()> {
        match self.failure {
            Some(failure) => Err(failure),
            None => self.parts.call_method1(py, "give_back", (self.unread,)).map(drop),
        }
    }

    /// The caller is sure to take `due` bytes, if there are so many.
    fn fill(&mut self, due: usize) -> io::Result<&[u8]> {
        if self.unread == 0 && self.failure.is_none() {
            let next = |py: Python<'_>| -> PyResult<PyBackedBytes> {
                Ok(self.parts.call_method1(py, "next", (due,))?.extract(py)?)
            };
            match Python::try_attach(next).ok_or(io::ErrorKind::Other)? {
                Ok(part) => (self.unread, self.part) = (part.len(), Some(part)),
                Err(failure) => self.failure = Some(failure),
            }
        }
        let part = self.part.as_deref().filter(|_| self.failure.is_none());
        part.map(|part| &part[part.len() - self.unread..]).ok_or(io::ErrorKind::Other.into())
    }
}

impl Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.fill(out.len())?.read(out)?;
        self.consume(len);
        Ok(len)
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.fill(0)
    }

    fn consume(&mut self, len: usize) {
        self.unread -= len;
    }
}

/// Writes through a function of Python's.
pub(crate) struct Writer<'a> {
    pub write: &'a Py<PyAny>,
    /// What the function raised, after which it is not called again.
    pub failure: Option<PyErr>,
}

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let part = &bytes[..bytes.len().min(1 << 20)];
        if self.failure.is_none() {
            // An unbuffered stream may take less, and says so.
            match Python::attach(|py| {
                self.write.call1(py, (part,)).map(|n| n.extract::<usize>(py).ok())
            }) {
                Ok(written) => {
                    return Ok(written.map_or(part.len(), |written| written.min(part.len())));
                }
                Err(failure) => self.failure = Some(failure),
            }
        }
        Err(io::ErrorKind::Other.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
