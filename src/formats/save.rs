//! Saving.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde::Serialize;

use super::compress::Compression;
use super::env::Env;
use super::error::{Error, ErrorKind, Result, error};
use super::format::{Format, foreign_extension};
use super::input::BUFFER;
use super::output::{Pieces, WriteJob};
use super::safetensors::Metadata;
use super::torch::Normaliser;
use super::{joblib, npy, plain, safetensors, torch};
use crate::pickle::{Decoder, Encoder, Piecewise, ReducerSet, Value};
use crate::sys::replace::{self, Replacement};
use crate::sys::watch::Watch;
use crate::tensor::SHARED_FROM;

/// Writes `value` in the format that the extension names. After a kill or a full disk, the path
/// holds the old file or the new one, whole.
///
/// | Extension | Format |
/// | --- | --- |
/// | `.pt`, `.pth`, `.ckpt`, `.bin`, `.tar` | torch's zip |
/// | `.safetensors`, `.npy`, `.npz` | That format |
/// | `.joblib`, `.jbl`, or only a compressor's | joblib's |
/// | Any other | A plain pickle |
///
/// A last extension of `.z`, `.gz`, `.bz2`, `.xz`, `.lzma`, `.lz4` or `.zst` compresses the file.
///
/// A value that safetensors or NumPy's format cannot hold is an error, and so is any value under a
/// name such as `.parquet`, unless a [format](Saver::format) is given. Nothing is written then.
pub fn save<T: Serialize + ?Sized>(path: impl AsRef<Path>, value: &T) -> Result<(), Error> {
    Saver::new().save(path, value)
}

/// Options for [`save`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Saver {
    encoder: Encoder,
    format: Option<Format>,
    compression: Option<Compression>,
    level: Option<u32>,
    protocol: Option<u8>,
    max_depth: Option<usize>,
    syncs: bool,
    /// Whether NumPy's arrays stay so in torch's files. Rust has one type for both.
    pub(crate) keeps_arrays: bool,
}

impl Saver {
    /// The options that [`save`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the reducer table.
    pub fn reducers<R: ReducerSet>(self) -> Self {
        Self { encoder: self.encoder.reducers::<R>(), ..self }
    }

    /// Sets the format, whatever the extension.
    pub fn format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// Sets the compressor, whatever the extension.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// Sets the compressor's level, from 0 to 9, or 1 to 22 for zstd. The default is 3, as in joblib.
    pub fn level(self, level: u32) -> Self {
        Self { level: Some(level), ..self }
    }

    /// Sets the pickle protocol, from 2 to 5. The default is 5, except that `torch.load` wants 2.
    pub fn protocol(self, protocol: u8) -> Self {
        Self { protocol: Some(protocol), ..self }
    }

    /// Limits how deep a [`Value`] may nest, as [`Loader::max_depth`](super::Loader::max_depth) does.
    pub fn max_depth(self, levels: usize) -> Self {
        Self { max_depth: Some(levels), ..self }
    }

    /// Sets whether to wait until the file is on the disk, so that it also survives a power cut.
    pub fn sync(self, syncs: bool) -> Self {
        Self { syncs, ..self }
    }

    /// Like [`save`].
    pub fn save<T: Serialize + ?Sized>(
        self,
        path: impl AsRef<Path>,
        value: &T,
    ) -> Result<(), Error> {
        self.save_with_metadata(path, value, &Metadata::new())
    }

    /// Like [`save`], for safetensors with metadata. [`metadata_in`](super::metadata_in) reads that.
    pub fn save_with_metadata<T: Serialize + ?Sized>(
        self,
        path: impl AsRef<Path>,
        value: &T,
        metadata: &BTreeMap<String, String>,
    ) -> Result<(), Error> {
        self.save_with(path.as_ref(), &Env::default(), |saver, env| {
            saver.prepare(value, metadata, env)
        })
    }

    /// Writes to a stream, which needs no buffering. Unless told, it is a plain pickle. If `value`
    /// cannot be saved, nothing is written.
    pub fn save_to<T: Serialize + ?Sized>(
        self,
        mut writer: impl Write,
        value: &T,
    ) -> Result<(), Error> {
        self.save_to_with(&mut writer, &Env::default(), |saver, env| {
            saver.prepare(value, &Metadata::new(), env)
        })
    }

