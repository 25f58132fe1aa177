//! What goes in comes out: once, whole and in order.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use pickling_queue::pickle::Value;
use pickling_queue::{GetError, PicklingQueue, PutError, Receiver, Sender, Tensor, spawn};
use serde::ser::SerializeTuple;
use serde_bytes::ByteBuf;

use crate::common::{MIB, all_of, alone, assert_mentions, filled, fork, on_both};

#[test]
fn handles_are_clone_send_and_sync_for_any_message() {
    fn check<T: Clone + Send + Sync>() {}
    check::<(PicklingQueue<std::rc::Rc<u8>>, Sender<*const u8>, Receiver<*const u8>, Tensor, Value)>(
    );
}

#[test]
fn every_size_around_each_boundary_arrives_whole() {
    on_both::<(String, ByteBuf)>(|builder| {
        let queue = builder.build().unwrap();
        let lens =
            || (0..300).chain(1000..1030).chain(8180..8200).chain(16_350..16_400).chain([MIB]);
        let text =
            |len: usize| String::from_iter((0..len).map(|at| char::from(b'a' + (at % 23) as u8)));
        let messages = || {
            lens().flat_map(|len| {
                [(text(len), ByteBuf::new()), (String::new(), text(len).into_bytes().into())]
            })
        };
        for message in messages() {
            queue.put(&message).unwrap();
            assert!(queue.get().unwrap() == message);
        }
        queue.put_many(messages()).unwrap();
        assert!(messages().all(|message| queue.try_get().unwrap() == message));
        let mut all = Vec::new();
        messages().for_each(|message| queue.put(message).unwrap());
        queue.get_many(&mut all, usize::MAX).unwrap();
        assert!(all.into_iter().eq(messages()));
    });
}

#[test]
fn a_message_may_use_a_queue_or_panic_half_way_through_its_encoding() {
    #[derive(serde::Deserialize, Debug, PartialEq)]
    struct Meddler(u32, u32);

    impl serde::Serialize for Meddler {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let mut pair = serializer.serialize_tuple(2)?;
            pair.serialize_element(&self.0)?;
            let other = PicklingQueue::<u32>::new().unwrap();
            other.put(self.1).unwrap();
            assert_ne!(self.1, 13);
            pair.serialize_element(&other.get().unwrap())?;
            pair.end()
        }
    }

    on_both::<Meddler>(|builder| {
        let queue = builder.build().unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| queue.put(Meddler(1, 13)))).is_err());
        queue.put(Meddler(2, 3)).unwrap();
        assert_eq!((queue.get().unwrap(), queue.len()), (Meddler(2, 3), 0));
    });
}

#[test]
fn a_hundred_thousand_puts_complete_before_the_first_get() {
    on_both::<u32>(|builder| {
        let queue = builder.build().unwrap();
        spawn(queue.clone(), |queue| (0..100_000).for_each(|n| queue.put(n).unwrap()))
            .unwrap()
            .join()
            .unwrap();
        assert_eq!(queue.len(), 100_000);
        // Puts go on while it drains, so the pipe and the log take turns.
        for n in 0..150_000 {
            assert_eq!(queue.get().unwrap(), n);
            if n % 3 == 0 {
                queue.put(100_000 + n / 3).unwrap();
            }
        }
        assert!(queue.is_empty() && matches!(queue.try_get(), Err(GetError::Empty)));
    });
}

