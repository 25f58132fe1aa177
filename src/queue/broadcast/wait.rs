//! Waiting for a message, for room or for subscribers, on top of the [`protocol`](super::protocol).
//!
//! As for a queue, [`Wait::prepare`] gets ready to sleep and [`Wait::sleep`] sleeps once, so that
//! Python can run its signal handlers in between.

use std::os::fd::OwnedFd;
use std::time::Duration;

use super::protocol::{Host, Protocol, Rest};
use crate::queue::host::{Bell, Stop};
use crate::sys::crash;
use crate::sys::poll::Woken;
use crate::sys::time::Deadline;

/// How long a death can go unnoticed by someone who does not watch the dead process.
const NAP: Duration = Duration::from_millis(50);
/// The nap for what neither rings nor ends a process: a subscriber that calls `exec`, or a peer
/// that is stopped or killed just before it rings for a publisher.
const LONG_NAP: Duration = Duration::from_secs(10);

/// What a host needs for its threads to sleep.
pub(super) trait SleepHost: Host + Sized {
    type Listener;

    /// A listener that hears every ring from now on, and may hear an earlier one too.
    fn listen(&self, bell: Bell) -> Self::Listener;
    fn sleep(&self, bell: Bell, sleeper: Sleeper<Self>) -> Woken;
    /// Whether every publisher is gone.
    fn is_hung_up(&self) -> Result<bool, Stop>;

    /// A descriptor that turns readable when the live process with this token ends, if one can be had.
    fn watch(&self, _token: u64) -> Option<OwnedFd> {
        None
    }

    /// Watches `ready` for a moment, if that has been paying.
    fn spin(&self, _awaited: Awaited, _deadline: Deadline, _ready: impl Fn() -> bool) -> bool {
        false
    }

    /// Gives a turn to the arena's housekeeping, and says whether more is due.
    fn tidy(&self) -> bool {
        false
    }

    /// When to wake for more of that, if it is before `deadline`.
    fn wake_to_tidy_by(&self, _deadline: Deadline, _has_woken: bool) -> Option<Deadline> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Awaited {
    /// A message for the subscriber in this place.
    Message(usize),
    Room,
    /// At least this many live subscribers.
    Subscribers(usize),
}

impl Awaited {
    pub(super) fn bell(self) -> Bell {
        if matches!(self, Self::Message(_)) { Bell::Message } else { Bell::Room }
    }
}

/// One call's wait.
pub(super) struct Wait<'a, H> {
    host: &'a H,
    awaited: Awaited,
    deadline: Deadline,
    has_spun: bool,
    /// Whether a sleep or a nap has lasted until its end.
    has_slept_out: bool,
    has_napped_out: bool,
    /// Whether to ask the kernel about the publishers.
    may_be_hung_up: bool,
}

/// What to do after [`Wait::prepare`].
pub(super) enum Next<H: SleepHost> {
    /// What was awaited may be there, or the broadcast is shut.
    Attempt,
    Prepare,
    Sleep(Sleeper<H>),
}

/// The right to sleep once without missing a ring.
pub(super) struct Sleeper<H: SleepHost> {
    pub listener: H::Listener,
    /// The sleeper wakes as well when this descriptor turns readable.
    pub watch: Option<OwnedFd>,
    pub until: Deadline,
    rest: Rest,
}

impl<'a, H: SleepHost> Wait<'a, H> {
    #[inline]
    pub(super) fn new(host: &'a H, awaited: Awaited, deadline: Deadline) -> Self {
        let has_spun = deadline == Deadline::Now;
        Self {
            host,
            awaited,
            deadline,
            has_spun,
            has_slept_out: false,
            has_napped_out: false,
            may_be_hung_up: false,
        }
    }

    /// For a task of an event loop, which must not spin, and cannot tell what woke it.
    pub(super) fn for_task(host: &'a H, awaited: Awaited) -> Self {
        Self {
            has_spun: true,
            has_napped_out: true,
            may_be_hung_up: true,
            ..Self::new(host, awaited, Deadline::Never)
        }
    }

