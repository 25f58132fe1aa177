//! Loading.

use std::io::Read;
use std::path::Path;

use nix::fcntl::OFlag;
use serde::de::DeserializeOwned;

use super::archive::Archive;
use super::compress::Compression;
use super::error::{Error, Result, error};
use super::format::{Format, HEAD};
use super::input::{Budget, Input, Whole};
use super::joblib::Spliced;
use super::torch::Normaliser;
use super::{categories, flo, mat, npy, safetensors, torch};
use crate::pickle::limits::Limits;
use crate::pickle::{Decoder, ReducerSet, Value};
use crate::sys::watch::{self, Watched};

/// By default, a file may expand to this many bytes, and to `FACTOR` times its size on top.
const FLOOR: u64 = 4 << 30;
const FACTOR: u64 = 16;
/// The same for its objects. An empty set takes two bytes of a pickle, and 216 of Python's memory.
const OBJECT_FACTOR: u64 = 256;

/// Reads a file of any known format, as a [`Value`] or any other type.
///
/// It runs no code. An object of an unknown class stays an inert `Value`, or is made by a
/// [`Loader`]'s reducer table. Arrays and tensors land in shared memory, and read as
/// [`Tensor`](crate::Tensor)s.
pub fn load<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<T, Error> {
    Loader::new().load(path)
}

/// Options for [`load`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Loader {
    decoder: Decoder<'static>,
    format: Option<Format>,
    max_size: Option<u64>,
    max_depth: Option<usize>,
}

/// What a file is loaded from.
#[derive(Clone, Copy, Debug)]
pub enum FileSource<'a> {
    /// A file.
    Path(&'a Path),
    /// A file's contents.
    Bytes(&'a [u8]),
}

/// What a file holds.
pub(crate) enum Contents<'a> {
    /// One pickle, which has been gathered but not decoded.
    Pickle(Box<Spliced>, &'a Budget),
    Value(Value),
}

impl Loader {
    /// The options that [`load`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the reducer table.
    pub fn reducers<R: ReducerSet>(self) -> Self {
        Self { decoder: self.decoder.reducers::<R>(), ..self }
    }

    /// Reads this format, whatever the content suggests. Only a stream of categories needs it.
    pub fn format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// Limits how many bytes a file may expand to, and how many its values may take. The defaults
    /// are 4 GiB plus 16 times its size, and 4 GiB plus 256 times.
    ///
    /// It also takes the place of the [limit on shared references](Decoder::max_expansion).
    pub fn max_size(self, bytes: u64) -> Self {
        Self { max_size: Some(bytes), decoder: self.decoder.max_expansion(bytes), ..self }
    }

    /// Limits how deep a [`Value`] in the file may nest. The default is 20,000 levels. Any other type
    /// may nest to [`MAX_DEPTH`](crate::pickle::MAX_DEPTH).
    pub fn max_depth(self, levels: usize) -> Self {
        Self { max_depth: Some(levels), ..self }
    }

    /// Like [`load`].
    pub fn load<T: DeserializeOwned>(self, path: impl AsRef<Path>) -> Result<T, Error> {
        self.open(FileSource::Path(path.as_ref()), |contents| contents.decode(self.decoder))
    }

    /// Reads all of `reader` into memory, and loads that. The reader needs no buffering.
    pub fn load_from<T: DeserializeOwned>(self, mut reader: impl Read) -> Result<T, Error> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).map_err(Error::of_stream)?;
        self.load_bytes(&bytes)
    }

    /// Loads a file that is in memory.
    pub fn load_bytes<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, Error> {
        self.open(FileSource::Bytes(bytes), |contents| contents.decode(self.decoder))
    }

    /// Reads a file, and has `finish` make something of it under the same limits.
    pub(crate) fn open<T>(
        self,
        source: FileSource<'_>,
        finish: impl FnOnce(Contents<'_>) -> Result<T>,
    ) -> Result<T> {
        let read = |whole: Whole<'_>, named| self.read_whole(whole, named, finish);
        let path = match source {
            FileSource::Bytes(bytes) => return read(Whole::Bytes(bytes), None),
            FileSource::Path(path) => path,
        };
        let read_file = || {
            let file = watch::open(path, OFlag::O_RDONLY).map_err(Error::of_stream)?;
            let (about, named) =
                (file.metadata().map_err(Error::of_stream)?, Format::of_name(path).0);
            if about.is_file() {
                return read(Whole::File(&file, about.len()), named);
            }
            // One byte too many is enough to fail on.
            let most = self.max_size.map_or(u64::MAX, |size| size.saturating_add(1));
            let mut bytes = Vec::new();
            Watched::new(file).take(most).read_to_end(&mut bytes).map_err(Error::of_stream)?;
            read(Whole::Bytes(&bytes), named)
        };
        read_file().map_err(|error| error.in_file(path))
    }

    pub(super) fn read_whole<T>(
        self,
        whole: Whole<'_>,
        named: Option<Format>,
        finish: impl FnOnce(Contents<'_>) -> Result<T>,
    ) -> Result<T> {
        let budget = self.max_size.map_or_else(|| default_budget(whole.len()), Budget::new);
        let objects = whole.len().saturating_mul(OBJECT_FACTOR).saturating_add(FLOOR);
        Limits::new(self.max_depth, self.max_size.unwrap_or(objects))
            .apply(|| finish(self.read(whole, named, &budget)?))
    }

    fn read<'a>(
        self,
        whole: Whole<'_>,
        named: Option<Format>,
        budget: &'a Budget,
    ) -> Result<Contents<'a>> {
        budget.allows(whole.len())?;
        let mut input = whole.part(0, u64::MAX);
        let mut head = input.peek(HEAD)?;
        // Text may start with anything, so only a compressor that its name admits to is believed.
        let is_text = self.format.or(named) == Some(Format::Categories);
        let compression = match Compression::of_content(&head) {
            Compression::Zlib if is_text && str::from_utf8(&head).is_ok() => Compression::None,
            _ if safetensors::is_safetensors(&head) => Compression::None,
            compression => compression,
        };
        if compression != Compression::None {
            input = budget.cap(compression.reader(input)?);
            head = input.peek(HEAD)?;
        }

        let format = match self.format {
            Some(format) => format,
            None if is_text => Format::Categories,
            None if head.is_empty() => return Err(error!(Damaged, "it is empty")),
            None => {
                let unmarked = named.filter(|named| matches!(named, Format::Flo | Format::Mat));
                let is_pickle = head.starts_with(&[0x80]);
                Format::of_content(&head)?
                    .or(unmarked.filter(|_| !is_pickle))
                    .unwrap_or(Format::Pickle)
            }
        };
        let at_any_place = |read: fn(Whole<'_>, &Budget) -> Result<Value>,
                            input: &mut Input<'_>| {
            match compression {
                Compression::None => read(whole, budget),
                _ => read(Whole::Bytes(&input.rest()?), budget),
            }
        };
        Ok(Contents::Value(match format {
            Format::Pickle | Format::Joblib => return read_pickles(&mut input, budget),
            Format::Torch | Format::Npz => at_any_place(read_zip, &mut input)?,
            Format::TorchTar => at_any_place(torch::tar::read, &mut input)?,
            Format::Safetensors => at_any_place(safetensors::read, &mut input)?,
            Format::Npy => Normaliser::loading(budget, None).run(&npy::read(&mut input)?)?,
            Format::Flo => flo::read(&mut input)?,
            Format::Mat => mat::read(&input.rest()?, budget)?,
            Format::Categories => categories::read(&input.rest()?)?,
        }))
    }
}

