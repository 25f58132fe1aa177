//! The thread that starts a pool's workers and decodes their results, as the engine asks.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ending::PoolEnd;
use super::job::TypedJob;
use super::serve::{Failure, Served};
use super::{Cause, ShutdownError};
use crate::pickle::ReducerSet;
use crate::process::engine::{self, Death, Ending, Event, Failed, Supervisor, Tagged};
use crate::process::panics::{Panic, catch};
use crate::process::{JoinError, JoinHandle, SpawnError};
use crate::queue::GetError;
use crate::sys::time::Deadline;

pub(super) struct Worker<R>(pub JoinHandle<Served, R>);
pub(super) type Start<R> = Box<dyn FnMut(usize) -> Result<Worker<R>, SpawnError> + Send>;

impl<R> std::os::fd::AsFd for Worker<R> {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.end_fd()
    }
}

impl<R> engine::Worker for Worker<R> {
    fn pid(&self) -> u32 {
        self.0.pid()
    }

    fn kill(&self) {
        // A kill fails only for a process that we may not signal, which is none of our workers.
        let _ = self.0.kill();
    }
}

pub(super) struct Driver<J: Serialize, O, R: ReducerSet> {
    pub supervisor: Supervisor<TypedJob<J, O, R>, Worker<R>>,
    pub start: Start<R>,
    pub end: Arc<PoolEnd>,
}

impl<J: Serialize, O: DeserializeOwned, R: ReducerSet> Driver<J, O, R> {
    pub(super) fn run(mut self) {
        while let Some(event) = self.supervisor.next(Deadline::Never) {
            match event {
                Event::Start(seat) => {
                    let worker = (self.start)(seat).map_err(|error| error.to_string());
                    self.supervisor.started(seat, worker);
                }
                Event::Results(results) => self.hand_on(results),
                Event::Ended(seat, worker) => self.look_into(seat, worker),
                Event::Failed(failed) => failed.report(),
                Event::Woken => {}
            }
        }
    }

    fn hand_on(&self, mut messages: Tagged) {
        let (mut results, mut heaviest) = (Vec::new(), 0);
        while let (weight, Some((tag, is_failure))) = (messages.weight(), messages.next_tag()) {
            let outcome = decode::<O, R>(&mut messages, is_failure);
            heaviest = heaviest.max(weight);
            results.push((tag, outcome.is_err(), outcome));
        }
        for (job, pid, outcome) in self.supervisor.jobs().finish(results, heaviest) {
            match (job, outcome) {
                (Some(job), Ok(output)) => job.succeed(output),
                (Some(job), Err(cause)) => job.fail(pid, cause),
                (None, _) => {}
            }
        }
    }

    fn look_into(&mut self, seat: usize, Worker(worker): Worker<R>) {
        let (pid, end) = (worker.pid(), worker.join());
        let why = match &end {
            Ok(served) => served.clone().err().unwrap_or_default(),
            Err(error) => error.to_string(),
        };
        let was_killed =
            matches!(end, Err(JoinError::Killed { signal: libc::SIGKILL | libc::SIGTERM, .. }));
        // Whoever pressed Ctrl-C does not want the job to start again.
        let is_final = matches!(
            end,
            Ok(_) | Err(JoinError::Panicked { .. } | JoinError::Killed { signal: libc::SIGINT })
        );
        let was_leaving = self.supervisor.jobs().board.is_leaving(seat);
        let death = self.supervisor.ended(seat, Ending { why, was_killed, is_final });
        let end = match end {
            Err(cause) if was_leaving && death.is_none() => {
                return self.end.report(ShutdownError::Crashed { pid, cause: cause.into() });
            }
            end => end,
        };
        let Some(Death { lost: Some(job), tries, .. }) = death else { return };
        let cause = match end {
            Err(JoinError::Panicked { message, location }) => Cause::Panicked { message, location },
            Err(last) => Cause::Died { last, tries },
            Ok(served) => Cause::Result(served.err().unwrap_or_default()),
        };
        job.fail(Some(pid), cause);
    }
}

fn decode<O: DeserializeOwned, R: ReducerSet>(
    messages: &mut Tagged,
    is_failure: bool,
) -> Result<O, Cause> {
    let panicked = |Panic { message, location }| Cause::Panicked { message, location };
    let undecodable = |error: GetError| Cause::Result(error.to_string());
    if !is_failure {
        let output = catch(|| messages.decode::<O, R>());
        return output.map_err(|panic| Cause::Result(panic.message))?.map_err(undecodable);
    }
    Err(match messages.decode::<Failure, R>().map_err(undecodable)? {
        Failure::Job(why) => Cause::Job(why),
        Failure::Panicked(panic) => panicked(panic),
        Failure::Result(why) => Cause::Result(why),
        Failure::Returned(error) => Cause::Failed(error),
    })
}

/// However the thread ends, no worker is left and no job goes unanswered.
impl<J: Serialize, O, R: ReducerSet> Drop for Driver<J, O, R> {
    fn drop(&mut self) {
        let (workers, jobs) = self.supervisor.abandon();
        workers.into_iter().for_each(|worker| worker.0.reap());
        jobs.into_iter().for_each(Failed::report);
        self.end.finish();
    }
}
