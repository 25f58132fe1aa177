//! Files and fingerprints.

use std::io::Write;
use std::path::Path;

use super::Loaded;
#[cfg(feature = "fingerprint")]
use crate::fingerprint::{Canonical, Fingerprint};
use crate::formats::{Error, ErrorKind, Loader, Result, Saver};
use crate::pickle::{Buffer, Decoder, Value};
use crate::tensor::Placement;
use crate::tensor::numpy::ARRAY;
use crate::tensor::numpy::values::AnyDType;

/// A pickle that Python made, with its out-of-band buffers. Nothing done with it needs the arena.
#[derive(Debug)]
pub struct Pickled(Value);

impl Pickled {
    /// Each of `buffers` must stay as it is while this lasts.
    pub fn new(
        pickle: &[u8],
        buffers: Vec<Box<dyn AsRef<[u8]> + Send + Sync>>,
    ) -> Result<Self, Error> {
        let buffers: Vec<Buffer> = buffers.into_iter().map(Buffer::foreign).collect();
        Ok(Self(Placement::Private.apply(|| Decoder::new().buffers(&buffers).from_slice(pickle))?))
    }

    /// Saves it, with NumPy's arrays kept apart from torch's tensors.
    pub fn save(&self, mut saver: Saver, path: &Path) -> Result<(), Error> {
        saver.keeps_arrays = true;
        Placement::Private.apply(|| saver.save_with(path, |saver| saver.prepare_value(&self.0)))
    }

    /// Like [`save`](Self::save), to a stream.
    pub fn save_to(&self, mut saver: Saver, out: &mut dyn Write) -> Result<(), Error> {
        saver.keeps_arrays = true;
        Placement::Private.apply(|| saver.write(out, saver.prepare_value(&self.0)?))
    }

    /// Its fingerprint.
    #[cfg(feature = "fingerprint")]
    pub fn fingerprint(&self, options: Canonical) -> Result<Fingerprint, Error> {
        Placement::Private.apply(|| options.digest(&self.0))
    }

    /// Its canonical pickle.
    #[cfg(feature = "fingerprint")]
    pub fn canonical(&self, options: Canonical) -> Result<Vec<u8>, Error> {
        Placement::Private.apply(|| options.pickle(&self.0))
    }
}

/// What a file is loaded from.
#[derive(Clone, Copy, Debug)]
pub enum FileSource<'a> {
    /// A file.
    Path(&'a Path),
    /// A file's contents.
    Bytes(&'a [u8]),
}

/// Loads a file into ordinary memory, or if it `shares`, into the arena. That fails with a
/// [`memory_error`](Error::memory_error) of `Busy` if the arena stays locked for a second.
pub fn load(
    loader: Loader,
    source: FileSource<'_>,
    trusts: bool,
    shares: bool,
) -> Result<Loaded, Error> {
    let for_python = |value| Loaded::of(with_package_calls(value, trusts)?, shares);
    let placement = if shares { Placement::ArenaOrBusy } else { Placement::Private };
    placement.apply(|| match source {
        FileSource::Path(path) => {
            for_python(loader.value_of_file(path)?).map_err(|it| it.in_file(path))
        }
        FileSource::Bytes(bytes) => for_python(loader.value_of_bytes(bytes)?),
    })
}

/// Each array becomes a call that the package answers, with the kind of array that was asked for.
///
/// A dtype's state can claim that bytes are pointers to objects, or the reverse. So unless the file
/// is trusted, the state is turned into a description, which NumPy's constructor checks.
fn with_package_calls(value: Value, trusts: bool) -> Result<Value> {
    value.modernise(&mut |object| {
        if let (Some(ARRAY), Some(args)) = (object.name(), object.args()) {
            return Ok(Some(Value::object(
                "pickling_queue._numpy.array",
                args.items(),
                object.state(),
            )));
        }
        let Some(dtype) = AnyDType::read(object).filter(|_| !trusts) else { return Ok(None) };
        let damaged = || Error::new(ErrorKind::Damaged, "a dtype's state is damaged".into());
        dtype.ok().and_then(|dtype| dtype.without_state()).map(Some).ok_or_else(damaged)
    })
}
