//! Loading.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::path::Path;

use nix::fcntl::OFlag;
use serde::de::DeserializeOwned;

use super::archive::Archive;
use super::compress::Compression;
use super::env::Env;
use super::error::{Error, ErrorKind, Result, error};
use super::format::{Format, HEAD, SHORT_HEAD};
use super::input::{Input, Whole};
use super::joblib::Spliced;
use super::torch::Normaliser;
use super::{categories, flo, mat, npy, safetensors, torch};
use crate::pickle::{Decoder, ReducerSet, Value};

/// By default, a file may expand to this many bytes, and to `FACTOR` times its size on top.
const FLOOR: u64 = 4 << 30;
const FACTOR: u64 = 16;
/// The same for its objects. An empty set takes two bytes of a pickle, and 216 of Python's memory.
const OBJECT_FACTOR: u64 = 256;

/// Reads a file of any known format, as a [`Value`] or any other type.
///
/// No code is run. An object of an unknown class stays an inert `Value`, or is made by a
/// [`Loader`]'s reducer table. Arrays and tensors land in shared memory, and read as
/// [`Tensor`](crate::Tensor)s.
pub fn load<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<T, Error> {
    Loader::new().load(path)
}

/// Reads the metadata of a safetensors file, and none of its tensors.
pub fn metadata_in(path: impl AsRef<Path>) -> Result<BTreeMap<String, String>, Error> {
    Loader::new().metadata(FileSource::Path(path.as_ref()), &Env::default())
}

/// Options for [`load`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Loader {
    decoder: Decoder<'static>,
    format: Option<Format>,
    max_size: Option<u64>,
    max_depth: Option<usize>,
    ignores_checksums: bool,
}

