//! The protocol's bells and alarm, on real descriptors.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::ends::TurnListener;
use super::host::{Alarm, Bell, Control, Host, Lock, Stop};
use super::protocol::Protocol;
use super::raw::RawQueue;
use super::wait::{SleepHost, WakeRule};
use super::{crowd, log, outside};
use crate::shm::Ledger;
use crate::sys::checked::Checked;
use crate::sys::mutex::{Guard, RobustMutex};
use crate::sys::poll::{self, Woken};
use crate::sys::time::Deadline;
use crate::sys::{epoll, pipe, socket, timerfd};

/// How long a message may wait for the one reader that it woke, before all are woken.
const ALARM_AFTER: Duration = Duration::from_millis(20);

/// How often a writer looks for room if it has no descriptor to spare for listening.
const LOOK_EVERY: Duration = Duration::from_millis(10);

pub(super) enum Listener {
    /// The sleeper polls the bell itself.
    Bell,
    InTurn(Box<TurnListener>),
    ForNextRing(epoll::Listener),
    /// The sleeper cannot hear the bell, and wakes by the clock.
    Deaf,
}

fn open(descriptor: &Checked) -> Result<BorrowedFd<'_>, Stop> {
    descriptor.get().map_err(|_| Stop::Closed)
}

impl RawQueue {
    fn bell_descriptor(&self, bell: Bell) -> &Checked {
        match bell {
            Bell::Message => &self.common.pipe,
            Bell::Room => &self.send_end().socket,
        }
    }

    /// The bell's descriptor, for polling only.
    pub(super) fn bell(&self, bell: Bell) -> BorrowedFd<'_> {
        self.bell_descriptor(bell).unchecked()
    }
}

impl Lock for RobustMutex {
    type Guard<'a> = Guard<'a>;

    #[inline]
    fn lock(&self, deadline: Deadline, wanted: impl Fn() -> bool) -> Option<Guard<'_>> {
        self.lock(deadline, wanted)
    }
}

impl Host for RawQueue {
    type Word = AtomicU64;
    type Lock = RobustMutex;

    #[inline]
    fn ledger(&self) -> &Ledger<AtomicU64> {
        &self.common.anchor.ledger
    }

    #[inline]
    fn control(&self) -> &Control<AtomicU64, RobustMutex> {
        &self.common.anchor.state.control
    }

    fn places(&self) -> &[AtomicU64] {
        &self.common.anchor.state.places.0
    }

    fn own_token(&self) -> Option<u64> {
        self.arena().own_token()
    }

    fn is_alive(&self, token: u64) -> bool {
        self.arena().is_token_alive(token)
    }

    #[cold]
    fn ring(&self, bell: Bell, silent: bool) -> Result<(), Stop> {
        if bell == Bell::Room {
            let (socket, rings) =
                (&self.receive_end().socket, &self.common.anchor.state.room_rings.0);
            let ring = rings.load(Relaxed) + 1;
            // The send fails only if the socket is full, and so readable, or the senders are gone.
            let _ = socket::send(&open(socket)?, &ring.to_le_bytes(), &[] as &[OwnedFd]);
            rings.store(ring, Relaxed);
            return Ok(());
        }
        if !silent {
            // Records must follow exactly one byte. No message is pending, or it would be rung.
            pipe::drain(&open(&self.common.pipe)?);
        }
        match &self.send {
            Some(end) => pipe::write(&open(&end.pipe)?, &[0]),
            // A receiver rings this bell only to shut the queue down.
            None => {
                pipe::write(&pipe::write_end_of(&open(&self.common.pipe)?).map_err(Stop::Os)?, &[0])
            }
        };
        Ok(())
    }

    fn can_ring_for_room(&self) -> bool {
        self.receive.is_some()
    }

    fn ring_again(&self) -> Result<(), Stop> {
        let pipe = open(&self.send_end().pipe)?;
        if self.is_piped() {
            // No ticket has this serial, so readers skip the record.
            outside::send_record(pipe, 0, &[]);
        } else {
            pipe::write(&pipe, &[0]);
        }
        Ok(())
    }