    /// Returns once what is awaited may be there, or the broadcast is shut.
    #[inline(never)]
    pub(super) fn until_ready(&mut self) -> Result<(), Stop> {
        loop {
            match self.prepare()? {
                Next::Attempt => return Ok(()),
                Next::Prepare => {}
                Next::Sleep(sleeper) => drop(self.sleep(sleeper)),
            }
        }
    }

    #[inline]
    fn is_ready(&self) -> bool {
        let host = self.host;
        host.is_shut()
            || match self.awaited {
                Awaited::Message(place) => host.unread(&host.places()[place]) > 0,
                Awaited::Room => host.in_the_way().is_none(),
                Awaited::Subscribers(count) => host.subscribers() >= count,
            }
    }

    pub(super) fn prepare(&mut self) -> Result<Next<H>, Stop> {
        let (host, awaited, deadline) = (self.host, self.awaited, self.deadline);
        if !std::mem::replace(&mut self.has_spun, true)
            && host.spin(awaited, deadline, || self.is_ready())
        {
            return Ok(Next::Attempt);
        }
        if awaited == Awaited::Room {
            host.clear_the_way();
        }
        // Looked at first: once the publishers are gone, nothing more can come from them.
        let is_over = deadline.has_passed();
        let is_hung_up = (is_over || self.may_be_hung_up) && host.is_hung_up()?;
        if matches!(awaited, Awaited::Subscribers(_)) && host.is_shut() {
            return Err(Stop::Shutdown);
        }
        if self.is_ready() {
            return Ok(Next::Attempt);
        }
        let is_behind = host.tidy();
        match (is_hung_up, is_over, deadline) {
            (true, ..) => Err(Stop::Disconnected),
            (_, true, Deadline::Now) => Err(Stop::WouldWait),
            (_, true, _) => Err(Stop::Timeout),
            _ if is_behind => Ok(Next::Prepare),
            _ => Ok(self.ask_to_be_woken()),
        }
    }

    fn ask_to_be_woken(&self) -> Next<H> {
        let (host, deadline) = (self.host, self.deadline);
        // The listener is made first, so that it hears any ring that follows the asking.
        let listener = host.listen(self.awaited.bell());
        let (rest, nap, watch) = match self.awaited {
            Awaited::Message(_) => (host.ask_for_message(), NAP, None),
            Awaited::Subscribers(_) => (Rest::Nap, LONG_NAP, None),
            Awaited::Room => {
                let Some(subscriber) = host.ask_for_room() else { return Next::Attempt };
                // Most waits are over before watching would pay.
                let watch = self.has_napped_out.then(|| host.watch(subscriber)).flatten();
                (Rest::Nap, if watch.is_some() { LONG_NAP } else { NAP }, watch)
            }
        };
        let until = match rest {
            Rest::Nap => deadline.within(nap),
            Rest::Sleep => host.wake_to_tidy_by(deadline, self.has_slept_out).unwrap_or(deadline),
        };
        let sleeper = Sleeper { listener, watch, until, rest };
        if self.is_ready() { Next::Prepare } else { Next::Sleep(sleeper) }
    }

    /// Sleeps until another look is worth taking, or a signal arrives.
    pub(super) fn sleep(&mut self, sleeper: Sleeper<H>) -> Woken {
        crash::point("wait: about to sleep");
        let (rest, woken) = (sleeper.rest, self.host.sleep(self.awaited.bell(), sleeper));
        crash::point("wait: woken");
        self.has_slept_out |= woken == Woken::Deadline && rest == Rest::Sleep;
        self.has_napped_out |= woken == Woken::Deadline && rest == Rest::Nap;
        self.may_be_hung_up |= woken == Woken::HungUp;
        woken
    }
}
