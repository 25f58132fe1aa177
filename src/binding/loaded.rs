//! A loaded value on its way to Python: one pickle, and the memory of its large arrays.

use std::collections::HashMap;
use std::sync::Arc;

use super::{HeldBlock, OwnMemory};
use crate::formats::{Error, Result};
use crate::pickle::{self, Buffer, Encoder, OutOfBand, Value};
use crate::tensor::{SHARED_FROM, Storage, views_its_buffer};

/// A loaded file.
#[derive(Debug)]
pub struct Loaded {
    /// All but its large buffers.
    pub pickle: Vec<u8>,
    /// Those buffers, which nobody else holds.
    pub memories: Vec<LoadedMemory>,
    /// For each buffer that the pickle asks for, which of them it is.
    pub order: Vec<usize>,
}

/// One of a loaded file's large buffers.
#[derive(Debug)]
pub enum LoadedMemory {
    /// Ordinary memory.
    Own(OwnMemory),
    /// A block that all its holders may write.
    Shared(HeldBlock),
}

impl Loaded {
    /// Each buffer is taken over if it lies where the current placement wants it, and else copied.
    pub(super) fn of(value: Value, shares: bool) -> Result<Self> {
        let (mut pickle, mut order) = (Vec::new(), Vec::new());
        // By address. The clones keep an address from being used again.
        let (mut buffers, mut places) = (Vec::<Buffer>::new(), HashMap::new());
        let mut failure = None;
        let place = &mut |bytes: &[u8], owner: Option<&Buffer>| {
            let copy = || match Storage::copy_of(bytes) {
                Ok(copy) => Ok(Buffer::new(copy)),
                Err(error) => Err(pickle::Error::data(failure.insert(error))),
            };
            let buffer = owner.cloned().map_or_else(copy, Ok)?;
            order.push(*places.entry(buffer.as_ptr().addr()).or_insert_with(|| {
                buffers.push(buffer);
                buffers.len() - 1
            }));
            Ok(())
        };
        let out_of_band =
            Some(OutOfBand { threshold: SHARED_FROM, keeps_type: true, views_its_buffer, place });
        let encoded = Encoder::new().encode(&value, &mut pickle, out_of_band, None);
        encoded.map_err(|error| failure.map_or_else(|| Error::from(error), Error::from))?;
        drop(value);
        let memories = buffers.into_iter().map(|buffer| take_over(buffer, shares));
        Ok(Self { pickle, memories: memories.collect::<Result<_>>()?, order })
    }
}

fn take_over(buffer: Buffer, shares: bool) -> Result<LoadedMemory> {
    let storage: Arc<Storage> = match buffer.downcast() {
        Some(storage) => storage,
        None => Storage::copy_of(&buffer)?,
    };
    drop(buffer);
    Ok(if shares {
        LoadedMemory::Shared(HeldBlock(storage.into_writable_block()?))
    } else {
        LoadedMemory::Own(storage.into_private()?.into())
    })
}
