//! `Connection`, against the real `multiprocessing.connection`.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use pickling_queue::channel::ConnectionError;
use pickling_queue::{Connection, Reduced};
use regex::Regex;

use crate::common::{MIB, PATIENCE, Patterns, assert_mentions, python_command};

#[test]
fn rust_talks_to_the_standard_library_on_a_socket() {
    let script = "
from multiprocessing.connection import Connection
pipe = Connection(0)
pattern, text = pipe.recv()
pipe.send(pattern.findall(text))
pipe.send('not a number')
for _ in range(3):
    pipe.send_bytes(pipe.recv_bytes()[::-1])";
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut child = python_command(script).stdin(OwnedFd::from(theirs)).spawn().unwrap();
    let mut pipe = Connection::from_socket(ours).unwrap().reducers::<Patterns>();

    assert!(!pipe.poll(Duration::from_millis(1)));
    assert!(matches!(pipe.send(&Reduced(0u8)), Err(ConnectionError::Encode(_))));
    pipe.send(&(Reduced(Regex::new("c.t").unwrap()), "cat dog cut")).unwrap();
    assert!(pipe.poll(PATIENCE));
    assert_eq!(pipe.recv::<Vec<String>>().unwrap(), ["cat", "cut"]);
    assert!(matches!(pipe.recv::<u8>(), Err(ConnectionError::Decode(_))));
    for len in [0, 1, 3 * MIB] {
        let bytes = Vec::from_iter((0..len).map(|at| at as u8));
        pipe.send_bytes(&bytes).unwrap();
        assert!(pipe.recv_bytes().unwrap().iter().eq(bytes.iter().rev()));
    }
    assert!(child.wait().unwrap().success());
    assert!(matches!(pipe.recv_bytes(), Err(ConnectionError::Disconnected)));
}

#[test]
fn long_headers_are_read_and_bad_frames_are_named() {
    let read = |bytes: &[u8]| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(bytes).unwrap();
        drop(writer);
        Connection::from_socket(reader).unwrap().recv_bytes()
    };
    assert_eq!(read(b"\xff\xff\xff\xff\0\0\0\0\0\0\0\x02hi").unwrap(), b"hi");
    assert_mentions(read(b"\xff\xff\xff\xff\x7f\0\0\0\0\0\0\0hi").unwrap_err(), &["ends after 2"]);
    assert_mentions(read(b"\xff\xff\xff\xfe").unwrap_err(), &["cannot have -2 bytes"]);
    assert!(matches!(read(b"\0\0"), Err(ConnectionError::Io(_))));
}

#[test]
fn a_pair_works_both_ways() {
    let (mut one, mut other) = Connection::pair().unwrap();
    one.send("ping").and_then(|()| other.send(&7)).unwrap();
    assert_eq!((other.recv::<String>().unwrap(), one.recv::<u8>().unwrap()), ("ping".into(), 7));
}
