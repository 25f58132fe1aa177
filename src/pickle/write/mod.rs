//! Writing: [`emit`] spells single values as opcodes, and [`ser`] drives it from serde. Only
//! [`output`] may use `unsafe`.

mod compound;
mod emit;
#[allow(unsafe_code)]
mod output;
mod ser;

use std::collections::HashMap;
use std::ops::Range;

use serde::Serialize;

use self::output::Output;
use super::cold::ColdBox;
use super::limits::Limits;
use super::opcode::{PROTO, STOP};
use super::scope::{Identity, Parcel};
use super::{Buffer, Error, MAX_DEPTH, Value};

/// Takes bytes that are left out of a pickle, and the buffer that owns them if there is one.
pub(crate) type BufferSink<'a> = dyn FnMut(&[u8], Option<&Buffer>) -> Result<(), Error> + 'a;

/// Where large runs of bytes go instead of into the pickle.
pub(crate) struct OutOfBand<'a> {
    pub threshold: usize,
    /// Whether Python must get `bytes` for a [`Buffer`] on both sides of the threshold.
    pub keeps_type: bool,
    /// Which functions, by module and name, take any kind of buffer as their first run of bytes.
    /// Python is then given the buffer itself, and not a copy of it as `bytes`.
    pub views_its_buffer: fn(&str, &str) -> bool,
    pub place: &'a mut BufferSink<'a>,
}

impl<'a> OutOfBand<'a> {
    #[inline]
    pub(super) fn shorten<'b>(self) -> OutOfBand<'b>
    where
        'a: 'b,
    {
        let Self { threshold, keeps_type, views_its_buffer, place } = self;
        OutOfBand { threshold, keeps_type, views_its_buffer, place }
    }
}

/// One pickle being written.
pub(super) struct Pickler<'a> {
    out: Output<'a>,
    protocol: u8,
    out_of_band: Option<OutOfBand<'a>>,
    pub limits: &'a Limits,
    depth: usize,
    /// Inside a dict's key, where Python needs everything to be hashable.
    in_key: bool,
    /// Whether the standard library's sets are written as sets, and not as lists.
    pub tells_sets: bool,
    /// The next string is the name of a global.
    naming: bool,
    /// Any kind of buffer will do for the next bytes.
    takes_any_buffer: bool,
    /// Where the tuple that was closed last lies in `out`.
    last_tuple: Range<usize>,
    memo: ColdBox<Memo>,
}

/// What has been written already, and can be referred to.
#[derive(Default)]
struct Memo {
    indices: HashMap<Identity, u32>,
    /// An identity is an address, so its owner must outlive the pickler.
    owners: Vec<Parcel>,
    /// If there is a list, large buffers go on it instead of being copied into the pickle.
    holes: Option<Holes>,
    stand_in: Option<StandIn>,
}

/// Says what is to be written in an object's place, if anything.
pub(crate) type StandIn = fn(&Value) -> Option<Value>;

/// Holes in order, each with its offset in the pickle.
pub(crate) type Holes = Vec<(usize, Hole)>;

/// A place in a pickle where the caller has something to add.
#[cfg_attr(not(feature = "files"), allow(dead_code))]
pub(crate) enum Hole {
    /// Bytes that belong at the hole.
    Bytes(Buffer),
    /// The opcodes of this object's stand-in end at the hole. The next one memoizes the object.
    AfterStandIn(Value),
}

impl<'a> Pickler<'a> {
    #[inline]
    pub(super) fn new(
        out: &'a mut Vec<u8>,
        protocol: u8,
        out_of_band: Option<OutOfBand<'a>>,
        limits: &'a Limits,
    ) -> Self {
        Self {
            out: Output::new(out),
            protocol,
            out_of_band,
            limits,
            depth: 0,
            in_key: false,
            tells_sets: false,
            naming: false,
            takes_any_buffer: false,
            last_tuple: 0..0,
            memo: ColdBox(None),
        }
    }

    /// Writes the whole pickle.
    #[inline(always)]
    pub(super) fn dump<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        let lowest = if self.out_of_band.is_some() { 5 } else { 2 };
        if !(lowest..=5).contains(&self.protocol) {
            return Err(wrong_protocol(self.protocol));
        }
        self.out.extend_from_slice(&[PROTO, self.protocol]);
        value.serialize(&mut *self)?;
        self.op(STOP);
        Ok(())
    }

    #[inline]
    pub(super) fn protocol(&self) -> u8 {
        self.protocol
    }

    #[inline]
    pub(super) fn descend(&mut self) -> Result<(), Error> {
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(Error::too_deep()) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn ascend(&mut self) {
        self.depth -= 1;
    }

    /// Has `write` write the parts of a [`Value`], which may lie deeper than a Rust type's.
    pub(super) fn inside_value(
        &mut self,
        write: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.depth += 1;
        self.limits.deeper(self.depth - 1, || write(self))?;
        self.depth -= 1;
        Ok(())
    }

    /// Like [`dump`](Self::dump), but returns the large buffers rather than copy them.
    #[cfg(feature = "files")]
    pub(super) fn dump_with_holes(
        &mut self,
        value: &Value,
        stand_in: Option<StandIn>,
    ) -> Result<Holes, Error> {
        *self.memo = Some(Box::new(Memo { holes: Some(Vec::new()), stand_in, ..Memo::default() }));
        self.dump(value)?;
        Ok(self.memo.take().and_then(|memo| memo.holes).unwrap_or_default())
    }

    /// What is to be written in the place of the object that `object` gives, if anything.
    pub(super) fn stand_in_for(&mut self, object: impl FnOnce() -> Value) -> Option<Value> {
        let stand_in = self.memo.as_ref()?.stand_in?(&object())?;
        self.keep(Parcel::Value(stand_in.clone()));
        Some(stand_in)
    }

    pub(super) fn leave_hole(&mut self, hole: Hole) {
        match (self.memo.as_mut().and_then(|memo| memo.holes.as_mut()), hole) {
            (Some(holes), hole) => holes.push((self.out.len(), hole)),
            (None, Hole::Bytes(bytes)) => self.out.extend_from_slice(&bytes),
            (None, Hole::AfterStandIn(_)) => {}
        }
    }

    fn keep(&mut self, owner: Parcel) {
        self.memo.get_or_insert_default().owners.push(owner);
    }
}

#[cold]
fn wrong_protocol(protocol: u8) -> Error {
    match protocol {
        2..=4 => Error::data("out-of-band buffers need protocol 5"),
        _ => Error::data(format_args!("cannot write protocol {protocol}; use 2 to 5")),
    }
}
