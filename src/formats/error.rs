//! Why a file could not be loaded or saved.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::pickle;
use crate::shm::MemoryError;
use crate::sys::private::NoMemory;
use crate::tensor::TensorError;

/// A file could not be loaded or saved, or a value could not be fingerprinted.
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    path: Option<PathBuf>,
    io: Option<io::Error>,
    memory: Option<MemoryError>,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The file is cut short, or is not what it claims to be.
    Damaged,
    /// A stream has no more values. [`load_next`](super::Loader::load_next) gives `None` for this.
    Ended,
    /// The format is known, but is not read or written. The message says what to do instead.
    Unsupported,
    /// The contents do not fit the type, or the value cannot be saved.
    Data,
    /// Nesting, expansion or shared memory went past a limit.
    Limit,
    /// The system or the stream failed.
    Io,
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of some kind, with a message as for `format!`.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::formats::Error::new($crate::formats::ErrorKind::$kind, format!($($message)+))
    };
}
pub(super) use error;

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: String) -> Self {
        Self(Box::new(Details { kind, message, path: None, io: None, memory: None }))
    }

    /// Why memory could not be had, if that is what went wrong.
    pub fn memory_error(&self) -> Option<&MemoryError> {
        self.0.memory.as_ref()
    }

    pub(crate) fn in_file(mut self, path: &Path) -> Self {
        self.0.path = Some(path.into());
        self
    }

    /// Says which part of the file it is about.
    pub(super) fn within(mut self, part: impl fmt::Display) -> Self {
        self.0.message = format!("in {part}, {}", self.0.message);
        self
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file, unless it was a stream.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// The system's or the stream's own error, if that is the cause.
    pub fn io_error(&self) -> Option<&io::Error> {
        self.0.io.as_ref()
    }

    /// What reading a file's contents failed with. A decompressor reports damage as an I/O error.
    fn of_reading(cause: &io::Error) -> Self {
        match cause.kind() {
            _ if cause.raw_os_error().is_some() => {
                Self::of_stream(io::Error::from_raw_os_error(cause.raw_os_error().unwrap_or(0)))
            }
            io::ErrorKind::UnexpectedEof => error!(Damaged, "it is cut short"),
            io::ErrorKind::OutOfMemory => {
                let wanted = cause.get_ref().and_then(|cause| cause.downcast_ref::<NoMemory>());
                // A vector that was growing by itself does not say how far.
                wanted.map_or_else(
                    || error!(Limit, "there is no memory for its contents; see `ulimit -v`"),
                    |wanted| MemoryError::out_of_memory(wanted.0).into(),
                )
            }
            io::ErrorKind::FileTooLarge => error!(Limit, "{cause}"),
            _ => error!(Damaged, "it is damaged: {cause}"),
        }
    }

    /// What the caller's own stream failed with.
    pub(super) fn of_stream(cause: io::Error) -> Self {
        let mut error = error!(Io, "{cause}");
        error.0.io = Some(cause);
        error
    }
}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::of_reading(&cause)
    }
}

impl From<pickle::Error> for Error {
    fn from(cause: pickle::Error) -> Self {
        match (cause.io_error(), cause.kind()) {
            (Some(cause), _) => Self::of_reading(cause),
            (_, pickle::ErrorKind::Data) => error!(Data, "{cause}"),
            (_, pickle::ErrorKind::Limit) => error!(Limit, "{cause}"),
            _ => error!(Damaged, "{cause}"),
        }
    }
}

impl From<MemoryError> for Error {
    fn from(cause: MemoryError) -> Self {
        let mut error = error!(Limit, "{cause}");
        error.0.memory = Some(cause);
        error
    }
}

impl From<TensorError> for Error {
    fn from(cause: TensorError) -> Self {
        match cause {
            TensorError::Memory(cause) => cause.into(),
            _ => error!(Damaged, "a tensor is damaged: {cause}"),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path().iter().try_for_each(|path| write!(f, "{}: ", path.display()))?;
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({:?})", self.0.kind, self.to_string())
    }
}

impl std::error::Error for Error {}
