//! Queues, broadcasts and caches that unrelated programs find by name.
//!
//! The name is an abstract Unix socket, so the kernel frees it when its creator dies, and no file
//! is left. Each network namespace has its own such names.
//!
//! A thread of the creator hands the queue's descriptors to each caller, after both have
//! checked the other's user and layout version.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use interprocess::local_socket::traits::{Stream as _, StreamCommon};
use interprocess::local_socket::{GenericNamespaced, ListenerOptions, Name, ToNsName};
use interprocess::os::unix::uds_local_socket::{Listener, Stream};

use crate::shm::{LAYOUT_VERSION, MAX_NAME, MemoryError};
use crate::sys::fork::{self, Uninherited};
use crate::sys::time::Deadline;
use crate::sys::{poll, process, socket};

const MAGIC: u64 = u64::from_le_bytes(*b"pq-named");

/// A caller that stalls holds up the others, so it gets less time than a creator does.
const CALLER_TIME: Duration = Duration::from_secs(1);
const CREATOR_TIME: Duration = Duration::from_secs(10);

/// A named queue could not be created or opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NameError {
    /// The name is empty, too long, or holds a NUL.
    #[error("{0:?} cannot name a queue; use 1 to {MAX_NAME} bytes, none of them NUL")]
    Invalid(String),
    /// A live process has a queue of this name.
    #[error("a queue named {0:?} exists already; open it, or choose another name")]
    Taken(String),
    /// No live process of this user, in this network namespace, has a queue of this name.
    #[error(
        "no queue is named {0:?}; its creator must be running, as the same user and in the same \
         network namespace (containers have their own, unless told to share one)"
    )]
    NotFound(String),
    /// The other process is not one to share memory with.
    #[error("the other end is refused: {0}")]
    Refused(String),
    /// Shared memory could not be had.
    #[error(transparent)]
    Memory(#[from] MemoryError),
    /// Talking to the other process failed.
    #[error("cannot reach the queue's creator: {0}")]
    Io(#[from] io::Error),
}

/// A name, for as long as it is served.
pub(crate) struct Published {
    generation: u32,
    server: Mutex<Option<Server>>,
}

struct Server {
    listener: Arc<Uninherited<UnixListener>>,
    is_withdrawn: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

/// Makes the descriptors for one caller.
type Export = dyn Fn() -> Result<Vec<OwnedFd>, MemoryError>;

impl Published {
    /// Starts to serve what `export` makes.
    pub(crate) fn new(
        name: &str,
        export: impl Fn() -> Result<Vec<OwnedFd>, MemoryError> + Send + 'static,
    ) -> Result<Self, NameError> {
        let (listener, is_withdrawn) = (Arc::new(listen(name)?), Arc::new(AtomicBool::new(false)));
        let theirs = (listener.clone(), is_withdrawn.clone());
        let thread = process::spawn_with_signals_blocked("queue name", move || {
            serve(&theirs.0, &theirs.1, &export)
        })?;
        let server = Mutex::new(Some(Server { listener, is_withdrawn, thread }));
        Ok(Self { generation: fork::generation(), server })
    }

    /// Frees the name. A forked child has neither the name nor the thread.
    pub(super) fn withdraw(&self) {
        if self.generation == fork::generation() {
            let server = self.server.lock().unwrap_or_else(PoisonError::into_inner).take();
            // If the program has closed the listener, nothing can wake the thread but a caller.
            if let Some(Server { listener, is_withdrawn, thread }) = server
                && let Ok(listener) = listener.get()
            {
                is_withdrawn.store(true, SeqCst);
                let call = || UnixStream::connect_addr(&listener.local_addr()?).map(drop);
                if socket::stop_listening(listener).or_else(|_| call()).is_ok() {
                    let _ = thread.join();
                }
            }
        }
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        self.withdraw();
        if let Ok(inherited) = self.server.get_mut() {
            // The thread's handle means nothing here.
            std::mem::forget(inherited.take());
        }
    }
}

fn address(name: &str) -> Result<Name<'static>, NameError> {
    if !(1..=MAX_NAME).contains(&name.len()) || name.contains('\0') {
        return Err(NameError::Invalid(name.into()));
    }
    Ok(format!("pickling-queue/{}/{name}", process::user()).to_ns_name::<GenericNamespaced>()?)
}

/// The descriptors that are served under `name`. While their creator is slow to answer, `goes_on`
/// is asked often.
pub(crate) fn fetch(
    name: &str,
    goes_on: &mut dyn FnMut() -> bool,
) -> Result<Vec<OwnedFd>, NameError> {
    let stream = Stream::connect(address(name)?).map_err(|error| match error.kind() {
        io::ErrorKind::ConnectionRefused => NameError::NotFound(name.into()),
        _ => error.into(),
    })?;
    greet(&stream, CREATOR_TIME, goes_on)?;
    await_answer(&stream, CREATOR_TIME, goes_on)?;
    Ok(socket::peek_descriptors(stream.inner(), &mut [0])?)
}

/// Tries to `open` a name until it is there. The kernel has no way to wait for that.
pub(super) fn once_created<T>(
    timeout: Duration,
    open: impl Fn() -> Result<T, NameError>,
) -> Result<T, NameError> {
    let deadline = Deadline::after(timeout);
    loop {
        match open() {
            Err(NameError::NotFound(_)) if !deadline.has_passed() => {
                thread::sleep(deadline.slice(Duration::from_millis(10)));
            }
            outcome => return outcome,
        }
    }
}

fn listen(name: &str) -> Result<Uninherited<UnixListener>, NameError> {
    let (address, deadline) = (address(name)?, Deadline::after(CALLER_TIME));
    loop {
        let bind = || ListenerOptions::new().name(address.clone()).create_sync_as::<Listener>();
        match Uninherited::open(|| bind().map(UnixListener::from)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            outcome => return Ok(outcome?),
        }
        // A name that was just withdrawn stays bound while a child that is being started has it.
        if Stream::connect(address.clone()).is_ok() || deadline.has_passed() {
            return Err(NameError::Taken(name.into()));
        }
        thread::sleep(Duration::from_millis(1));
    }
}

fn serve(listener: &Uninherited<UnixListener>, is_withdrawn: &AtomicBool, export: &Export) {
    while let Ok(listener) = listener.get() {
        match listener.accept() {
            _ if is_withdrawn.load(SeqCst) => return,
            // The caller sees a failure for itself, and the name goes on.
            Ok((caller, _)) => drop(admit(&caller.into(), export)),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            // Out of descriptors, most likely, which may pass.
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
    }
}

fn admit(caller: &Stream, export: &Export) -> Result<(), NameError> {
    greet(caller, CALLER_TIME, &mut || true)?;
    Ok(socket::send(caller.inner(), &[0], &export()?)?)
}

fn await_answer(
    peer: &Stream,
    time: Duration,
    goes_on: &mut dyn FnMut() -> bool,
) -> io::Result<()> {
    const TURN: Duration = Duration::from_millis(50);
    let deadline = Deadline::after(time);
    while !poll::is_ready_by(peer.inner().as_fd(), deadline.within(TURN)) {
        if deadline.has_passed() || !goes_on() {
            return Err(io::Error::new(
                io::ErrorKind::TimedOut,
                "it does not answer, and may be stopped",
            ));
        }
    }
    Ok(())
}

/// Both ends greet and check their peer, and neither trusts the other to.
fn greet(
    peer: &Stream,
    time: Duration,
    goes_on: &mut dyn FnMut() -> bool,
) -> Result<(), NameError> {
    let credentials = peer.peer_creds().map_err(|error| match error.kind() {
        // How interprocess reports a process that has no id here.
        io::ErrorKind::ConnectionReset => {
            NameError::Refused("it is in another PID namespace".into())
        }
        _ => error.into(),
    })?;
    check_user(credentials.euid())?;
    let mut greeting = [0u64; 2];
    socket::send_signed(peer.inner(), bytemuck::bytes_of(&[MAGIC, LAYOUT_VERSION]))?;
    await_answer(peer, time, goes_on)?;
    let sender = socket::receive_signed(peer.inner(), bytemuck::bytes_of_mut(&mut greeting))?;
    match greeting {
        // Asked about a peer, gVisor tells of whoever asks. It does check who signs a message.
        [MAGIC, LAYOUT_VERSION] => check_user(sender),
        [MAGIC, theirs] => Err(NameError::Refused(format!(
            "it has layout {theirs}, and this build has {LAYOUT_VERSION}; use one release for both"
        ))),
        _ => Err(NameError::Refused("it is not a pickling-queue".into())),
    }
}

fn check_user(user: Option<u32>) -> Result<(), NameError> {
    let ours = process::user();
    if user == Some(ours) {
        return Ok(());
    }
    let user = user.map_or("an unknown user".into(), |user| format!("user {user}"));
    Err(NameError::Refused(format!("it runs as {user}, and this process as {ours}")))
}
