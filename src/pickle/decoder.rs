//! Options for reading.

use std::io::Read;
use std::os::fd::OwnedFd;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::buffer::UNCOPIED_FROM;
use super::limits::Limits;
use super::read::tape::Id;
use super::read::{self, Source, Tape};
use super::reducers::Table;
use super::scope::{self, EXPANSION_FACTOR, EXPANSION_FLOOR, Extras, Reading, Scope};
use super::value::Walk;
use super::{Buffer, Error, ReducerSet, Standard, Stream, Value, context};

/// Reads pickles with a chosen reducer table, out-of-band buffers or limit.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Decoder<'b> {
    table: &'static Table,
    buffers: &'b [Buffer],
    max_expansion: Option<u64>,
    limits: &'b Limits,
}

impl Default for Decoder<'_> {
    #[inline]
    fn default() -> Self {
        Self {
            table: Table::of::<Standard>(),
            buffers: &[],
            max_expansion: None,
            limits: Limits::no_file(),
        }
    }
}

#[allow(clippy::wrong_self_convention, reason = "the names are those of the free functions")]
impl<'b> Decoder<'b> {
    /// The [`Standard`] table, no buffers, and the default limit.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the reducer table.
    #[inline]
    pub fn reducers<R: ReducerSet>(self) -> Self {
        Self { table: Table::of::<R>(), ..self }
    }

    /// Supplies the pickle's out-of-band buffers, in order.
    #[inline]
    pub fn buffers(self, buffers: &'b [Buffer]) -> Self {
        Self { buffers, ..self }
    }

    /// Limits how many bytes a pickle may turn into.
    ///
    /// A Rust type holds a copy wherever Python held another reference, so a short pickle can
    /// stand for an enormous value. The default is 64 MiB plus 64 times the input, with each item
    /// counting as 16 bytes. A [`Value`] keeps references as they are, and so does not expand.
    pub fn max_expansion(self, bytes: u64) -> Self {
        Self { max_expansion: Some(bytes), ..self }
    }

    /// Holds each [`Value`] that is read to a file's limits.
    pub(crate) fn within(self, limits: &'b Limits) -> Self {
        Self { limits, ..self }
    }

    /// Like [`from_slice`](super::from_slice).
    #[inline]
    pub fn from_slice<T: Deserialize<'b>>(self, input: &'b [u8]) -> Result<T, Error> {
        read::read_plain(input).map_or_else(|| self.decode(input, None), Ok)
    }

    /// Like [`from_reader`](super::from_reader).
    pub fn from_reader<R: Read, T: DeserializeOwned>(self, reader: R) -> Result<T, Error> {
        self.stream(reader).only()
    }

    /// Reads one pickle after another until `reader` ends. The reader needs no buffering.
    pub fn stream<R: Read, T: DeserializeOwned>(self, reader: R) -> Stream<'b, R, T> {
        Stream::new(self, reader)
    }

    /// Like [`from_value`](super::from_value).
    pub fn from_value<T: DeserializeOwned>(self, value: Value) -> Result<T, Error> {
        let mut walk =
            Walk::new(value, |run| run.raw().is_some_and(|it| it.len() >= UNCOPIED_FROM));
        let mut tape = Tape::borrow();
        let outcome =
            read::parse_value(&mut tape, &mut walk, self.limits).and_then(|(root, size)| {
                let decoder = Decoder { buffers: &walk.buffers, ..self };
                decoder.deserialize(&tape, root, tape.scratch(), decoder.allowance(size), None)
            });
        outcome.map_err(|error| error.map_offset(|_| None))
    }

    /// Reads a pickle. Reducers may take descriptors if it came with a list of them.
    #[inline(never)]
    pub(crate) fn decode<T: Deserialize<'b>>(
        self,
        input: &'b [u8],
        descriptors: Option<Vec<OwnedFd>>,
    ) -> Result<T, Error> {
        let mut tape = Tape::borrow();
        let root = read::parse(&mut tape, input, self.buffers.len(), self.limits)?;
        self.deserialize(&tape, root, input, self.allowance(input.len()), descriptors)
    }

    #[inline(always)]
    fn deserialize<T: Deserialize<'b>>(
        self,
        tape: &Tape,
        root: Id,
        input: &'b [u8],
        allowance: u64,
        descriptors: Option<Vec<OwnedFd>>,
    ) -> Result<T, Error> {
        let stable = [scope::key(input), scope::key(tape.scratch())];
        let reading = Reading { stable, allowance }.begin();
        let scope = Scope::enter(
            self.table,
            descriptors.is_some(),
            self.extras(descriptors.unwrap_or_default()),
        );
        let value = Source::new(tape, input, self.buffers, self.limits).deserialize(root)?;
        if let Some(extras) = scope.take_extras() {
            drop((scope, reading));
            context::run_steps(extras.steps)?;
        }
        Ok(value)
    }

    /// What a pickle of `len` bytes may expand to.
    #[inline]
    pub(super) fn allowance(&self, len: usize) -> u64 {
        self.max_expansion.unwrap_or_else(|| {
            let size = self.buffers.iter().fold(len as u64, |sum, b| sum + b.len() as u64);
            size.saturating_mul(EXPANSION_FACTOR).saturating_add(EXPANSION_FLOOR)
        })
    }

    #[inline]
    fn extras(&self, descriptors: Vec<OwnedFd>) -> Option<Box<Extras>> {
        if descriptors.is_empty() && self.buffers.is_empty() {
            return None;
        }
        let buffers = self.buffers.iter().map(|b| (scope::key(b), b.clone())).collect();
        let descriptors = descriptors.into_iter().map(Some).collect();
        Some(Box::new(Extras { descriptors, buffers, ..Extras::default() }))
    }
}
