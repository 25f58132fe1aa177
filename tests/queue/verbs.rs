//! The verbs that count, give back, or yield errors.

use std::time::Duration;

use pickling_queue::channel::{NameError, PartlyPut, Unsent};
use pickling_queue::{Broadcast, GetError, PicklingQueue, PutError, spawn_fallible};
use serde::{Deserialize, Serialize};

use crate::common::{PATIENCE, on_both, wait_until_asleep};

const BRIEF: Duration = Duration::from_millis(1);

#[test]
fn what_does_not_fit_is_counted_or_given_back() {
    on_both::<String>(|builder| {
        let (sender, receiver) = builder.capacity(3).build().unwrap().split();
        let (words, mut got) = (["a", "b", "c", "d"].map(String::from), Vec::new());
        assert!(matches!(receiver.try_recv_many(&mut got, 9), Err(GetError::Empty)));
        assert!(matches!(receiver.recv_many_timeout(&mut got, 9, BRIEF), Err(GetError::Timeout)));
        assert_eq!((sender.capacity(), receiver.is_full()), (Some(3), false));

        assert!(matches!(
            sender.try_send_many(&words),
            Err(PartlyPut { count: 3, error: PutError::Full, .. })
        ));
        assert!(sender.is_full() && receiver.is_full());
        let refused = sender.try_send_owned("e".into());
        assert!(
            matches!(refused, Err(Unsent { value, error: PutError::Full, .. }) if value == "e")
        );
        assert_eq!(receiver.try_recv_many(&mut got, 2).unwrap(), 2);
        let timed = sender.send_many_timeout(&words, BRIEF);
        assert!(matches!(timed, Err(PartlyPut { count: 2, error: PutError::Timeout, .. })));
        assert_eq!(receiver.recv_many_timeout(&mut got, 9, BRIEF).unwrap(), 3);
        assert_eq!(got.concat(), "abcab");
    });
    assert_eq!(PicklingQueue::<u8>::new().unwrap().capacity(), None);
}

#[test]
fn either_half_shuts_the_queue_down_and_wakes_the_other() {
    on_both::<u8>(|builder| {
        let (sender, receiver) = builder.clone().build().unwrap().split();
        let reader =
            spawn_fallible(receiver, |it| it.messages().collect::<Result<Vec<_>, _>>()).unwrap();
        sender.send(1).unwrap();
        wait_until_asleep(reader.pid());
        sender.shutdown().unwrap();
        assert_eq!(reader.join().unwrap(), [1]);

        let (sender, receiver) = builder.capacity(1).build().unwrap().split();
        sender.send(1).unwrap();
        let writer = spawn_fallible(sender, |it| it.send(2)).unwrap();
        wait_until_asleep(writer.pid());
        receiver.shutdown().unwrap();
        assert!(writer.join().unwrap_err().to_string().contains("shut down"));
        assert_eq!(receiver.messages().map(Result::unwrap).collect::<Vec<_>>(), [1]);
    });
}

#[test]
fn either_half_wakes_its_own_kind_by_shutting_down() {
    on_both::<u8>(|builder| {
        let (_sender, receiver) = builder.clone().build().unwrap().split();
        let readers = [(); 4].map(|()| spawn_fallible(receiver.clone(), |it| it.recv()).unwrap());
        readers.iter().for_each(|reader| wait_until_asleep(reader.pid()));
        receiver.shutdown().unwrap();
        for reader in readers {
            assert!(reader.join().unwrap_err().to_string().contains("shut down"));
        }

        for full in [builder.clone().capacity(1), builder.capacity_bytes(1)] {
            let (sender, receiver) = full.build().unwrap().split();
            sender.send(1).unwrap();
            let writers =
                [(); 3].map(|()| spawn_fallible(sender.clone(), |it| it.send(2)).unwrap());
            writers.iter().for_each(|writer| wait_until_asleep(writer.pid()));
            sender.shutdown().unwrap();
            for writer in writers {
                assert!(writer.join().unwrap_err().to_string().contains("shut down"));
            }
            assert_eq!(receiver.messages().map(Result::unwrap).collect::<Vec<_>>(), [1]);
        }
    });
}

#[derive(Serialize, Deserialize, Debug, PartialEq)]
struct Even(#[serde(deserialize_with = "even")] u8);

fn even<'de, D: serde::Deserializer<'de>>(from: D) -> Result<u8, D::Error> {
    Some(u8::deserialize(from)?).filter(|n| n % 2 == 0).ok_or(serde::de::Error::custom("it is odd"))
}

#[test]
fn a_message_that_does_not_decode_is_an_error_among_the_messages() {
    let (sender, receiver) = PicklingQueue::<Even>::new().unwrap().split();
    sender.send_many([2, 3, 4].map(Even)).unwrap();
    drop(sender);
    let all = Vec::from_iter(receiver.messages());
    assert!(matches!(all[..], [Ok(Even(2)), Err(GetError::Decode(_)), Ok(Even(4))]), "{all:?}");
}

#[test]
fn an_opener_may_start_before_the_creator() {
    let name = format!("late-{}", std::process::id());
    assert!(matches!(PicklingQueue::<u8>::open_timeout(&name, BRIEF), Err(NameError::NotFound(_))));
    assert!(matches!(Broadcast::<u8>::open_timeout(&name, BRIEF), Err(NameError::NotFound(_))));
    let ready = PicklingQueue::<()>::new().unwrap();
    let opener = spawn_fallible((name.clone(), ready.clone()), |(name, ready)| {
        ready.put(())?;
        anyhow::Ok(PicklingQueue::<u8>::open_timeout(&name, PATIENCE)?.put(7)?)
    });
    ready.get().unwrap();
    let queue = PicklingQueue::<u8>::create(&name).unwrap();
    opener.unwrap().join().unwrap();
    assert_eq!(queue.get().unwrap(), 7);
}
