//! Waiting for a message, for room or for subscribers, on top of the [`protocol`](super::protocol).
//!
//! As for a queue, [`Wait::prepare`] gets ready to sleep and [`Wait::sleep`] sleeps once, so that
//! Python can run its signal handlers in between.

use std::time::Duration;

use super::protocol::{Host, Protocol, Rest};
use crate::queue::protocol::{Bell, Stop};
use crate::sys::crash;
use crate::sys::poll::Woken;
use crate::sys::time::Deadline;

/// How long a death can go unnoticed by someone who waits for the dead process.
const NAP: Duration = Duration::from_millis(50);

/// What a host needs for its threads to sleep.
pub(super) trait SleepHost: Host {
    type Listener;

    /// It hears every ring from now on, and may hear an earlier one too.
    fn listen(&self, bell: Bell) -> Self::Listener;
    fn sleep(&self, bell: Bell, listener: Self::Listener, deadline: Deadline) -> Woken;
    /// Whether every publisher is gone.
    fn is_hung_up(&self) -> Result<bool, Stop>;

    /// Watches `ready` for a moment, if that has been paying.
    fn spin(&self, _awaited: Awaited, _deadline: Deadline, _ready: impl Fn() -> bool) -> bool {
        false
    }

    /// Gives a turn to the arena's housekeeping, and says whether more is due.
    fn tidy(&self) -> bool {
        false
    }

    /// When to wake for more of that, if it is before `deadline`.
    fn wake_to_tidy_by(&self, _deadline: Deadline) -> Option<Deadline> {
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
    has_woken_to_tidy: bool,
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
    pub until: Deadline,
    rest: Rest,
}

impl<'a, H: SleepHost> Wait<'a, H> {
    #[inline]
    pub(super) fn new(host: &'a H, awaited: Awaited, deadline: Deadline) -> Self {
        let has_spun = deadline == Deadline::Now;
        Self { host, awaited, deadline, has_spun, has_woken_to_tidy: false, may_be_hung_up: false }
    }

    /// For a task of an event loop, which must not spin, and cannot tell what woke it.
    pub(super) fn for_task(host: &'a H, awaited: Awaited) -> Self {
        Self { has_spun: true, may_be_hung_up: true, ..Self::new(host, awaited, Deadline::Never) }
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
        match (is_hung_up, is_over, deadline) {
            (true, ..) => Err(Stop::Disconnected),
            (_, true, Deadline::Now) => Err(Stop::WouldWait),
            (_, true, _) => Err(Stop::Timeout),
            _ if host.tidy() => Ok(Next::Prepare),
            _ => Ok(self.ask_to_be_woken()),
        }
    }

    fn ask_to_be_woken(&self) -> Next<H> {
        let (host, deadline) = (self.host, self.deadline);
        // Made first, so that it hears any ring that follows the asking.
        let listener = host.listen(self.awaited.bell());
        let rest = match self.awaited {
            Awaited::Message(_) => host.ask_for_message(),
            Awaited::Room if !host.ask_for_room() => return Next::Attempt,
            Awaited::Room | Awaited::Subscribers(_) => Rest::Nap,
        };
        let until = match rest {
            Rest::Nap => deadline.within(NAP),
            // A wait wakes once for the arena's sake, and is then left in peace.
            Rest::Sleep if self.has_woken_to_tidy => deadline,
            Rest::Sleep => host.wake_to_tidy_by(deadline).unwrap_or(deadline),
        };
        if self.is_ready() { Next::Prepare } else { Next::Sleep(Sleeper { listener, until, rest }) }
    }

    /// Sleeps until another look is worth taking, or a signal arrives.
    pub(super) fn sleep(&mut self, Sleeper { listener, until, rest }: Sleeper<H>) -> Woken {
        crash::point("wait: about to sleep");
        let woken = self.host.sleep(self.awaited.bell(), listener, until);
        crash::point("wait: woken");
        self.has_woken_to_tidy |= woken == Woken::Deadline && rest == Rest::Sleep;
        self.may_be_hung_up |= woken == Woken::HungUp;
        woken
    }
}
