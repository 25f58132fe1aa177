//! What serde gives no way to pass: the state of the pickle that this thread is reading or writing.
//!
//! Each encode or decode enters a scope of its own, and the one around it comes back afterwards,
//! on a panic too. None of these thread-locals has a destructor, so they work at any point in a
//! thread's life.
//!
//! Only what a `Serialize` or `Deserialize` impl must reach belongs here, since serde gives those
//! no argument of ours. Whatever only the codec needs, such as a file's limits, is passed to it.

use std::cell::Cell;
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;

use super::cold::ColdBox;
use super::reducers::Table;
use super::{Buffer, Error, ReducerError, Value};

/// Any pickle may expand to this many bytes, and to [`EXPANSION_FACTOR`] times its size on top.
pub(super) const EXPANSION_FLOOR: u64 = 64 << 20;
pub(super) const EXPANSION_FACTOR: u64 = 64;

/// The address and the length of some bytes, which tell them from all others while they live.
pub(crate) type Identity = (usize, usize);

pub(super) type Step = Box<dyn FnOnce() -> Result<(), ReducerError>>;

/// The part of a scope that most pickles never need.
#[derive(Default)]
pub(super) struct Extras {
    pub descriptors: Vec<Option<OwnedFd>>,
    pub steps: Vec<Step>,
    /// The buffers made or given so far, by the address and length of the bytes they stand for.
    pub buffers: HashMap<Identity, Buffer>,
    pub parcel: Option<Parcel>,
}

/// Something that passes between the codec and a type of its own, around serde.
pub(super) enum Parcel {
    Value(Value),
    Buffer(Buffer),
}

/// What is known about the pickle being read.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// The start and length of each run of bytes that stays as it is throughout.
    pub stable: [Identity; 2],
    /// How many more bytes the pickle may produce.
    pub allowance: u64,
}

/// What has happened inside serde's own tree of values, which tells the codec nothing. The counts wrap.
#[derive(Clone, Copy)]
pub(super) struct Traces {
    pub guards_read: u32,
    /// For each kind of [`Refusal`].
    pub refusals: [u32; 6],
}

/// A type has refused a form, and might have read the same value in another.
#[derive(Clone, Copy)]
pub(super) enum Refusal {
    /// Of any map, or of a guarded key.
    Map,
    MapForItems,
    BytesForItems,
    NumberForTensor,
    TextForFloat,
    TextForSystemTime,
}

impl Traces {
    #[inline]
    pub(super) fn so_far() -> Self {
        TRACES.get()
    }

    pub(super) fn add(choose: impl FnOnce(&mut Self) -> &mut u32) {
        let mut traces = TRACES.get();
        let count = choose(&mut traces);
        *count = count.wrapping_add(1);
        TRACES.set(traces);
    }
}

thread_local! {
    static TRACES: Cell<Traces> =
        const { Cell::new(Traces { guards_read: 0, refusals: [0; 6] }) };
    static TABLE: Cell<Option<&'static Table>> = const { Cell::new(None) };
    static ATTACHMENTS: Cell<bool> = const { Cell::new(false) };
    static EXTRAS: ManuallyDrop<Cell<Option<Box<Extras>>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
    static READING: Cell<Option<Reading>> = const { Cell::new(None) };
    static NATIVE: Cell<bool> = const { Cell::new(false) };
}

/// Restores the enclosing scope when dropped.
pub(super) struct Scope {
    table: Option<&'static Table>,
    attachments: bool,
    extras: ColdBox<Extras>,
}

impl Scope {
    /// `attachments` says whether the pickle travels with descriptors.
    #[inline]
    pub(super) fn enter(
        table: &'static Table,
        attachments: bool,
        extras: Option<Box<Extras>>,
    ) -> Self {
        let (table, attachments) = (TABLE.replace(Some(table)), ATTACHMENTS.replace(attachments));
        Self { table, attachments, extras: ColdBox(swap_extras(extras)) }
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
        TABLE.set(self.table);
        ATTACHMENTS.set(self.attachments);
        drop(ColdBox(swap_extras(self.extras.take())));
    }
}

impl Reading {
    /// Holds until the result is dropped.
    pub(super) fn begin(self) -> impl Drop {
        struct Restore(Option<Reading>);

        impl Drop for Restore {
            fn drop(&mut self) {
                READING.set(self.0);
            }
        }

        Restore(READING.replace(Some(self)))
    }
}

#[inline]
fn swap_extras(extras: Option<Box<Extras>>) -> Option<Box<Extras>> {
    // `try_with` cannot fail here. Unlike `with`, it is sure to be inlined.
    EXTRAS.try_with(|cell| cell.replace(extras)).ok().flatten()
}

/// The reducer table, inside a scope.
pub(super) fn table() -> Option<&'static Table> {
    TABLE.get()
}

pub(super) fn has_attachments() -> bool {
    ATTACHMENTS.get()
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
    table().and_then(|_| with_extras(|extras| extras.parcel.take()))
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
    if let Some(reading) = READING.get() {
        let allowance = reading.allowance.checked_sub(bytes).ok_or_else(Error::too_large)?;
        READING.set(Some(Reading { allowance, ..reading }));
    }
    Ok(())
}

#[cfg(feature = "files")]
pub(super) fn allowance_left() -> u64 {
    READING.get().map_or(0, |reading| reading.allowance)
}

pub(super) fn key(bytes: &[u8]) -> Identity {
    (bytes.as_ptr().addr(), bytes.len())
}

/// The buffer that stands for these very bytes in the pickle being read, if there is one yet.
pub(crate) fn recall(bytes: &[u8]) -> Option<Buffer> {
    table().and_then(|_| with_extras(|extras| extras.buffers.get(&key(bytes)).cloned()))
}

/// Makes `buffer` stand for `bytes` from now on, if their address is a lasting name for them.
pub(crate) fn remember(bytes: &[u8], buffer: impl FnOnce() -> Buffer) {
    let (address, len) = key(bytes);
    let holds = |&(start, size): &(usize, usize)| start <= address && address + len <= start + size;
    if READING.get().is_some_and(|reading| reading.stable.iter().any(holds))
        || recall(bytes).is_some()
    {
        with_extras(|extras| extras.buffers.insert((address, len), buffer()));
    }
}

/// Treats `buffer` as one that came with the pickle being read.
pub(crate) fn lend(buffer: &Buffer) {
    if let Some(reading) = READING.get() {
        let more = (buffer.len() as u64).saturating_mul(EXPANSION_FACTOR);
        READING.set(Some(Reading { allowance: reading.allowance.saturating_add(more), ..reading }));
        with_extras(|extras| extras.buffers.insert(key(buffer), buffer.clone()));
    }
}