    pub(crate) fn save_with(
        self,
        path: &Path,
        env: &Env,
        prepare: impl Fn(Self, &Env) -> Result<WriteJob>,
    ) -> Result<()> {
        let (named, compression) = Format::of_name(path);
        let format = self.format.or(named).or(compression.map(|_| Format::Joblib));
        let saver = Self { format, compression: self.compression.or(compression), ..self };
        let save = || {
            let advice = "end the name in .pkl or .pt, or give a format";
            if let Some(extension) = foreign_extension(path).filter(|_| self.format.is_none()) {
                return Err(error!(Unsupported, ".{extension} files are not written; {advice}"));
            }
            let arrays_only = named.and_then(Format::arrays_only).filter(|_| self.format.is_none());
            let job = saver.prepared_by(env, &prepare).map_err(|error| match arrays_only {
                Some(extension) if error.kind() == ErrorKind::Data => {
                    error!(Data, "a .{extension} file cannot hold the value: {error}; {advice}")
                }
                _ => error,
            })?;
            let mut new = Replacement::new(path, env.watch()).map_err(Error::of_stream)?;
            if new.overwrites() {
                let len = saver.measure(saver.prepared_by(env, &prepare)?, env.watch())?;
                replace::reserve(&new.file, len).map_err(Error::of_stream)?;
            }
            saver.write(&mut new.file, job, env.watch())?;
            new.commit(self.syncs, env.watch()).map_err(Error::of_stream)
        };
        save().map_err(|error: Error| error.in_file(path))
    }

    pub(crate) fn save_to_with(
        self,
        out: &mut dyn Write,
        env: &Env,
        prepare: impl Fn(Self, &Env) -> Result<WriteJob>,
    ) -> Result<()> {
        self.write(out, self.prepared_by(env, prepare)?, env.watch())
    }

    /// All that can fail before a byte is written.
    fn prepared_by(
        self,
        env: &Env,
        prepare: impl Fn(Self, &Env) -> Result<WriteJob>,
    ) -> Result<WriteJob> {
        let (compression, level) = self.compressor();
        compression.check(level)?;
        prepare(self, &env.limited(u64::MAX, self.max_depth, u64::MAX))
    }

    fn compressor(self) -> (Compression, u32) {
        (self.compression.unwrap_or(Compression::None), self.level.unwrap_or(3))
    }

    fn write(self, out: &mut dyn Write, job: WriteJob, watch: &Watch) -> Result<()> {
        let (compression, level) = self.compressor();
        let mut out = BufWriter::with_capacity(BUFFER, watch.uncounted(out));
        compression.write(level, &mut out, watch, |out| job(&mut watch.counted(out)))?;
        out.flush().map_err(Error::of_stream)
    }

    /// How many bytes [`write`](Self::write) would give.
    fn measure(self, job: WriteJob, watch: &Watch) -> Result<u64> {
        let ((compression, level), mut counter) = (self.compressor(), Counter(0));
        compression.write(level, &mut watch.uncounted(&mut counter), watch, job)?;
        Ok(counter.0)
    }

    fn prepare<T: Serialize + ?Sized>(
        self,
        value: &T,
        metadata: &Metadata,
        env: &Env,
    ) -> Result<WriteJob> {
        let (pickle, buffers) = self.encoder.to_parts(value, SHARED_FROM, &env.limits)?;
        let is_plain = buffers.is_empty() && metadata.is_empty();
        if is_plain && self.takes_pickles(false) && has_no_arrays(&pickle) {
            return Ok(Box::new(move |out| out.write_all(&pickle)));
        }
        let value = Decoder::new().within(&env.limits).buffers(&buffers).from_slice(&pickle)?;
        self.prepare_value(&value, metadata, env)
    }

    /// Whether a pickle of protocol 5 with no tensors can be written as it is.
    pub(crate) fn takes_pickles(self, has_arrays: bool) -> bool {
        self.protocol.unwrap_or(5) == 5
            && match self.format {
                None | Some(Format::Pickle) => true,
                format => format == Some(Format::Joblib) && !has_arrays,
            }
    }

    pub(crate) fn prepare_value(
        self,
        value: &Value,
        metadata: &Metadata,
        env: &Env,
    ) -> Result<WriteJob> {
        let value = Normaliser::saving(env).run(value)?;
        let for_torch = self.protocol.unwrap_or(2);
        match self.format.unwrap_or(Format::Pickle) {
            Format::Safetensors => safetensors::prepare(&value, self.keeps_arrays, metadata, env),
            _ if !metadata.is_empty() => Err(error!(Unsupported, "only safetensors has metadata")),
            Format::Npy => npy::prepare(&value, env),
            Format::Npz => npy::prepare_npz(&value, env),
            Format::Torch => torch::zip::prepare(&value, for_torch, self.keeps_arrays, env),
            Format::TorchTar => torch::tar::prepare(&value, for_torch, self.keeps_arrays, env),
            format @ (Format::Pickle | Format::Joblib) => {
                let protocol = self.protocol.unwrap_or(5);
                let pieces = match format {
                    Format::Joblib => joblib::prepare(&value, protocol, env)?,
                    _ => Pieces::new(&plain::lower(&value, env)?, protocol, env)?,
                };
                Ok(Box::new(move |out| pieces.write(out)))
            }
            format => Err(error!(Unsupported, "{format:?} files can be loaded, but not saved")),
        }
    }
}

struct Counter(u64);

impl Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Searching for the modules' names is several times quicker than following the opcodes.
fn has_no_arrays(pickle: &[u8]) -> bool {
    let lacks = |module| memchr::memmem::find(pickle, module).is_none();
    (lacks(b"numpy") && lacks(b"torch")) || Piecewise::is_plain(pickle)
}
