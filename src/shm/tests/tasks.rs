//! Async calls while another thread holds the arena's lock.

use std::cell::Cell;
use std::sync::mpsc::channel;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tokio::time::timeout;

use crate::pickle::Buffer;
use crate::shm::{MemoryError, at_home};
use crate::sys::time::Deadline;
use crate::{Broadcast, PicklingQueue, Pool};

/// Like a value that drains an iterator, it has nothing left for a second serialization.
struct Drained(Cell<Vec<u8>>);

impl Serialize for Drained {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0.take())
    }
}

impl<'de> Deserialize<'de> for Drained {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        serde_bytes::deserialize(deserializer).map(|bytes| Self(Cell::new(bytes)))
    }
}

#[test]
fn a_task_awaits_the_arenas_lock_and_leaves_the_runtime_free() {
    let _turn = crate::queue::tests::one_at_a_time();
    let test = |()| {
        let (queue, broadcast) =
            (PicklingQueue::<Drained>::new().unwrap(), Broadcast::<Buffer>::new(1).unwrap());
        let (subscriber, pool) = (
            broadcast.subscribe().unwrap(),
            Pool::builder().workers(1).build(|it: Buffer| it.len()).unwrap(),
        );
        pool.wait_ready(Duration::MAX).unwrap();
        let ((locked, is_locked), (release, released)) = (channel(), channel::<()>());
        std::thread::spawn(move || {
            let arena = at_home(|arena| Ok::<_, MemoryError>(arena.clone())).unwrap();
            let _heap = arena.lock(Deadline::Never).unwrap();
            locked.send(()).unwrap();
            let _ = released.recv();
        });
        is_locked.recv().unwrap();

        let large = Buffer::from(vec![7; 3 << 20]);
        let drained = Drained(large.to_vec().into());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let all = async {
                tokio::join!(
                    queue.put_async(&drained),
                    broadcast.put_async(&large),
                    pool.submit_async(large.clone())
                )
            };
            tokio::pin!(all);
            // Only this thread can release the lock, so a call that blocked on it would fail or hang.
            assert!(timeout(Duration::from_millis(50), &mut all).await.is_err());
            drop(release);
            let (put, published, job) = all.await;
            put.and(published).unwrap();
            assert_eq!(job.await.unwrap(), large.len());
        });
        assert!(
            queue.get().unwrap().0.take() == large[..]
                && subscriber.get().unwrap()[..] == large[..]
        );
    };
    crate::spawn((), test).unwrap().join().unwrap();
}
