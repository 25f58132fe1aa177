//! Starting a worker.

use std::ffi::OsStr;
use std::marker::PhantomData;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::identity::Identity;
use super::launch::Task;
use super::lifeline::Lifeline;
use super::remote::{Fallible, Plain};
use super::worker::{self, Entry, Instruction, Outcome, SingleCall, Typed};
use super::{JoinHandle, SpawnError};
use crate::pickle::{ReducerSet, Standard};
use crate::queue::{Handover, PicklingQueue};

/// Runs `function(args)` in a new process of this program.
///
/// The arguments and the result are pickled, and may hold queues, tensors and files. The function
/// cannot capture anything. The worker ends when its function returns, or when this process ends.
/// [`init`](crate::init) must have been called. Give a closure that never returns the type `-> ()`.
///
/// ```
/// pickling_queue::init();
///
/// let worker = pickling_queue::spawn(vec![1, 2, 3], |numbers| numbers.iter().sum::<i32>())?;
/// assert_eq!(worker.join()?, 6);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn spawn<A, O>(args: A, function: fn(A) -> O) -> Result<JoinHandle<O>, SpawnError>
where
    A: Serialize + DeserializeOwned,
    O: Serialize + DeserializeOwned,
{
    SpawnBuilder::new().spawn(args, function)
}

/// Like [`spawn`], for a function that may fail with any error, such as `anyhow`'s. Joining then gives
/// [`JoinError::Failed`](crate::JoinError::Failed), with the whole chain of causes.
///
/// ```
/// pickling_queue::init();
///
/// let worker = pickling_queue::spawn_fallible("7x".to_string(), |text| text.parse::<u32>())?;
/// assert_eq!(worker.join().unwrap_err().to_string(), "the worker failed: invalid digit found in string");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn spawn_fallible<A, O, E>(
    args: A,
    function: fn(A) -> Result<O, E>,
) -> Result<JoinHandle<O>, SpawnError>
where
    A: Serialize + DeserializeOwned,
    O: Serialize + DeserializeOwned,
    E: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    SpawnBuilder::new().spawn_fallible(args, function)
}

/// Options for a worker. By default it inherits this process's environment, folder and streams.
#[derive(Debug)]
#[must_use]
pub struct SpawnBuilder<R = Standard> {
    command: Command,
    pub(super) identity: Identity,
    table: PhantomData<fn() -> R>,
}

impl SpawnBuilder {
    /// The options that [`spawn`] uses.
    pub fn new() -> Self {
        // This names the running program even after its file is replaced or removed.
        let mut command = Command::new("/proc/self/exe");
        let mut args = std::env::args_os();
        command.arg0(args.next().unwrap_or_default()).args(args);
        Self { command, identity: Identity::default(), table: PhantomData }
    }
}

impl Default for SpawnBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl<R: ReducerSet> SpawnBuilder<R> {
    fn with(mut self, change: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        change(&mut self.command);
        self
    }

    /// Sets an environment variable.
    pub fn env(self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.with(|command| command.env(name, value))
    }

    /// Leaves an environment variable out.
    pub fn env_remove(self, name: impl AsRef<OsStr>) -> Self {
        self.with(|command| command.env_remove(name))
    }

    /// Leaves out every environment variable that is not set after this call.
    pub fn env_clear(self) -> Self {
        self.with(Command::env_clear)
    }

    /// Sets the working folder.
    pub fn current_dir(self, folder: impl AsRef<Path>) -> Self {
        self.with(|command| command.current_dir(folder))
    }

    /// Sets standard input.
    pub fn stdin(self, stream: impl Into<Stdio>) -> Self {
        self.with(|command| command.stdin(stream))
    }

    /// Sets standard output.
    pub fn stdout(self, stream: impl Into<Stdio>) -> Self {
        self.with(|command| command.stdout(stream))
    }

    /// Sets standard error.
    pub fn stderr(self, stream: impl Into<Stdio>) -> Self {
        self.with(|command| command.stderr(stream))
    }

    /// Sets the name that `ps` and `top` show. The default is the program's. A pool adds each worker's
    /// [index](crate::worker_index), and the kernel keeps 15 bytes.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.identity.name = Some(name.into());
        self
    }

    /// Sets whether the worker outlasts Ctrl-C, which a terminal sends to the parent and its workers
    /// alike. The parent can then let it finish. That is the default in a pool, and not elsewhere.
    pub fn ignore_ctrl_c(mut self, ignores: bool) -> Self {
        self.identity.ignores_ctrl_c = ignores;
        self
    }

    /// Sets whether the worker outlasts `SIGTERM`, which a service manager sends to the parent and
    /// its workers alike. That too is the default in a pool, and not elsewhere.
    pub fn ignore_sigterm(mut self, ignores: bool) -> Self {
        self.identity.ignores_sigterm = ignores;
        self
    }

    /// Sets the reducer table for the arguments and the result.
    pub fn reducers<S: ReducerSet>(self) -> SpawnBuilder<S> {
        SpawnBuilder { command: self.command, identity: self.identity, table: PhantomData }
    }

    /// Like [`spawn`], with these options.
    pub fn spawn<A, O>(self, args: A, function: fn(A) -> O) -> Result<JoinHandle<O, R>, SpawnError>
    where
        A: Serialize + DeserializeOwned,
        O: Serialize + DeserializeOwned,
    {
        self.enter::<SingleCall<A, O, Plain>>(function, args)
    }

    /// Like [`spawn_fallible`], with these options.
    pub fn spawn_fallible<A, O, E>(
        self,
        args: A,
        function: fn(A) -> Result<O, E>,
    ) -> Result<JoinHandle<O, R>, SpawnError>
    where
        A: Serialize + DeserializeOwned,
        O: Serialize + DeserializeOwned,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        self.enter::<SingleCall<A, O, Fallible<E>>>(function, args)
    }

    pub(super) fn enter<E: Entry>(
        mut self,
        code: E::Code,
        args: E::Args,
    ) -> Result<JoinHandle<E::Output, R>, SpawnError> {
        if !worker::is_initialized() {
            return Err(SpawnError::NotInitialized);
        }
        let (report, outcomes) =
            PicklingQueue::<Outcome<E::Output>>::builder().reducers::<R>().build()?.split();
        let (order, orders) = PicklingQueue::<Instruction<E::Args, E::Output, R>>::builder()
            .reducers::<R>()
            .build()?
            .split();
        order.send(Instruction::ReportTo(report, self.identity)).map_err(SpawnError::Arguments)?;
        let (sent, senders) = Handover::give(|| order.send(Instruction::Arguments(args)));
        sent.map_err(SpawnError::Arguments)?;

        // Only the worker will hold the orders, so if it dies they go, and any halves in them.
        let task = Task::new::<Typed<E, R>>(code);
        let (lifeline, for_worker) = Lifeline::new()?;
        let child = task.start(&mut self.command, orders.export()?, for_worker)?;
        senders.complete();
        Ok(JoinHandle::new(child, lifeline, outcomes)?)
    }
}
