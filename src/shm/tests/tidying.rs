//! Giving pages back while other threads use the arena's lock.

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
            queue.shutdown();
            reader.join().unwrap();
        }
    };
    crate::spawn((), test).unwrap().join().unwrap();
}
