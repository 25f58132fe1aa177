//! A worker's life, from `init` to its exit.

use std::marker::PhantomData;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::engine;
use super::identity::Identity;
use super::launch::{Code, Runner, Task};
use super::panics::{self, Panic, catch};
use super::remote::{RemoteError, Returning};
use crate::pickle::ReducerSet;
use crate::queue::{Handover, Receiver, Sender};
use crate::sys::time::Deadline;
use crate::sys::{poll, process};

static INITIALIZED: AtomicBool = AtomicBool::new(false);

/// The status of a worker that failed, as Rust gives it to a panic.
const FAILED: i32 = 101;

/// Lets this program [`spawn`](crate::spawn) workers. Call it first thing in `main`.
///
/// In a worker it runs the worker's function and exits; anywhere else it returns at once. What
/// comes before it in `main` runs in every worker too. That holds for the runtime of
/// `#[tokio::main]` as well, which works but gives each worker idle threads.
///
/// A test has no `main` of its own, so a test binary uses [`init_tests!`](crate::init_tests).
pub fn init() {
    // Off the main thread, as inside a test, other work is under way that a worker must not do.
    if process::is_main_thread() {
        INITIALIZED.store(true, Relaxed);
        match Task::inherited() {
            None => {}
            Some(Ok((task, queue, parent))) => {
                process::ignore_sigpipe();
                end_with(parent);
                std::process::exit(outside_any_runtime(|| task.run(queue)));
            }
            Some(Err(error)) => std::process::exit(cannot_start(error)),
        }
    }
}

/// Under `#[tokio::main]` the main thread is inside a runtime, where no other may be started and
/// nothing may block on one. So there a worker gets a thread of its own.
fn outside_any_runtime(work: impl FnOnce() -> i32 + Send) -> i32 {
    #[cfg(feature = "tokio")]
    if tokio::runtime::Handle::try_current().is_ok() {
        let thread = std::thread::Builder::new().name("main".into()).stack_size(8 << 20);
        return std::thread::scope(|scope| match thread.spawn_scoped(scope, work) {
            Ok(thread) => thread.join().unwrap_or(FAILED),
            Err(error) => cannot_start(error),
        });
    }
    work()
}

/// What [`init_tests!`](crate::init_tests) puts in `.init_array`.
#[doc(hidden)]
pub extern "C" fn init_before_main() {
    init();
}

/// Does the work of [`init`] for a test binary. Write it once, outside any function.
///
/// It runs before the test harness starts, so a worker runs no tests.
///
/// ```
/// pickling_queue::init_tests!();
/// # fn main() {
/// # assert_eq!(pickling_queue::spawn(2, |n: u8| n + 2).unwrap().join().unwrap(), 4);
/// # }
/// ```
#[macro_export]
macro_rules! init_tests {
    () => {
        const _: () = {
            #[used]
            #[unsafe(link_section = ".init_array")]
            static INIT: extern "C" fn() = $crate::__init_before_main;
        };
    };
}

pub(super) fn is_initialized() -> bool {
    INITIALIZED.load(Relaxed)
}

/// Ends this process, and what its job has started, when `parent` ends. `PR_SET_PDEATHSIG` would not
/// do: it fires when the thread that started the process ends.
fn end_with(parent: OwnedFd) {
    let watch = move || {
        poll::is_ready_by(parent.as_fd(), Deadline::Never);
        engine::kill_programs_of_job();
        process::die();
    };
    if let Err(error) = process::spawn_with_signals_blocked("parent watch", watch) {
        std::process::exit(cannot_start(error));
    }
}

/// There is no queue to report on yet.
fn cannot_start(error: impl std::fmt::Display) -> i32 {
    eprintln!("pickling-queue: a worker cannot start: {error}");
    FAILED
}

/// How a worker's function ended.
#[derive(Serialize, Deserialize)]
pub(super) enum Outcome<O> {
    Returned(O),
    Failed(RemoteError),
    Panicked(Panic),
    BadArguments(String),
    BadResult(String),
}

/// What a parent puts on its worker's first queue. The two are apart so that the worker can report
/// arguments that do not decode.
#[derive(Serialize, Deserialize)]
#[serde(bound(serialize = "A: Serialize", deserialize = "A: Deserialize<'de>"))]
pub(super) enum Instruction<A, O, R> {
    ReportTo(Sender<Outcome<O>, R>, Identity),
    Arguments(A),
}

/// What a worker does with its code and its arguments.
pub(super) trait Entry {
    type Code: Code;
    type Args: Serialize + DeserializeOwned;
    type Output: Serialize + DeserializeOwned;

    fn call(code: Self::Code, args: Self::Args) -> Result<Self::Output, RemoteError>;
}

/// Calls one function once.
pub(super) struct SingleCall<A, O, F>(PhantomData<(A, O, F)>);

impl<A, O, F> Entry for SingleCall<A, O, F>
where
    A: Serialize + DeserializeOwned,
    O: Serialize + DeserializeOwned,
    F: Returning<O>,
{
    type Code = fn(A) -> F::Returned;
    type Args = A;
    type Output = O;

    fn call(function: Self::Code, args: A) -> Result<O, RemoteError> {
        F::split(function(args))
    }
}

pub(super) struct Typed<E, R>(PhantomData<(E, R)>);

impl<E: Entry, R: ReducerSet> Runner for Typed<E, R> {
    type Code = E::Code;

    fn run(code: E::Code, queue: Vec<OwnedFd>) -> i32 {
        let orders = match Receiver::<Instruction<E::Args, E::Output, R>, R>::import(queue) {
            Ok(orders) => orders,
            Err(error) => return cannot_start(error),
        };
        let report = match orders.recv() {
            Ok(Instruction::ReportTo(report, identity)) => {
                identity.assume();
                report
            }
            Ok(Instruction::Arguments(_)) => return cannot_start("its orders are out of order"),
            Err(error) => return cannot_start(error),
        };
        let last_words = report.retyped::<Outcome<()>>();
        panics::watch(move |panic| drop(last_words.send(Outcome::Panicked(panic))));
        let failure = catch(|| {
            let args = match Handover::take(|| orders.recv()) {
                Ok(Instruction::Arguments(args)) => args,
                Ok(Instruction::ReportTo(..)) => {
                    return Some(Outcome::BadArguments("none came".into()));
                }
                Err(error) => return Some(Outcome::BadArguments(error.to_string())),
            };
            drop(orders);
            let sent =
                report.send(E::call(code, args).map_or_else(Outcome::Failed, Outcome::Returned));
            sent.err().map(|error| Outcome::BadResult(error.to_string()))
        });
        let failure = failure.unwrap_or_else(|panic| Some(Outcome::Panicked(panic)));
        let Some(failure) = failure else { return 0 };
        // If this fails too, the parent has dropped the handle and wants no answer.
        let _ = report.send(failure);
        FAILED
    }
}
