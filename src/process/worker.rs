//! A worker's life, from `init` to its exit.

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::launch::{Runner, Task};
use crate::pickle::ReducerSet;
use crate::queue::{Receiver, Sender};
use crate::sys::time::Deadline;
use crate::sys::{poll, process};

static INITIALIZED: AtomicBool = AtomicBool::new(false);

/// The status of a worker that failed, as Rust gives it to a panic.
const FAILED: i32 = 101;

/// Lets this program [`spawn`](crate::spawn) workers. Call it first thing in `main`.
///
/// In a worker it runs the worker's function and exits; anywhere else it returns at once. What
/// comes before it in `main` runs in every worker too.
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
                std::process::exit(task.run(queue));
            }
            Some(Err(error)) => std::process::exit(cannot_start(error)),
        }
    }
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

/// Ends this process when `parent` does. `PR_SET_PDEATHSIG` would not do: it fires when the
/// thread that started the process ends.
fn end_with(parent: OwnedFd) {
    let watch = move || {
        poll::is_ready_by(parent.as_fd(), Deadline::Never);
        process::die();
    };
    if let Err(error) = process::spawn_deaf_thread("parent watch", watch) {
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
    Panicked { message: String, location: String },
    BadArguments(String),
    BadResult(String),
}

/// What a parent puts on its worker's first queue. The two are apart so that the worker can report
/// arguments that do not decode.
#[derive(Serialize, Deserialize)]
#[serde(bound(serialize = "A: Serialize", deserialize = "A: Deserialize<'de>"))]
pub(super) enum Order<A, O, R> {
    ReportTo(Sender<Outcome<O>, R>),
    Arguments(A),
}

pub(super) struct Typed<A, O, R>(PhantomData<(A, O, R)>);

impl<A: DeserializeOwned, O: Serialize, R: ReducerSet> Runner for Typed<A, O, R> {
    type Args = A;
    type Output = O;

    fn run(function: fn(A) -> O, queue: Vec<OwnedFd>) -> i32 {
        let orders = match Receiver::<Order<A, O, R>, R>::import(queue) {
            Ok(orders) => orders,
            Err(error) => return cannot_start(error),
        };
        let report = match orders.recv() {
            Ok(Order::ReportTo(report)) => report,
            Ok(Order::Arguments(_)) => return cannot_start("its orders are out of order"),
            Err(error) => return cannot_start(error),
        };
        let failure = catch_panic(
            || {
                let args = match orders.recv() {
                    Ok(Order::Arguments(args)) => args,
                    Ok(Order::ReportTo(_)) => {
                        return Some(Outcome::BadArguments("none came".into()));
                    }
                    Err(error) => return Some(Outcome::BadArguments(error.to_string())),
                };
                drop(orders);
                let sent = report.send(Outcome::Returned(function(args)));
                sent.err().map(|error| Outcome::BadResult(error.to_string()))
            },
            report.retyped(),
        );
        let Some(failure) = failure else { return 0 };
        // If this fails too, the parent has dropped the handle and wants no answer.
        let _ = report.send(failure);
        FAILED
    }
}

/// Runs `work`, and turns a panic in it into an outcome. Where panics abort and cannot be caught,
/// the outcome goes straight to `last_words`.
fn catch_panic<O>(
    work: impl FnOnce() -> Option<Outcome<O>>,
    last_words: Sender<Outcome<()>>,
) -> Option<Outcome<O>> {
    thread_local! {
        static LOCATION: Cell<Option<String>> = const { Cell::new(None) };
    }
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print(panic);
        let location = panic.location().map(ToString::to_string);
        if cfg!(panic = "abort") {
            let _ = last_words.send(panicked(panic.payload(), location));
        } else {
            let _ = LOCATION.try_with(|cell| cell.set(location));
        }
    }));
    panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|payload| Some(panicked(&*payload, LOCATION.take())))
}

fn panicked<O>(payload: &(dyn Any + Send), location: Option<String>) -> Outcome<O> {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let message = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("(not a string)");
    Outcome::Panicked {
        message: message.into(),
        location: location.unwrap_or("an unknown place".into()),
    }
}
