//! A plain pickling pipe, as Python's standard library has.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::pickle::{self, Decoder, Encoder, ReducerSet, Standard};
use crate::sys::time::Deadline;
use crate::sys::{pipe, poll};

/// One end of a one-to-one pipe of pickles, framed as `multiprocessing.connection` frames them.
///
/// It lets Rust talk to a Python process that has only the standard library. It has no locks, no
/// shared memory and no recovery: every byte goes through the descriptors, and `send` waits while
/// they are full.
///
/// ```
/// use pickling_queue::Connection;
/// use std::process::{Command, Stdio};
///
/// let script = "from multiprocessing.connection import Connection as C; C(1).send(sum(C(0).recv()))";
/// let mut python = Command::new("python3")
///     .args(["-c", script])
///     .stdin(Stdio::piped())
///     .stdout(Stdio::piped())
///     .spawn()?;
///
/// let mut pipe = Connection::new(python.stdout.take().unwrap(), python.stdin.take().unwrap());
/// pipe.send(&vec![1, 2, 3])?;
/// assert_eq!(pipe.recv::<i32>()?, 6);
/// python.wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Connection<R = Standard> {
    reader: File,
    writer: File,
    table: PhantomData<fn() -> R>,
}

/// A [`Connection`] could not send or receive.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectionError {
    /// The other end is closed, and no message was cut short.
    #[error("the other end of the connection is closed")]
    Disconnected,
    /// The value could not be pickled. Nothing was sent.
    #[error("cannot encode the message: {0}")]
    Encode(pickle::Error),
    /// The message does not decode as this type. It is consumed, and the connection goes on.
    #[error("cannot decode the message: {0}")]
    Decode(pickle::Error),
    /// A message was cut short or badly framed, or a system call failed.
    #[error("the connection is broken: {0}")]
    Io(#[from] io::Error),
}

impl Connection {
    /// A connection that reads from one blocking descriptor and writes to another.
    pub fn new(reader: impl Into<OwnedFd>, writer: impl Into<OwnedFd>) -> Self {
        Self { reader: reader.into().into(), writer: writer.into().into(), table: PhantomData }
    }

    /// A connection on one blocking socket, such as an end of Python's `Pipe()`.
    pub fn from_socket(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = socket.into();
        Ok(Self::new(socket.try_clone()?, socket))
    }

    /// Two connections, each of which receives what the other sends.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = UnixStream::pair()?;
        Ok((Self::from_socket(one)?, Self::from_socket(other)?))
    }
}

impl<R: ReducerSet> Connection<R> {
    /// Sets the reducer table.
    pub fn reducers<S: ReducerSet>(self) -> Connection<S> {
        Connection { reader: self.reader, writer: self.writer, table: PhantomData }
    }

    /// Sends `value`, for Python's `recv`.
    pub fn send<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), ConnectionError> {
        let pickle = Encoder::new().reducers::<R>().to_vec(value);
        self.send_bytes(&pickle.map_err(ConnectionError::Encode)?)
    }

    /// Waits for what Python's `send` sent.
    pub fn recv<T: DeserializeOwned>(&mut self) -> Result<T, ConnectionError> {
        let pickle = self.recv_bytes()?;
        Decoder::new().reducers::<R>().from_slice(&pickle).map_err(ConnectionError::Decode)
    }

    /// Sends bytes as one message, for Python's `recv_bytes`.
    pub fn send_bytes(&mut self, bytes: &[u8]) -> Result<(), ConnectionError> {
        match pipe::write_all(&self.writer, &header(bytes.len()), bytes) {
            Err(error) if is_closed(&error) => Err(ConnectionError::Disconnected),
            sent => Ok(sent?),
        }
    }

    /// Waits for a message, and returns its bytes.
    pub fn recv_bytes(&mut self) -> Result<Vec<u8>, ConnectionError> {
        let mut short = [0; 4];
        match self.reader.read_exact(&mut short[..1]) {
            Err(error) if is_closed(&error) => return Err(ConnectionError::Disconnected),
            first => first.and_then(|()| self.reader.read_exact(&mut short[1..]))?,
        }
        let len = match i32::from_be_bytes(short) {
            len @ 0.. => len as u64,
            -1 => {
                let mut long = [0; 8];
                self.reader.read_exact(&mut long)?;
                u64::from_be_bytes(long)
            }
            len => return Err(broken(format!("a message cannot have {len} bytes"))),
        };
        // Memory grows with the bytes that really come, not with the length that was claimed.
        let mut bytes = Vec::with_capacity(len.min(1 << 20) as usize);
        match (&mut self.reader).take(len).read_to_end(&mut bytes)? {
            read if read as u64 == len => Ok(bytes),
            read => Err(broken(format!("a message of {len} bytes ends after {read}"))),
        }
    }

    /// Waits up to `timeout`, and says whether a message has begun or the other end has closed.
    pub fn poll(&self, timeout: Duration) -> bool {
        poll::is_ready_by(self.reader.as_fd(), Deadline::after(timeout))
    }
}

/// A big-endian `i32`, or from 2 GiB, -1 and a big-endian `u64`.
fn header(len: usize) -> Vec<u8> {
    match i32::try_from(len) {
        Ok(len) => len.to_be_bytes().into(),
        Err(_) => [&(-1i32).to_be_bytes()[..], &(len as u64).to_be_bytes()].concat(),
    }
}

fn is_closed(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

fn broken(problem: String) -> ConnectionError {
    io::Error::new(io::ErrorKind::InvalidData, problem).into()
}

/// The descriptor that it reads from.
impl<R> AsFd for Connection<R> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

impl<R> fmt::Debug for Connection<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("reader", &self.reader)
            .field("writer", &self.writer)
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::header;

    #[test]
    fn long_header_starts_at_two_gibibytes() {
        assert_eq!(header((1 << 31) - 1), [0x7f, 0xff, 0xff, 0xff]);
        assert_eq!(header(1 << 31), [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0, 0x80, 0, 0, 0]);
    }
}
