//! Letting the caller follow a long load or save, and stop it.
//!
//! Python handles a signal only when it is given the chance. So the work calls [`advance`] between
//! its steps, and on the thread that began it that makes a report, ten times a second.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::sys::stat::Mode;

pub(crate) const INTERVAL: Duration = Duration::from_millis(100);

/// The most that one read or write moves, so that even a slow disk allows reports.
const STEP: usize = 4 << 20;

/// Is told how many bytes are done, and says whether to go on.
pub type Report = Box<dyn FnMut(u64) -> ControlFlow<()>>;

/// What the threads of one piece of work share.
#[derive(Default)]
pub(crate) struct Progress {
    done: AtomicU64,
    is_stopped: AtomicBool,
}

struct Watch {
    progress: Arc<Progress>,
    /// With the time of the last one. A helper thread has none.
    report: Option<(Report, Instant)>,
}

thread_local! {
    static WATCH: Cell<Option<Watch>> = const { Cell::new(None) };
}

/// Runs `work`, which fails soon after `report` has said to stop.
pub fn watching<T>(report: Report, work: impl FnOnce() -> T) -> T {
    with(Some(Watch { progress: Arc::default(), report: Some((report, Instant::now())) }), work)
}

/// What [`helping`] takes on another thread.
pub(crate) fn current() -> Option<Arc<Progress>> {
    borrow(|watch| watch.progress.clone())
}

pub(crate) fn helping<T>(progress: Option<Arc<Progress>>, work: impl FnOnce() -> T) -> T {
    with(progress.map(|progress| Watch { progress, report: None }), work)
}

fn with<T>(watch: Option<Watch>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Watch>);

    impl Drop for Restore {
        fn drop(&mut self) {
            WATCH.set(self.0.take());
        }
    }

    let _restore = Restore(WATCH.replace(watch));
    work()
}

/// The watch is out of its cell meanwhile, since a report may load or save a file of its own.
fn borrow<T>(action: impl FnOnce(&mut Watch) -> T) -> Option<T> {
    let mut watch = WATCH.try_with(Cell::take).ok().flatten()?;
    let outcome = action(&mut watch);
    WATCH.set(Some(watch));
    Some(outcome)
}

/// Counts `bytes` as done, and fails if the work is to stop.
pub(crate) fn advance(bytes: usize) -> io::Result<()> {
    report_after(INTERVAL, bytes)
}

/// Reports at once, and fails if the work is to stop.
pub(crate) fn report_now() -> io::Result<()> {
    report_after(Duration::ZERO, 0)
}

fn report_after(interval: Duration, bytes: usize) -> io::Result<()> {
    let is_stopped = borrow(|Watch { progress, report }| {
        let done = progress.done.fetch_add(bytes as u64, Relaxed) + bytes as u64;
        if let Some((report, last)) = report
            && last.elapsed() >= interval
            && !progress.is_stopped.load(Relaxed)
        {
            progress.is_stopped.store(report(done).is_break(), Relaxed);
            *last = Instant::now();
        }
        progress.is_stopped.load(Relaxed)
    });
    if is_stopped == Some(true) { Err(nix::Error::ECANCELED.into()) } else { Ok(()) }
}

/// Repeats a call that a signal interrupted, unless the work is to stop for that signal.
fn until_stopped<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => report_now()?,
            outcome => return outcome,
        }
    }
}

/// Opens a file. For a pipe, that waits for its other end.
pub(crate) fn open(path: &Path, flags: OFlag) -> io::Result<File> {
    let (flags, mode) = (flags | OFlag::O_CLOEXEC, Mode::from_bits_truncate(0o666));
    until_stopped(|| Ok(nix::fcntl::open(path, flags, mode)?.into()))
}

/// A stream that [advances](advance) as it is read or written.
pub(crate) struct Watched<S> {
    stream: S,
    counts: bool,
}

impl<S> Watched<S> {
    pub(crate) fn new(stream: S) -> Self {
        Self { stream, counts: true }
    }

    /// For one that lies over or under another, which does the counting.
    pub(crate) fn uncounted(stream: S) -> Self {
        Self { stream, counts: false }
    }

    fn step(&mut self, mut call: impl FnMut(&mut S) -> io::Result<usize>) -> io::Result<usize> {
        advance(0)?;
        let len = until_stopped(|| call(&mut self.stream))?;
        // These bytes have moved, so a stop fails the next step and not this one.
        let _ = advance(if self.counts { len } else { 0 });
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
        advance(0)?;
        let is_end = until_stopped(|| self.stream.fill_buf().map(<[u8]>::is_empty))?;
        if is_end { Ok(&[]) } else { self.stream.fill_buf() }
    }

    fn consume(&mut self, len: usize) {
        self.stream.consume(len);
        let _ = advance(if self.counts { len } else { 0 });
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
