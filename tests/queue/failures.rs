//! Faults that users have met in other queues. `src/queue/tests/crashes.rs` has a kill at every step.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::pthread::{pthread_kill, pthread_self};
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use pickling_queue::{
    GetError, JoinError, PicklingQueue, PutError, Reduced, Select, Tensor, TensorMut,
    set_memory_limit, spawn,
};
use serde_bytes::ByteBuf;

use crate::common::*;

fn stop(pid: u32) {
    kill(Pid::from_raw(pid as i32), Signal::SIGSTOP).unwrap();
    waitpid(Pid::from_raw(pid as i32), Some(WaitPidFlag::WUNTRACED)).unwrap();
}

#[test]
fn killing_the_first_of_two_waiting_readers_leaves_all_to_the_other() {
    on_both::<u8>(|builder| {
        let queue = builder.build().unwrap();
        let [first, mut second] = [0, 1].map(|_| {
            let reader = spawn(queue.clone(), |queue| {
                Vec::from_iter((0..100).map(|_| queue.get().unwrap()))
            });
            reader.inspect(|reader| wait_until_asleep(reader.pid())).unwrap()
        });
        first.kill().unwrap();
        assert!(matches!(first.join(), Err(JoinError::Killed { .. })));
        (0..100).for_each(|n| queue.put(n).unwrap());
        assert_eq!(second.join_timeout(PATIENCE).unwrap(), Vec::from_iter(0..100));
    });
}

#[test]
fn killing_a_writer_in_a_large_message_tears_nothing() {
    on_both::<(u8, ByteBuf)>(|builder| {
        let queue = builder.capacity(4).build().unwrap();
        for round in 1..=10 {
            let writer = spawn(queue.clone(), |queue| {
                let large = (0, ByteBuf::from(vec![7; 10 * MIB]));
                while queue.put(&large).is_ok() {}
            });
            let whole = |(number, bytes): (u8, ByteBuf)| {
                assert!(bytes == vec![7; if number == 0 { 10 * MIB } else { 1 }]);
                number
            };
            whole(queue.get().unwrap());
            thread::sleep(Duration::from_micros(300 * round));
            kill_and_join(writer.unwrap());
            thread::scope(|scope| {
                scope.spawn(|| (1..=20).for_each(|n| queue.put((n, ByteBuf::from([7]))).unwrap()));
                let numbers =
                    std::iter::repeat_with(|| whole(queue.get_timeout(PATIENCE).unwrap()));
                assert!(numbers.filter(|&number| number != 0).take(20).eq(1..=20));
            });
        }
    });
}

#[test]
fn a_woken_reader_that_dies_leaves_its_message_to_a_sleeping_one() {
    on_both::<u8>(|builder| {
        let queue = builder.build().unwrap();
        let [first, mut second] = [0, 1].map(|_| {
            let reader = spawn(queue.clone(), |queue| queue.get().unwrap());
            reader.inspect(|reader| wait_until_asleep(reader.pid())).unwrap()
        });
        stop(first.pid());
        queue.put(7).unwrap();
        first.kill().unwrap();
        assert_eq!(second.join_timeout(PATIENCE).unwrap(), 7);
    });
}

#[test]
fn a_capacity_of_one_is_still_one_after_many_kills() {
    on_both::<u8>(|builder| {
        let queue = builder.capacity(1).build().unwrap();
        for _ in 0..40 {
            let peer = spawn::<_, ()>(queue.clone(), |queue| {
                loop {
                    drop((queue.try_put(1), queue.try_get()));
                }
            });
            eventually("the peer is busy", || queue.try_get().is_ok());
            kill_and_join(peer.unwrap());
            drop(queue.try_get());
            queue.try_put(2).unwrap();
            assert!(matches!(queue.try_put(3), Err(PutError::Full)));
            assert_eq!(queue.try_get().unwrap(), 2);
        }
    });
}

#[test]
fn a_value_that_cannot_be_encoded_leaves_nothing_behind() {
    struct Unknown;
    alone(|| {
        on_both::<(Tensor, ByteBuf, Option<Reduced<Unknown>>)>(|builder| {
            let queue = builder.build().unwrap();
            let before = (queue.stats().bytes_in_use, open_descriptors());
            let message = |last| (filled(1, MIB), ByteBuf::from(vec![2; MIB]), last);
            let error = queue.put(message(Some(Reduced(Unknown)))).unwrap_err();
            assert!(matches!(error, PutError::Encode(_)));
            assert_mentions(error, &["no reducer", "Unknown"]);
            queue.put_many([message(None), message(Some(Reduced(Unknown)))]).unwrap_err();
            assert!(queue.is_empty() && (queue.stats().bytes_in_use, open_descriptors()) == before);
            queue.put(message(None)).unwrap();
            assert!(is_filled(&queue.get().unwrap().0, 1));
        });
    });
}

#[test]
fn a_child_that_put_a_megabyte_can_be_joined_before_it_is_read() {
    on_both::<String>(|builder| {
        let queue = builder.build().unwrap();
        spawn(queue.clone(), |queue| queue.put("x".repeat(MIB)).unwrap())
            .unwrap()
            .join_timeout(PATIENCE)
            .unwrap();
        assert!(queue.try_get().unwrap() == "x".repeat(MIB));
    });
}

