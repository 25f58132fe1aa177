//! Move jobs and tensors between processes.
//!
//! A [`PicklingQueue`] is an OS pipe with a read lock and a write lock. Messages are real Python
//! pickles, made through a table of [`Reducers`]. Large tensors never enter the pipe: they live in
//! one long-lived arena of shared memory, and only a handle travels.
//!
//! ```
//! use pickling_queue::{PicklingQueue, Tensor, TensorMut, spawn};
//!
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     pickling_queue::init(); // a worker process branches off here
//!
//!     let (job_tx, job_rx) = PicklingQueue::<u32>::new()?.split();
//!     let (image_tx, image_rx) = PicklingQueue::<Tensor>::builder().capacity(8).build()?.split();
//!
//!     let worker = spawn((job_rx, image_tx), |(jobs, images)| {
//!         for level in jobs {
//!             let level = level.unwrap(); // an error if the sender has died
//!             let mut image = TensorMut::zeros::<f32>(&[3, 224, 224]).unwrap(); // in shared memory
//!             image.as_mut_slice::<f32>().unwrap().fill(level as f32);
//!             images.send(image.freeze()).unwrap(); // only a handle travels
//!         }
//!     })?;
//!
//!     job_tx.send(7)?;
//!     drop(job_tx);
//!     assert_eq!(image_rx.recv()?.as_slice::<f32>()?[0], 7.0);
//!     worker.join()?;
//!     Ok(())
//! }
//! ```
//!
//! # Queues
//!
//! A queue has any number of producers and consumers, in any threads and processes. `put` waits
//! only if the [builder](PicklingQueue::builder) gave it a capacity. Each verb comes plain, with
//! `try_` and with `_timeout`. [`split`](PicklingQueue::split) gives a [`Sender`] and a
//! [`Receiver`] that notice when the other side is gone, and whether a sender died.
//! [`Select`] waits on several.
//!
//! On a queue each message goes to one receiver. On a [`Broadcast`] it goes to every [`Subscriber`].
//! Their builders and errors are in [`channel`].
//!
//! # Kills
//!
//! Any process may be killed at any instruction. The others carry on, no message is torn or
//! repeated, and its memory comes back. All that can be lost is a message whose `put` had not
//! returned, or one that the dead process had taken. Timeouts hold even while a peer is stopped
//! with a lock in its hands.
//!
//! # Tensors
//!
//! Fill a [`TensorMut`], then freeze it into a [`Tensor`], which is cheap to clone, view and send.
//! A [`SharedTensor`] stays writable by everyone who holds it. The [`buffer`] attribute sends a
//! plain `Vec` of numbers as one block. See [`tensor`].
//!
//! # Memory
//!
//! [`set_memory_limit`] bounds the arena, [`stats`] says who holds it, and [`trim`] gives the pages
//! that nobody holds back to the kernel at once. See [`memory`].
//!
//! # Messages
//!
//! Anything that serde can handle is a message, and so are queues themselves. Other types, files
//! and sockets among them, go through the reducer table: see [`reduce`] and [`Reduced`]. The
//! [`pickle`] module is the codec on its own.
//!
//! # Workers
//!
//! [`spawn`] runs a function in a new process of the same program, once [`init`] has been called.
//! A panic, a kill or an early exit comes back from [`JoinHandle::join`] as an error. A [`Pool`]
//! runs many jobs, and goes on even when its workers are killed. The [`data`] module builds a
//! data loader on it. See [`worker`] and [`pool`].
//!
//! # Files
//!
//! With the feature `files`, `load` and `save` handle torch's and joblib's files and a few more.
//! With `fingerprint`, equal values give one digest in any process.

#![warn(missing_docs)]

#[doc(hidden)]
#[path = "binding/mod.rs"]
pub mod __binding;
pub mod data;
#[cfg(feature = "fingerprint")]
pub mod fingerprint;
#[cfg(feature = "files")]
pub mod formats;
pub mod pickle;
mod process;
mod queue;
mod shm;
mod sys;
pub mod tensor;

