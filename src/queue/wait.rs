//! Waiting for a message or for room, on top of the [`protocol`](super::protocol).
//!
//! A wait alternates two steps: [`Wait::prepare`] gets ready to sleep, and [`Wait::sleep`] sleeps
//! once. They are apart so that Python can run its signal handlers in between.

use super::crowd::SleeperPlace;
use super::host::{Bell, Host, Stop};
use super::protocol::{Protocol, Reading, Writing};
use crate::sys::crash;
use crate::sys::poll::Woken;
use crate::sys::time::Deadline;

/// What a host needs for its threads to sleep.
pub(super) trait SleepHost: Host {
    type Listener;

    fn listen(&self, bell: Bell, rule: WakeRule) -> Self::Listener;
    fn sleep(&self, bell: Bell, listener: Self::Listener, deadline: Deadline) -> Woken;
    /// Watches `ready` for a moment, if that has been paying.
    fn spin(&self, bell: Bell, deadline: Deadline, ready: impl Fn() -> bool) -> bool;

    /// Whether a dead writer may have left something that draining the message bell clears.
    fn has_orphan_packets(&self) -> bool {
        false
    }

    /// Fails if the program has closed the bell's descriptor.
    fn check(&self, _bell: Bell) -> Result<(), Stop> {
        Ok(())
    }

    /// Why a bell has hung up.
    fn why_hung_up(&self, _bell: Bell) -> Stop {
        Stop::Disconnected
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

/// How a sleeper listens to its bell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WakeRule {
    /// The sleeper wakes while the bell is rung, like all the others.
    WithAll,
    /// Each ring wakes one such sleeper, and the alarm wakes them all.
    InTurn,
    /// The sleeper wakes at the next ring, even if the bell is drained before it has looked. A writer
    /// for whom there is still no room drains it, and there may be room for a smaller message.
    ForNextRing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Awaited {
    /// A message that the waiter will take.
    Message,
    /// A message that it may leave for others, so that it must not use up their turn.
    SightOfMessage,
    /// Room for a message of this weight.
    Room(u64),
}

impl Awaited {
    pub(super) fn bell(self) -> Bell {
        if matches!(self, Self::Room(_)) { Bell::Room } else { Bell::Message }
    }
}

/// One call's wait.
pub(super) struct Wait<'a, H> {
    host: &'a H,
    awaited: Awaited,
    deadline: Deadline,
    has_spun: bool,
    has_woken_to_tidy: bool,
    is_hung_up: bool,
}

/// What to do after [`Wait::prepare`].
pub(super) enum Next<'a, H: SleepHost> {
    /// What was awaited may be there, or the queue is shut.
    Attempt,
    Prepare,
    Sleep(Sleeper<'a, H>),
}

/// The right to sleep once without missing a ring.
pub(super) struct Sleeper<'a, H: SleepHost> {
    pub listener: H::Listener,
    place: Option<SleeperPlace<'a, H>>,
}

impl<'a, H: SleepHost> Wait<'a, H> {
    #[inline]
    pub(super) fn new(host: &'a H, awaited: Awaited, deadline: Deadline) -> Self {
        Self {
            host,
            awaited,
            deadline,
            has_spun: false,
            has_woken_to_tidy: false,
            is_hung_up: false,
        }
    }

    /// Skips the spin, for a thread that has other things to do.
    pub(super) fn without_spinning(self) -> Self {
        Self { has_spun: true, ..self }
    }

    /// Returns once what is awaited may be there, or the queue is shut.
    #[inline(never)]
    pub(super) fn until_ready(&mut self) -> Result<(), Stop> {
        loop {
            // In turns, so that a stopped lock holder cannot hide that the other side is gone.
            match self.prepare(None)? {
                Next::Attempt => return Ok(()),
                Next::Prepare => {}
                Next::Sleep(sleeper) => drop(self.sleep(sleeper)?),
            }
        }
    }

    #[inline]
    fn is_ready(&self) -> bool {
        self.host.is_shut()
            || match self.awaited {
                Awaited::Room(weight) => self.host.has_room(weight),
                _ => self.host.has_message(),
            }
    }

