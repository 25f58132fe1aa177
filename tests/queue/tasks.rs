//! The async verbs.

use std::time::Duration;

use pickling_queue::{Broadcast, GetError, PicklingQueue, PutError, Tensor, spawn};
use tokio::time::timeout;

use crate::common::{PATIENCE, filled, is_filled, on_both};

fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { timeout(PATIENCE, future).await }).unwrap()
}

#[test]
fn tasks_on_one_thread_wait_for_each_other_without_blocking_it() {
    on_both::<u32>(|builder| {
        let (sender, receiver) = builder.capacity(1).build().unwrap().split();
        block_on(async {
            let producer = tokio::spawn(async move {
                for n in 0..500 {
                    sender.send_async(&n).await.unwrap();
                }
            });
            for n in 0..500 {
                assert_eq!(receiver.recv_async().await.unwrap(), n);
            }
            assert!(matches!(receiver.recv_async().await, Err(GetError::Disconnected)));
            producer.await.unwrap();
        });
    });
}

#[test]
fn cancelling_loses_and_repeats_nothing() {
    const COUNT: u32 = 300;
    const BRIEF: Duration = Duration::from_micros(200);
    fn dawdle(n: u32) {
        std::thread::sleep(Duration::from_millis(if n.is_multiple_of(20) { 10 } else { 0 }));
    }
    on_both::<(u32, Tensor)>(|builder| {
        let (queue, mut cancelled) = (builder.capacity(1).build().unwrap(), [0, 0]);
        let message = |n: u32| (n, filled(n as u8, 10_000));

        let producer = spawn(queue.clone(), |queue| {
            (0..COUNT)
                .inspect(|&n| dawdle(n))
                .try_for_each(|n| queue.put((n, filled(n as u8, 10_000))))
                .unwrap()
        });
        block_on(async {
            let mut next = 0;
            while next < COUNT {
                match timeout(BRIEF, queue.get_async()).await.map(Result::unwrap) {
                    Ok((n, tensor)) => next += u32::from(n == next && is_filled(&tensor, n as u8)),
                    Err(_) => cancelled[0] += 1,
                }
            }
        });
        producer.unwrap().join().unwrap();

        let consumer = spawn(queue.clone(), |queue| {
            (0..COUNT).inspect(|&n| dawdle(n)).all(|n| queue.get().unwrap().0 == n)
        });
        block_on(async {
            for n in 0..COUNT {
                while timeout(BRIEF, queue.put_async(&message(n)))
                    .await
                    .map(Result::unwrap)
                    .is_err()
                {
                    cancelled[1] += 1;
                }
            }
        });
        assert!(consumer.unwrap().join().unwrap() && queue.is_empty());
        assert!(cancelled[0] > 0 && cancelled[1] > 0, "nothing was cancelled");
    });
}

#[test]
fn a_waiting_send_hears_of_a_shutdown_or_a_kill() {
    on_both::<u8>(|builder| {
        let queue = builder.clone().capacity(1).build().unwrap();
        queue.put(0).unwrap();
        let (sent, ()) = block_on(async {
            tokio::join!(queue.put_async(&1), async { queue.shutdown().unwrap() })
        });
        assert!(matches!(sent, Err(PutError::Shutdown)));

        let (sender, receiver) = builder.capacity(1).build().unwrap().split();
        sender.send(0).unwrap();
        let holder = spawn(receiver, |_receiver| std::thread::sleep(PATIENCE)).unwrap();
        let (sent, ()) = block_on(async {
            tokio::join!(sender.send_async(&1), async { holder.kill().unwrap() })
        });
        assert!(matches!(sent, Err(PutError::Disconnected)));
    });
}

#[test]
fn tasks_on_one_thread_publish_and_subscribe_without_blocking_it() {
    let broadcast = Broadcast::<u32>::new(2).unwrap();
    let subscribers = [0; 3].map(|_| broadcast.subscribe().unwrap());
    block_on(async {
        let brief = Duration::from_millis(1);
        assert!(timeout(brief, subscribers[0].get_async()).await.is_err());
        let readers = subscribers.map(|subscriber| {
            tokio::spawn(async move {
                for n in 0..500 {
                    assert_eq!(subscriber.get_async().await.unwrap(), n);
                }
                assert!(matches!(subscriber.get_async().await, Err(GetError::Disconnected)));
            })
        });
        for n in 0..500 {
            broadcast.put_async(&n).await.unwrap();
        }
        drop(broadcast);
        for reader in readers {
            reader.await.unwrap();
        }
    });
}

#[test]
fn an_awaited_put_carries_descriptors() {
    let (outer, inner) =
        (PicklingQueue::<PicklingQueue<u32>>::new().unwrap(), PicklingQueue::<u32>::new().unwrap());
    block_on(outer.put_async(&inner)).unwrap();
    outer.get().unwrap().put(7).unwrap();
    assert_eq!(inner.try_get().unwrap(), 7);
}
