//! Panics as values.

use std::any::Any;
use std::cell::Cell;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Panic {
    pub message: String,
    pub location: String,
}

thread_local! {
    static LOCATION: Cell<Option<String>> = const { Cell::new(None) };
}

impl Panic {
    fn new(payload: &(dyn Any + Send), location: Option<String>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let message = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("(not a string)");
        Self { message: message.into(), location: location.unwrap_or("an unknown place".into()) }
    }
}

impl fmt::Display for Panic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it panicked at {}: {}", self.location, self.message)
    }
}

/// Lets [`catch`] know where a panic was. Where panics abort and cannot be caught, each goes
/// straight to `last_words`.
pub(super) fn watch(last_words: impl Fn(Panic) + Send + Sync + 'static) {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print(panic);
        let location = panic.location().map(ToString::to_string);
        if cfg!(panic = "abort") {
            last_words(Panic::new(panic.payload(), location));
        } else {
            let _ = LOCATION.try_with(|cell| cell.set(location));
        }
    }));
}

#[inline]
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, Panic> {
    panic::catch_unwind(AssertUnwindSafe(work))
        .map_err(|payload| Panic::new(&*payload, LOCATION.take()))
}
