//! The packet that tells a new process which function to run.
//!
//! Code addresses travel here and never in a pickle. They are offsets into the program, which is
//! the same file in both processes but is loaded at another address.

use std::io;
use std::os::fd::OwnedFd;
use std::process::{Child, Command};

use super::SpawnError;
use crate::sys::{process, socket};

/// Names the socket that holds the packet.
const VARIABLE: &str = "PICKLING_QUEUE_WORKER";

/// A worker's function, and the code that feeds it, with their types forgotten.
pub(super) struct Task {
    run: fn(),
    function: fn(),
}

/// Reads the arguments of a function from the queue with these descriptors, and calls it.
pub(super) trait Runner {
    type Args;
    type Output;

    fn run(function: fn(Self::Args) -> Self::Output, queue: Vec<OwnedFd>) -> i32;
}

type Run = unsafe fn(fn(), Vec<OwnedFd>) -> i32;

impl Task {
    pub(super) fn new<R: Runner>(function: fn(R::Args) -> R::Output) -> Self {
        /// # Safety
        ///
        /// `function` must have been erased from `R`'s function type.
        unsafe fn run<R: Runner>(function: fn(), queue: Vec<OwnedFd>) -> i32 {
            // SAFETY: the caller vouches for the type.
            R::run(
                unsafe { std::mem::transmute::<fn(), fn(R::Args) -> R::Output>(function) },
                queue,
            )
        }
        Self {
            // SAFETY: one function pointer is as valid as another until it is called.
            run: unsafe { std::mem::transmute::<Run, fn()>(run::<R>) },
            // SAFETY: as above.
            function: unsafe { std::mem::transmute::<fn(R::Args) -> R::Output, fn()>(function) },
        }
    }

    /// Starts `command`, which must be this program, on the task.
    pub(super) fn start(
        &self,
        command: &mut Command,
        queue: Vec<OwnedFd>,
    ) -> Result<Child, SpawnError> {
        let code = [self.run, self.function].map(|code| code as *const ());
        if !code.into_iter().chain([anchor()]).all(process::is_in_program) {
            return Err(SpawnError::NotInProgram);
        }
        let offsets = code.map(|code| code.addr().wrapping_sub(anchor().addr()));
        let mut descriptors = queue;
        descriptors.push(process::pidfd(std::process::id())?);
        let (ours, theirs) = socket::pair()?;
        socket::send(&ours, bytemuck::bytes_of(&offsets), &descriptors)?;
        Ok(process::start(command, VARIABLE, &theirs)?)
    }

    /// The task that this process was started for, if it is a worker, with its queue and a
    /// descriptor that becomes readable when its parent ends.
    pub(super) fn inherited() -> Option<io::Result<(Self, Vec<OwnedFd>, OwnedFd)>> {
        let socket = process::inherited_socket(VARIABLE)?;
        let mut offsets = [0usize; 2];
        let packet = socket::peek_descriptors(&socket, bytemuck::bytes_of_mut(&mut offsets));
        // Copies of the queue's descriptors must not outlive this process's own.
        socket::discard(&socket);
        Some(packet.and_then(|mut queue| {
            let parent = queue.pop().ok_or(io::ErrorKind::InvalidData)?;
            let [run, function] = offsets.map(|offset| {
                let code = anchor().wrapping_byte_add(offset);
                // SAFETY: the parent, which runs this same program, took the offset from a function.
                unsafe { std::mem::transmute::<*const (), fn()>(code) }
            });
            Ok((Self { run, function }, queue, parent))
        }))
    }

    /// Runs the task, and returns the status to exit with.
    pub(super) fn run(self, queue: Vec<OwnedFd>) -> i32 {
        // SAFETY: `new` erased it from this type.
        let run = unsafe { std::mem::transmute::<fn(), Run>(self.run) };
        // SAFETY: `new` made both halves for the same runner.
        unsafe { run(self.function, queue) }
    }
}

/// A fixed place in the program. A function would not do, since it can have several addresses.
fn anchor() -> *const () {
    static ANCHOR: u8 = 0;
    (&raw const ANCHOR).cast()
}
