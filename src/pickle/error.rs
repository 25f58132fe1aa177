//! The codec's one error.

use std::{fmt, io};

use serde::de::{Expected, Unexpected};

use super::MAX_DEPTH;
use super::scope::{Refusal, Traces};

/// A pickle could not be read or written.
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    offset: Option<usize>,
    /// The keys and indices that lead to the value at fault, innermost first.
    path: Vec<String>,
    io: Option<io::Error>,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The input ends before the pickle does.
    Truncated,
    /// The input is not a valid pickle.
    Damaged,
    /// The pickle is valid but does not fit the type, or the value cannot be pickled.
    Data,
    /// Nesting or expansion went past a limit.
    Limit,
    /// The reader or writer failed.
    Io,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.to_string(),
            offset: None,
            path: Vec::new(),
            io: None,
        }))
    }

    #[cold]
    pub(crate) fn data(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    #[cold]
    pub(super) fn damaged(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Damaged, format_args!("damaged pickle: {message}"))
    }

    #[cold]
    pub(super) fn truncated(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Truncated, format_args!("truncated pickle: {message}"))
    }

    #[cold]
    pub(crate) fn too_deep() -> Self {
        let message =
            format_args!("containers nest deeper than {MAX_DEPTH} levels, or one contains itself");
        Self::new(ErrorKind::Limit, message)
    }

    #[cold]
    pub(super) fn too_large() -> Self {
        let message = "shared references expand past the limit; \
            read the pickle as a Value, or raise Decoder::max_expansion";
        Self::new(ErrorKind::Limit, message)
    }

    #[cold]
    pub(super) fn no_buffer() -> Self {
        Self::data("the pickle needs an out-of-band buffer that was not supplied")
    }

    #[cold]
    pub(super) fn trailing_bytes() -> Self {
        Self::damaged("more bytes follow its end; Decoder::stream reads several pickles in a row")
    }

    /// Places the error, unless something further in has done so.
    #[cold]
    pub(super) fn at(mut self, offset: usize) -> Self {
        self.0.offset.get_or_insert(offset);
        self
    }

    /// Notes that the value at fault lies under this key or index of a container.
    #[cold]
    pub(super) fn under(mut self, key: impl fmt::Display) -> Self {
        // The way into a value that nests too deep is hundreds of steps of noise.
        if self.0.kind != ErrorKind::Limit {
            self.0.path.push(key.to_string());
        }
        self
    }

    #[cold]
    pub(super) fn with_advice(mut self, advice: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {advice}", self.0.message);
        self
    }

    #[cold]
    pub(super) fn without_path(mut self) -> Self {
        self.0.path.clear();
        self
    }

    pub(super) fn map_offset(mut self, change: impl FnOnce(usize) -> Option<usize>) -> Self {
        self.0.offset = self.0.offset.and_then(change);
        self
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Where in the input the offending opcode starts. An error in writing has no offset.
    pub fn offset(&self) -> Option<usize> {
        self.0.offset
    }

    /// The reader's or writer's own error, if that is the cause.
    pub fn io_error(&self) -> Option<&io::Error> {
        self.0.io.as_ref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        f.write_str(if self.0.path.is_empty() { "" } else { ", in value" })?;
        self.0.path.iter().rev().try_for_each(|key| write!(f, "[{key}]"))?;
        self.0.offset.map_or(Ok(()), |offset| write!(f, " (at byte {offset})"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({:?})", self.0.kind, self.to_string())
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        let mut error = Self::new(ErrorKind::Io, &cause);
        error.0.io = Some(cause);
        error
    }
}

impl serde::ser::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::data(message)
    }
}

impl Error {
    /// Leaves a trace, since serde may drop the error.
    #[cold]
    fn refusing(what: &str, found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let expected = expected.to_string();
        let wants = |kinds: &[&str]| kinds.iter().any(|words| expected.starts_with(words));
        let wants_items = wants(&["a sequence", "a tuple", "an array", "tuple "]);
        let refusals: &[_] = match found {
            Unexpected::Map if wants_items => &[Refusal::Map, Refusal::MapForItems],
            Unexpected::Bytes(_) if wants_items => &[Refusal::BytesForItems],
            Unexpected::Bool(_)
            | Unexpected::Signed(_)
            | Unexpected::Unsigned(_)
            | Unexpected::Float(_)
                if wants(&["a tensor"]) =>
            {
                &[Refusal::NumberForTensor]
            }
            Unexpected::Map | Unexpected::NewtypeStruct => &[Refusal::Map],
            Unexpected::Str(_) if wants(&["f32", "f64"]) => &[Refusal::TextForFloat],
            Unexpected::Str(_) if wants(&["struct SystemTime"]) => &[Refusal::TextForSystemTime],
            _ => &[],
        };
        refusals.iter().for_each(|&kind| Traces::add(|traces| &mut traces.refusals[kind as usize]));
        Self::data(format_args!("invalid {what}: {found}, expected {expected}"))
    }
}

impl serde::de::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::data(message)
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::refusing("type", found, expected)
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::refusing("value", found, expected)
    }
}
