//! Running out of each table, in an arena of its own that is small enough for that.

use std::io::{Read, Write};
use std::sync::Arc;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid};

use crate::shm::layout::Preamble;
use crate::shm::{Arena, Lease, MemoryError, WaitFor, registry};
use crate::sys::limits;
use crate::sys::time::Deadline;

const BLOCKS: usize = 2048;
const MEMBERS: usize = 16;

/// Runs `test` in a new process, which has no other threads and so may fork.
macro_rules! in_small_arena {
    ($test:expr) => {
        let _turn = crate::queue::tests::one_at_a_time();
        crate::spawn((), |()| $test(&small_arena())).unwrap().join().unwrap()
    };
}

fn small_arena() -> Arc<Arena> {
    let usual = Preamble::new(limits::pid_namespace().unwrap(), 64 << 20, u64::MAX, u64::MAX);
    let mut layout = Preamble { blocks: BLOCKS as u64, members: MEMBERS as u64, ..usual };
    layout.len = layout.offsets().heap + layout.span;
    registry::lock().add(Arena::with_layout(layout).unwrap())
}

#[test]
#[cfg(debug_assertions)]
fn the_tables_are_shrunk_only_on_request() {
    let layout = Preamble::new(0, 64 << 20, u64::MAX, u64::MAX);
    let is_asked = std::env::var_os("PICKLING_QUEUE_SHRINK_LIMITS").is_some();
    assert_eq!(layout.members, if is_asked { 128 } else { 4096 });
}

fn filled(arena: &Arc<Arena>, byte: u8, len: usize) -> Result<Lease, MemoryError> {
    let mut block = arena.allocate(len, WaitFor::Lock(Deadline::Never))?;
    block.bytes_mut().fill(byte);
    Ok(block.freeze())
}

#[allow(unsafe_code)]
fn fork(work: impl FnOnce() -> bool) -> Pid {
    // SAFETY: no other thread of this process holds a lock.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        // SAFETY: it ends the process.
        ForkResult::Child => unsafe { libc::_exit(i32::from(!work())) },
    }
}

fn idle_child() -> Pid {
    fork(|| {
        loop {
            std::thread::park()
        }
    })
}

fn end(child: Pid) {
    kill(child, Signal::SIGKILL).and_then(|()| waitpid(child, None)).unwrap();
}

#[test]
fn running_out_of_blocks_is_an_error_that_passes() {
    in_small_arena!(|arena| {
        for _ in 0..3 {
            let fill = |n: usize| filled(arena, n as u8, 1 + n * 37 % 5000).unwrap();
            let held = Vec::from_iter((1..BLOCKS).map(fill));
            assert!(matches!(filled(arena, 0, 1), Err(MemoryError::Leases { leases: BLOCKS })));
            assert!((1..).zip(&held).all(|(n, it)| it.bytes().iter().all(|&byte| byte == n as u8)));
        }
        assert_eq!(arena.usage().in_use, 0);
    });
}

#[test]
fn the_places_of_dead_children_serve_any_number_of_later_ones() {
    in_small_arena!(|arena| {
        let held = filled(arena, 7, 10_000).unwrap();
        for _ in 0..10 * MEMBERS {
            let child = fork(|| filled(arena, 9, 10_000).is_ok() && held.bytes() == [7; 10_000]);
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        }
        assert_eq!((arena.usage().in_use, arena.usage().processes), (10_000, 1));
    });
}

#[test]
fn a_child_with_no_place_keeps_its_blocks_and_takes_a_place_once_there_is_one() {
    in_small_arena!(|arena| {
        let others = filled(arena, 0, 1).map(|_held| [(); MEMBERS - 1].map(|()| idle_child()));
        let held = filled(arena, 7, 10_000).unwrap();
        let (mut ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        let child = fork(|| {
            let mut pause = || theirs.write_all(&[0]).and_then(|()| theirs.read_exact(&mut [0]));
            let refused = filled(arena, 9, 10_000);
            pause().unwrap();
            let served = filled(arena, 9, 10_000).is_ok();
            pause().unwrap();
            matches!(refused, Err(MemoryError::Processes { processes: MEMBERS }))
                && served
                && held.bytes() == [7; 10_000]
        });
        drop(held);
        let churn =
            || (0..20).for_each(|_| drop((filled(arena, 0xff, 10_000).unwrap(), arena.usage())));
        ours.read_exact(&mut [0]).unwrap();
        churn();
        others.unwrap().into_iter().for_each(end);
        ours.write_all(&[0]).and_then(|()| ours.read_exact(&mut [0])).unwrap();
        churn();
        // Garbage is freed again, and the child still has what it inherited.
        assert_eq!(arena.usage().in_use, 10_000);
        ours.write_all(&[0]).unwrap();
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        assert_eq!(arena.usage().in_use, 0);
    });
}

#[test]
fn what_a_child_with_no_place_held_comes_back_when_it_dies() {
    in_small_arena!(|arena| {
        let children = filled(arena, 0, 100).map(|_held| [(); MEMBERS + 3].map(|()| idle_child()));
        assert_eq!(arena.usage().in_use, 100);
        children.unwrap().into_iter().for_each(end);
        assert_eq!((arena.usage().in_use, arena.usage().processes), (0, 1));
    });
}

#[test]
fn a_steady_stream_of_like_sizes_makes_few_blocks_under_the_lock() {
    in_small_arena!(|arena: &Arc<Arena>| {
        let mut waiting = std::collections::VecDeque::new();
        for number in 0..5000 {
            waiting.truncate(7);
            waiting.push_front(filled(arena, 1, (100 << 10) - number % 4000).unwrap());
        }
        // Housekeeping comes just after an allocation, when this stream has no garbage.
        let counted = arena.lock_counts().1;
        assert_eq!(counted, 8);
    });
}
