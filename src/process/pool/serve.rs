//! A pool's worker.

use std::marker::PhantomData;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::board::{Board, Tag};
use super::framing::Tagged;
use crate::pickle::{ReducerError, ReducerSet};
use crate::process::launch::{Setup, Step};
use crate::process::panics::{Panic, catch};
use crate::process::worker::Entry;
use crate::queue::{GetError, Receiver, Sender};
use crate::sys::time::Deadline;

/// Set in the tag of a result that is a [`Failure`].
pub(super) const FAILED: u64 = 1 << 63;

#[derive(Serialize, Deserialize)]
pub(super) enum Failure {
    Job(String),
    Panicked(Panic),
    Result(String),
}

/// All that a worker is given, but for its code.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub(super) struct WorkerKit<R> {
    pub seat: usize,
    pub board: Board,
    pub jobs: Receiver<(), R>,
    pub results: Sender<(), R>,
    pub is_timed: bool,
    /// How many jobs it runs before it makes way for a new worker.
    pub quota: Option<u64>,
}

/// Why a worker ended before its time.
pub(super) type Served = Result<(), String>;

impl<R: ReducerSet> WorkerKit<R> {
    fn serve<J: DeserializeOwned, O: Serialize>(self, mut work: impl FnMut(J) -> O) -> Served {
        self.board.declare_ready(self.seat);
        let mut left = self.quota.unwrap_or(u64::MAX);
        while left > 0 {
            let mut job = match Tagged::receive(&self.jobs, 1, Deadline::Never) {
                Ok(job) => job,
                Err(GetError::Disconnected | GetError::Shutdown) => break,
                Err(error) => return Err(error.to_string()),
            };
            let Some(tag) = job.next_tag().map(Tag) else { continue };
            if self.board.claim(self.seat, tag, self.is_timed) {
                left -= 1;
                if let Err(failure) =
                    catch(|| self.run(job, tag, &mut work)).unwrap_or_else(|panic| {
                        // Its state may be half changed.
                        left = 0;
                        Err(Failure::Panicked(panic))
                    })
                {
                    self.reply(tag.0 | FAILED, failure)?;
                }
            }
            if !self.board.release(self.seat) {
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
        work: impl FnOnce(J) -> O,
    ) -> Result<(), Failure> {
        let job = message.decode::<J, R>().map_err(|error| Failure::Job(error.to_string()))?;
        drop(message);
        self.reply(tag.0, work(job)).map_err(Failure::Result)
    }

    #[inline]
    fn reply<T: Serialize>(&self, tag: u64, value: T) -> Result<(), String> {
        let message = Tagged::encode(&value, &self.results);
        // The receiver of a tensor then holds it alone.
        drop(value);
        message.and_then(|message| message.send(tag, &self.results)).map_err(|e| e.to_string())
    }
}

pub(super) struct Stateless<J, O, R>(PhantomData<(J, O, R)>);

impl<J: DeserializeOwned, O: Serialize, R: ReducerSet> Entry for Stateless<J, O, R> {
    type Code = fn(J) -> O;
    type Args = WorkerKit<R>;
    type Output = Served;

    fn call(work: Self::Code, kit: WorkerKit<R>) -> Served {
        kit.serve(work)
    }
}

pub(super) struct Stateful<A, S, J, O, R>(PhantomData<(A, S, J, O, R)>);

impl<A, S, J, O, R> Entry for Stateful<A, S, J, O, R>
where
    A: Serialize + DeserializeOwned,
    J: DeserializeOwned,
    O: Serialize,
    R: ReducerSet,
{
    type Code = (Setup<A, S, ReducerError>, Step<S, J, O>);
    type Args = (WorkerKit<R>, Receiver<A, R>);
    type Output = Served;

    fn call((setup, work): Self::Code, (kit, args): Self::Args) -> Served {
        let given = args.recv().map_err(|error| error.to_string())?;
        drop(args);
        let mut state = setup(given).map_err(|error| error.to_string())?;
        kit.serve(|job| work(&mut state, job))
    }
}
