//! Handles on their way to another process, as descriptors attached to a message.

use std::os::fd::OwnedFd;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::handle::Handle;
use super::handover::Handover;
use super::raw::RawQueue;
use super::{Broadcast, PicklingQueue, RawBroadcast, Receiver, Sender};
use crate::pickle::object::{Call, Called};
use crate::pickle::{Attachment, Context, ReducerError};
use crate::shm::MemoryError;

/// Where Python finds the functions that rebuild handles.
const MODULE: &str = "pickling_queue._attached.";

/// Pickles a call of `class` with the descriptors that `export` makes.
fn attach<S: Serializer>(
    serializer: S,
    class: &'static str,
    export: impl FnOnce() -> Result<Vec<OwnedFd>, MemoryError>,
) -> Result<S::Ok, S::Error> {
    let attach_all = || -> Result<Vec<Attachment>, ReducerError> {
        let mut message = Context::current();
        message.check()?;
        export()?.iter().map(|descriptor| Ok(message.attach(descriptor)?)).collect()
    };
    let args = (attach_all().map_err(ser::Error::custom)?,);
    Call { name: class, args: &args, state: None::<&()> }.serialize(serializer)
}

/// Reads a call of `class`, and has `import` make a handle of its descriptors, if they are one.
fn detach<'de, D: Deserializer<'de>, H>(
    deserializer: D,
    class: &str,
    import: impl FnOnce(Vec<OwnedFd>, Attachment) -> Result<Option<H>, MemoryError>,
) -> Result<H, D::Error> {
    let Called(sent, (attachments,)) = Called::<(Vec<Attachment>,)>::deserialize(deserializer)?;
    let (wanted, found) = (class.trim_start_matches(MODULE), sent.trim_start_matches(MODULE));
    let mismatch = || de::Error::custom(format!("expected a {wanted}, found a {found}"));
    let Some(&first) = attachments.first().filter(|_| sent == class) else {
        return Err(mismatch());
    };
    let descriptors = attachments.iter().take(6).map(|&one| Context::current().descriptor(one));
    let descriptors = descriptors.collect::<Result<_, _>>().map_err(de::Error::custom)?;
    import(descriptors, first).map_err(de::Error::custom)?.ok_or_else(mismatch)
}

macro_rules! through_serde {
    ($($type:ident: $class:literal, $ends:expr;)+) => {$(
        /// This works on a queue, and in a worker's arguments or result.
        impl<T, R> Serialize for $type<T, R> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let raw = &self.0.raw;
                attach(serializer, $class, || raw.export().inspect(|_| Handover::note_sent(raw)))
            }
        }

        impl<'de, T, R> Deserialize<'de> for $type<T, R> {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                detach(deserializer, $class, |descriptors, first| {
                    let raw = RawQueue::import(descriptors)?;
                    Handover::note_received(&raw, first);
                    let fits = (raw.can_send(), raw.can_receive()) == $ends;
                    Ok(fits.then(|| Self(Handle::new(raw))))
                })
            }
        }
    )+};
}

through_serde! {
    PicklingQueue: "pickling_queue._attached.Queue", (true, true);
    Sender: "pickling_queue._attached.Sender", (true, false);
    Receiver: "pickling_queue._attached.Receiver", (false, true);
}

const BROADCAST: &str = "pickling_queue._attached.Broadcast";

/// This works on a queue, and in a worker's arguments or result.
impl<T, R> Serialize for Broadcast<T, R> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        attach(serializer, BROADCAST, || self.raw.export())
    }
}

impl<'de, T, R> Deserialize<'de> for Broadcast<T, R> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        detach(deserializer, BROADCAST, |all, _| Ok(Some(Self::of(RawBroadcast::import(all)?))))
    }
}

/// A receiver as bare descriptors, for a process that has no queue yet to be sent one on.
impl<T, R> Receiver<T, R> {
    pub(crate) fn export(&self) -> Result<Vec<OwnedFd>, MemoryError> {
        self.0.raw.export()
    }

    pub(crate) fn import(descriptors: Vec<OwnedFd>) -> Result<Self, MemoryError> {
        RawQueue::import(descriptors).map(|raw| Self(Handle::new(raw)))
    }
}

impl<T, R> Sender<T, R> {
    /// Another handle to the same queue, for messages that are pickled as a `T` would be.
    pub(crate) fn retyped<U>(&self) -> Sender<U> {
        Sender(Handle::new(self.0.raw.clone()))
    }
}
