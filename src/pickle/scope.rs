//! What serde gives no way to pass: the state of the pickle that this thread is reading or writing.
//!
//! Each encode or decode enters a scope of its own, and the one around it comes back afterwards,
//! on a panic too. None of these thread-locals has a destructor, so they work at any point in a
//! thread's life.

use std::cell::Cell;
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;

use super::reducers::Table;
use super::{Buffer, Error, ReducerError, Value};

pub(super) type Step = Box<dyn FnOnce() -> Result<(), ReducerError>>;

/// The part of a scope that most pickles never need.
#[derive(Default)]
pub(super) struct Extras {
    pub descriptors: Vec<OwnedFd>,
    pub steps: Vec<Step>,
    /// The buffers made or given so far, by the address and length of the bytes they stand for.
    pub buffers: HashMap<(usize, usize), Buffer>,
    pub parcel: Option<Parcel>,
}

/// Something that passes between the codec and a type of its own, around serde.
pub(super) enum Parcel {
    Value(Value),
    Buffer(Buffer),
}

#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub table: Option<&'static Table>,
    /// Whether the pickle travels with descriptors.
    pub attachments: bool,
    /// The start and length of each run of bytes that stays as it is throughout the scope.
    pub stable: [(usize, usize); 2],
    /// How many more bytes reading may produce.
    pub allowance: u64,
}

impl Settings {
    pub(super) const OUTSIDE: Self =
        Self { table: None, attachments: false, stable: [(0, 0); 2], allowance: u64::MAX };
}

thread_local! {
    static SETTINGS: Cell<Settings> = const { Cell::new(Settings::OUTSIDE) };
    static EXTRAS: ManuallyDrop<Cell<Option<Box<Extras>>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
    static NATIVE: Cell<bool> = const { Cell::new(false) };
}

/// Restores the enclosing scope when dropped.
pub(super) struct Scope {
    settings: Settings,
    extras: Option<Box<Extras>>,
}

impl Scope {
    #[inline]
    pub(super) fn enter(settings: Settings, extras: Option<Box<Extras>>) -> Self {
        Self { settings: SETTINGS.replace(settings), extras: swap_extras(extras) }
    }

    /// What has gathered in this scope.
    #[inline]
    pub(super) fn take_extras(&self) -> Option<Box<Extras>> {
        swap_extras(None)
    }
}

impl Drop for Scope {
    #[inline]
    fn drop(&mut self) {
        SETTINGS.set(self.settings);
        swap_extras(self.extras.take());
    }
}

#[inline]
fn swap_extras(extras: Option<Box<Extras>>) -> Option<Box<Extras>> {
    EXTRAS.with(|cell| cell.replace(extras))
}

#[inline]
pub(super) fn settings() -> Settings {
    SETTINGS.get()
}

/// Only for use inside a scope, and `change` must not call the user's code.
pub(super) fn with_extras<T>(change: impl FnOnce(&mut Extras) -> T) -> T {
    let mut extras = swap_extras(None).unwrap_or_default();
    let outcome = change(&mut extras);
    swap_extras(Some(extras));
    outcome
}

pub(super) fn send(parcel: Parcel) {
    with_extras(|extras| extras.parcel = Some(parcel));
}

pub(super) fn receive() -> Option<Parcel> {
    settings().table.and_then(|_| with_extras(|extras| extras.parcel.take()))
}

/// Tells the value that is serialized next that it goes straight into a pickle.
pub(super) fn set_native(native: bool) {
    NATIVE.set(native);
}

pub(super) fn take_native() -> bool {
    NATIVE.replace(false)
}

/// Counts `bytes` against what the pickle being read may expand to.
pub(crate) fn spend(bytes: u64) -> Result<(), Error> {
    let settings = settings();
    if settings.table.is_some() {
        let allowance = settings.allowance.checked_sub(bytes).ok_or_else(Error::too_large)?;
        SETTINGS.set(Settings { allowance, ..settings });
    }
    Ok(())
}

pub(super) fn key(bytes: &[u8]) -> (usize, usize) {
    (bytes.as_ptr().addr(), bytes.len())
}

/// The buffer that stands for these very bytes in the pickle being read, if there is one yet.
pub(crate) fn recall(bytes: &[u8]) -> Option<Buffer> {
    settings().table.and_then(|_| with_extras(|extras| extras.buffers.get(&key(bytes)).cloned()))
}

/// Makes `buffer` stand for `bytes` from now on, if their address is a lasting name for them.
pub(crate) fn remember(bytes: &[u8], buffer: impl FnOnce() -> Buffer) {
    let (address, len) = key(bytes);
    let holds = |&(start, size): &(usize, usize)| start <= address && address + len <= start + size;
    if settings().stable.iter().any(holds) || recall(bytes).is_some() {
        with_extras(|extras| extras.buffers.insert((address, len), buffer()));
    }
}
