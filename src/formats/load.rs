//! Loading.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::compress::Compression;
use super::error::{Error, Result, error};
use super::format::{Format, HEAD};
use super::input::{Budget, Input, Whole};
use super::joblib::{self, Spliced};
use super::{categories, flo, mat, torch};
use crate::pickle::{Decoder, ReducerSet, Value};

/// By default, a file may expand to this many bytes, and to `FACTOR` times its size on top.
const FLOOR: u64 = 4 << 30;
const FACTOR: u64 = 16;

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
}

/// What a file holds.
enum Contents {
    /// A pickle of built-in data, which can be read straight into any type.
    Plain(Box<Spliced>),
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

    /// Limits how many bytes a file may expand to. The default is 4 GiB plus 16 times its size.
    ///
    /// It also takes the place of the [limit on shared references](Decoder::max_expansion).
    pub fn max_size(self, bytes: u64) -> Self {
        Self { max_size: Some(bytes), decoder: self.decoder.max_expansion(bytes), ..self }
    }

    /// Like [`load`].
    pub fn load<T: DeserializeOwned>(self, path: impl AsRef<Path>) -> Result<T, Error> {
        self.with_file(path.as_ref(), Contents::decode)
    }

    /// Reads all of `reader` into memory, and loads that. The reader needs no buffering.
    pub fn load_from<T: DeserializeOwned>(self, mut reader: impl Read) -> Result<T, Error> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).map_err(Error::of_stream)?;
        self.load_bytes(&bytes)
    }

    /// Loads a file that is in memory.
    pub fn load_bytes<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, Error> {
        self.read(Whole::Bytes(bytes), None)?.decode(self.decoder)
    }

    /// Like `load::<Value>`, without the copy that a trip through serde would make.
    pub(crate) fn value_of_file(self, path: &Path) -> Result<Value> {
        self.with_file(path, |contents, _| contents.into_value())
    }

    pub(crate) fn value_of_bytes(self, bytes: &[u8]) -> Result<Value> {
        self.read(Whole::Bytes(bytes), None)?.into_value()
    }

    fn with_file<T>(
        self,
        path: &Path,
        finish: fn(Contents, Decoder<'_>) -> Result<T>,
    ) -> Result<T> {
        let (load, named) = (
            || File::open(path).and_then(|file| Ok((file.metadata()?, file))),
            Format::of_name(path).0,
        );
        let contents = load().map_err(Error::of_stream).and_then(|(about, mut file)| {
            if about.is_file() {
                return self.read(Whole::File(&file, about.len()), named);
            }
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).map_err(Error::of_stream)?;
            self.read(Whole::Bytes(&bytes), named)
        });
        contents
            .and_then(|contents| finish(contents, self.decoder))
            .map_err(|error| error.in_file(path))
    }

    fn read(self, whole: Whole<'_>, named: Option<Format>) -> Result<Contents> {
        let default = || whole.len().saturating_mul(FACTOR).saturating_add(FLOOR);
        let budget = Budget::new(self.max_size.unwrap_or_else(default));
        let mut input = whole.part(0, u64::MAX);
        let mut head = input.peek(HEAD)?;
        // Text may start with anything, so only a compressor that its name admits to is believed.
        let is_text = self.format.or(named) == Some(Format::Categories);
        let compression = match Compression::of_content(&head) {
            Compression::Zlib if is_text && str::from_utf8(&head).is_ok() => Compression::None,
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
        let archive = |read: fn(Whole<'_>, &Budget) -> Result<Value>, input: &mut Input<'_>| {
            match compression {
                Compression::None => read(whole, &budget),
                _ => read(Whole::Bytes(&input.rest()?), &budget),
            }
        };
        Ok(Contents::Value(match format {
            Format::Pickle | Format::Joblib => return read_pickles(&mut input, &budget),
            Format::Torch => archive(torch::zip::read, &mut input)?,
            Format::TorchTar => archive(torch::tar::read, &mut input)?,
            Format::Flo => flo::read(&mut input)?,
            Format::Mat => mat::read(&input.rest()?, &budget)?,
            Format::Categories => categories::read(&input.rest()?)?,
        }))
    }
}

/// One pickle, with joblib's arrays or without, or the several of torch's legacy stream.
fn read_pickles(input: &mut Input<'_>, budget: &Budget) -> Result<Contents> {
    let first = Spliced::read(input)?;
    let value = match first.pickle.plain() {
        Some(pickle) if torch::legacy::is_magic(pickle) && !input.peek(1)?.is_empty() => {
            torch::legacy::read(input, budget)?
        }
        // Otherwise the decoder says what is wrong with it.
        Some(pickle) if pickle.ends_with(b".") => {
            return input.end().map(|()| Contents::Plain(first.into()));
        }
        _ => {
            first.finish().and_then(|(value, arrays)| joblib::assemble(&value, &arrays, budget))?
        }
    };
    input.end()?;
    Ok(Contents::Value(value))
}

impl Contents {
    fn into_value(self) -> Result<Value> {
        match self {
            Self::Plain(plain) => Ok(plain.finish()?.0),
            Self::Value(value) => Ok(value),
        }
    }

    fn decode<T: DeserializeOwned>(self, decoder: Decoder<'_>) -> Result<T> {
        Ok(match self {
            Self::Plain(plain) => decoder.from_slice(plain.pickle.plain().unwrap_or_default())?,
            Self::Value(value) => decoder.from_value(value)?,
        })
    }
}
