//! Giving pages back while other threads use the arena's lock.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::shm::tuning::IDLE_AFTER;
use crate::shm::{MemoryError, WaitFor, at_home};
use crate::sys::time::Deadline;
use crate::{PicklingQueue, Select};

#[test]
fn a_reader_that_wakes_to_find_the_lock_taken_gives_the_pages_back_later() {
    let _turn = crate::queue::tests::one_at_a_time();
    let test = |()| {
        let waits: [fn(&PicklingQueue<()>); 2] = [
            |queue| drop(queue.get()),
            |queue| {
                let mut select = Select::new();
                select.get(queue);
                select.ready();
            },
        ];
        for wait in waits {
            let queue = PicklingQueue::<()>::new().unwrap();
            let arena = at_home(|arena| Ok::<_, MemoryError>(arena.clone())).unwrap();
            drop(arena.allocate(8 << 20, WaitFor::Lock(Deadline::Never)).unwrap());
            let (heap, reading) = (arena.lock(Deadline::Never).unwrap(), queue.clone());
            let reader = std::thread::spawn(move || wait(&reading));
            std::thread::sleep(IDLE_AFTER + Duration::from_millis(500));
            drop(heap);

            let began = Instant::now();
            let resident = || Some(queue.stats()).map(|it| it.bytes_in_use + it.bytes_cached);
            while resident() > Some(4 << 20) {
                assert!(began.elapsed() < Duration::from_secs(60), "the pages never went back");
                std::thread::sleep(Duration::from_millis(10));
            }
            queue.shutdown().unwrap();
            reader.join().unwrap();
        }
    };
    crate::spawn((), test).unwrap().join().unwrap();
}

#[test]
fn a_reader_plans_to_wake_if_blocks_may_be_in_a_collectors_hands() {
    let _turn = crate::queue::tests::one_at_a_time();
    let test = |()| {
        let arena = at_home(|arena| Ok::<_, MemoryError>(arena.clone())).unwrap();
        assert_eq!(arena.wake_to_tidy_by(Deadline::Never, false), None);
        let _heap = arena.lock(Deadline::Never).unwrap();
        assert!(arena.wake_to_tidy_by(Deadline::Never, false).is_some());
    };
    crate::spawn((), test).unwrap().join().unwrap();
}

#[test]
fn a_pass_that_was_left_half_done_starts_over_once_the_arena_is_idle() {
    let _turn = crate::queue::tests::one_at_a_time();
    let test = |()| {
        let _queue = PicklingQueue::<()>::new().unwrap();
        let arena = at_home(|arena| Ok::<_, MemoryError>(arena.clone())).unwrap();
        drop(arena.allocate(16 << 20, WaitFor::Lock(Deadline::Never)).unwrap());
        arena.collect(Deadline::Never).unwrap();
        assert!(arena.bytes_cached() >= 16 << 20);
        arena.lock(Deadline::Never).unwrap().state.trim_below.store(1, Relaxed);
        std::thread::sleep(IDLE_AFTER);
        while arena.tidy_if_due() {}
        assert_eq!(arena.bytes_cached(), 0);
    };
    crate::spawn((), test).unwrap().join().unwrap();
}