pub mod channel {
    //! The ways to pass messages between processes, with their builders, iterators and errors.
    //!
    //! | Channel | Each message goes to | Made by |
    //! | --- | --- | --- |
    //! | [`PicklingQueue`], or its halves [`Sender`] and [`Receiver`] | One of any number of receivers | [`QueueBuilder`] |
    //! | [`Broadcast`] | Every [`Subscriber`] | [`BroadcastBuilder`] |
    //! | [`Connection`] | One peer, which may have only Python's standard library | Its own constructors |
    //!
    //! On a queue or a broadcast, sending fails with a [`PutError`] and receiving with a [`GetError`].
    //! [`Unsent`] also gives the value back, and [`PartlyPut`] says how many of several values were sent.

    pub use crate::queue::{
        Broadcast, BroadcastBuilder, Connection, ConnectionError, GetError, IntoIter, Iter,
        NameError, PartlyPut, PicklingQueue, PutError, QueueBuilder, Receiver, Select, Sender,
        Subscriber, Transport, TryIter, Unsent,
    };
}

pub mod memory {
    //! The arena: the shared memory in which a program and its workers keep their queues and large
    //! tensors.
    //!
    //! A piece of the arena is reused once no process and no unread message holds it. An allocation
    //! that would pass the [limit](set_memory_limit) fails with a [`MemoryError`]. [`stats`] says which
    //! processes and queues hold how much, and [`trim`] gives free pages back to the kernel at once.

    pub use crate::queue::{ArenaStats, QueueStats, Stats, stats};
    pub use crate::shm::{MemoryError, ProcessStats, set_memory_limit, trim};
}

pub mod pool {
    //! Running one function on many jobs, in workers that are replaced when they die.
    //!
    //! A [`PoolBuilder`] starts a [`Pool`]. Submitting a job gives a [`JobHandle`], to wait for it or
    //! cancel it, and an iterator of jobs gives a [`Map`] of results. A job that fails comes back inside
    //! a [`JobError`], with its [`Cause`].

    pub use crate::process::{
        Canceller, Cause, JobError, JobHandle, Map, Pool, PoolBuilder, ShutdownError,
    };
}

pub mod worker {
    //! Running a function in a new process of the same program.
    //!
    //! A worker is this program, started again. Its `main` calls [`init`], which runs the function that
    //! was given to [`spawn`] and does not return. A worker that cannot be started is a [`SpawnError`].
    //! One that panics, is killed or exits early is a [`JoinError`], from its [`JoinHandle`].

    pub use crate::process::{
        JoinError, JoinHandle, RemoteError, SpawnBuilder, SpawnError, init, spawn, spawn_fallible,
        worker_index,
    };
}

// The names that the manual teaches are also at the root.
#[doc(inline)]
pub use channel::{
    Broadcast, Connection, GetError, PicklingQueue, PutError, Receiver, Select, Sender, Subscriber,
    Transport,
};
pub use data::DataLoader;
#[cfg(feature = "fingerprint")]
pub use fingerprint::fingerprint;
#[cfg(feature = "files")]
pub use formats::{load, save};
#[doc(inline)]
pub use memory::{set_memory_limit, stats, trim};
pub use pickle::{Reduced, ReducerSet, Reducers, reduce};
#[doc(inline)]
pub use pool::{Cause, Pool};
#[doc(hidden)]
pub use process::init_before_main as __init_before_main;
#[doc(inline)]
pub use tensor::{DType, SharedTensor, Tensor, TensorMut, buffer};
#[doc(inline)]
pub use worker::{
    JoinError, JoinHandle, RemoteError, SpawnBuilder, init, spawn, spawn_fallible, worker_index,
};

/// Runs the examples in the manual as doctests.
#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/guide.md"), include_str!("../docs/data.md"), include_str!("../docs/broadcast.md"))]
struct Manual;
