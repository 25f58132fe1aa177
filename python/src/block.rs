//! Blocks of the arena, as Python buffers.
//!
//! A block is held until its object is deallocated, and not just while a buffer is exported: torch
//! releases the export at once, and keeps only a reference to the object.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pickling_queue::__binding::{self as core, Deadline};
use pickling_queue::memory::MemoryError;
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::Failure;
use crate::wait::{self, SLOW_FROM};

enum Memory {
    /// Rust may be reading it.
    ReadOnly(core::HeldBlock),
    /// The pickle or a buffer of a message that is being made or read, with the generation of the
    /// process that is doing so.
    Passing(core::HeldBlock, u32),
    /// Nobody else uses it, until it is handed on without a copy.
    Loan(core::HeldBlock),
    /// All its holders may write it.
    Shared(core::HeldBlock),
    /// The program's own, which behaves as ordinary memory does.
    Own(core::OwnMemory),
}

/// Blocks by address. An array may have been through any library, and show nothing else of them.
type Index = Mutex<BTreeMap<usize, Weak<Memory>>>;

static SHARED: Index = Mutex::new(BTreeMap::new());
static LOANS: Index = Mutex::new(BTreeMap::new());

/// Nothing is called while an index is locked. So a fork, which holds the GIL too, never finds one taken.
fn lock<'a>(_gil: Python<'_>, index: &'a Index) -> MutexGuard<'a, BTreeMap<usize, Weak<Memory>>> {
    index.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Memory {
    fn bytes(&self) -> *mut [u8] {
        match self {
            Self::ReadOnly(block)
            | Self::Passing(block, _)
            | Self::Loan(block)
            | Self::Shared(block) => block.memory(),
            Self::Own(own) => own.memory(),
        }
    }

    fn index(&self) -> Option<&'static Index> {
        match self {
            Self::Shared(_) => Some(&SHARED),
            Self::Loan(_) => Some(&LOANS),
            _ => None,
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Some(index) = self.index() else { return };
        // Only Python objects hold these kinds, so the GIL is held.
        let mut index = index.lock().unwrap_or_else(PoisonError::into_inner);
        let address = self.bytes().addr();
        // A second lease on a known block is dropped in favour of the first.
        if index.get(&address).is_some_and(|entry| entry.strong_count() == 0) {
            index.remove(&address);
        }
    }
}

#[pyclass(frozen, module = "pickling_queue._native")]
#[derive(Clone)]
pub(crate) struct Block(Arc<Memory>);

impl Block {
    fn new(py: Python<'_>, memory: Memory) -> Self {
        let Some(index) = memory.index() else { return Self(Arc::new(memory)) };
        let address = memory.bytes().addr();
        let known = lock(py, index).get(&address).and_then(Weak::upgrade);
        Self(known.unwrap_or_else(|| {
            let memory = Arc::new(memory);
            lock(py, index).insert(address, Arc::downgrade(&memory));
            memory
        }))
    }

    pub(crate) fn passing(block: core::HeldBlock) -> Self {
        Self(Arc::new(Memory::Passing(block, core::fork_generation())))
    }

    pub(crate) fn own(memory: core::OwnMemory) -> Self {
        Self(Arc::new(Memory::Own(memory)))
    }

    /// A block that has arrived, whose sender has `given` it up or may still be reading it.
    pub(crate) fn received(py: Python<'_>, block: core::HeldBlock, given: bool) -> PyResult<Self> {
        Ok(match (block.is_shared(), given) {
            (true, _) => Self::new(py, Memory::Shared(block)),
            (false, true) => Self::own(block.into_own().map_err(Failure::raise)?),
            (false, false) => Self::new(py, Memory::ReadOnly(block)),
        })
    }

    /// The block, if a message may carry it.
    pub(crate) fn in_arena(&self) -> PyResult<&core::HeldBlock> {
        match &*self.0 {
            Memory::Loan(block) | Memory::Shared(block) => Ok(block),
            Memory::Passing(block, generation) if *generation == core::fork_generation() => {
                Ok(block)
            }
            Memory::Passing(..) => Err(PyValueError::new_err(
                "the process forked while it pickled this message, and only the parent can send it",
            )),
            _ => Err(PyValueError::new_err("the block is not this process's to hand on")),
        }
    }

    #[inline]
    pub(crate) fn memory(&self) -> *mut [u8] {
        self.0.bytes()
    }

    /// Itself, if it is the program's own. Only such a block may be dropped without the GIL.
    pub(crate) fn if_own(self) -> Option<Self> {
        matches!(*self.0, Memory::Own(_)).then_some(self)
    }

    /// Its bytes, if it is a pickle that is on its way, which nobody writes to.
    pub(crate) fn as_pickle(&self) -> Option<&[u8]> {
        // SAFETY: the bytes last as long as `self`.
        matches!(*self.0, Memory::Passing(..)).then(|| unsafe { &*self.0.bytes() })
    }

    /// Its first four bytes, if it is shared.
    pub(crate) fn word(&self) -> Option<&AtomicU32> {
        let bytes = self.0.bytes();
        let fits = matches!(*self.0, Memory::Shared(_)) && bytes.len() >= size_of::<AtomicU32>();
        // SAFETY: a block is aligned and lasts as long as `self`, and anyone may write this one.
        fits.then(|| unsafe { AtomicU32::from_ptr(bytes.cast()) })
    }
}

/// Allocates through `attempt`, keeping the GIL if that is quick.
pub(crate) fn allocate(
    py: Python<'_>,
    len: usize,
    deadline: Deadline,
    attempt: impl Fn(Deadline) -> Result<core::HeldBlock, MemoryError> + Send + Sync,
) -> PyResult<core::HeldBlock> {
    let quick = (len < SLOW_FROM).then(|| attempt(wait::at_once(py)).ok()).flatten();
    quick.map_or_else(|| wait::for_locks(py, deadline, &attempt), Ok)
}

fn allocate_at_home(py: Python<'_>, len: usize, shared: bool) -> PyResult<core::HeldBlock> {
    allocate(py, len, Deadline::Never, |turn| core::HeldBlock::new(len, shared, turn))
}

#[pymethods]
impl Block {
    /// Memory that every process which gets it may write.
    #[staticmethod]
    fn shared(py: Python<'_>, len: usize) -> PyResult<Self> {
        Ok(Self::new(py, Memory::Shared(allocate_at_home(py, len, true)?)))
    }

    /// Memory for a message that travels on no queue.
    #[staticmethod]
    fn for_voucher(py: Python<'_>, len: usize) -> PyResult<Self> {
        allocate_at_home(py, len, false).map(Self::passing)
    }

    /// Memory that `take_loan` finds, once.
    #[staticmethod]
    fn loan(py: Python<'_>, len: usize) -> PyResult<Self> {
        Ok(Self::new(py, Memory::Loan(allocate_at_home(py, len, false)?)))
    }

    /// The same bytes, copied page by page as this process writes them.
    fn private_view(&self) -> PyResult<Self> {
        let Memory::Own(own) = &*self.0 else {
            return Err(PyValueError::new_err("the block was not given to this process"));
        };
        let view = own.private_view().map_err(Failure::raise)?;
        Ok(view.map_or_else(|| Self(self.0.clone()), Self::own))
    }

    /// The same bytes, writable. A block that someone else may be reading is copied, page by page
    /// as it is written if it is large.
    pub(crate) fn writable(&self, py: Python<'_>) -> PyResult<Self> {
        let Memory::ReadOnly(block) = &*self.0 else { return Ok(Self(self.0.clone())) };
        if block.is_sole() {
            return Self::received(py, block.duplicate().map_err(Failure::raise)?, true);
        }
        block.private_copy().map(Self::own).map_err(Failure::raise)
    }

    #[getter]
    fn address(&self) -> usize {
        self.0.bytes().expose_provenance()
    }

    #[getter]
    fn is_shared(&self) -> bool {
        matches!(*self.0, Memory::Shared(_))
    }

    fn __len__(&self) -> usize {
        self.0.bytes().len()
    }

    /// # Safety
    ///
    /// Only Python calls this, with a view to fill.
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let memory = &*this.get().0;
        let (bytes, read_only) = (memory.bytes(), matches!(memory, Memory::ReadOnly(_)).into());
        let len = bytes.len() as ffi::Py_ssize_t;
        // SAFETY: the view takes a reference to `this`, which keeps the bytes valid.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), bytes.cast(), len, read_only, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

fn find(py: Python<'_>, index: &Index, address: usize) -> Option<Block> {
    let memory = lock(py, index).range(..=address).next_back()?.1.upgrade()?;
    (address - memory.bytes().addr() < memory.bytes().len()).then(|| Block(memory))
}

/// Whether this process holds any memory that is shared on purpose.
#[pyfunction]
pub(crate) fn has_shared(py: Python<'_>) -> bool {
    !lock(py, &SHARED).is_empty()
}

#[inline]
pub(crate) fn is_shared_at(py: Python<'_>, address: usize) -> bool {
    find(py, &SHARED, address).is_some()
}

/// Like [`take_loan`], but it takes nothing.
pub(crate) fn loan_at(py: Python<'_>, address: usize) -> Option<Block> {
    find(py, &LOANS, address)
}

/// The shared block in which `address` lies.
#[pyfunction]
pub(crate) fn find_shared(py: Python<'_>, address: usize) -> Option<Block> {
    find(py, &SHARED, address)
}

/// The loan in which `address` lies, if it has at most `limit` bytes and has not been taken.
#[pyfunction]
pub(crate) fn take_loan(py: Python<'_>, address: usize, limit: usize) -> Option<Block> {
    let block = find(py, &LOANS, address).filter(|block| block.__len__() <= limit)?;
    lock(py, &LOANS).remove(&block.address());
    Some(block)
}

/// Lets `take_loan` find `block` again, if it is a loan. The message that it was for was not sent.
#[pyfunction]
pub(crate) fn return_loan(py: Python<'_>, block: &Block) {
    if matches!(*block.0, Memory::Loan(_)) {
        lock(py, &LOANS).insert(block.address(), Arc::downgrade(&block.0));
    }
}

/// Whether this process has a loan that has not been taken.
#[pyfunction]
pub(crate) fn has_loans(py: Python<'_>) -> bool {
    !lock(py, &LOANS).is_empty()
}
