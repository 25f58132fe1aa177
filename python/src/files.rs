//! Saving, loading and fingerprints.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::mpsc;

use pickling_queue::__binding::{self as core, ArraysIn, FileSource, Holding, Loaded, Watch};
use pickling_queue::fingerprint::Canonical;
use pickling_queue::formats::{self, Compression, ErrorKind, Format, Loader, Saver};
use pickling_queue::memory::MemoryError;
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::import_exception;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::copy::Exported;
use crate::streams::{Reader, Writer};
use crate::unpickle::Machine;

import_exception!(pickling_queue._errors, FileEnded);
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
        None if error.kind() == ErrorKind::Ended => FileEnded::new_err(error.to_string()),
        None => FileError::new_err(error.to_string()),
    }
}

fn choose<T: Copy>(what: &str, name: &str, known: &[(&str, T)]) -> PyResult<T> {
    known.iter().find(|(known, _)| *known == name).map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<&str> = known.iter().map(|&(name, _)| name).collect();
        PyValueError::new_err(format!("{what} must be one of {}, not {name:?}", names.join(", ")))
    })
}

const FORMATS: [(&str, Format); 10] = [
    ("pickle", Format::Pickle),
    ("joblib", Format::Joblib),
    ("torch", Format::Torch),
    ("torch-tar", Format::TorchTar),
    ("flo", Format::Flo),
    ("mat", Format::Mat),
    ("categories", Format::Categories),
    ("safetensors", Format::Safetensors),
    ("npy", Format::Npy),
    ("npz", Format::Npz),
];

const COMPRESSORS: [(&str, Compression); 8] = [
    ("none", Compression::None),
    ("zlib", Compression::Zlib),
    ("gzip", Compression::Gzip),
    ("bz2", Compression::Bz2),
    ("xz", Compression::Xz),
    ("lzma", Compression::Lzma),
    ("lz4", Compression::Lz4),
    ("zstd", Compression::Zstd),
];

/// Runs `work` without the GIL. Ten times a second, signals are handled and `progress` is told how
/// many bytes are done. Whatever they raise ends it.
fn watched<T: Send>(
    py: Python<'_>,
    progress: Option<&Py<PyAny>>,
    work: impl FnOnce(Watch) -> T + Send,
) -> PyResult<T> {
    let progress = progress.map(|progress| progress.clone_ref(py));
    let (raised, failure) = mpsc::channel();
    let report = move |done: u64| {
        let outcome = Python::try_attach(|py| {
            py.check_signals()?;
            progress.iter().try_for_each(|progress| progress.call1(py, (done,)).map(drop))
        });
        let Some(Err(error)) = outcome else { return ControlFlow::Continue(()) };
        let _ = raised.send(error);
        ControlFlow::Break(())
    };
    let outcome = py.detach(|| work(Watch::new(Box::new(report))));
    failure.try_recv().map_or(Ok(outcome), Err)
}

/// Has `read` read a path, or a stream through the package's `Parts`.
fn reading<T: Send>(
    source: &Bound<'_, PyAny>,
    progress: Option<&Py<PyAny>>,
    read: impl Fn(FileSource<'_>, Watch) -> Result<T, formats::Error> + Sync,
) -> PyResult<T> {
    let py = source.py();
    if !source.is_instance_of::<PyString>() {
        let (mut reader, len) = (Reader::new(source), source.getattr("left")?.extract()?);
        let outcome =
            watched(py, progress, |watch| read(FileSource::Next(&mut reader, len), watch));
        return reader.finish(py).and(outcome)?.map_err(raise);
    }
    let path: PathBuf = source.extract()?;
    loop {
        match watched(py, progress, |watch| read(FileSource::Path(&path), watch))? {
            Err(error) if matches!(error.memory_error(), Some(MemoryError::Busy)) => {
                py.check_signals()?;
            }
            outcome => return outcome.map_err(raise),
        }
    }
}

#[pyfunction]
pub(crate) fn metadata_in(source: &Bound<'_, PyAny>) -> PyResult<BTreeMap<String, String>> {
    reading(source, None, core::metadata_in)
}

/// Loads a file, and gives the machine that makes its objects.
#[pyfunction]
#[pyo3(signature = (source, *, format, max_size, max_depth, checksums, arrays, progress))]
pub(crate) fn load(
    source: &Bound<'_, PyAny>,
    format: Option<&str>,
    max_size: Option<u64>,
    max_depth: Option<usize>,
    checksums: bool,
    arrays: &str,
    progress: Option<Py<PyAny>>,
) -> PyResult<Machine> {
    const ARRAYS: [(&str, ArraysIn); 3] = [
        ("any form", ArraysIn::AnyForm),
        ("one form", ArraysIn::OneForm),
        ("arena", ArraysIn::Arena),
    ];

    let (py, arrays) = (source.py(), choose("arrays", arrays, &ARRAYS)?);
    let mut loader =
        max_size.into_iter().fold(Loader::new().checksums(checksums), Loader::max_size);
    loader = max_depth.into_iter().fold(loader, Loader::max_depth);
    if let Some(format) = format {
        loader = loader.format(choose("format", format, &FORMATS)?);
    }
    let load = |source: FileSource<'_>, watch| Loaded::new(loader, source, arrays, watch);
    Machine::new(py, reading(source, progress.as_ref(), load)?)
}

/// An object that has been pickled, with its arrays still where they lie.
#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Pickled(core::Pickled);

/// The options of `save`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Saving {
    format: Option<String>,
    compression: Option<String>,
    level: Option<u32>,
    protocol: Option<u8>,
    max_depth: Option<usize>,
    sync: bool,
}