    fn drain(&self, bell: Bell) -> Result<(), Stop> {
        let (state, descriptor) = (&self.common.anchor.state, open(self.bell_descriptor(bell))?);
        if bell == Bell::Room {
            // A listener for the next ring hears it only if the socket is still readable when the
            // kernel looks again, so there the last packet stays.
            let kept =
                if self.has_byte_capacity() { state.room_rings.0.load(Relaxed) } else { u64::MAX };
            outside::discard_packets(descriptor, kept);
            return Ok(());
        }
        pipe::drain(&descriptor);
        // A dead ticket's packet may hold a sender, and so hide that all the others are gone.
        if self.has_orphan_packets() {
            outside::discard_packets(open(&self.receive_end().socket)?, u64::MAX);
            state.log.attachments.store(0, Relaxed);
        }
        Ok(())
    }

    fn set_alarm(&self, alarm: Alarm) -> Result<(), Stop> {
        let delay = match alarm {
            Alarm::Off => None,
            Alarm::Soon => Some(ALARM_AFTER),
            Alarm::Now => Some(Duration::ZERO),
        };
        timerfd::set(self.common.alarm().map_err(|_| Stop::Closed)?, delay);
        Ok(())
    }

    #[inline(always)]
    fn is_hung_up(&self, bell: Bell) -> bool {
        match bell {
            Bell::Message => self.send.is_none() && self.common.senders_are_gone(),
            Bell::Room => self.receive.is_none() && self.send_end().is_deserted(&self.common),
        }
    }
}

impl SleepHost for RawQueue {
    type Listener = Listener;

    fn listen(&self, bell: Bell, rule: WakeRule) -> Listener {
        match rule {
            WakeRule::WithAll => Listener::Bell,
            WakeRule::InTurn => {
                self.common.turn_listener().map_or(Listener::Bell, Listener::InTurn)
            }
            WakeRule::ForNextRing => epoll::Listener::for_next(self.bell(bell))
                .map_or(Listener::Deaf, Listener::ForNextRing),
        }
    }

    fn why_hung_up(&self, bell: Bell) -> Stop {
        let has_died = bell == Bell::Message && self.common.anchor.has_sender_died();
        if has_died { Stop::SenderDied } else { Stop::Disconnected }
    }

    fn sleep(&self, bell: Bell, listener: Listener, deadline: Deadline) -> Woken {
        let spinner = match bell {
            Bell::Message => &self.receive_end().spinner,
            Bell::Room => &self.send_end().spinner,
        };
        spinner.sleep(|| match listener {
            Listener::Bell => poll::wait([self.bell(bell)], deadline),
            Listener::InTurn(turn) => {
                let woken = turn.epoll.wait(deadline);
                self.common.keep_for_next_sleep(turn);
                woken
            }
            Listener::ForNextRing(epoll) => epoll.wait(deadline),
            Listener::Deaf => match poll::wait([], deadline.within(LOOK_EVERY)) {
                _ if poll::is_hung_up(self.bell(bell)) => Woken::HungUp,
                woken => woken,
            },
        })
    }

    fn spin(&self, bell: Bell, deadline: Deadline, ready: impl Fn() -> bool) -> bool {
        match bell {
            Bell::Message
                if !self.receive_end().spinner.has_paid() && crowd::has_gathered(self) =>
            {
                false
            }
            Bell::Message => {
                let ready = || {
                    // The next ticket's cache line is then fetched together with the tail's.
                    log::prefetch_next(&self.common);
                    ready()
                };
                self.receive_end().spinner.spin_reading(deadline, ready, || self.len())
            }
            Bell::Room => {
                // Each look takes a cache line from the reader, who has this backlog to get through.
                let delay = Duration::from_nanos((self.len() * 20).min(20_000));
                self.send_end().spinner.spin(deadline, delay, ready)
            }
        }
    }

    fn has_orphan_packets(&self) -> bool {
        self.common.anchor.state.log.attachments.load(Relaxed) != 0
    }

    fn check(&self, bell: Bell) -> Result<(), Stop> {
        open(self.bell_descriptor(bell)).map(drop)
    }

    fn tidy(&self) -> bool {
        self.arena().tidy_if_due()
    }

    fn wake_to_tidy_by(&self, deadline: Deadline, has_woken: bool) -> Option<Deadline> {
        self.arena().wake_to_tidy_by(deadline, has_woken)
    }
}
