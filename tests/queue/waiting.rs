//! Waiting through `poll` and `Select`, and what waiting costs.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use pickling_queue::{GetError, PicklingQueue, Select, Sender, spawn};

use crate::common::{
    PATIENCE, all_of, alone, eventually, kill_and_join, on_both, wait_until_asleep,
};

fn events(handle: &impl AsFd, millis: u16) -> PollFlags {
    let mut fds = [PollFd::new(handle.as_fd(), PollFlags::POLLIN)];
    poll(&mut fds, millis).unwrap();
    fds[0].revents().unwrap()
}

#[test]
fn the_descriptor_is_readable_exactly_while_a_message_is_pending() {
    on_both::<String>(|builder| {
        let queue = builder.build().unwrap();
        queue.put(String::new()).and_then(|()| queue.put(String::new())).unwrap();
        queue.get_many(&mut Vec::new(), 2).unwrap();
        for count in [1, 2, 1000] {
            assert!(events(&queue, 0).is_empty());
            (0..count).for_each(|n| queue.put("x".repeat(n % 300)).unwrap());
            for _ in 0..count {
                assert_eq!(events(&queue, 0), PollFlags::POLLIN);
                queue.try_get().unwrap();
            }
        }
        assert!(events(&queue, 0).is_empty());
    });
}

#[test]
fn poll_never_wakes_for_nothing_and_reports_the_hangup() {
    alone(|| {
        on_both::<u32>(|builder| {
            let (sender, receiver) = builder.capacity(1).build().unwrap().split();
            let worker =
                spawn(sender, |sender| (0..3000).for_each(|n| sender.send(n).unwrap())).unwrap();
            for n in 0..3000 {
                assert!(events(&receiver, u16::MAX).contains(PollFlags::POLLIN));
                assert_eq!(receiver.try_recv().unwrap(), n);
            }
            worker.join().unwrap();
            assert_eq!(events(&receiver, 0), PollFlags::POLLHUP);
        });
    });
}

#[test]
fn select_wakes_for_a_message_a_disconnection_or_a_shutdown() {
    on_both::<u8>(|builder| {
        let (numbers_in, numbers) = builder.build().unwrap().split();
        let words = PicklingQueue::<String>::new().unwrap();
        let (heard, hearing) = PicklingQueue::<usize>::new().unwrap().split();
        let worker = spawn((numbers, words.clone(), heard), |(numbers, words, heard)| {
            let mut select = Select::new();
            assert_eq!((select.recv(&numbers), select.get(&words)), (0, 1));
            assert_eq!(
                (select.try_ready(), select.ready_timeout(Duration::from_millis(2))),
                (None, None)
            );
            heard.send(9).unwrap();
            for _ in 0..4 {
                let index = select.ready();
                match if index == 0 {
                    numbers.try_recv().map(drop)
                } else {
                    words.try_get().map(drop)
                } {
                    Err(GetError::Disconnected | GetError::Shutdown) => select.remove(index),
                    got => got.unwrap(),
                }
                heard.send(index).unwrap();
            }
        });
        let (worker, mut numbers_in) = (worker.unwrap(), Some(numbers_in));
        assert_eq!(hearing.recv().unwrap(), 9);
        for (step, index) in [1, 0, 0, 1].into_iter().enumerate() {
            wait_until_asleep(worker.pid());
            match step {
                0 => words.put(String::new()).unwrap(),
                1 => numbers_in.as_ref().unwrap().send(1).unwrap(),
                2 => numbers_in = None,
                _ => words.shutdown().unwrap(),
            }
            assert_eq!(hearing.recv_timeout(PATIENCE).unwrap(), index);
        }
        worker.join().unwrap();
    });
}

#[test]
fn select_serves_ready_queues_in_turn() {
    let queues = [0, 1, 2].map(|_| PicklingQueue::<u8>::new().unwrap());
    let mut select = Select::new();
    for queue in &queues {
        queue.put(0).unwrap();
        select.get(queue);
    }
    assert_eq!([0; 5].map(|_| select.ready()), [0, 1, 2, 0, 1]);
}

#[test]
fn an_idle_process_is_never_scheduled() {
    on_both::<u8>(|builder| {
        let (empty, full) =
            (builder.clone().build().unwrap(), builder.capacity(1).build().unwrap());
        let reader = spawn(empty.clone(), |queue| drop(queue.get())).unwrap();
        let writer = spawn(full.clone(), |queue| drop(queue.put_many([1, 2]))).unwrap();
        let switches = || {
            [reader.pid(), writer.pid()].map(|pid| {
                wait_until_asleep(pid);
                let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
                status.lines().filter(|line| line.contains("ctxt_switches")).collect::<String>()
            })
        };
        let before = switches();
        std::thread::sleep(Duration::from_millis(300));
        assert_eq!(switches(), before);
        [empty, full].iter().for_each(|queue| queue.shutdown().unwrap());
        [reader, writer].into_iter().for_each(|worker| worker.join().unwrap());
    });
}

#[test]
fn a_crowd_of_sleepers_gets_every_message_and_then_the_disconnection() {
    on_both::<u32>(|builder| {
        let (sender, receiver) = builder.build().unwrap().split();
        let readers = [(); 8].map(|()| spawn(receiver.clone(), all_of).unwrap());
        let mut numbers = 0..;
        for burst in [1, 2, 7, 8, 9, 300, 1] {
            readers.iter().for_each(|reader| wait_until_asleep(reader.pid()));
            sender.send_many(numbers.by_ref().take(burst)).unwrap();
            eventually("all are taken", || sender.is_empty());
        }
        readers.iter().for_each(|reader| wait_until_asleep(reader.pid()));
        drop(sender);
        let mut got = readers.map(|reader| reader.join().unwrap()).concat();
        got.sort_unstable();
        assert_eq!(got, Vec::from_iter(0..numbers.start));
    });
}

#[test]
fn readers_killed_in_their_sleep_stop_counting_as_a_crowd() {
    let queue = PicklingQueue::<u8>::new().unwrap();
    let sleeper = || {
        let reader = spawn(queue.clone(), |queue| drop(queue.get())).unwrap();
        wait_until_asleep(reader.pid());
        reader
    };
    [(); 5].map(|()| sleeper()).into_iter().for_each(kill_and_join);
    queue.stats();
    let reader = sleeper();
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", reader.pid())).unwrap();
    let mut kinds = descriptors.map(|fd| std::fs::read_link(fd.unwrap().path()).unwrap());
    assert!(kinds.all(|kind| kind != std::path::Path::new("anon_inode:[eventpoll]")));
    kill_and_join(reader);
}

#[test]
fn a_small_writer_gets_the_room_that_large_ones_cannot_use() {
    on_both::<String>(|builder| {
        for _ in 0..10 {
            let (sender, receiver) = builder.clone().capacity_bytes(1000).build().unwrap().split();
            sender.send_many(["x".repeat(450), "x".repeat(450)]).unwrap();
            let [mut small, large @ ..] = [200, 900, 900].map(|len| {
                let send =
                    |(sender, len): (Sender<String>, usize)| sender.send("y".repeat(len)).is_ok();
                spawn((sender.clone(), len), send)
                    .inspect(|it| wait_until_asleep(it.pid()))
                    .unwrap()
            });
            receiver.recv().unwrap();
            assert!(small.join_timeout(PATIENCE).unwrap());
            drop(receiver);
            assert_eq!(large.map(|writer| writer.join().unwrap()), [false; 2]);
        }
    });
}
