//! Saving.

use std::io::{BufWriter, Write};
use std::path::Path;

use serde::Serialize;

use super::compress::Compression;
use super::error::{Error, Result, error};
use super::format::Format;
use super::input::BUFFER;
use super::output::{Pieces, WriteJob};
use super::torch::Normaliser;
use super::{joblib, plain, torch};
use crate::pickle::{Decoder, Encoder, Piecewise, ReducerSet, Value};
use crate::sys::replace::Replacement;
use crate::tensor::SHARED_FROM;

/// Writes `value` in the format that the extension names. After a kill or a full disk, the path
/// holds the old file or the new one, whole.
///
/// | Extension | Format |
/// | --- | --- |
/// | `.pt`, `.pth`, `.ckpt`, `.bin`, `.pth.tar` | torch's zip |
/// | `.tar` | torch's tar |
/// | `.joblib`, `.jbl`, or only a compressor's | joblib's |
/// | Any other | A plain pickle |
///
/// A last extension of `.z`, `.gz`, `.bz2`, `.xz`, `.lzma` or `.lz4` compresses the file.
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

    /// Sets the compressor's level, from 0 to 9. The default is 3, as in joblib.
    pub fn level(self, level: u32) -> Self {
        Self { level: Some(level), ..self }
    }

    /// Sets the pickle protocol, from 2 to 5. The default is 5, except that `torch.load` wants 2.
    pub fn protocol(self, protocol: u8) -> Self {
        Self { protocol: Some(protocol), ..self }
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
        self.save_with(path.as_ref(), |saver| saver.prepare(value))
    }

    /// Writes to a stream, which needs no buffering. Unless told, it is a plain pickle. If `value`
    /// cannot be saved, nothing is written.
    pub fn save_to<T: Serialize + ?Sized>(
        self,
        mut writer: impl Write,
        value: &T,
    ) -> Result<(), Error> {
        self.write(&mut writer, self.prepare(value)?)
    }

    pub(crate) fn save_with(
        self,
        path: &Path,
        prepare: impl FnOnce(Self) -> Result<WriteJob>,
    ) -> Result<()> {
        let (format, compression) = Format::of_name(path);
        let format = self.format.or(format).or(compression.map(|_| Format::Joblib));
        let saver = Self { format, compression: self.compression.or(compression), ..self };
        let save = || {
            let job = prepare(saver)?;
            let mut new = Replacement::new(path).map_err(Error::of_stream)?;
            saver.write(&mut new.file, job)?;
            new.commit(self.syncs).map_err(Error::of_stream)
        };
        save().map_err(|error| error.in_file(path))
    }

    pub(crate) fn write(self, out: &mut dyn Write, job: WriteJob) -> Result<()> {
        let (compression, level) =
            (self.compression.unwrap_or(Compression::None), self.level.unwrap_or(3));
        compression.check(level)?;
        let mut out = BufWriter::with_capacity(BUFFER, out);
        compression.write(level, &mut out, job)?;
        out.flush().map_err(Error::of_stream)
    }

    fn prepare<T: Serialize + ?Sized>(self, value: &T) -> Result<WriteJob> {
        let (pickle, buffers) = self.encoder.to_vec_with_buffers(value, SHARED_FROM)?;
        let is_pickle = matches!(self.format, None | Some(Format::Pickle | Format::Joblib));
        if is_pickle
            && self.protocol.unwrap_or(5) == 5
            && buffers.is_empty()
            && has_no_arrays(&pickle)
        {
            return Ok(Box::new(move |out| out.write_all(&pickle)));
        }
        self.prepare_value(&Decoder::new().buffers(&buffers).from_slice(&pickle)?)
    }

    pub(crate) fn prepare_value(self, value: &Value) -> Result<WriteJob> {
        let value = Normaliser::saving().run(value)?;
        let for_torch = self.protocol.unwrap_or(2);
        match self.format.unwrap_or(Format::Pickle) {
            Format::Torch => torch::zip::prepare(&value, for_torch, self.keeps_arrays),
            Format::TorchTar => torch::tar::prepare(&value, for_torch, self.keeps_arrays),
            format @ (Format::Pickle | Format::Joblib) => {
                let protocol = self.protocol.unwrap_or(5);
                let pieces = match format {
                    Format::Joblib => joblib::prepare(&value, protocol)?,
                    _ => Pieces::new(&plain::lower(&value)?, protocol)?,
                };
                Ok(Box::new(move |out| pieces.write(out)))
            }
            format => Err(error!(Unsupported, "{format:?} files can be loaded, but not saved")),
        }
    }
}

/// Searching for the modules' names is several times quicker than following the opcodes.
fn has_no_arrays(pickle: &[u8]) -> bool {
    let lacks = |module| memchr::memmem::find(pickle, module).is_none();
    (lacks(b"numpy") && lacks(b"torch")) || Piecewise::is_plain(pickle)
}
