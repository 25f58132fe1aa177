//! Queues that unrelated programs join by name.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use nix::sched::CloneFlags;
use nix::unistd::{Uid, geteuid, seteuid};
use pickling_queue::channel::NameError;
use pickling_queue::{GetError, PicklingQueue, Reduced, SharedTensor, Tensor};
use regex::Regex;

use crate::common::*;

fn unique(word: &str) -> String {
    format!("{word}-{}", std::process::id())
}

fn address(name: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("pickling-queue/{}/{name}", geteuid())).unwrap()
}

fn open_when_there<T, R>(name: &str) -> PicklingQueue<T, R> {
    let mut queue = None;
    eventually("the name exists", || {
        PicklingQueue::open(name).map(|opened| queue = Some(opened)).is_ok()
    });
    queue.unwrap()
}

/// The children here are forked before anything is made, so they share nothing but the name.
#[test]
fn unrelated_programs_share_tensors_and_a_reducer_table() {
    type Message = (Reduced<Regex>, Tensor);
    alone(|| {
        let name = unique("unrelated");
        let children = [false, true].map(|has_own_arena| {
            fork(|| {
                let _own = has_own_arena.then(|| filled(0, MIB));
                let queue = open_when_there::<Message, Patterns>(&name);
                let (tensor, before) = (filled(7, 8 * MIB), queue.stats().bytes_in_use);
                queue.put((Reduced(Regex::new("c.t").unwrap()), tensor.clone())).unwrap();
                assert!(has_own_arena || before > 8 << 20);
            })
        });
        let queue =
            PicklingQueue::<Message>::builder().reducers::<Patterns>().create(&name).unwrap();
        children.into_iter().for_each(Forked::join);
        for _ in 0..2 {
            let (pattern, tensor) = queue.try_get().unwrap();
            assert!(pattern.is_match("cat") && is_filled(&tensor, 7));
        }
    });
}

#[test]
fn a_shared_tensor_of_another_arena_is_refused_rather_than_copied() {
    alone(|| {
        let name = unique("foreign");
        let _creator = fork(|| drop(PicklingQueue::<SharedTensor>::create(&name).unwrap().get()));
        let weights = SharedTensor::zeros::<u8>(&[1]).unwrap();
        let queue: PicklingQueue<SharedTensor> = open_when_there(&name);
        assert_mentions(queue.put(weights).unwrap_err(), &["SharedTensor", "arena"]);
    });
}

#[test]
fn a_killed_creators_name_can_be_taken_again_though_its_child_lives() {
    alone(|| {
        let name = unique("killed");
        let creator = fork(|| {
            let queue = PicklingQueue::<u8>::create(&name).unwrap();
            let _child = fork(|| {
                queue.put(1).unwrap();
                eventually("it is told to go", || queue.len() == 2);
            });
            std::thread::sleep(PATIENCE);
        });
        let old: PicklingQueue<u8> = open_when_there(&name);
        assert_eq!(old.get().unwrap(), 1);
        assert!(matches!(PicklingQueue::<u8>::create(&name), Err(NameError::Taken(_))));
        drop(creator);
        assert!(matches!(PicklingQueue::<u8>::open(&name), Err(NameError::NotFound(_))));
        let new = PicklingQueue::<u8>::create(&name).unwrap();
        old.put_many([2, 3]).unwrap();
        assert!(new.is_empty());
    });
}

#[test]
fn a_name_counts_as_both_sides_until_it_is_given_up() {
    alone(|| {
        let name = unique("unlink");
        let (_, receiver) = PicklingQueue::<u8>::create(&name).unwrap().split();
        assert!(matches!(receiver.try_recv(), Err(GetError::Empty)));
        PicklingQueue::<u8>::open(&name).unwrap().put(1).unwrap();
        receiver.unlink();
        assert!(matches!(PicklingQueue::<u8>::open(&name), Err(NameError::NotFound(_))));
        assert_eq!(all_of(receiver), [1]);
        for bad in ["", "a\0b", &"x".repeat(81)] {
            assert!(matches!(PicklingQueue::<u8>::create(bad), Err(NameError::Invalid(_))));
        }
        PicklingQueue::<u8>::create(&"é/".repeat(26)).unwrap();
    });
}

/// The version of the shared-memory layout.
const LAYOUT: u64 = 7;

fn greeting(version: u64) -> Vec<u8> {
    [*b"pq-named", version.to_le_bytes()].concat()
}

