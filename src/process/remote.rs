//! Errors that cross from a worker to its parent.

use std::error::Error;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The error that a worker's code returned: its message, and that of each of its causes.
///
/// It prints its own message, or with `{:#}` all of them. [`source`](Error::source) gives the next.
#[derive(Clone, PartialEq, Eq)]
pub struct RemoteError {
    message: String,
    source: Option<Box<Self>>,
}

/// An error that is its own cause would have no end.
const MAX_CAUSES: usize = 256;

impl RemoteError {
    pub(crate) fn new(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        let error = error.into();
        let chain = std::iter::successors(Some(&*error as &dyn Error), |&it| it.source());
        Self::of_messages(chain.take(MAX_CAUSES).map(ToString::to_string).collect())
    }

    fn of_messages(messages: Vec<String>) -> Self {
        let outer =
            |source: Option<Self>, message| Some(Self { message, source: source.map(Box::new) });
        let error = messages.into_iter().take(MAX_CAUSES).rev().fold(None, outer);
        error.unwrap_or(Self { message: String::new(), source: None })
    }

    /// The error's message, and then each cause's.
    pub fn messages(&self) -> impl Iterator<Item = &str> {
        std::iter::successors(Some(self), |it| it.source.as_deref()).map(|it| &*it.message)
    }
}

/// An error with all its causes, in one line.
pub(crate) fn with_causes(error: impl Into<Box<dyn Error + Send + Sync>>) -> String {
    format!("{:#}", RemoteError::new(error))
}

impl fmt::Display for RemoteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        // Many errors end with their cause's message already.
        let causes = self.messages().zip(self.messages().skip(1));
        let new = causes.filter(|(outer, cause)| !outer.ends_with(cause));
        if f.alternate() {
            new.into_iter().try_for_each(|(_, cause)| write!(f, ": {cause}"))
        } else {
            Ok(())
        }
    }
}

impl fmt::Debug for RemoteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.messages()).finish()
    }
}

impl Error for RemoteError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

impl Serialize for RemoteError {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Vec::from_iter(self.messages()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RemoteError {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::of_messages)
    }
}

/// What a user's function returns when its result is an `O`.
pub(super) trait Returning<O> {
    type Returned;

    fn split(returned: Self::Returned) -> Result<O, RemoteError>;
}

/// The function returns the result itself.
pub(super) enum Plain {}

impl<O> Returning<O> for Plain {
    type Returned = O;

    #[inline]
    fn split(returned: O) -> Result<O, RemoteError> {
        Ok(returned)
    }
}

/// The function returns the result or an `E`.
pub(super) struct Fallible<E>(E);

impl<O, E: Into<Box<dyn Error + Send + Sync>>> Returning<O> for Fallible<E> {
    type Returned = Result<O, E>;

    #[inline]
    fn split(returned: Result<O, E>) -> Result<O, RemoteError> {
        returned.map_err(RemoteError::new)
    }
}