#[test]
fn threads_workers_and_forks_each_get_their_share_in_order() {
    const EACH: u32 = 5000;
    type Message = (u8, u32);
    fn produce((sender, id): (Sender<Message>, u8)) {
        (0..EACH).for_each(|n| sender.send((id, n)).unwrap());
    }
    fn consume((receiver, results): (Receiver<Message>, PicklingQueue<Vec<Message>>)) {
        let got = all_of(receiver);
        let mut last = HashMap::new();
        assert!(got.iter().all(|&(id, n)| last.insert(id, n) < Some(n)));
        results.put(got).unwrap();
    }
    alone(|| {
        on_both(|builder| {
            let ((sender, receiver), results) =
                (builder.capacity(50).build().unwrap().split(), PicklingQueue::new().unwrap());
            let mut sender = Some(sender);
            let producing = fork(|| produce((sender.take().unwrap(), 0)));
            let workers = [
                spawn((sender.clone().unwrap(), 1), produce),
                spawn((receiver.clone(), results.clone()), consume),
            ];
            let consuming = fork(|| {
                drop(sender.take());
                consume((receiver.clone(), results.clone()));
            });
            std::thread::scope(|scope| {
                scope.spawn(|| produce((sender.unwrap(), 2)));
                consume((receiver, results.clone()));
            });
            workers.into_iter().for_each(|worker| worker.unwrap().join().unwrap());
            [producing, consuming].into_iter().for_each(|child| child.join());
            let mut all: Vec<Message> = (0..3).flat_map(|_| results.get().unwrap()).collect();
            all.sort_unstable();
            assert!(all.into_iter().eq((0..3).flat_map(|id| (0..EACH).map(move |n| (id, n)))));
        });
    });
}

#[test]
fn capacity_counts_messages() {
    on_both::<u8>(|builder| {
        let queue = builder.capacity(2).build().unwrap();
        queue.put_many([1, 2]).unwrap();
        assert!(matches!(queue.try_put(3), Err(PutError::Full)));
        assert!(matches!(queue.put_timeout(3, Duration::from_millis(5)), Err(PutError::Timeout)));
        std::thread::scope(|scope| {
            scope.spawn(|| queue.put_many(3..=200).unwrap());
            assert!((1..=200).all(|n| queue.len() <= 2 && queue.get().unwrap() == n));
        });
        assert!(matches!(queue.get_timeout(Duration::from_millis(5)), Err(GetError::Timeout)));
    });
}

#[test]
fn capacity_counts_bytes_and_an_empty_queue_takes_any_size() {
    on_both::<Tensor>(|builder| {
        let queue = builder.capacity_bytes(MIB).build().unwrap();
        queue.try_put(filled(1, 600_000)).unwrap();
        assert!(matches!(queue.try_put(filled(2, 600_000)), Err(PutError::Full)));
        queue.try_put(filled(3, 400_000)).unwrap();
        queue.get_many(&mut Vec::new(), 9).unwrap();
        queue.try_put(filled(4, 5 * MIB)).unwrap();
        assert!(matches!(queue.try_put(filled(5, 1)), Err(PutError::Full)));
        assert_eq!(queue.get().unwrap().len(), 5 * MIB);
    });
}

#[test]
fn the_wrong_type_is_consumed_and_the_queue_goes_on() {
    on_both::<Value>(|builder| {
        let name = format!("wrong-type-{}", std::process::id());
        let (loose, strict) =
            (builder.create(&name).unwrap(), PicklingQueue::<u8>::open(&name).unwrap());
        loose
            .put_many([
                "text".into(),
                Value::from(1),
                2.into(),
                Value::bytes(vec![0; MIB]),
                3.into(),
                4.into(),
            ])
            .unwrap();
        let error = strict.get().unwrap_err();
        assert!(matches!(&error, GetError::Decode(cause) if cause.offset() == Some(2)));
        assert_mentions(error, &["string \"text\"", "expected u8", "at byte 2"]);
        assert_eq!(strict.get().unwrap(), 1);

        let mut got = Vec::new();
        assert!(matches!(strict.get_many(&mut got, 3), Err(GetError::Decode(_))));
        assert_eq!(
            (strict.get_many(&mut got, 0).unwrap(), strict.get_many(&mut got, 9).unwrap()),
            (0, 1)
        );
        assert_eq!(got, [2, 3, 4]);

        loose.put_many([Value::none(), 5.into()]).unwrap();
        let got = Vec::from_iter(strict.split().1.try_iter());
        assert!(matches!(got[..], [Err(GetError::Decode(_)), Ok(5)]));
    });
}
