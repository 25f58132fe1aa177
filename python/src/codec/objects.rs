//! What the codec needs of Python's objects, and PyO3 has no safe or no quick form of.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyList, PyString, PyTuple, PyType};
use pyo3::{PyClass, PyTypeInfo, ffi};

use super::{Attempt, require};

/// Keeps the garbage collector from running until it is dropped. The GIL must stay held meanwhile.
pub(super) struct CollectorPause {
    was_enabled: bool,
}

impl CollectorPause {
    #[inline]
    pub(super) fn new(_gil: Python<'_>) -> Self {
        // SAFETY: the GIL is held.
        Self { was_enabled: unsafe { ffi::PyGC_Disable() } != 0 }
    }
}

impl Drop for CollectorPause {
    #[inline]
    fn drop(&mut self) {
        if self.was_enabled {
            // SAFETY: the GIL is still held.
            unsafe { ffi::PyGC_Enable() };
        }
    }
}

/// Spares the collector an object that shows it no references. PyO3 tracks every one.
#[inline]
pub(crate) fn untracked<T: PyClass>(object: Bound<'_, T>) -> Bound<'_, PyAny> {
    let object = object.into_any();
    // SAFETY: it is alive, and the call takes any object.
    if unsafe { ffi::PyObject_GC_IsTracked(object.as_ptr()) } != 0 {
        // SAFETY: it is tracked. PyO3 untracks it again as it is freed, which does nothing.
        unsafe { ffi::PyObject_GC_UnTrack(object.as_ptr().cast()) };
    }
    object
}

/// `cast_exact` for an object that often is no `T`. That call's error would count a reference.
#[inline(always)]
pub(super) fn exactly<'a, 'py, T: PyTypeInfo>(
    object: &'a Bound<'py, PyAny>,
) -> Option<&'a Bound<'py, T>> {
    object.is_exact_instance_of::<T>().then(|| object.cast_exact().ok())?
}

/// How many references there are to `object`.
#[inline(always)]
pub(super) fn references(object: &Bound<'_, PyAny>) -> isize {
    // SAFETY: the object is alive.
    unsafe { ffi::Py_REFCNT(object.as_ptr()) }
}

/// An item of a container that the caller holds. It lasts for as long as no other thread runs, so
/// whoever may call into a library must first take a reference of their own.
pub(super) type Item<'a, 'py> = Borrowed<'a, 'py, PyAny>;

/// A dict's keys and values. Unlike PyO3's iterator, this counts no references.
#[inline(always)]
pub(super) fn entries<'a, 'py>(
    dict: &'a Bound<'py, PyDict>,
) -> impl Iterator<Item = [Item<'a, 'py>; 2]> {
    let (mut position, mut entry) = (0, [std::ptr::null_mut(); 2]);
    std::iter::from_fn(move || {
        let [key, value] = &mut entry;
        // SAFETY: the dict is alive, and the call checks the position against its present size.
        let has_more = unsafe { ffi::PyDict_Next(dict.as_ptr(), &mut position, key, value) } != 0;
        // SAFETY: the dict holds both.
        has_more.then(|| entry.map(|it| unsafe { Borrowed::from_ptr(dict.py(), it) }))
    })
}

/// The same for a list's items. The list must not have become shorter meanwhile.
#[inline(always)]
pub(super) fn item<'a, 'py>(list: &'a Bound<'py, PyList>, index: usize) -> PyResult<Item<'a, 'py>> {
    // SAFETY: the list is alive, and the call checks the index.
    let item = unsafe { ffi::PyList_GetItem(list.as_ptr(), index as isize) };
    // SAFETY: the list holds it, or it is null with an exception set.
    unsafe { Borrowed::from_ptr_or_err(list.py(), item) }
}

/// The number that CPython gives a class anew after any change to it or to a base, for its own cache
/// of attributes. It is zero until an attribute is next looked up.
///
/// The stable ABI has no call for it. But every static type of every extension is initialised field by
/// field up to `tp_finalize`, so those fields cannot move. The caller also tries it out.
#[inline]
pub(super) fn version_of(class: &Bound<'_, PyType>) -> u32 {
    /// The words from `tp_name` to `tp_del`.
    const FIELDS_BEFORE: usize = 45;

    let fields = class.as_ptr().cast::<ffi::PyVarObject>().wrapping_add(1).cast::<usize>();
    // SAFETY: that lies within any type object, and the GIL is held.
    unsafe { fields.wrapping_add(FIELDS_BEFORE).cast::<u32>().read() }
}

/// The dict of an instance, a module or a class that was [made in Python](is_made_in_python).
#[inline]
pub(super) fn dict_of<'py>(object: &Bound<'py, PyAny>) -> Attempt<Bound<'py, PyDict>> {
    // SAFETY: the object is alive, and the call takes any.
    let dict = unsafe { ffi::PyObject_GenericGetDict(object.as_ptr(), std::ptr::null_mut()) };
    // SAFETY: that is a new reference, or null with an exception set.
    Ok(unsafe { Bound::from_owned_ptr_or_err(object.py(), dict) }?.cast_into_exact()?)
}

