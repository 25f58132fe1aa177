//! What a broadcast's publishers and subscribers all have, and how they wait with it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use bytemuck::Zeroable;

use super::bells::{Bells, Listener};
use super::protocol::{Control, Host, Protocol, SubscriberPlace};
use super::slots::SlotRing;
use super::wait::{Awaited, Next, SleepHost, Sleeper, Wait};
use crate::queue::Pause;
use crate::queue::host::{Bell, Stop};
use crate::queue::spin::Spinner;
use crate::shm::{Anchor, Ledger, OpenEnd};
use crate::sys::mutex::RobustMutex;
use crate::sys::poll::Woken;
use crate::sys::time::Deadline;

/// The most subscribers that a broadcast has at a time.
pub(super) const PLACES: usize = 1024;

/// All of a broadcast that lies in the arena, but for its ledger and its slots.
#[repr(C)]
#[derive(Zeroable)]
pub(super) struct State {
    pub control: Control<AtomicU64, RobustMutex>,
    places: [SubscriberPlace<AtomicU64>; PLACES],
}

pub(super) struct Common {
    pub anchor: Anchor<State>,
    pub slots: SlotRing,
    pub bells: Bells,
    spinners: [Spinner; 2],
    /// Declared last, so it drops last: pages are given back once ours have been let go.
    _open: OpenEnd,
}

impl Common {
    pub(super) fn new(anchor: Anchor<State>, slots: SlotRing, bells: Bells) -> Self {
        let (spinners, _open) = ([Spinner::new(), Spinner::new()], OpenEnd::new(anchor.arena()));
        Self { anchor, slots, bells, spinners, _open }
    }

    /// What a task of an event loop does next.
    pub(super) fn pause(&self, awaited: Awaited) -> Result<Pause, Stop> {
        // A listener that an event loop polls is never emptied, so it must be a new one. It is made
        // first, so that it hears whatever the wait's own would.
        let listener = self.bells.new_listener(awaited.bell());
        Ok(match Wait::for_task(self, awaited).prepare()? {
            Next::Attempt | Next::Prepare => Pause::None,
            Next::Sleep(sleeper) => {
                self.bells.keep(awaited.bell(), sleeper.listener);
                let listener = match &sleeper.watch {
                    Some(watch) => listener.and_then(|listener| listener.or_for(watch.as_fd())),
                    None => listener,
                };
                let fd = listener.and_then(|listener| listener.as_fd().try_clone_to_owned());
                Pause::Until { fd, patience: sleeper.until.remaining(), kept: sleeper.watch }
            }
        })
    }
}

impl Host for Common {
    type Word = AtomicU64;
    type Lock = RobustMutex;

    #[inline]
    fn ledger(&self) -> &Ledger<AtomicU64> {
        &self.anchor.ledger
    }

    #[inline]
    fn control(&self) -> &Control<AtomicU64, RobustMutex> {
        &self.anchor.state.control
    }

    #[inline]
    fn places(&self) -> &[SubscriberPlace<AtomicU64>] {
        &self.anchor.state.places
    }

    #[inline]
    fn slot_count(&self) -> u64 {
        self.slots.count()
    }

    fn has_died(&self, token: u64) -> bool {
        self.anchor.arena().has_token_died(token)
    }

    fn ring(&self, bell: Bell) -> Result<(), Stop> {
        self.bells.ring(bell)
    }
}

impl SleepHost for Common {
    type Listener = Option<Box<Listener>>;

    fn listen(&self, bell: Bell) -> Self::Listener {
        self.bells.listen(bell).ok()
    }

    fn sleep(&self, bell: Bell, Sleeper { listener, watch, until, .. }: Sleeper<Self>) -> Woken {
        self.spinners[bell as usize].sleep(|| self.bells.sleep(bell, listener, watch, until))
    }

    fn watch(&self, token: u64) -> Option<OwnedFd> {
        self.anchor.arena().watch_token(token)
    }

    fn is_hung_up(&self) -> Result<bool, Stop> {
        self.bells.is_hung_up()
    }

    fn spin(&self, awaited: Awaited, deadline: Deadline, ready: impl Fn() -> bool) -> bool {
        let spinner = &self.spinners[awaited.bell() as usize];
        match awaited {
            Awaited::Message(place) => {
                spinner.spin_reading(deadline, ready, || self.unread(&self.places()[place]))
            }
            // Each look takes a cache line from subscribers, who have this backlog to get through.
            Awaited::Room => {
                spinner.spin(deadline, Duration::from_nanos(self.capacity().min(1000) * 20), ready)
            }
            Awaited::Subscribers(_) => false,
        }
    }

    fn tidy(&self) -> bool {
        self.anchor.arena().tidy_if_due()
    }

    fn wake_to_tidy_by(&self, deadline: Deadline, has_woken: bool) -> Option<Deadline> {
        self.anchor.arena().wake_to_tidy_by(deadline, has_woken)
    }
}

/// A wait that goes in steps.
pub(in crate::queue) struct Waiter<'a> {
    wait: Wait<'a, Common>,
    sleeper: Option<Sleeper<Common>>,
}

impl<'a> Waiter<'a> {
    pub(super) fn new(common: &'a Common, awaited: Awaited, deadline: Deadline) -> Self {
        Self { wait: Wait::new(common, awaited, deadline), sleeper: None }
    }

    /// As [`Waiting::step`](crate::queue::Waiting::step).
    pub(in crate::queue) fn step(&mut self) -> Result<bool, Stop> {
        if self.sleeper.take().is_some_and(|sleeper| self.wait.sleep(sleeper) == Woken::Signal) {
            return Ok(false);
        }
        match self.wait.prepare()? {
            Next::Attempt => return Ok(true),
            Next::Prepare => {}
            Next::Sleep(sleeper) => self.sleeper = Some(sleeper),
        }
        Ok(false)
    }
}
