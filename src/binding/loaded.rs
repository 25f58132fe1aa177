//! A loaded file on its way to Python: one pickle, and the memory of its large arrays.
//!
//! A pickle that today's Python wrote is handed on as it is. Anything else is read as a value, in
//! which each array and tensor has one form, and that is pickled.

use std::collections::HashMap;
use std::sync::Arc;

use super::{HeldBlock, OwnMemory};
use crate::formats::load::FileSource;
use crate::formats::{Contents, Env, Error, Loader, Result};
use crate::pickle::limits::Limits;
use crate::pickle::{self, Buffer, Encoder, OutOfBand, Value};
use crate::sys::watch::Watch;
use crate::tensor::{Placement, SHARED_FROM, Storage, views_its_buffer};

/// A loaded file.
#[derive(Debug)]
pub struct Loaded {
    /// All but its large buffers.
    pub pickle: Vec<u8>,
    /// Those buffers, which nobody else holds.
    pub memories: Vec<LoadedMemory>,
    /// For each buffer that the pickle asks for, which of them it is.
    pub order: Vec<usize>,
    /// Whether each buffer stands for a `bytes` or a `bytearray` of the file, and not for itself.
    pub is_verbatim: bool,
    /// How many bytes its objects may take.
    pub max_size: u64,
    /// How deep they may nest.
    pub max_depth: usize,
}

/// Where a file's arrays are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArraysIn {
    /// In ordinary memory, in any form that NumPy pickles.
    AnyForm,
    /// In ordinary memory, in the one form that a value has them in.
    OneForm,
    /// In the arena. That fails with a [`memory_error`](Error::memory_error) of `Busy` if the arena
    /// stays locked for a second.
    Arena,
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
    /// Loads a file.
    pub fn new(
        loader: Loader,
        source: FileSource<'_>,
        arrays: ArraysIn,
        watch: Watch,
    ) -> Result<Self, Error> {
        let shares = arrays == ArraysIn::Arena;
        let finish = |contents: Contents, env: &Env| match contents {
            Contents::Pickle(first) if first.needs_no_change(arrays == ArraysIn::AnyForm) => {
                let (pickle, runs) = first.pickle.into_parts();
                let order = Vec::from_iter(0..runs.len());
                Ok(Self { is_verbatim: true, ..Self::of_parts(pickle, runs, order, env)? })
            }
            contents => {
                // On its own, so that the value from before is dropped and holds no buffer.
                let value = contents.into_value(env)?.modernise(&env.limits)?;
                Self::of_value(value, env)
            }
        };
        let placement = if shares { Placement::ArenaOrBusy } else { Placement::Private };
        loader.open(source, &Env::new(placement, watch), finish)
    }

    fn of_value(value: Value, env: &Env) -> Result<Self> {
        let (mut pickle, mut order) = (Vec::new(), Vec::new());
        // By address. The clones keep an address from being used again.
        let (mut buffers, mut places) = (Vec::<Buffer>::new(), HashMap::new());
        let mut failure = None;
        let place = &mut |bytes: &[u8], owner: Option<&Buffer>| {
            let copy = || match Storage::copy_of(bytes, env.placement) {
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
        let encoded =
            Encoder::new().encode_within(&value, &mut pickle, out_of_band, None, &env.limits);
        encoded.map_err(|error| failure.map_or_else(|| Error::from(error), Error::from))?;
        drop(value);
        Self::of_parts(pickle, buffers, order, env)
    }

    /// Each buffer is taken over if it lies where the current placement wants it, and else copied.
    fn of_parts(
        pickle: Vec<u8>,
        buffers: Vec<Buffer>,
        order: Vec<usize>,
        env: &Env,
    ) -> Result<Self> {
        let memories = buffers.into_iter().map(|buffer| take_over(buffer, env));
        let memories = memories.collect::<Result<_>>()?;
        let Limits { size, depth, .. } = env.limits;
        Ok(Self { pickle, memories, order, is_verbatim: false, max_size: size, max_depth: depth })
    }
}

fn take_over(buffer: Buffer, env: &Env) -> Result<LoadedMemory> {
    let storage: Arc<Storage> = match buffer.downcast() {
        Some(storage) => storage,
        None => Storage::copy_of(&buffer, env.placement)?,
    };
    drop(buffer);
    Ok(if env.placement != Placement::Private {
        LoadedMemory::Shared(HeldBlock(storage.into_writable_block(env.placement)?))
    } else {
        LoadedMemory::Own(storage.into_private()?.into())
    })
}