/// `object.__new__`, for a class whose bases were all [made in Python](is_made_in_python) and have no
/// `__new__` of their own.
#[inline]
pub(super) fn new_instance<'py>(
    class: &Bound<'py, PyType>,
    arguments: &Bound<'py, PyTuple>,
) -> Attempt<Bound<'py, PyAny>> {
    let object = &raw mut ffi::PyBaseObject_Type;
    // SAFETY: from Python 3.10 the call takes any class.
    let slot = unsafe { ffi::PyType_GetSlot(object, ffi::Py_tp_new) };
    // SAFETY: that slot holds such a function, and `object` has one.
    let new = unsafe { std::mem::transmute::<*mut c_void, ffi::newfunc>(slot) };
    // SAFETY: both are alive, and the class's instances have no state that only C knows of.
    let made = unsafe { new(class.as_type_ptr(), arguments.as_ptr(), std::ptr::null_mut()) };
    // SAFETY: that is a new reference, or null with an exception set.
    Ok(unsafe { Bound::from_owned_ptr_or_err(class.py(), made) }?)
}

/// Gives an instance another dict.
#[inline]
pub(super) fn set_dict(object: &Bound<'_, PyAny>, dict: &Bound<'_, PyAny>) -> Attempt {
    // SAFETY: both are alive, and the call checks their types.
    let status = unsafe {
        ffi::PyObject_GenericSetDict(object.as_ptr(), dict.as_ptr(), std::ptr::null_mut())
    };
    if status == 0 { Ok(()) } else { Err(PyErr::fetch(object.py()).into()) }
}

/// The interpreter's `sys.modules`.
#[inline]
pub(super) fn modules(py: Python<'_>) -> Attempt<Bound<'_, PyDict>> {
    // SAFETY: the GIL is held.
    let modules = unsafe { ffi::PyImport_GetModuleDict() };
    // SAFETY: that is a borrowed reference, and never null.
    Ok(unsafe { Bound::from_borrowed_ptr(py, modules) }.cast_into_exact()?)
}

/// Whether a `class` statement made it, as one did `example`. Its instances then have no state that
/// only C knows of, but for that of its bases.
pub(super) fn is_made_in_python(class: &Bound<'_, PyType>, example: &Bound<'_, PyType>) -> bool {
    let traverse = |class: &Bound<'_, PyType>| -> *mut c_void {
        // SAFETY: the class is alive, and from Python 3.10 the call takes any.
        unsafe { ffi::PyType_GetSlot(class.as_type_ptr(), ffi::Py_tp_traverse) }
    };
    traverse(class) == traverse(example)
}

#[inline(always)]
pub(super) fn small_int(number: &Bound<'_, PyInt>) -> Option<i64> {
    let mut overflow = 0;
    // SAFETY: it is an `int`, for which the call cannot fail.
    let value = unsafe { ffi::PyLong_AsLongLongAndOverflow(number.as_ptr(), &mut overflow) };
    (overflow == 0).then_some(value)
}

/// A list's item, if that is an `int` of at most 64 bits.
#[inline(always)]
pub(crate) fn integer_at(list: &Bound<'_, PyList>, index: usize) -> Option<i64> {
    small_int(exactly(&*item(list, index).ok()?)?)
}

/// `object.__setattr__`, whatever the object's class puts in its place.
pub(super) fn set_attribute(
    object: &Bound<'_, PyAny>,
    name: &Bound<'_, PyString>,
    value: &Bound<'_, PyAny>,
) -> Attempt {
    // SAFETY: all three are alive.
    let status =
        unsafe { ffi::PyObject_GenericSetAttr(object.as_ptr(), name.as_ptr(), value.as_ptr()) };
    if status == 0 { Ok(()) } else { Err(PyErr::fetch(object.py()).into()) }
}

