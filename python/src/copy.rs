//! Reading the memory of Python's objects, without the GIL if there is much of it.
//!
//! Another Python thread may write to the source meanwhile. That makes the copy as meaningless as
//! NumPy's own would be, but its bytes steer nothing here.

use pickling_queue::__binding as core;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyList};
use twox_hash::XxHash3_64;

use crate::codec;
use crate::wait::SLOW_FROM;

/// The bytes of a buffer, in the order in which they lie.
pub(crate) fn bytes_of(buffer: &PyUntypedBuffer) -> PyResult<&[u8]> {
    if !buffer.is_c_contiguous() && !buffer.is_fortran_contiguous() {
        return Err(PyValueError::new_err("the buffer has gaps"));
    }
    if buffer.len_bytes() == 0 {
        return Ok(&[]);
    }
    // SAFETY: the export keeps this many bytes valid.
    Ok(unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast(), buffer.len_bytes()) })
}

/// A buffer with no gaps, for as long as this lasts.
pub(crate) struct Exported(PyUntypedBuffer);

impl Exported {
    pub(crate) fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(object)?;
        bytes_of(&buffer)?;
        Ok(Self(buffer))
    }
}

impl AsRef<[u8]> for Exported {
    fn as_ref(&self) -> &[u8] {
        bytes_of(&self.0).unwrap_or_default()
    }
}

/// A few bytes from `address`, as a new `bytearray`. The caller keeps the source alive.
#[pyfunction]
pub(crate) fn bytes_at(
    py: Python<'_>,
    address: usize,
    len: usize,
) -> PyResult<Bound<'_, PyByteArray>> {
    if address == 0 || len >= SLOW_FROM {
        return Err(PyValueError::new_err(format!("cannot copy {len} bytes from there")));
    }
    // SAFETY: the caller vouches for the source, as it would to `ctypes`.
    let source =
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), len) };
    Ok(PyByteArray::new(py, source))
}

/// Whether `copy` equals as many bytes from `address`. The caller keeps the source alive.
#[pyfunction]
pub(crate) fn is_copy_of(
    py: Python<'_>,
    copy: &Bound<'_, PyAny>,
    address: usize,
) -> PyResult<bool> {
    let export = PyUntypedBuffer::get(copy)?;
    let copy = bytes_of(&export)?;
    if address == 0 {
        return Err(PyValueError::new_err("cannot read from address zero"));
    }
    let source = std::ptr::with_exposed_provenance(address);
    // SAFETY: the caller vouches for the source, as it would to `ctypes`.
    let source: &[u8] = unsafe { std::slice::from_raw_parts(source, copy.len()) };
    Ok(if copy.len() < SLOW_FROM { copy == source } else { py.detach(|| copy == source) })
}

/// A checksum that goes on from `so_far` over a buffer. Loader states store it, so it is fixed.
#[pyfunction]
pub(crate) fn checksum(py: Python<'_>, data: &Bound<'_, PyAny>, so_far: u64) -> PyResult<u64> {
    match data.cast::<PyBytes>() {
        Ok(bytes) => Ok(checksum_of(py, bytes.as_bytes(), so_far)),
        Err(_) => Ok(checksum_of(py, bytes_of(&PyUntypedBuffer::get(data)?)?, so_far)),
    }
}

/// The same for `len` bytes from `address`. The caller keeps the source alive.
#[pyfunction]
pub(crate) fn checksum_at(
    py: Python<'_>,
    address: usize,
    len: usize,
    so_far: u64,
) -> PyResult<u64> {
    if address == 0 {
        return Err(PyValueError::new_err("cannot read from address zero"));
    }
    // SAFETY: the caller vouches for the source, as it would to `ctypes`.
    let source =
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), len) };
    Ok(checksum_of(py, source, so_far))
}

/// zlib's CRC-32, going on from `so_far`, of a list's items as 64-bit integers in this machine's byte
/// order. `None` if it is anything else.
#[pyfunction]
#[pyo3(signature = (items, so_far, /))]
pub(crate) fn crc_of_integers(items: &Bound<'_, PyAny>, so_far: u32) -> Option<u32> {
    let items = items.cast_exact::<PyList>().ok()?;
    let mut words = Vec::with_capacity(items.len());
    for at in 0..items.len() {
        words.push(codec::integer_at(items, at)?.to_ne_bytes());
    }
    let mut crc = crc32fast::Hasher::new_with_initial(so_far);
    crc.update(words.as_flattened());
    Some(crc.finalize())
}

/// A checksum has 53 bits, so that it suits formats whose integers are floats.
fn checksum_of(py: Python<'_>, bytes: &[u8], so_far: u64) -> u64 {
    let hash = || XxHash3_64::oneshot_with_seed(so_far, bytes) >> 11;
    if bytes.len() < SLOW_FROM { hash() } else { py.detach(hash) }
}

/// Fills `out` with `span` bytes from `address`, or else with the elements of a view within them:
/// `(element size, shape, strides)`. The caller keeps the source alive, and `out` to itself.
///
/// torch's own `copy_` would do, except that its thread pool hangs in a forked child.
#[pyfunction]
#[pyo3(signature = (out, address, span, view=None))]
pub(crate) fn gather(
    py: Python<'_>,
    out: &Bound<'_, PyAny>,
    address: usize,
    span: usize,
    view: Option<(usize, Vec<usize>, Vec<isize>)>,
) -> PyResult<()> {
    let export = PyUntypedBuffer::get(out)?;
    let len = bytes_of(&export)?.len();
    if export.readonly() || address == 0 || len == 0 || (view.is_none() && len != span) {
        return Err(PyValueError::new_err(format!("cannot copy {span} bytes into that buffer")));
    }
    // SAFETY: the export is writable and has this length, and nobody else uses it yet.
    let out = unsafe { std::slice::from_raw_parts_mut(export.buf_ptr().cast::<u8>(), len) };
    // SAFETY: the caller vouches for the source, as it would to `ctypes`.
    let source =
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), span) };
    let mut copy = || match &view {
        Some((size, shape, strides)) => {
            core::RawView { size: *size, shape, strides, offset: 0 }.gather(source, out)
        }
        None => {
            out.copy_from_slice(source);
            Ok(())
        }
    };
    let copied = if len < SLOW_FROM { copy() } else { py.detach(copy) };
    copied.map_err(|error| PyValueError::new_err(error.to_string()))
}
