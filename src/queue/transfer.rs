//! Handles on their way to another process, as descriptors attached to a message.

use std::os::fd::OwnedFd;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::raw::RawQueue;
use super::typed::Handle;
use super::{PicklingQueue, Receiver, Sender};
use crate::pickle::object::Call;
use crate::pickle::{Attachment, Context, ReducerError};
use crate::shm::MemoryError;

/// Where Python finds the functions that rebuild handles.
const MODULE: &str = "pickling_queue._attached.";

#[derive(Deserialize)]
#[serde(rename = "$pickle::Object", expecting = "a queue or one of its halves")]
struct Sent {
    #[serde(rename = "__class__")]
    class: String,
    #[serde(rename = "__args__")]
    args: (Vec<Attachment>,),
}

fn attach(raw: &RawQueue) -> Result<Vec<Attachment>, ReducerError> {
    let mut message = Context::current();
    message.check()?;
    raw.export()?.iter().map(|descriptor| Ok(message.attach(descriptor)?)).collect()
}

fn detach(sent: Sent, class: &str, ends: (bool, bool)) -> Result<RawQueue, ReducerError> {
    let (wanted, found) = (class.trim_start_matches(MODULE), sent.class.trim_start_matches(MODULE));
    let mismatch = || format!("expected a {wanted}, found a {found}").into();
    if sent.class != class {
        return Err(mismatch());
    }
    let descriptors = sent.args.0.iter().take(6).map(|&one| Context::current().descriptor(one));
    let raw = RawQueue::import(descriptors.collect::<Result<_, _>>()?)?;
    if (raw.send.is_some(), raw.receive.is_some()) == ends { Ok(raw) } else { Err(mismatch()) }
}

macro_rules! through_serde {
    ($($type:ident: $class:literal, $ends:expr;)+) => {$(
        /// This works on a queue, and in a worker's arguments or result.
        impl<T, R> Serialize for $type<T, R> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let args = (attach(&self.0.raw).map_err(ser::Error::custom)?,);
                Call { name: $class, args: &args, state: None::<&()> }.serialize(serializer)
            }
        }

        impl<'de, T, R> Deserialize<'de> for $type<T, R> {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let raw = detach(Sent::deserialize(deserializer)?, $class, $ends);
                Ok(Self(Handle::new(raw.map_err(de::Error::custom)?)))
            }
        }
    )+};
}

through_serde! {
    PicklingQueue: "pickling_queue._attached.Queue", (true, true);
    Sender: "pickling_queue._attached.Sender", (true, false);
    Receiver: "pickling_queue._attached.Receiver", (false, true);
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