/// `sys.intern`.
#[inline]
pub(super) fn interned<'py>(text: Bound<'py, PyString>) -> Bound<'py, PyString> {
    let (py, mut pointer) = (text.py(), text.into_ptr());
    // SAFETY: it is a reference of our own to a `str`, which the call may exchange for another.
    unsafe { ffi::PyUnicode_InternInPlace(&mut pointer) };
    // SAFETY: so it is still a reference of our own.
    let text = unsafe { Bound::from_owned_ptr(py, pointer) };
    // SAFETY: and still a `str`.
    unsafe { text.cast_into_unchecked() }
}

/// PyO3's constructor would panic if there is no memory for it, as would that of a `bytearray`.
#[inline]
pub(super) fn new_bytes<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the GIL is held, and the call copies this many bytes.
    let new =
        unsafe { ffi::PyBytes_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as isize) };
    // SAFETY: that is a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(py, new) }
}

#[inline]
pub(super) fn new_bytearray<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the GIL is held, and the call copies this many bytes.
    let new =
        unsafe { ffi::PyByteArray_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as isize) };
    // SAFETY: that is a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(py, new) }
}

/// A run of another object's memory.
pub(super) struct Memory<'py> {
    /// Keeps the memory where it is.
    owner: Bound<'py, PyAny>,
    address: usize,
    len: usize,
}

impl<'py> Memory<'py> {
    /// The caller has `address` and `len` from `owner` itself, as `ctypes`'s callers do.
    pub(super) fn new(owner: &Bound<'py, PyAny>, address: usize, len: usize) -> Self {
        Self { owner: owner.clone(), address, len }
    }

    pub(super) fn into_parts(self) -> (Bound<'py, PyAny>, usize, usize) {
        (self.owner, self.address, self.len)
    }

    /// Another thread may write to them, as [`copy`](crate::copy) explains.
    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        if self.len == 0 {
            return &[];
        }
        let start = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: the owner is alive, and so is its memory.
        unsafe { std::slice::from_raw_parts(start, self.len) }
    }
}

/// An object's buffer, without the format that PyO3's would have NumPy work out.
pub(super) struct Export<'a>(&'a ffi::Py_buffer);

impl Export<'_> {
    #[inline]
    pub(super) fn with<T>(
        object: &Bound<'_, PyAny>,
        look: impl FnOnce(&Export<'_>) -> Attempt<T>,
    ) -> Attempt<T> {
        let mut view = MaybeUninit::uninit();
        // SAFETY: the object is alive, and the view is there to be filled.
        if unsafe {
            ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_STRIDES)
        } != 0
        {
            return Err(PyErr::fetch(object.py()).into());
        }
        // SAFETY: the call has filled it.
        let view = unsafe { view.assume_init_mut() };
        let outcome = look(&Export(view));
        // SAFETY: it is released once, and not used again.
        unsafe { ffi::PyBuffer_Release(view) };
        outcome
    }

    pub(super) fn address(&self) -> usize {
        self.0.buf.expose_provenance()
    }

    pub(super) fn len(&self) -> usize {
        self.0.len as usize
    }

    pub(super) fn item_size(&self) -> isize {
        self.0.itemsize
    }

    fn for_each_axis(&self, numbers: *const isize) -> &[isize] {
        if self.0.ndim == 0 {
            return &[];
        }
        // SAFETY: with `PyBUF_STRIDES`, the shape and the strides each have `ndim` numbers.
        unsafe { std::slice::from_raw_parts(numbers, self.0.ndim as usize) }
    }

    pub(super) fn shape(&self) -> &[isize] {
        self.for_each_axis(self.0.shape)
    }

    /// In bytes.
    pub(super) fn strides(&self) -> &[isize] {
        self.for_each_axis(self.0.strides)
    }

    /// Whether its elements lie in C's or Fortran's order, with no gaps.
    pub(super) fn is_dense(&self) -> bool {
        // SAFETY: the view is valid.
        unsafe { ffi::PyBuffer_IsContiguous(self.0, b'A' as _) != 0 }
    }

    /// Copies its elements in C's order.
    pub(super) fn gather(&self, py: Python<'_>, out: &mut [u8]) -> Attempt {
        let (start, len) = (out.as_mut_ptr().cast(), out.len() as isize);
        require(len == self.0.len)?;
        // SAFETY: the view is valid, and `out` has its length.
        let status = unsafe { ffi::PyBuffer_ToContiguous(start, self.0, len, b'C' as _) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(py).into()) }
    }
}
