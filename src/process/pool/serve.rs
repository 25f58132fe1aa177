//! A pool's worker.

use std::marker::PhantomData;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::pickle::ReducerSet;
use crate::process::engine::{Seat, Tag, Tagged};
use crate::process::launch::{Setup, Step};
use crate::process::panics::{Panic, catch};
use crate::process::remote::{RemoteError, Returning, with_causes};
use crate::process::worker::Entry;
use crate::queue::{GetError, Receiver, Sender};
use crate::sys::time::Deadline;

#[derive(Serialize, Deserialize)]
pub(super) enum Failure {
    Job(String),
    Panicked(Panic),
    Result(String),
    Returned(RemoteError),
}

/// All that a worker is given, but for its code.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub(super) struct WorkerArgs<R> {
    pub seat: Seat,
    /// Whether there is a limit on setting up, and so on making way for a new worker.
    pub has_setup_timeout: bool,
    pub jobs: Receiver<(), R>,
    pub results: Sender<(), R>,
}

/// Why a worker ended before its time.
pub(super) type Served = Result<(), String>;

impl<R: ReducerSet> WorkerArgs<R> {
    fn serve<J: DeserializeOwned, O: Serialize>(
        mut self,
        mut work: impl FnMut(J) -> Result<O, RemoteError>,
    ) -> Served {
        // The worker's set-up may have been timed, and be just too late.
        if !self.seat.release() {
            return Ok(());
        }
        self.seat.declare_ready();
        loop {
            let mut job = match Tagged::receive(self.jobs.raw(), 1, Deadline::Never) {
                Ok(job) => job,
                Err(GetError::Disconnected | GetError::SenderDied | GetError::Shutdown) => {
                    self.seat.declare_leaving();
                    break;
                }
                Err(error) => return Err(error.to_string()),
            };
            let Some((tag, _)) = job.next_tag() else { continue };
            if self.seat.claim(tag) {
                let outcome = catch(|| self.run(job, tag, &mut work)).unwrap_or_else(|panic| {
                    // The worker's state may be half changed.
                    self.seat.jobs_left = 0;
                    Err(Failure::Panicked(panic))
                });
                if let Err(failure) = outcome {
                    self.reply(tag, true, failure)?;
                }
            }
            if !self.seat.release() {
                if self.has_setup_timeout {
                    self.seat.time_set_up();
                }
                break;
            }
        }
        Ok(())
    }

    #[inline]
    fn run<J: DeserializeOwned, O: Serialize>(
        &self,
        mut message: Tagged,
        tag: Tag,
        work: impl FnOnce(J) -> Result<O, RemoteError>,
    ) -> Result<(), Failure> {
        let job = message.decode::<J, R>().map_err(|error| Failure::Job(error.to_string()))?;
        drop(message);
        self.reply(tag, false, work(job).map_err(Failure::Returned)?).map_err(Failure::Result)
    }

    #[inline]
    fn reply<T: Serialize>(&self, tag: Tag, is_failure: bool, value: T) -> Result<(), String> {
        let message = Tagged::encode::<T, R>(&value, self.results.raw(), Deadline::Never);
        // The receiver of a tensor then holds it alone.
        drop(value);
        message
            .and_then(|message| message.send(tag, is_failure, self.results.raw()))
            .map_err(|e| e.to_string())
    }
}

pub(super) struct Stateless<J, O, F, R>(PhantomData<(J, O, F, R)>);

impl<J: DeserializeOwned, O: Serialize, F: Returning<O>, R: ReducerSet> Entry
    for Stateless<J, O, F, R>
{
    type Code = fn(J) -> F::Returned;
    type Args = WorkerArgs<R>;
    type Output = Served;

    fn call(work: Self::Code, worker_args: WorkerArgs<R>) -> Result<Served, RemoteError> {
        Ok(worker_args.serve(|job| F::split(work(job))))
    }
}

/// `E` is the error of its set-up.
pub(super) struct Stateful<A, S, E, J, O, F, R>(PhantomData<(A, S, E, J, O, F, R)>);

impl<A, S, E, J, O, F, R> Entry for Stateful<A, S, E, J, O, F, R>
where
    A: Serialize + DeserializeOwned,
    E: Into<Box<dyn std::error::Error + Send + Sync>>,
    J: DeserializeOwned,
    O: Serialize,
    F: Returning<O>,
    R: ReducerSet,
{
    type Code = (Setup<A, S, E>, Step<S, J, F::Returned>);
    type Args = (WorkerArgs<R>, Receiver<A, R>);
    type Output = Served;

    fn call(
        (setup, work): Self::Code,
        (mut worker_args, args): Self::Args,
    ) -> Result<Served, RemoteError> {
        worker_args.seat.begin_set_up();
        let given = args.recv().map_err(with_causes);
        drop(args);
        let state = given.and_then(|given| setup(given).map_err(with_causes));
        Ok(state.and_then(|mut state| worker_args.serve(|job| F::split(work(&mut state, job)))))
    }
}
