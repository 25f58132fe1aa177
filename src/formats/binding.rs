//! Files and fingerprints for the Python package. This is no part of the API.

use std::io::Write;
use std::path::Path;

use super::error::{Error, Result, error};
use super::view::ARRAY;
use super::{Loader, Saver};
use crate::pickle::{Buffer, Decoder, Value};
use crate::queue::binding::Messages;

/// A pickle that Python made, with its out-of-band buffers.
#[derive(Debug)]
pub struct Pickled(Value);

impl Pickled {
    /// Each of `buffers` must stay as it is while this lasts.
    pub fn new(
        pickle: &[u8],
        buffers: Vec<Box<dyn AsRef<[u8]> + Send + Sync>>,
    ) -> Result<Self, Error> {
        let buffers: Vec<Buffer> = buffers.into_iter().map(Buffer::foreign).collect();
        Ok(Self(Decoder::new().buffers(&buffers).from_slice(pickle)?))
    }

    /// Saves it, with NumPy's arrays kept apart from torch's tensors.
    pub fn save(&self, mut saver: Saver, path: &Path) -> Result<(), Error> {
        saver.keeps_arrays = true;
        saver.save_with(path, |saver| saver.prepare_value(&self.0))
    }

    /// Like [`save`](Self::save), to a stream.
    pub fn save_to(&self, mut saver: Saver, out: &mut dyn Write) -> Result<(), Error> {
        saver.keeps_arrays = true;
        saver.write(out, saver.prepare_value(&self.0)?)
    }

    /// Its fingerprint.
    #[cfg(feature = "fingerprint")]
    pub fn fingerprint(&self, options: super::Canonical) -> Result<super::Fingerprint, Error> {
        options.digest(&self.0)
    }

    /// Its canonical pickle.
    #[cfg(feature = "fingerprint")]
    pub fn canonical(&self, options: super::Canonical) -> Result<Vec<u8>, Error> {
        options.pickle(&self.0)
    }
}

/// Loads a file as one message, whose blocks nobody else holds.
pub fn load(loader: Loader, path: &Path, trusts: bool) -> Result<Messages, Error> {
    to_message(loader.value_of_file(path)?, trusts).map_err(|error| error.in_file(path))
}

/// Like [`load`], from memory.
pub fn load_bytes(loader: Loader, bytes: &[u8], trusts: bool) -> Result<Messages, Error> {
    to_message(loader.value_of_bytes(bytes)?, trusts)
}

/// Each array becomes a call that the package answers, with the kind of array that was asked for.
///
/// A dtype's state can claim that bytes are pointers to objects, or the reverse. So unless the file
/// is trusted, the state becomes an argument, which the package checks.
fn to_message(value: Value, trusts: bool) -> Result<Messages> {
    let value = value.modernise(&mut |object| {
        if let (Some(ARRAY), Some(args)) = (object.name(), object.args()) {
            return Ok(Some(Value::object(
                "pickling_queue._numpy.array",
                args.items(),
                object.state(),
            )));
        }
        let state = object.state().filter(|_| !trusts && object.name() == Some("numpy.dtype"));
        let code = object.args().and_then(|args| args.item(0)).unwrap_or_default();
        Ok::<_, Error>(state.map(|state| Value::object("numpy.dtype", [code, state], None)))
    })?;
    Messages::of(&value).map_err(|cause| error!(Limit, "{cause}"))
}
