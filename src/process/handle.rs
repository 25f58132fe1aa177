//! A parent's hold on its worker.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStderr, ChildStdin, ChildStdout};
use std::time::Duration;
use std::{fmt, io};

use serde::de::DeserializeOwned;

use super::JoinError;
use super::lifeline::{Lifeline, WorkerWatch};
use super::panics::Panic;
use super::worker::Outcome;
use crate::pickle::{ReducerSet, Standard};
use crate::queue::{GetError, Receiver};
use crate::sys::process;
use crate::sys::time::Deadline;

/// A worker that [`spawn`](crate::spawn) started.
///
/// Dropping the handle lets the worker run on, as with a thread. It is reaped when it ends.
pub struct JoinHandle<O, R = Standard> {
    /// The worker's standard input, if that was piped. Joining closes it.
    pub stdin: Option<ChildStdin>,
    /// The worker's standard output, if that was piped.
    pub stdout: Option<ChildStdout>,
    /// The worker's standard error, if that was piped.
    pub stderr: Option<ChildStderr>,
    watch: WorkerWatch,
    /// Until it is joined.
    running: Option<(Child, Receiver<Outcome<O>, R>)>,
}

impl<O, R> JoinHandle<O, R> {
    pub(super) fn new(
        mut child: Child,
        lifeline: Lifeline,
        outcomes: Receiver<Outcome<O>, R>,
    ) -> io::Result<Self> {
        let watch = lifeline.watch(child.id()).inspect_err(|_| {
            let _ = child.kill().and_then(|()| child.wait());
        })?;
        let (stdin, stdout, stderr) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take());
        Ok(Self { stdin, stdout, stderr, watch, running: Some((child, outcomes)) })
    }

    /// The worker's process id.
    pub fn pid(&self) -> u32 {
        self.watch.pid
    }

    /// Sends the worker `SIGKILL`. It is no error if the worker has ended already.
    pub fn kill(&self) -> io::Result<()> {
        self.watch.kill()
    }

    /// Whether the worker has ended, so that joining would not wait.
    pub fn is_finished(&self) -> bool {
        self.watch.ends_by(Deadline::Now)
    }

    /// A descriptor that becomes readable when the worker ends.
    pub(super) fn end_fd(&self) -> BorrowedFd<'_> {
        self.watch.as_fd()
    }

    /// Waits for the worker to end, whatever it returns.
    pub(super) fn reap(mut self) {
        let _ = self.running.take().map(|(mut child, _)| child.wait());
    }
}

impl<O: DeserializeOwned, R: ReducerSet> JoinHandle<O, R> {
    /// Waits for the worker to end, and returns what its function returned.
    pub fn join(mut self) -> Result<O, JoinError> {
        self.stdin = None;
        self.join_by(Deadline::Never)
    }

    /// Like [`join`](Self::join), but waits for at most `timeout`, and leaves `stdin` open.
    pub fn join_timeout(&mut self, timeout: Duration) -> Result<O, JoinError> {
        self.join_by(Deadline::after(timeout))
    }

    fn join_by(&mut self, deadline: Deadline) -> Result<O, JoinError> {
        if !self.watch.ends_by(deadline) {
            return Err(JoinError::Timeout);
        }
        let (mut child, outcomes) = self.running.take().ok_or(JoinError::Joined)?;
        let status = child.wait();
        match outcomes.try_recv() {
            Ok(Outcome::Returned(value)) => Ok(value),
            Ok(Outcome::Failed(error)) => Err(JoinError::Failed(error)),
            Ok(Outcome::Panicked(Panic { message, location })) => {
                Err(JoinError::Panicked { message, location })
            }
            Ok(Outcome::BadArguments(cause)) => Err(JoinError::Arguments(cause)),
            Ok(Outcome::BadResult(cause)) => Err(JoinError::Result(cause)),
            Err(GetError::Empty | GetError::Disconnected | GetError::SenderDied) => {
                let status = status?;
                let exited = JoinError::Exited { code: status.code().unwrap_or(-1) };
                Err(status.signal().map_or(exited, |signal| JoinError::Killed { signal }))
            }
            Err(error) => Err(JoinError::Receive(error)),
        }
    }
}

impl<O, R> Drop for JoinHandle<O, R> {
    fn drop(&mut self) {
        if let Some((mut child, _)) = self.running.take()
            && matches!(child.try_wait(), Ok(None))
        {
            // Without a thread to wait for it, it stays a zombie until this process ends.
            let _ =
                process::spawn_with_signals_blocked("worker reaper", move || drop(child.wait()));
        }
    }
}

impl<O, R> fmt::Debug for JoinHandle<O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle").field("pid", &self.pid()).finish_non_exhaustive()
    }
}
