//! Letting the caller follow a long load or save, and stop it.
//!
//! Python handles a signal only when it is given the chance. So the work calls [`Watch::advance`]
//! between its steps. On the thread that began the work, that makes a report ten times a second.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::sys::stat::Mode;

pub(crate) const INTERVAL: Duration = Duration::from_millis(100);

/// The most that one read or write moves, so that even a slow disk allows reports.
const STEP: usize = 4 << 20;

/// Is told how many bytes are done, and says whether to go on.
pub type Report = Box<dyn FnMut(u64) -> ControlFlow<()> + Send>;

/// A handle on the progress of one piece of work, for each thread that takes part. By default
/// nobody follows the work, and nothing stops it.
#[derive(Clone, Default)]
pub struct Watch(Option<Arc<WatchState>>);

struct WatchState {
    done: AtomicU64,
    is_stopped: AtomicBool,
    /// Only this thread makes reports, and only this thread locks `reporter`.
    thread: ThreadId,
    reporter: Mutex<Reporter>,
}

struct Reporter {
    report: Report,
    last: Instant,
}

impl WatchState {
    /// Nothing on another thread, or while reports are held back.
    fn reporter(&self) -> Option<MutexGuard<'_, Reporter>> {
        (thread::current().id() == self.thread).then(|| self.reporter.try_lock().ok())?
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}

impl Watch {
    pub(crate) const NONE: Self = Self(None);

    /// For work that begins on this thread, and fails soon after `report` has said to stop.
    pub fn new(report: Report) -> Self {
        let reporter = Mutex::new(Reporter { report, last: Instant::now() });
        let (done, is_stopped) = Default::default();
        Self(Some(Arc::new(WatchState {
            done,
            is_stopped,
            thread: thread::current().id(),
            reporter,
        })))
    }

    /// Runs `work`, during which this thread makes no report.
    pub(crate) fn without_reports<T>(&self, work: impl FnOnce() -> T) -> T {
        let _held = self.0.as_deref().and_then(WatchState::reporter);
        work()
    }

    /// Counts `bytes` as done, and fails if the work is to stop.
    pub(crate) fn advance(&self, bytes: usize) -> io::Result<()> {
        self.report_after(INTERVAL, bytes)
    }

    /// Reports at once, and fails if the work is to stop.
    pub(crate) fn report_now(&self) -> io::Result<()> {
        self.report_after(Duration::ZERO, 0)
    }

    fn report_after(&self, interval: Duration, bytes: usize) -> io::Result<()> {
        let Some(state) = &self.0 else { return Ok(()) };
        let done = state.done.fetch_add(bytes as u64, Relaxed) + bytes as u64;
        if let Some(mut reporter) = state.reporter()
            && reporter.last.elapsed() >= interval
            && !state.is_stopped.load(Relaxed)
        {
            state.is_stopped.store((reporter.report)(done).is_break(), Relaxed);
            reporter.last = Instant::now();
        }
        if state.is_stopped.load(Relaxed) { Err(nix::Error::ECANCELED.into()) } else { Ok(()) }
    }

    /// Repeats a call that a signal interrupted, unless the work is to stop for that signal.
    fn until_stopped<T>(&self, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match call() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => self.report_now()?,
                outcome => return outcome,
            }
        }
    }

    /// Opens a file. For a pipe, that waits for its other end.
    pub(crate) fn open(&self, path: &Path, flags: OFlag) -> io::Result<File> {
        let (flags, mode) = (flags | OFlag::O_CLOEXEC, Mode::from_bits_truncate(0o666));
        self.until_stopped(|| Ok(nix::fcntl::open(path, flags, mode)?.into()))
    }

    /// Follows `stream`, whose bytes count as done once they are read or written.
    pub(crate) fn counted<S>(&self, stream: S) -> Watched<S> {
        Watched { stream, watch: self.clone(), counts: true }
    }

    /// Follows a stream that lies over or under another, which does the counting.
    pub(crate) fn uncounted<S>(&self, stream: S) -> Watched<S> {
        Watched { counts: false, ..self.counted(stream) }
    }
}

/// A stream that [advances](Watch::advance) a watch as it is read or written.
pub(crate) struct Watched<S> {
    stream: S,
    watch: Watch,
    counts: bool,
}

impl<S> Watched<S> {
    fn step(&mut self, mut call: impl FnMut(&mut S) -> io::Result<usize>) -> io::Result<usize> {
        self.watch.advance(0)?;
        let len = self.watch.until_stopped(|| call(&mut self.stream))?;
        // These bytes have moved, so a stop fails the next step and not this one.
        let _ = self.watch.advance(if self.counts { len } else { 0 });
        Ok(len)
    }
}

impl<S: Read> Read for Watched<S> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = out.len().min(STEP);
        self.step(|stream| stream.read(&mut out[..len]))
    }
}

impl<S: BufRead> BufRead for Watched<S> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.watch.advance(0)?;
        let is_end = self.watch.until_stopped(|| self.stream.fill_buf().map(<[u8]>::is_empty))?;
        if is_end { Ok(&[]) } else { self.stream.fill_buf() }
    }

    fn consume(&mut self, len: usize) {
        self.stream.consume(len);
        let _ = self.watch.advance(if self.counts { len } else { 0 });
    }
}

impl<S: Write> Write for Watched<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.step(|stream| stream.write(&bytes[..bytes.len().min(STEP)]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
