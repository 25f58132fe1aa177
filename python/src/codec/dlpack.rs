//! Handing memory to torch through DLPack. Unlike torch's other ways to make a tensor with strides,
//! that takes one call, which keeps the GIL.

use std::ffi::c_void;

use pyo3::ffi;
use pyo3::prelude::*;

use super::{Attempt, require};
use crate::block::Block;

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct DataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

/// The strides count elements, and all the elements lie within the storage.
pub(super) struct Layout {
    pub shape: Vec<isize>,
    pub strides: Vec<isize>,
    pub dtype: DataType,
}

/// torch may drop it on any thread, without the GIL.
pub(super) enum Storage {
    Copied(Vec<u8>),
    Block(Block),
}

impl Storage {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Copied(bytes) => bytes.len(),
            Self::Block(block) => block.memory().len(),
        }
    }
}

/// DLPack's `DLManagedTensor`, and then what its pointers lead to.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    dtype: DataType,
    shape: *const isize,
    strides: *const isize,
    byte_offset: u64,
    context: *mut c_void,
    deleter: extern "C" fn(*mut Managed),
    owned: (Storage, Layout),
}

const _: () = assert!(size_of::<isize>() == size_of::<i64>());

extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: it is the box from `tensor`, and whoever has taken that calls this once.
    drop(unsafe { Box::from_raw(managed) });
}

pub(super) fn tensor<'py>(
    from_dlpack: &Bound<'py, PyAny>,
    mut storage: Storage,
    layout: Layout,
) -> Attempt<Bound<'py, PyAny>> {
    const CPU: [i32; 2] = [1, 0];

    let data: *mut c_void = match &mut storage {
        Storage::Copied(bytes) => bytes.as_mut_ptr().cast(),
        Storage::Block(block) => block.memory().cast(),
    };
    require(data.addr().is_multiple_of(usize::from(layout.dtype.bits / 8)))?;
    let managed = Box::into_raw(Box::new(Managed {
        data,
        device: CPU,
        ndim: layout.shape.len() as i32,
        dtype: layout.dtype,
        shape: layout.shape.as_ptr(),
        strides: layout.strides.as_ptr(),
        byte_offset: 0,
        context: std::ptr::null_mut(),
        deleter: delete,
        owned: (storage, layout),
    }));
    // SAFETY: the GIL is held, the pointer is not null, and the name is static.
    let capsule = unsafe { ffi::PyCapsule_New(managed.cast(), c"dltensor".as_ptr(), None) };
    // SAFETY: that is a new reference, or null with an exception set.
    let capsule = unsafe { Bound::from_owned_ptr_or_err(from_dlpack.py(), capsule) }?;
    // After an error, torch may or may not have called the deleter, so the box is left alone.
    Ok(from_dlpack.call1((capsule,))?)
}
