//! Waiting on several queues at once.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::host::{Bell, Host};
use super::protocol::Protocol;
use super::raw::RawQueue;
use super::spin::Spinner;
use super::wait::SleepHost;
use super::{PicklingQueue, Receiver};
use crate::sys::poll::{self, Woken};
use crate::sys::time::Deadline;

/// One queue's stopped peer may hold up the look at the others for this long.
const TURN: Duration = Duration::from_millis(2);

/// Waits until one of several queues is ready, whatever their types.
///
/// A queue is ready when getting from it would not wait: it has a message, or is disconnected or
/// shut down. Another receiver may still take the message first, so follow with `try_recv`. Queues
/// that are ready together are reported in turn.
///
/// ```
/// use pickling_queue::{PicklingQueue, Select};
///
/// let (_numbers_in, numbers) = PicklingQueue::<u32>::new()?.split();
/// let (words_in, words) = PicklingQueue::<String>::new()?.split();
/// words_in.send("stop".to_string())?;
///
/// let mut select = Select::new();
/// select.recv(&numbers);
/// let word = select.recv(&words);
/// assert_eq!(select.ready(), word);
/// assert_eq!(words.try_recv()?, "stop");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Select<'a> {
    queues: Vec<Option<&'a RawQueue>>,
    next: usize,
    spinner: Spinner,
}

impl<'a> Select<'a> {
    /// An empty set.
    pub fn new() -> Self {
        Self { queues: Vec::new(), next: 0, spinner: Spinner::new() }
    }

    /// Adds a receiver, and returns its index. Indices count from zero.
    pub fn recv<T, R>(&mut self, receiver: &'a Receiver<T, R>) -> usize {
        self.add(&receiver.0.raw)
    }

    /// Adds a queue that is not split, and returns its index.
    pub fn get<T, R>(&mut self, queue: &'a PicklingQueue<T, R>) -> usize {
        self.add(&queue.0.raw)
    }

    fn add(&mut self, queue: &'a RawQueue) -> usize {
        self.queues.push(Some(queue));
        self.queues.len() - 1
    }

    /// Stops watching a queue, such as one that is disconnected. The others keep their indices.
    pub fn remove(&mut self, index: usize) {
        if let Some(queue) = self.queues.get_mut(index) {
            *queue = None;
        }
    }

    /// Waits until a queue is ready, and returns its index. With no queues it waits for ever.
    pub fn ready(&mut self) -> usize {
        loop {
            if let Some(index) = self.wait(Deadline::Never) {
                return index;
            }
        }
    }

    /// The index of a queue that is ready now, if there is one.
    pub fn try_ready(&mut self) -> Option<usize> {
        self.wait(Deadline::Now)
    }

    /// Like [`ready`](Self::ready), but waits for at most `timeout`.
    pub fn ready_timeout(&mut self, timeout: Duration) -> Option<usize> {
        self.wait(Deadline::after(timeout))
    }

    fn wait(&mut self, deadline: Deadline) -> Option<usize> {
        let is_ready = |queue: &RawQueue| queue.is_shut() || queue.has_message();
        let has_news = || self.find(is_ready).is_some();
        if deadline != Deadline::Now && !has_news() {
            self.spinner.spin(deadline, Duration::ZERO, has_news);
        }
        let has_ended = |queue: &RawQueue| {
            queue.is_hung_up(Bell::Message) || queue.check(Bell::Message).is_err()
        };
        let mut has_woken_to_tidy = false;
        loop {
            if let Some(index) = self.find(|queue| is_ready(queue) || has_ended(queue)) {
                self.next = index + 1;
                return Some(index);
            }
            if deadline.has_passed() {
                return None;
            }
            let queues = self.queues.iter().flatten();
            let turn = || deadline.within(TURN);
            let is_busy =
                |queue: &&&RawQueue| queue.tidy() || queue.silence_messages(turn()) != Ok(true);
            if queues.clone().filter(is_busy).count() == 0 {
                let to_tidy = queues
                    .clone()
                    .find_map(|queue| queue.wake_to_tidy_by(deadline, has_woken_to_tidy));
                let until = to_tidy.unwrap_or(deadline);
                let bells = queues.map(|queue| queue.bell(Bell::Message));
                has_woken_to_tidy |=
                    self.spinner.sleep(|| poll::wait(bells, until)) == Woken::Deadline;
            }
        }
    }

    fn find(&self, ready: impl Fn(&RawQueue) -> bool) -> Option<usize> {
        let mut in_turn = (self.next..self.queues.len()).chain(0..self.next);
        in_turn.find(|&index| self.queues[index].is_some_and(&ready))
    }
}

impl RawQueue {
    /// Waits for a message, or for one of `others` to be readable. It may return for nothing.
    pub(crate) fn wait_with<'a>(
        &'a self,
        others: impl Iterator<Item = BorrowedFd<'a>>,
        deadline: Deadline,
    ) {
        if !self.spin(Bell::Message, deadline, || self.has_message())
            && !self.tidy()
            && self.silence_messages(Deadline::after(deadline.slice(TURN))) == Ok(true)
        {
            let all = others.chain([self.bell(Bell::Message)]);
            self.receive_end().spinner.sleep(|| poll::wait(all, deadline));
        }
    }
}

impl Default for Select<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Select<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Select").field("queues", &self.queues.iter().flatten().count()).finish()
    }
}