#[test]
fn readers_that_do_not_wait_never_see_empty_while_items_remain() {
    on_both::<u32>(|builder| {
        let (queue, go) = (builder.build().unwrap(), PicklingQueue::<()>::new().unwrap());
        queue.put_many(0..40_000).unwrap();
        let readers = [0; 4].map(|_| {
            let reader = spawn((queue.clone(), go.clone()), |(queue, go)| {
                go.get().unwrap();
                let mut count = 0;
                loop {
                    match queue.try_get() {
                        Err(GetError::Empty) => return (count, queue.len()),
                        got => count += got.map(|_| 1).unwrap(),
                    }
                }
            });
            reader.inspect(|reader| wait_until_asleep(reader.pid())).unwrap()
        });
        go.put_many([(); 4]).unwrap();
        let results = readers.map(|reader| reader.join().unwrap());
        assert_eq!(
            (results.iter().map(|r| r.0).sum::<u32>(), results.map(|r| r.1)),
            (40_000, [0; 4])
        );
    });
}

#[test]
fn forking_while_another_thread_puts_hangs_and_repeats_nothing() {
    alone(|| {
        on_both::<(u32, Tensor)>(|builder| {
            let (queue, held, done) =
                (builder.capacity(16).build().unwrap(), filled(9, MIB), AtomicBool::new(false));
            let message = |number: u32| (number, filled(number as u8, 20_000));
            let mut got = thread::scope(|scope| {
                let putter = scope.spawn(|| {
                    (1000..)
                        .take_while(|_| !done.load(SeqCst))
                        .try_for_each(|n| queue.put(message(n)))
                });
                let getter = scope.spawn(|| {
                    let messages = std::iter::from_fn(|| queue.get().ok());
                    Vec::from_iter(
                        messages
                            .inspect(|(n, tensor)| assert!(is_filled(tensor, *n as u8)))
                            .map(|(n, _)| n),
                    )
                });
                (0..200).for_each(|number| fork(|| queue.put(message(number)).unwrap()).join());
                done.store(true, SeqCst);
                putter.join().unwrap().unwrap();
                queue.shutdown().unwrap();
                getter.join().unwrap()
            });
            got.sort_unstable();
            assert!(
                got.len() > 200 && got.iter().copied().eq((0..200).chain(1000..).take(got.len()))
            );
            assert!(is_filled(&held, 9));
        });
    });
}

#[test]
fn harmless_signals_neither_end_a_wait_nor_prolong_it() {
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: i32) {
        HANDLED.fetch_add(1, SeqCst);
    }
    // Signals come far more often than this, so a wait that started afresh would never end.
    const TIMEOUT: Duration = Duration::from_millis(100);
    fn times_out(wait: impl FnOnce() -> bool) {
        let (waiter, done, start, before) =
            (pthread_self(), AtomicBool::new(false), Instant::now(), HANDLED.load(SeqCst));
        thread::scope(|scope| {
            scope.spawn(|| {
                eventually("the wait ends", || {
                    pthread_kill(waiter, Signal::SIGUSR1).is_err() || done.load(SeqCst)
                })
            });
            let timed_out = wait();
            done.store(true, SeqCst);
            assert!(timed_out && start.elapsed() >= TIMEOUT);
        });
        assert!(HANDLED.load(SeqCst) > before);
    }
    alone(|| {
        // SAFETY: the handler only adds to an atomic.
        unsafe { signal(Signal::SIGUSR1, SigHandler::Handler(count)) }.unwrap();
        on_both::<u8>(|builder| {
            let queue = builder.capacity(1).build().unwrap();
            times_out(|| matches!(queue.get_timeout(TIMEOUT), Err(GetError::Timeout)));
            let mut select = Select::new();
            select.get(&queue);
            times_out(|| select.ready_timeout(TIMEOUT).is_none());
            let mut late = spawn(queue.clone(), |queue| {
                thread::sleep(TIMEOUT);
                queue.put_many([1, 2, 3]).unwrap();
            });
            times_out(|| {
                queue.get().is_ok_and(|_| {
                    thread::sleep(TIMEOUT);
                    true
                })
            });
            eventually("it is full", || queue.len() == 1);
            times_out(|| matches!(queue.put_timeout(9, TIMEOUT), Err(PutError::Timeout)));
            times_out(|| {
                matches!(late.as_mut().unwrap().join_timeout(TIMEOUT), Err(JoinError::Timeout))
            });
            queue.get().unwrap();
            late.unwrap().join().unwrap();
        });
        set_memory_limit(3 * MIB as u64).unwrap();
        let _held = filled(0, 2 * MIB);
        times_out(|| TensorMut::empty_timeout::<u8>(&[2 * MIB], TIMEOUT).is_err());
    });
}

#[test]
fn shutdown_wakes_all_who_wait_and_keeps_what_was_queued() {
    on_both::<u8>(|builder| {
        let (empty, full) =
            (builder.clone().build().unwrap(), builder.capacity(2).build().unwrap());
        full.put_many([1, 2]).unwrap();
        let waiters = [0, 1].map(|_| {
            [
                spawn(empty.clone(), |queue| matches!(queue.get(), Err(GetError::Shutdown)))
                    .unwrap(),
                spawn(full.clone(), |queue| matches!(queue.put(3), Err(PutError::Shutdown)))
                    .unwrap(),
            ]
        });
        waiters.iter().flatten().for_each(|waiter| wait_until_asleep(waiter.pid()));
        empty.shutdown().unwrap();
        full.shutdown().unwrap();
        assert!(
            waiters.into_iter().flatten().all(|mut waiter| waiter.join_timeout(PATIENCE).unwrap())
        );
        assert!(matches!(empty.put(1), Err(PutError::Shutdown)));
        assert_eq!(all_of(full.split().1), [1, 2]);
    });
}