/// All that the creator sends to a caller who says `greeting`. Descriptors would add one byte.
fn answer(address: &SocketAddr, greeting: &[u8]) -> Vec<u8> {
    answer_on(UnixStream::connect_addr(address).unwrap(), greeting)
}

fn answer_on(mut stream: UnixStream, greeting: &[u8]) -> Vec<u8> {
    use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

    let (pid, uid, gid) =
        (std::process::id() as i32, geteuid().as_raw(), nix::unistd::getegid().as_raw());
    let ours = nix::libc::ucred { pid, uid, gid }.into();
    let (parts, control) =
        ([std::io::IoSlice::new(greeting)], [ControlMessage::ScmCredentials(&ours)]);
    let (fd, mut answer) = (std::os::fd::AsRawFd::as_raw_fd(&stream), Vec::new());
    // A refusal may close the socket before either is done.
    let _ = sendmsg::<()>(fd, &parts, &control, MsgFlags::MSG_NOSIGNAL, None);
    let _ = stream.read_to_end(&mut answer);
    answer
}

#[test]
fn both_ends_refuse_another_layout() {
    let name = unique("layout");
    let queue = PicklingQueue::<u8>::create(&name).unwrap();
    assert_eq!(answer(&address(&name), &greeting(999)), greeting(LAYOUT));
    assert_eq!(answer(&address(&name), &greeting(LAYOUT)).len(), 17);
    drop(queue);

    let name = unique("mock-layout");
    let listener = UnixListener::bind_addr(&address(&name)).unwrap();
    std::thread::scope(|scope| {
        let mock = scope.spawn(|| {
            listener.accept().map(|(mut stream, _)| (stream.write_all(&greeting(999)), stream))
        });
        assert_mentions(
            PicklingQueue::<u8>::open(&name).unwrap_err(),
            &["layout 999", &format!("this build has {LAYOUT}")],
        );
        mock.join().unwrap().unwrap().0.unwrap();
    });
}

#[test]
#[ignore = "it needs root"]
fn both_ends_refuse_another_user_as_root() {
    alone(|| {
        let (real, mock) = (unique("user"), unique("mock-user"));
        let (_queue, addresses) =
            (PicklingQueue::<u8>::create(&real).unwrap(), [address(&real), address(&mock)]);
        assert!(geteuid().is_root(), "this test needs root");
        let become_nobody = || seteuid(Uid::from_raw(65_534)).unwrap();
        fork(|| {
            become_nobody();
            assert_eq!(answer(&addresses[0], &greeting(LAYOUT)), []);
        })
        .join();
        // As under gVisor, the kernel's word on the peer is wrong: it is who made the connection.
        fork(|| {
            let stream = UnixStream::connect_addr(&addresses[0]).unwrap();
            become_nobody();
            assert_eq!(answer_on(stream, &greeting(LAYOUT)), greeting(LAYOUT));
        })
        .join();
        let _squatter = fork(|| {
            become_nobody();
            let _listener = UnixListener::bind_addr(&addresses[1]).unwrap();
            std::thread::sleep(PATIENCE);
        });
        eventually("it listens", || UnixStream::connect_addr(&addresses[1]).is_ok());
        assert_mentions(PicklingQueue::<u8>::open(&mock).unwrap_err(), &["user 65534"]);
    });
}

#[test]
#[ignore = "it needs root"]
fn another_pid_namespace_is_refused_as_root() {
    alone(|| {
        let name = unique("namespace");
        let outsider = fork(|| {
            enter_namespace(CloneFlags::CLONE_NEWPID);
            fork(|| {
                let mut error = None;
                eventually("the name exists", || {
                    !matches!(
                        error.insert(PicklingQueue::<u8>::open(&name).unwrap_err()),
                        NameError::NotFound(_)
                    )
                });
                assert_mentions(error.unwrap(), &["PID namespace"]);
            })
            .join();
        });
        let _queue = PicklingQueue::<u8>::create(&name).unwrap();
        outsider.join();
    });
}

#[test]
#[ignore = "it needs root"]
fn a_name_is_not_found_from_another_network_namespace_and_the_error_says_so_as_root() {
    alone(|| {
        let name = unique("network");
        let _queue = PicklingQueue::<u8>::create(&name).unwrap();
        fork(|| {
            PicklingQueue::<u8>::open(&name).unwrap();
            enter_namespace(CloneFlags::CLONE_NEWNET);
            let error = PicklingQueue::<u8>::open(&name).unwrap_err();
            assert!(matches!(error, NameError::NotFound(_)));
            assert_mentions(error, &["same network namespace"]);
        })
        .join();
    });
}