/// What a file is loaded from.
#[allow(missing_debug_implementations, reason = "a reader has none")]
pub enum FileSource<'a> {
    /// A file.
    Path(&'a Path),
    /// A file's contents.
    Bytes(&'a [u8]),
    /// The next value of a stream, and how many bytes are left in that, if it is known.
    Next(&'a mut dyn BufRead, Option<u64>),
}

/// What a file holds.
pub(crate) enum Contents {
    /// One pickle, which has been gathered but not decoded.
    Pickle(Box<Spliced>),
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
    /// This limit also takes the place of the [limit on shared references](Decoder::max_expansion).
    pub fn max_size(self, bytes: u64) -> Self {
        Self { max_size: Some(bytes), decoder: self.decoder.max_expansion(bytes), ..self }
    }

    /// Limits how deep a [`Value`] in the file may nest. The default is 20,000 levels. Any other type
    /// may nest to [`MAX_DEPTH`](crate::pickle::MAX_DEPTH).
    pub fn max_depth(self, levels: usize) -> Self {
        Self { max_depth: Some(levels), ..self }
    }

    /// Sets whether a wrong checksum in a zip is an error, as it is by default. torch leaves a stale
    /// one if a tensor changes while it is saved.
    pub fn checksums(self, checks: bool) -> Self {
        Self { ignores_checksums: !checks, ..self }
    }

    /// Like [`load`].
    pub fn load<T: DeserializeOwned>(self, path: impl AsRef<Path>) -> Result<T, Error> {
        self.load_source(FileSource::Path(path.as_ref()))
    }

    /// Reads all of `reader` into memory, and loads that. The reader needs no buffering.
    pub fn load_from<T: DeserializeOwned>(self, mut reader: impl Read) -> Result<T, Error> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).map_err(Error::of_stream)?;
        self.load_bytes(&bytes)
    }

    /// Loads the next of the values that were saved to one stream, and leaves `reader` just after it.
    /// At the end of the stream, the result is `None`.
    ///
    /// A pickle, joblib's file and a `.npy` have an end of their own. Any other format, and anything
    /// compressed, takes all that is left.
    pub fn load_next<T: DeserializeOwned>(
        self,
        mut reader: impl BufRead,
    ) -> Result<Option<T>, Error> {
        match self.load_source(FileSource::Next(&mut reader, None)) {
            Err(error) if error.kind() == ErrorKind::Ended => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Loads a file that is in memory.
    pub fn load_bytes<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, Error> {
        self.load_source(FileSource::Bytes(bytes))
    }

    fn load_source<T: DeserializeOwned>(self, source: FileSource<'_>) -> Result<T> {
        self.open(source, &Env::default(), |contents, env| contents.decode(self.decoder, env))
    }

    /// Reads a file, and has `finish` make something of it. Both are held to this loader's limits,
    /// in place of those of `env`.
    pub(crate) fn open<T>(
        self,
        source: FileSource<'_>,
        env: &Env,
        finish: impl FnOnce(Contents, &Env) -> Result<T>,
    ) -> Result<T> {
        match source {
            FileSource::Next(reader, len) => self.read_next(reader, len, env, finish),
            _ => self
                .with_whole(source, env, |whole, named| self.read_whole(whole, named, env, finish)),
        }
    }

    /// Gives `read` all of the source, and the format that its name asks for.
    fn with_whole<T>(
        self,
        source: FileSource<'_>,
        env: &Env,
        read: impl FnOnce(Whole<'_>, Option<Format>) -> Result<T>,
    ) -> Result<T> {
        let path = match source {
            FileSource::Bytes(bytes) => return read(Whole::bytes(bytes, env), None),
            FileSource::Next(reader, _) => {
                return read(Whole::bytes(&self.rest_of(reader, env)?, env), None);
            }
            FileSource::Path(path) => path,
        };
        let read_file = || {
            let file = env.watch().open(path, OFlag::O_RDONLY).map_err(Error::of_stream)?;
            let (about, named) =
                (file.metadata().map_err(Error::of_stream)?, Format::of_name(path).0);
            match about.is_file() {
                true => read(Whole::file(&file, about.len(), env), named),
                false => read(Whole::bytes(&self.rest_of(file, env)?, env), named),
            }
        };
        read_file().map_err(|error| error.in_file(path))
    }

    fn rest_of(self, reader: impl Read, env: &Env) -> Result<Vec<u8>> {
        // One byte too many is enough to fail on.
        let most = self.max_size.map_or(u64::MAX, |size| size.saturating_add(1));
        let mut bytes = Vec::new();
        env.watch().counted(reader).take(most).read_to_end(&mut bytes).map_err(Error::of_stream)?;
        Ok(bytes)
    }

    /// `env`, with the budget and the limits for a file of `len` bytes.
    fn limit(self, env: &Env, len: u64) -> Env {
        let objects = len.saturating_mul(OBJECT_FACTOR).saturating_add(FLOOR);
        let budget = self.max_size.unwrap_or(default_budget(len));
        env.limited(budget, self.max_depth, self.max_size.unwrap_or(objects))
    }

    pub(super) fn read_whole<T>(
        self,
        whole: Whole<'_>,
        named: Option<Format>,
        env: &Env,
        finish: impl FnOnce(Contents, &Env) -> Result<T>,
    ) -> Result<T> {
        let env = &self.limit(env, whole.len);
        finish(self.read(whole, named, env)?, env)
    }

    /// Takes no byte past the value's end, and so never waits for one.
    fn read_next<T>(
        self,
        reader: &mut dyn BufRead,
        len: Option<u64>,
        env: &Env,
        finish: impl FnOnce(Contents, &Env) -> Result<T>,
    ) -> Result<T> {
        // No pickle ends before its first full stop, and nothing else is as short as this.
        let mut head = Vec::new();
        reader.take(SHORT_HEAD).read_until(b'.', &mut head).map_err(Error::of_stream)?;
        let format = Format::with_an_end(&head).filter(|&found| match self.format {
            Some(Format::Joblib) => found == Format::Pickle,
            asked => asked.is_none_or(|asked| asked == found),
        });
        let reader = head.as_slice().chain(reader);
        let Some(format) = format else {
            let rest = self.rest_of(reader, env)?;
            if rest.trim_ascii().is_empty() && self.format != Some(Format::Categories) {
                return Err(error!(Ended, "it is empty, or has been read to its end"));
            }
            return self.read_whole(Whole::bytes(&rest, env), None, env, finish);
        };

        let mut input = Input::stream(reader, len, self.max_size, env.watch());
        let (env, left) = (&self.limit(env, len.unwrap_or(0)), input.left());
        let contents = match format {
            Format::Npy => Contents::Value(read_npy(&mut input, env)?),
            _ => read_pickles(&mut input, env)?,
        };
        finish(contents, &self.limit(env, left - input.left()))
    }

    /// The metadata of a safetensors file.
    pub(crate) fn metadata(
        self,
        source: FileSource<'_>,
        env: &Env,
    ) -> Result<BTreeMap<String, String>> {
        self.with_whole(source, env, |whole, _| {
            let (mut input, head, _) = unwrap(whole, &self.limit(env, whole.len))?;
            if !safetensors::is_safetensors(&head) {
                return Err(error!(Unsupported, "it is not safetensors, which alone has metadata"));
            }
            safetensors::read_metadata(&mut input)
        })
    }

    fn read(self, whole: Whole<'_>, named: Option<Format>, env: &Env) -> Result<Contents> {
        env.budget.allows(whole.len)?;
        let (mut input, head, compression) = unwrap(whole, env)?;
        let is_text = self.format.or(named) == Some(Format::Categories);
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
        let at_any_place = |read: &dyn Fn(Whole<'_>, &Env) -> Result<Value>,
                            input: &mut Input<'_>| {
            match compression {
                Compression::None => read(whole, env),
                _ => read(Whole::bytes(&input.rest()?, env), env),
            }
        };
        Ok(Contents::Value(match format {
            Format::Pickle | Format::Joblib => {
                let contents = read_pickles(&mut input, env)?;
                return input.end().map(|()| contents);
            }
            Format::Torch | Format::Npz => {
                at_any_place(&|whole, env| self.read_zip(whole, env), &mut input)?
            }
            Format::TorchTar => at_any_place(&torch::tar::read, &mut input)?,
            Format::Safetensors => at_any_place(&safetensors::read, &mut input)?,
            Format::Npy => read_npy(&mut input, env).and_then(|it| input.end().map(|()| it))?,
            Format::Flo => flo::read(&mut input, env)?,
            Format::Mat => mat::read(&input.rest()?, env)?,
            Format::Categories => categories::read(&input.rest()?, env)?,
        }))
    }

    fn read_zip(self, whole: Whole<'_>, env: &Env) -> Result<Value> {
        let archive = Archive::open(whole, !self.ignores_checksums)?;
        if npy::is_npz(&archive) {
            return Normaliser::loading(env, None).run(&npy::read_npz(archive, env)?);
        }
        torch::zip::read(archive, env)
    }
}

/// For a file of `len` bytes.
pub(super) fn default_budget(len: u64) -> u64 {
    len.saturating_mul(FACTOR).saturating_add(FLOOR)
}

/// What lies under the file's compressor, and the first bytes of that.
fn unwrap<'a>(whole: Whole<'a>, env: &Env) -> Result<(Input<'a>, Vec<u8>, Compression)> {
    let mut input = whole.part(0, u64::MAX);
    let head = input.peek(HEAD)?;
    let compression = Compression::of_content(&head);
    if compression == Compression::None || safetensors::is_safetensors(&head) {
        return Ok((input, head, Compression::None));
    }
    let mut input = Input::capped(compression.reader(input)?, &env.budget, env.watch());
    let head = input.peek(HEAD)?;
    Ok((input, head, compression))
}

fn read_npy(input: &mut Input<'_>, env: &Env) -> Result<Value> {
    Normaliser::loading(env, None).run(&npy::read(input, env)?)
}

/// One pickle, with joblib's arrays or without, or the several of torch's legacy stream.
fn read_pickles(input: &mut Input<'_>, env: &Env) -> Result<Contents> {
    let first = Spliced::read(input, env)?;
    let is_legacy = first.pickle.plain().is_some_and(torch::legacy::is_magic);
    Ok(if is_legacy && !input.peek(1)?.is_empty() {
        Contents::Value(torch::read_legacy(input, env)?)
    } else if first.pickle.is_whole() {
        Contents::Pickle(first.into())
    } else {
        // The decoder says what is wrong with it.
        Contents::Value(first.finish(env)?)
    })
}

impl Contents {
    /// Like `decode::<Value>`, without the copy that a trip through serde would make.
    pub(crate) fn into_value(self, env: &Env) -> Result<Value> {
        match self {
            Self::Pickle(pickle) => pickle.finish(env),
            Self::Value(value) => Ok(value),
        }
    }

    fn decode<T: DeserializeOwned>(mut self, decoder: Decoder<'_>, env: &Env) -> Result<T> {
        let decoder = decoder.within(&env.limits);
        // Built-in data can be read straight into any type.
        if let Self::Pickle(first) = &mut self {
            first.pickle.count_opcodes(&env.limits)?;
            if let Some(plain) = first.pickle.plain() {
                return Ok(decoder.from_slice(plain)?);
            }
        }
        Ok(decoder.from_value(self.into_value(env)?)?)
    }
}