/// For a file of `len` bytes.
pub(super) fn default_budget(len: u64) -> Budget {
    Budget::new(len.saturating_mul(FACTOR).saturating_add(FLOOR))
}

fn read_zip(whole: Whole<'_>, budget: &Budget) -> Result<Value> {
    let archive = Archive::open(whole)?;
    if npy::is_npz(&archive) {
        return Normaliser::loading(budget, None).run(&npy::read_npz(archive, budget)?);
    }
    torch::zip::read(archive, budget)
}

/// One pickle, with joblib's arrays or without, or the several of torch's legacy stream.
fn read_pickles<'a>(input: &mut Input<'_>, budget: &'a Budget) -> Result<Contents<'a>> {
    let first = Spliced::read(input)?;
    let is_legacy = first.pickle.plain().is_some_and(torch::legacy::is_magic);
    let contents = if is_legacy && !input.peek(1)?.is_empty() {
        Contents::Value(torch::legacy::read(input, budget)?)
    } else if first.pickle.is_whole() {
        Contents::Pickle(first.into(), budget)
    } else {
        // The decoder says what is wrong with it.
        Contents::Value(first.finish(budget)?)
    };
    input.end().map(|()| contents)
}

impl Contents<'_> {
    /// Like `decode::<Value>`, without the copy that a trip through serde would make.
    pub(crate) fn into_value(self) -> Result<Value> {
        match self {
            Self::Pickle(pickle, budget) => pickle.finish(budget),
            Self::Value(value) => Ok(value),
        }
    }

    fn decode<T: DeserializeOwned>(mut self, decoder: Decoder<'_>) -> Result<T> {
        // Built-in data can be read straight into any type.
        if let Self::Pickle(first, _) = &mut self {
            first.pickle.count_opcodes()?;
            if let Some(plain) = first.pickle.plain() {
                return Ok(decoder.from_slice(plain)?);
            }
        }
        Ok(decoder.from_value(self.into_value()?)?)
    }
}
