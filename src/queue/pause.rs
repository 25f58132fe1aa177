//! What a queue or a broadcast tells a task that must wait.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

/// What a task of an event loop does next, after an attempt that would have had to wait.
#[derive(Debug)]
pub enum Pause {
    /// Another attempt is worth making now.
    None,
    /// Somebody holds a lock, and there is nothing to wait on for that. Sleep for a moment.
    Nap,
    /// Wait until a descriptor is readable.
    Until {
        /// A new duplicate, so registering it reports the bell's present state, and no ring is missed.
        fd: io::Result<OwnedFd>,
        /// The longest time to wait, if there is one.
        patience: Option<Duration>,
        /// What `fd` listens to, which must stay open meanwhile.
        kept: Option<OwnedFd>,
    },
}
