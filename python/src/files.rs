//! Saving, loading and fingerprints.

use std::io::{self, Write};
use std::path::PathBuf;

use pickling_queue::__binding::{self as core, FileSource, Loaded, LoadedMemory};
use pickling_queue::MemoryError;
use pickling_queue::formats::{self, Canonical, Compression, ErrorKind, Format, Loader, Saver};
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::import_exception;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::block::Block;
use crate::copy::Exported;

import_exception!(pickling_queue._errors, FileError);
import_exception!(pickling_queue._errors, FileTooLarge);

fn raise(error: formats::Error) -> PyErr {
    match error.io_error().filter(|_| error.kind() == ErrorKind::Io) {
        Some(cause) => match (cause.raw_os_error(), error.path()) {
            (Some(errno), Some(path)) => {
                let text = cause.to_string();
                let text = text.split(" (os error").next().unwrap_or_default().to_owned();
                PyOSError::new_err((errno, text, path.as_os_str().to_owned()))
            }
            _ => PyOSError::new_err(error.to_string()),
        },
        None if error.memory_error().is_some() => FileTooLarge::new_err(error.to_string()),
        None => FileError::new_err(error.to_string()),
    }
}

fn choose<T: Copy>(what: &str, name: &str, known: &[(&str, T)]) -> PyResult<T> {
    known.iter().find(|(known, _)| *known == name).map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<&str> = known.iter().map(|&(name, _)| name).collect();
        PyValueError::new_err(format!("{what} must be one of {}, not {name:?}", names.join(", ")))
    })
}

const FORMATS: [(&str, Format); 7] = [
    ("pickle", Format::Pickle),
    ("joblib", Format::Joblib),
    ("torch", Format::Torch),
    ("torch-tar", Format::TorchTar),
    ("flo", Format::Flo),
    ("mat", Format::Mat),
    ("categories", Format::Categories),
];

const COMPRESSORS: [(&str, Compression); 7] = [
    ("none", Compression::None),
    ("zlib", Compression::Zlib),
    ("gzip", Compression::Gzip),
    ("bz2", Compression::Bz2),
    ("xz", Compression::Xz),
    ("lzma", Compression::Lzma),
    ("lz4", Compression::Lz4),
];

/// Loads a path, or the bytes of a file, as a pickle and its buffers.
#[pyfunction]
#[pyo3(signature = (source, *, format, max_size, trusted, share))]
pub(crate) fn load<'py>(
    source: &Bound<'py, PyAny>,
    format: Option<&str>,
    max_size: Option<u64>,
    trusted: bool,
    share: bool,
) -> PyResult<(Bound<'py, PyBytes>, Vec<Bound<'py, Block>>)> {
    let (py, mut loader) =
        (source.py(), max_size.into_iter().fold(Loader::new(), Loader::max_size));
    if let Some(format) = format {
        loader = loader.format(choose("format", format, &FORMATS)?);
    }
    let path: PathBuf;
    let source = if let Ok(bytes) = source.cast::<PyBytes>() {
        FileSource::Bytes(bytes.as_bytes())
    } else {
        path = source.extract()?;
        FileSource::Path(&path)
    };
    let Loaded { pickle, memories, order } = loop {
        match py.detach(|| core::load(loader, source, trusted, share)) {
            Err(error) if matches!(error.memory_error(), Some(MemoryError::Busy)) => {
                py.check_signals()?;
            }
            outcome => break outcome.map_err(raise)?,
        }
    };
    let block = |memory| match memory {
        LoadedMemory::Own(own) => Bound::new(py, Block::own(own)),
        LoadedMemory::Shared(block) => Bound::new(py, Block::received(py, block, true)?),
    };
    let blocks = memories.into_iter().map(block).collect::<PyResult<Vec<_>>>()?;
    let pickle = PyBytes::new_with(py, pickle.len(), |out| {
        out.copy_from_slice(&pickle);
        Ok(())
    })?;
    Ok((pickle, order.into_iter().map(|index| blocks[index].clone()).collect()))
}

/// An object that has been pickled, with its arrays still where they lie.
#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Pickled(core::Pickled);

#[pymethods]
impl Pickled {
    #[new]
    fn new(py: Python<'_>, pickle: &[u8], buffers: Vec<Bound<'_, PyAny>>) -> PyResult<Self> {
        let export = |buffer| Ok(Box::new(Exported::new(buffer)?) as _);
        let buffers = buffers.iter().map(export).collect::<PyResult<_>>()?;
        py.detach(|| core::Pickled::new(pickle, buffers)).map(Self).map_err(raise)
    }

    /// `target` is a path, or a function that writes bytes.
    #[pyo3(signature = (target, *, format=None, compression=None, level=None, protocol=None, sync=false))]
    fn save(
        &self,
        target: &Bound<'_, PyAny>,
        format: Option<&str>,
        compression: Option<&str>,
        level: Option<u32>,
        protocol: Option<u8>,
        sync: bool,
    ) -> PyResult<()> {
        let mut saver = level.into_iter().fold(Saver::new().sync(sync), Saver::level);
        saver = protocol.into_iter().fold(saver, Saver::protocol);
        if let Some(format) = format {
            saver = saver.format(choose("format", format, &FORMATS)?);
        }
        if let Some(compression) = compression {
            saver = saver.compression(choose("compression", compression, &COMPRESSORS)?);
        }
        if !target.is_callable() {
            let path: PathBuf = target.extract()?;
            return target.py().detach(|| self.0.save(saver, &path)).map_err(raise);
        }
        let mut stream = Stream { write: target.as_unbound(), failure: None };
        let saved = target.py().detach(|| self.0.save_to(saver, &mut stream));
        stream.failure.map_or(saved.map_err(raise), Err)
    }

    fn fingerprint(&self, py: Python<'_>, keeps_order: bool) -> PyResult<String> {
        let digest = py.detach(|| self.0.fingerprint(Canonical::new().keep_order(keeps_order)));
        digest.map(|digest| digest.to_string()).map_err(raise)
    }

    fn canonical(&self, py: Python<'_>, keeps_order: bool) -> PyResult<Vec<u8>> {
        py.detach(|| self.0.canonical(Canonical::new().keep_order(keeps_order))).map_err(raise)
    }
}

struct Stream<'a> {
    write: &'a Py<PyAny>,
    /// What the function raised, after which it is not called again.
    failure: Option<PyErr>,
}

impl Write for Stream<'_> {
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
