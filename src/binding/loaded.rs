//! A loaded file on its way to Python: the operations that make it, and the memory of its large
//! arrays.
//!
//! A pickle that today's Python wrote is handed on as it is. Anything else is read as a value, in
//! which each array and tensor has one form, and Python's machine walks that.

use std::fmt;
use std::sync::Arc;

use super::{HeldBlock, OwnMemory};
use crate::formats::load::FileSource;
use crate::formats::{Contents, Env, Error, Loader, Result};
use crate::pickle::limits::Limits;
use crate::pickle::ops::{Lexer, Op};
use crate::pickle::{self, Buffer, Value, Walk};
use crate::sys::watch::Watch;
use crate::tensor::{Placement, SHARED_FROM, Storage, views_its_buffer};

/// A loaded file.
#[derive(Debug)]
pub struct Loaded {
    /// All but its large buffers.
    pub program: Program,
    /// The number of each entry that the program fetches from its memo.
    pub fetched: Vec<u32>,
    /// The large buffers, which nobody else holds.
    pub memories: Vec<LoadedMemory>,
    /// For each buffer that the program asks for, which of them it is.
    pub order: Vec<usize>,
    /// How many bytes the file's objects may take.
    pub max_size: u64,
    /// How deep the objects may nest.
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

/// The operations that make a file's objects.
#[derive(Debug)]
pub enum Program {
    /// The file's own pickle. Each buffer stands for a `bytes` or a `bytearray` of it.
    Pickle(Vec<u8>),
    /// The file's value. Each buffer stands for itself.
    Value(ValueOps),
}

/// The operations of a value that has been found to be within its file's limits.
pub struct ValueOps {
    walk: Walk,
    no_limits: Limits,
}

impl fmt::Debug for ValueOps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ValueOps").finish_non_exhaustive()
    }
}

impl ValueOps {
    /// The next operation.
    pub fn read(&mut self) -> Result<Op<'_>, pickle::Error> {
        self.walk.read(&self.no_limits)
    }
}

impl Loaded {
    /// Loads a file.
    pub fn new(
        loader: Loader,
        source: FileSource<'_>,
        arrays: ArraysIn,
        watch: Watch,
    ) -> Result<Self, Error> {
        let placement =
            if arrays == ArraysIn::Arena { Placement::ArenaOrBusy } else { Placement::Private };
        loader.open(source, &Env::new(placement, watch), |contents, env| match contents {
            Contents::Pickle(first) if first.needs_no_change(arrays == ArraysIn::AnyForm) => {
                let (pickle, runs) = first.pickle.into_parts();
                let (mut lexer, mut fetched) = (Lexer::new(&pickle, 0), Vec::new());
                while lexer.read_with(
                    #[cfg_attr(not(debug_assertions), inline(always))]
                    |op| look_ahead(op, &mut fetched),
                )?? {}
                let order = Vec::from_iter(0..runs.len());
                Self::of_parts(Program::Pickle(pickle), fetched, runs, order, env)
            }
            contents => {
                // On its own, so that the value from before is dropped and holds no buffer.
                let value = contents.into_value(env)?.modernise(&env.limits)?;
                Self::of_value(value, env)
            }
        })
    }

    fn of_value(value: Value, env: &Env) -> Result<Self> {
        let (value, runs) = value.detach(SHARED_FROM, views_its_buffer);
        let new_walk = || Walk::new(value.clone(), |run| run.is_detached());
        let (mut trial, mut fetched) = (new_walk(), Vec::new());
        while look_ahead(trial.read(&env.limits)?, &mut fetched)? {}
        let order = trial.buffers.iter().filter_map(Buffer::detached).collect();
        let no_limits = Limits::new(Some(usize::MAX), u64::MAX, Watch::default());
        let program = Program::Value(ValueOps { walk: new_walk(), no_limits });
        Self::of_parts(program, fetched, runs, order, env)
    }

    /// Each run is taken over if it lies where the placement wants it, and else copied.
    fn of_parts(
        program: Program,
        fetched: Vec<u32>,
        runs: Vec<Buffer>,
        order: Vec<usize>,
        env: &Env,
    ) -> Result<Self> {
        let memories = runs.into_iter().map(|run| take_over(run, env)).collect::<Result<_>>()?;
        let Limits { size: max_size, depth: max_depth, .. } = env.limits;
        Ok(Self { program, fetched, memories, order, max_size, max_depth })
    }
}

/// Notes what `op` fetches, or refuses it before any object is made. Returns whether more follow.
#[inline(always)]
fn look_ahead(op: Op<'_>, fetched: &mut Vec<u32>) -> Result<bool, pickle::Error> {
    match op {
        Op::Get(number) => fetched.push(number),
        Op::Persistent => {
            let message = "it has a persistent id, which stands for something outside it";
            return Err(pickle::Error::data(message));
        }
        _ => {}
    }
    Ok(!matches!(op, Op::Stop))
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
