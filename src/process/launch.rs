//! The packet that tells a new process which function to run.
//!
//! Code addresses travel here and never in a pickle. They are offsets into the program, which is
//! the same file in both processes but is loaded at another address.

use std::io;
use std::mem::transmute;
use std::os::fd::OwnedFd;
use std::process::{Child, Command};

use super::SpawnError;
use crate::sys::{process, socket};

/// Names the socket that holds the packet.
const VARIABLE: &str = "PICKLING_QUEUE_WORKER";

/// A worker's functions, and the code that feeds them, with their types forgotten.
pub(super) struct Task {
    run: fn(),
    functions: Erased,
}

type Erased = [fn(); 2];

pub(super) type Setup<A, S, E> = fn(A) -> Result<S, E>;
pub(super) type Step<S, J, O> = fn(&mut S, J) -> O;

/// One function pointer, or two.
pub(super) trait Code: Copy {
    fn erase(self) -> Erased;

    /// # Safety
    ///
    /// `erased` must have been erased from this very type.
    unsafe fn restore(erased: Erased) -> Self;
}

impl<A, O> Code for fn(A) -> O {
    fn erase(self) -> Erased {
        // SAFETY: one function pointer is as valid as another until it is called.
        [unsafe { transmute::<Self, fn()>(self) }; 2]
    }

    unsafe fn restore([function, _]: Erased) -> Self {
        // SAFETY: the caller vouches for the type.
        unsafe { transmute::<fn(), Self>(function) }
    }
}

impl<A, S, E, J, O> Code for (Setup<A, S, E>, Step<S, J, O>) {
    fn erase(self) -> Erased {
        // SAFETY: one function pointer is as valid as another until it is called.
        [self.0.erase()[0], unsafe { transmute::<Step<S, J, O>, fn()>(self.1) }]
    }

    unsafe fn restore(erased: Erased) -> Self {
        // SAFETY: the caller vouches for the types.
        let setup = unsafe { Code::restore(erased) };
        // SAFETY: as above.
        (setup, unsafe { transmute::<fn(), Step<S, J, O>>(erased[1]) })
    }
}

/// Reads arguments from the queue with these descriptors, and runs the code on them.
pub(super) trait Runner {
    type Code: Code;

    fn run(code: Self::Code, queue: Vec<OwnedFd>) -> i32;
}

type Run = unsafe fn(Erased, Vec<OwnedFd>) -> i32;

impl Task {
    pub(super) fn new<R: Runner>(code: R::Code) -> Self {
        /// # Safety
        ///
        /// `functions` must have been erased from `R`'s code.
        unsafe fn run<R: Runner>(functions: Erased, queue: Vec<OwnedFd>) -> i32 {
            // SAFETY: the caller vouches for the type.
            R::run(unsafe { Code::restore(functions) }, queue)
        }
        // SAFETY: one function pointer is as valid as another until it is called.
        Self { run: unsafe { transmute::<Run, fn()>(run::<R>) }, functions: code.erase() }
    }

    /// Starts `command`, which must be this program, on the task. `parent` is a descriptor that
    /// becomes readable when this process ends.
    pub(super) fn start(
        &self,
        command: &mut Command,
        queue: Vec<OwnedFd>,
        parent: OwnedFd,
    ) -> Result<Child, SpawnError> {
        let code = [self.run, self.functions[0], self.functions[1]].map(|code| code as *const ());
        if !code.into_iter().chain([anchor()]).all(process::is_in_program) {
            return Err(SpawnError::NotInProgram);
        }
        let offsets = code.map(|code| code.addr().wrapping_sub(anchor().addr()));
        let mut descriptors = queue;
        descriptors.push(parent);
        let (ours, theirs) = socket::pair()?;
        socket::send(&ours, bytemuck::bytes_of(&offsets), &descriptors)?;
        Ok(process::start(command, VARIABLE, &theirs)?)
    }

    /// The task that this process was started for, if it is a worker, with its queue and a
    /// descriptor that becomes readable when its parent ends.
    pub(super) fn inherited() -> Option<io::Result<(Self, Vec<OwnedFd>, OwnedFd)>> {
        let socket = process::inherited_socket(VARIABLE)?;
        let mut offsets = [0usize; 3];
        let packet = socket::peek_descriptors(&socket, bytemuck::bytes_of_mut(&mut offsets));
        // Copies of the queue's descriptors must not outlive this process's own.
        socket::discard(&socket);
        Some(packet.and_then(|mut queue| {
            let parent = queue.pop().ok_or(io::ErrorKind::InvalidData)?;
            let [run, functions @ ..] = offsets.map(|offset| {
                let code = anchor().wrapping_byte_add(offset);
                // SAFETY: the parent, which runs this same program, took the offset from a function.
                unsafe { transmute::<*const (), fn()>(code) }
            });
            Ok((Self { run, functions }, queue, parent))
        }))
    }

    /// Runs the task, and returns the status to exit with.
    pub(super) fn run(self, queue: Vec<OwnedFd>) -> i32 {
        // SAFETY: `new` erased it from this type.
        let run = unsafe { transmute::<fn(), Run>(self.run) };
        // SAFETY: `new` made both halves for the same runner.
        unsafe { run(self.functions, queue) }
    }
}

/// A fixed place in the program. A function would not do, since it can have several addresses.
fn anchor() -> *const () {
    static ANCHOR: u8 = 0;
    (&raw const ANCHOR).cast()
}
