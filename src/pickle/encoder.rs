//! Options for writing.

use std::io::Write;
use std::os::fd::OwnedFd;

use serde::Serialize;

use super::buffer::UNCOPIED_FROM;
use super::limits::Limits;
use super::reducers::Table;
use super::scope::Scope;
use super::write::{OutOfBand, Pickler};
use super::{Buffer, Decoder, Error, ReducerSet, Standard, Value, context};

/// Writes pickles with a chosen protocol and reducer table.
///
/// ```
/// use pickling_queue::pickle::Encoder;
///
/// assert_eq!(Encoder::new().protocol(2).to_vec(&(1, 2))?, b"\x80\x02K\x01K\x02\x86.");
/// # Ok::<(), pickling_queue::pickle::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Encoder {
    protocol: u8,
    table: &'static Table,
    tells_sets: bool,
}

impl Default for Encoder {
    #[inline]
    fn default() -> Self {
        Self { protocol: 5, table: Table::of::<Standard>(), tells_sets: false }
    }
}

impl Encoder {
    /// Protocol 5 and the [`Standard`] table.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the protocol. Writing fails unless it is from 2 to 5.
    pub fn protocol(self, protocol: u8) -> Self {
        Self { protocol, ..self }
    }

    /// Sets the reducer table.
    #[inline]
    pub fn reducers<R: ReducerSet>(self) -> Self {
        Self { table: Table::of::<R>(), ..self }
    }

    /// Like [`to_vec`](super::to_vec).
    #[inline]
    pub fn to_vec<T: Serialize + ?Sized>(self, value: &T) -> Result<Vec<u8>, Error> {
        let mut pickle = Vec::with_capacity(128);
        self.encode(value, &mut pickle, None, None)?;
        Ok(pickle)
    }

    /// Like [`to_writer`](super::to_writer).
    pub fn to_writer<W, T>(self, mut writer: W, value: &T) -> Result<(), Error>
    where
        W: Write,
        T: Serialize + ?Sized,
    {
        Ok(writer.write_all(&self.to_vec(value)?)?)
    }

    /// Like [`to_value`](super::to_value).
    pub fn to_value<T: Serialize + ?Sized>(self, value: &T) -> Result<Value, Error> {
        self.to_value_within(value, Limits::no_file())
    }

    pub(crate) fn to_value_within<T: Serialize + ?Sized>(
        self,
        value: &T,
        limits: &Limits,
    ) -> Result<Value, Error> {
        let (pickle, buffers) = self.protocol(5).to_parts(value, UNCOPIED_FROM, limits)?;
        Decoder::new().within(limits).buffers(&buffers).from_slice(&pickle)
    }

    /// Pickles `value`, but leaves out each run of at least `threshold` bytes, such as a tensor's
    /// storage. Python takes the list of those as `buffers=`. This needs protocol 5.
    pub fn to_vec_with_buffers<T: Serialize + ?Sized>(
        self,
        value: &T,
        threshold: usize,
    ) -> Result<(Vec<u8>, Vec<Buffer>), Error> {
        self.to_parts(value, threshold, Limits::no_file())
    }

    pub(crate) fn to_parts<T: Serialize + ?Sized>(
        self,
        value: &T,
        threshold: usize,
        limits: &Limits,
    ) -> Result<(Vec<u8>, Vec<Buffer>), Error> {
        let (mut pickle, mut buffers) = (Vec::new(), Vec::new());
        let mut place = |bytes: &[u8], owner: Option<&Buffer>| {
            // A public buffer must never change.
            let frozen = owner.filter(|owner| owner.is_frozen());
            buffers.push(frozen.cloned().unwrap_or_else(|| bytes.to_vec().into()));
            Ok(())
        };
        let out_of_band = OutOfBand {
            threshold,
            keeps_type: false,
            views_its_buffer: |_, _| false,
            place: &mut place,
        };
        self.encode_within(value, &mut pickle, Some(out_of_band), None, limits)?;
        Ok((pickle, buffers))
    }

    /// Writes a `HashSet` or a `BTreeSet` as a `set`, whose order then counts for nothing.
    #[cfg(feature = "fingerprint")]
    pub(crate) fn telling_sets(self) -> Self {
        Self { tells_sets: true, ..self }
    }

    /// Pickles `value`, but for its large buffers, which the caller writes where they belong.
    #[cfg(feature = "files")]
    pub(crate) fn to_pieces(
        self,
        value: &Value,
        stand_in: Option<super::write::StandIn>,
        limits: &Limits,
    ) -> Result<(Vec<u8>, super::write::Holes), Error> {
        let (_scope, mut pickle) = (Scope::enter(self.table, false, None), Vec::new());
        let holes = Pickler::new(&mut pickle, self.protocol, None, limits)
            .dump_with_holes(value, stand_in)?;
        Ok((pickle, holes))
    }

    /// Appends a pickle to `out`. Reducers may attach descriptors if there is a list for them.
    #[inline(always)]
    pub(crate) fn encode<T: Serialize + ?Sized>(
        self,
        value: &T,
        out: &mut Vec<u8>,
        out_of_band: Option<OutOfBand<'_>>,
        descriptors: Option<&mut Vec<OwnedFd>>,
    ) -> Result<(), Error> {
        self.encode_within(value, out, out_of_band, descriptors, Limits::no_file())
    }

    #[inline(always)]
    fn encode_within<T: Serialize + ?Sized>(
        self,
        value: &T,
        out: &mut Vec<u8>,
        out_of_band: Option<OutOfBand<'_>>,
        descriptors: Option<&mut Vec<OwnedFd>>,
        limits: &Limits,
    ) -> Result<(), Error> {
        let scope = Scope::enter(self.table, descriptors.is_some(), None);
        let mut pickler =
            Pickler::new(out, self.protocol, out_of_band.map(OutOfBand::shorten), limits);
        pickler.tells_sets = self.tells_sets;
        pickler.dump(value)?;
        drop(pickler);
        let Some(extras) = scope.take_extras() else { return Ok(()) };
        drop(scope);
        if let Some(descriptors) = descriptors {
            *descriptors = extras.descriptors.into_iter().flatten().collect();
        }
        context::run_steps(extras.steps)
    }
}
