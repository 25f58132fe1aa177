//! What a reducer can do to the message around its value.

use std::marker::PhantomData;
use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};

use super::{Error, ReducerError, scope};

/// The message that a value is being written into or read from.
///
/// See [`Reducers::register_with_context`](super::Reducers::register_with_context).
#[derive(Debug)]
pub struct Context {
    this_thread: PhantomData<*const ()>,
}

/// Stands in a pickle for a descriptor that travels beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Attachment(usize);

impl Context {
    pub(crate) fn current() -> Self {
        Self { this_thread: PhantomData }
    }

    /// Sends a duplicate of `descriptor` with the message.
    ///
    /// This works on a queue and in a worker's arguments or result, for up to 253 descriptors a
    /// message.
    pub fn attach(&mut self, descriptor: impl AsFd) -> Result<Attachment, Error> {
        self.check()?;
        let duplicate = descriptor.as_fd().try_clone_to_owned()?;
        Ok(scope::with_extras(|extras| {
            extras.descriptors.push(Some(duplicate));
            Attachment(extras.descriptors.len() - 1)
        }))
    }

    /// A descriptor that was attached to the message being read.
    pub fn descriptor(&mut self, attachment: Attachment) -> Result<OwnedFd, Error> {
        self.check()?;
        // A duplicate, since `untagged` may read a value more than once. A process with no
        // descriptor to spare gets the original rather than lose the message.
        let found = scope::with_extras(|extras| {
            let slot = extras.descriptors.get_mut(attachment.0)?;
            slot.as_ref()?.try_clone().ok().or_else(|| slot.take())
        });
        found.ok_or_else(|| {
            Error::data(format_args!("the message has no descriptor {}", attachment.0))
        })
    }

    /// Runs `step` once the whole value has been rebuilt, and before the receiver gets it.
    ///
    /// Steps run in the order asked for, and not at all if decoding fails. An error from one makes
    /// the decoding fail. When writing, the step runs once the whole value has been encoded.
    pub fn after(&mut self, step: impl FnOnce() -> Result<(), ReducerError> + 'static) {
        scope::with_extras(|extras| extras.steps.push(Box::new(step)));
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let refusal = "descriptors and queues can only travel on a queue or to and from a worker";
        if scope::has_attachments() { Ok(()) } else { Err(Error::data(refusal)) }
    }
}

pub(super) fn run_steps(steps: Vec<scope::Step>) -> Result<(), Error> {
    let failed = |cause| Error::data(format_args!("a reducer's last step failed: {cause}"));
    steps.into_iter().try_for_each(|step| step().map_err(failed))
}