impl Saving {
    fn saver(self) -> PyResult<Saver> {
        let mut saver = self.level.into_iter().fold(Saver::new().sync(self.sync), Saver::level);
        saver = self.protocol.into_iter().fold(saver, Saver::protocol);
        saver = self.max_depth.into_iter().fold(saver, Saver::max_depth);
        if let Some(format) = self.format {
            saver = saver.format(choose("format", &format, &FORMATS)?);
        }
        if let Some(compression) = self.compression {
            saver = saver.compression(choose("compression", &compression, &COMPRESSORS)?);
        }
        Ok(saver)
    }
}

#[pymethods]
impl Pickled {
    #[new]
    #[pyo3(signature = (pickle, buffers, holding="anything", renames=HashMap::new()))]
    fn new(
        pickle: &Bound<'_, PyAny>,
        buffers: Vec<Bound<'_, PyAny>>,
        holding: &str,
        renames: HashMap<String, (String, String)>,
    ) -> PyResult<Self> {
        const HOLDINGS: [(&str, Holding); 3] = [
            ("no arrays", Holding::NoArrays),
            ("plain arrays", Holding::PlainArrays),
            ("anything", Holding::Anything),
        ];

        let export = |buffer| Ok(Box::new(Exported::new(buffer)?) as core::PythonBytes);
        let buffers = buffers.iter().map(export).collect::<PyResult<_>>()?;
        let holding = choose("holding", holding, &HOLDINGS)?;
        let mut pickled = core::Pickled::new(export(pickle)?, buffers, holding);
        pickled.renames = renames;
        Ok(Self(pickled))
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    /// `target` is a path, or a function that writes bytes.
    #[pyo3(signature = (target, options=None, metadata=BTreeMap::new(), progress=None))]
    fn save(
        &self,
        target: &Bound<'_, PyAny>,
        options: Option<Saving>,
        metadata: BTreeMap<String, String>,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let (py, saver) = (target.py(), options.map_or(Ok(Saver::new()), Saving::saver)?);
        if !target.is_callable() {
            let path: PathBuf = target.extract()?;
            return watched(py, progress.as_ref(), |watch| {
                self.0.save(saver, &path, &metadata, watch)
            })?
            .map_err(raise);
        }
        let mut stream = Writer { write: target.as_unbound(), failure: None };
        let saved = watched(py, progress.as_ref(), |watch| {
            self.0.save_to(saver, &mut stream, &metadata, watch)
        })?;
        stream.failure.map_or(saved.map_err(raise), Err)
    }

    fn fingerprint(&self, py: Python<'_>, keeps_order: bool) -> PyResult<String> {
        let options = Canonical::new().keep_order(keeps_order);
        Ok(watched(py, None, |watch| self.0.fingerprint(options, watch))?
            .map_err(raise)?
            .to_string())
    }

    fn canonical(&self, py: Python<'_>, keeps_order: bool) -> PyResult<Vec<u8>> {
        let options = Canonical::new().keep_order(keeps_order);
        watched(py, None, |watch| self.0.canonical(options, watch))?.map_err(raise)
    }
}