    /// Spins, tidies and drains the bell, as far as each is needed. Locks are waited for until
    /// `turn`, or else for up to a second.
    #[inline]
    pub(super) fn prepare(&mut self, turn: Option<Deadline>) -> Result<Next<'a, H>, Stop> {
        let (host, bell, deadline) = (self.host, self.awaited.bell(), self.deadline);
        if deadline == Deadline::Now {
            if bell == Bell::Message && (host.is_watched() || host.has_orphan_packets()) {
                host.silence_messages(deadline)?;
            }
        } else if !std::mem::replace(&mut self.has_spun, true)
            && host.spin(bell, deadline, || self.is_ready())
        {
            return Ok(Next::Attempt);
        }
        if !self.is_hung_up && !deadline.has_passed() {
            if self.is_ready() {
                return Ok(Next::Attempt);
            }
            if bell == Bell::Message && host.tidy() {
                return Ok(Next::Prepare);
            }
            if let Some(sleeper) = self.silence(turn.unwrap_or_else(|| deadline.one_turn()))? {
                return Ok(Next::Sleep(sleeper));
            }
            self.is_hung_up = !self.is_ready() && host.is_hung_up(bell);
            return Ok(Next::Prepare);
        }
        if bell == Bell::Message && !self.is_ready() {
            host.tidy(); // A reader that only polls never comes to sleep.
        }
        // Looked at first: once the other side is gone, nothing more can come from it.
        let is_hung_up = self.is_hung_up || host.is_hung_up(bell);
        match (self.is_ready(), is_hung_up, deadline) {
            (true, ..) => Ok(Next::Attempt),
            (_, true, _) => host.check(bell).and(Err(host.why_hung_up(bell))),
            (_, _, Deadline::Now) => Err(Stop::WouldWait),
            _ => Err(Stop::Timeout),
        }
    }

    /// Drains the bell if there is nothing to do.
    fn silence(&self, turn: Deadline) -> Result<Option<Sleeper<'a, H>>, Stop> {
        let (host, bell) = (self.host, self.awaited.bell());
        if let Awaited::Room(weight) = self.awaited {
            let rule =
                if host.has_byte_capacity() { WakeRule::ForNextRing } else { WakeRule::WithAll };
            // The listener is made first, so that it hears any ring that follows the draining.
            let sleeper = Sleeper { listener: host.listen(bell, rule), place: None };
            return Ok(host.silence_room(weight, turn)?.then_some(sleeper));
        }
        let take_place = || (self.awaited == Awaited::Message).then(|| SleeperPlace::take(host))?;
        Ok(host.silence_messages_and(turn, take_place)?.map(|place| {
            let is_in_turn = place.as_ref().is_some_and(|place| place.is_in_turn);
            let rule = if is_in_turn { WakeRule::InTurn } else { WakeRule::WithAll };
            Sleeper { listener: host.listen(bell, rule), place }
        }))
    }

    /// When to wake for the arena's sake.
    pub(super) fn wake_to_tidy_at(&self) -> Option<Deadline> {
        let is_reader = self.awaited.bell() == Bell::Message;
        is_reader.then(|| self.host.wake_to_tidy_by(self.deadline, self.has_woken_to_tidy))?
    }

    /// Notes what ended a sleep. An early deadline was that of [`wake_to_tidy_at`](Self::wake_to_tidy_at).
    pub(super) fn note(&mut self, woken: Woken) {
        self.has_woken_to_tidy |= woken == Woken::Deadline;
        self.is_hung_up |= woken == Woken::HungUp;
    }

    /// Sleeps until another look is worth taking, or a signal arrives.
    pub(super) fn sleep(&mut self, sleeper: Sleeper<'a, H>) -> Result<Woken, Stop> {
        if sleeper.place.as_ref().is_some_and(SleeperPlace::is_inherited) {
            return Ok(Woken::Ready);
        }
        crash::point("wait: about to sleep");
        let (bell, until) = (self.awaited.bell(), self.wake_to_tidy_at().unwrap_or(self.deadline));
        let woken = self.host.sleep(bell, sleeper.listener, until);
        crash::point("wait: woken");
        self.note(woken);
        // Another file in the bell's place may be readable for ever.
        if woken == Woken::Ready && !self.is_ready() {
            self.host.check(bell)?;
        }
        Ok(woken)
    }
}

/// The protocol's steps that may sleep.
pub(super) trait Blocking: SleepHost + Sized {
    /// Waits for the write lock and for room, and wakes a reader.
    #[inline(always)]
    fn begin_put(&self, weight: u64, deadline: Deadline) -> Result<Writing<'_, Self>, Stop> {
        loop {
            if let Some(writing) = self.try_begin_put(weight, deadline)? {
                return Ok(writing);
            }
            Wait::new(self, Awaited::Room(weight), deadline).until_ready()?;
        }
    }

    /// Waits for the read lock and for a message, and rings the room bell.
    #[inline(always)]
    fn begin_get(&self, deadline: Deadline) -> Result<Reading<'_, Self>, Stop> {
        loop {
            if let Some(reading) = self.try_begin_get(deadline)? {
                return Ok(reading);
            }
            Wait::new(self, Awaited::Message, deadline).until_ready()?;
        }
    }
}

impl<H: SleepHost> Blocking for H {}
