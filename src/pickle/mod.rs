//! Python's pickle format, for serde.
//!
//! What this module writes, `pickle.loads` reads, and it reads protocols 0 to 5, Python 2's too.
//! Reading never runs code that a pickle names: an unknown object stays an inert [`Value`], and
//! only the constructors in a [`Reducers`] table are called.
//!
//! ```
//! use pickling_queue::pickle;
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Serialize, Deserialize, PartialEq, Debug)]
//! struct Job {
//!     id: u32,
//!     path: String,
//! }
//!
//! let job = Job { id: 7, path: "cat.png".into() };
//! let bytes = pickle::to_vec(&job)?; // Python reads {'id': 7, 'path': 'cat.png'}
//! assert_eq!(pickle::from_slice::<Job>(&bytes)?, job);
//!
//! let value: pickle::Value = pickle::from_slice(&bytes)?;
//! assert_eq!(value.get("id").and_then(|id| id.as_i64()), Some(7));
//! # Ok::<(), pickle::Error>(())
//! ```
//!
//! The functions here use protocol 5 and the [`Standard`] table. [`Encoder`] and [`Decoder`] have
//! the options. `docs/pickle.md` lists how each type is written.

mod buffer;
mod cold;
mod context;
mod decoder;
mod encoder;
mod error;
pub(crate) mod int;
#[cfg(feature = "files")]
pub(crate) mod limits;
pub(crate) mod object;
pub(crate) mod opcode;
pub(crate) mod ops;
mod persistent;
#[cfg(feature = "files")]
mod piecewise;
mod read;
pub mod reduce;
mod reduced;
mod reducers;
mod scan;
pub(crate) mod scope;
mod stream;
mod value;
mod write;

use std::io::{Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use buffer::Buffer;
pub(crate) use buffer::{Memory, deserialize_buffer};
pub(crate) use cold::ColdBox;
pub use context::{Attachment, Context};
pub use decoder::Decoder;
pub use encoder::Encoder;
pub use error::{Error, ErrorKind};
pub use persistent::Persistent;
#[cfg(feature = "files")]
pub(crate) use piecewise::{Pause, Piecewise};
pub(crate) use read::{Arrays, Elements, ReadArrays, Scalar, read_plain};
pub use reduced::Reduced;
pub use reducers::{ReducerError, ReducerSet, Reducers, Standard};
#[cfg(feature = "files")]
pub(crate) use scan::with_buffers_in_band;
pub use stream::Stream;
#[cfg(feature = "files")]
pub(crate) use value::Walk;
#[cfg(feature = "fingerprint")]
pub(crate) use value::graph;
pub use value::{Kind, Value};
#[cfg(feature = "files")]
pub(crate) use write::Hole;
pub(crate) use write::{BufferSink, OutOfBand};

/// How deep containers may nest, in reading and in writing.
///
/// Python 3.11's own pickler gives up at about this depth. A file that is loaded as a [`Value`] has
/// a far higher limit of its own.
pub const MAX_DEPTH: usize = 512;

/// Without files, every value has the limit of a Rust type.
#[cfg(not(feature = "files"))]
pub(crate) mod limits {
    use super::{Error, MAX_DEPTH};

    #[derive(Debug)]
    pub(crate) struct Limits;

    impl Limits {
        pub(super) fn no_file() -> &'static Self {
            &Self
        }

        pub(super) fn take_steps(&self, _: usize) -> Result<(), Error> {
            Ok(())
        }

        pub(super) fn check_depth(&self, depth: usize) -> Result<(), Error> {
            if depth >= MAX_DEPTH { Err(Error::too_deep()) } else { Ok(()) }
        }

        pub(super) fn deeper<T>(
            &self,
            depth: usize,
            work: impl FnOnce() -> Result<T, Error>,
        ) -> Result<T, Error> {
            self.check_depth(depth).and_then(|()| work())
        }
    }
}

/// Pickles `value`.
pub fn to_vec<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, Error> {
    Encoder::new().to_vec(value)
}

/// Pickles `value` into `writer`, which needs no buffering. If `value` cannot be encoded, nothing
/// is written.
pub fn to_writer<W: Write, T: Serialize + ?Sized>(writer: W, value: &T) -> Result<(), Error> {
    Encoder::new().to_writer(writer, value)
}

/// What Python would see if `value` were pickled.
pub fn to_value<T: Serialize + ?Sized>(value: &T) -> Result<Value, Error> {
    Encoder::new().to_value(value)
}

/// Reads one pickle, which must be all of `input`. The result may borrow from it.
pub fn from_slice<'de, T: Deserialize<'de>>(input: &'de [u8]) -> Result<T, Error> {
    Decoder::new().from_slice(input)
}

/// Reads one pickle, which must be all that `reader` has. The reader needs no buffering.
///
/// [`Decoder::stream`] reads several in a row.
pub fn from_reader<R: Read, T: DeserializeOwned>(reader: R) -> Result<T, Error> {
    Decoder::new().from_reader(reader)
}

/// Turns a [`Value`] into a `T`.
pub fn from_value<T: DeserializeOwned>(value: Value) -> Result<T, Error> {
    Decoder::new().from_value(value)
}
