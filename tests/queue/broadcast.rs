//! The broadcast, as its users see it.

use std::time::Duration;

use pickling_queue::channel::NameError;
use pickling_queue::{
    Broadcast, GetError, PicklingQueue, PutError, Sender, SharedTensor, Tensor, spawn,
};

use crate::common::{
    PATIENCE, alone, assert_mentions, filled, fork, is_filled, kill_and_join, open_descriptors,
    wait_until_asleep,
};

const BRIEF: Duration = Duration::from_millis(20);
const MB: usize = 1 << 20;

fn in_use() -> u64 {
    pickling_queue::stats().unwrap().bytes_in_use
}

#[test]
fn all_subscribers_get_all_messages_of_all_publishers_in_one_order() {
    const EACH: u32 = 3000;
    let broadcast = Broadcast::<(u8, u32)>::new(4).unwrap();
    let listen = |broadcast: Broadcast<(u8, u32)>| {
        let subscriber = broadcast.subscribe().unwrap();
        drop(broadcast);
        let mut got = Vec::from_iter(subscriber.iter());
        assert!(matches!(got.pop(), Some(Err(GetError::Disconnected))));
        Vec::from_iter(got.into_iter().map(Result::unwrap))
    };
    let subscribers = [0; 3].map(|_| spawn(broadcast.clone(), listen).unwrap());
    broadcast.wait_for_subscribers(3, PATIENCE).unwrap();
    let publish = |(broadcast, who): (Broadcast<(u8, u32)>, u8)| {
        (0..EACH).for_each(|number| broadcast.put((who, number)).unwrap());
    };
    let publishers = [0, 1].map(|who| spawn((broadcast.clone(), who), publish).unwrap());
    drop(broadcast);
    let [first, second, third] = subscribers.map(|mut one| one.join_timeout(PATIENCE).unwrap());
    assert!(first == second && first == third);
    for (who, publisher) in (0..).zip(publishers) {
        publisher.join().unwrap();
        assert!(first.iter().filter(|it| it.0 == who).map(|it| it.1).eq(0..EACH));
    }
}

#[test]
fn messages_of_every_size_around_a_slots_arrive_whole() {
    let broadcast = Broadcast::<(String, Vec<Tensor>)>::new(2).unwrap();
    let (subscriber, tensor) = (broadcast.subscribe().unwrap(), filled(7, 10_000));
    let lengths = (0..600).chain(16_300..16_400).map(|len| (len, 0));
    for (len, tensors) in lengths.chain((0..500).map(|len| (len, 1))).chain([(0, 130), (0, 5000)]) {
        let text: String = ('a'..='z').cycle().skip(len).take(len).collect();
        broadcast.put((text.clone(), vec![tensor.clone(); tensors])).unwrap();
        let got = subscriber.try_get().unwrap();
        assert!(got.0 == text && got.1.len() == tensors && got.1.iter().all(|it| is_filled(it, 7)));
    }
}

#[test]
fn a_put_waits_for_the_slowest_and_only_while_that_is_subscribed() {
    let broadcast = Broadcast::<u32>::new(2).unwrap();
    (0..5).for_each(|number| broadcast.try_put(number).unwrap());
    let [quick, slow] = [0; 2].map(|_| broadcast.subscribe_late().unwrap());
    assert_eq!((quick.len(), quick.get().unwrap(), quick.get().unwrap()), (2, 3, 4));
    assert!(matches!(broadcast.try_put(5), Err(PutError::Full)));
    assert!(matches!(broadcast.put_timeout(5, BRIEF), Err(PutError::Timeout)));
    assert!(matches!(quick.try_get(), Err(GetError::Empty)) && quick.is_empty());
    assert!(matches!(quick.get_timeout(BRIEF), Err(GetError::Timeout)));
    assert_eq!(slow.get().unwrap(), 3);
    broadcast.try_put(5).unwrap();
    drop(slow);
    broadcast.try_put(6).unwrap();
    assert_eq!((broadcast.subscribers(), quick.get().unwrap(), quick.missed()), (1, 5, 0));
}

#[test]
fn a_subscriber_of_one_that_overwrites_accounts_for_every_message() {
    const COUNT: u64 = 5000;
    let broadcast = Broadcast::<(u64, Tensor)>::builder(1).overwrite(true).build().unwrap();
    let subscriber = broadcast.subscribe().unwrap();
    let publisher = spawn(broadcast, |broadcast| {
        (0..COUNT).for_each(|n| broadcast.try_put((n, filled(n as u8, 9000))).unwrap());
        broadcast.shutdown().unwrap();
    });
    let mut got = 0;
    for message in subscriber.iter() {
        let (number, tensor) = message.unwrap();
        assert!(is_filled(&tensor, number as u8) && number == got + subscriber.missed());
        got += 1;
    }
    assert_eq!(got + subscriber.missed(), COUNT);
    publisher.unwrap().join().unwrap();
}

#[test]
fn a_tensor_is_in_memory_once_and_only_while_it_is_kept_or_held() {
    alone(|| {
        let broadcast = Broadcast::<Tensor>::builder(2).overwrite(true).build().unwrap();
        let (subscribers, before) = ([0; 4].map(|_| broadcast.subscribe().unwrap()), in_use());
        let megabytes = || (in_use() - before) as usize / MB;
        broadcast.put(filled(1, 8 * MB)).unwrap();
        let [first, rest @ ..] = subscribers.each_ref().map(|one| one.get().unwrap());
        assert_eq!(megabytes(), 8);

        let mut own = first.into_mut().unwrap();
        own.as_mut_slice::<u8>().unwrap().fill(9);
        drop(own);
        (0..10).for_each(|_| broadcast.put(filled(2, MB)).unwrap());
        assert!(megabytes() == 10 && rest.iter().all(|tensor| is_filled(tensor, 1)));
        drop(rest);
        assert_eq!(megabytes(), 2);
    });
}

#[test]
fn memory_that_is_shared_on_purpose_stays_so() {
    let (broadcast, shared) =
        (Broadcast::new(1).unwrap(), SharedTensor::zeros::<u8>(&[4]).unwrap());
    broadcast.put(&shared).unwrap();
    let got: SharedTensor = broadcast.subscribe().unwrap().get().unwrap();
    assert_eq!(got.as_ptr::<u8>().unwrap(), shared.as_ptr::<u8>().unwrap());
}

#[test]
fn a_sleeping_publisher_goes_on_when_its_subscriber_is_killed() {
    let broadcast = Broadcast::<u32>::new(1).unwrap();
    let idler = spawn(broadcast.clone(), |broadcast| {
        let _subscriber = broadcast.subscribe().unwrap();
        std::thread::sleep(Duration::MAX);
    });
    broadcast.wait_for_subscribers(1, PATIENCE).unwrap();
    broadcast.put(0).unwrap();
    let mut publisher = spawn(broadcast.clone(), |broadcast| broadcast.put(1).unwrap()).unwrap();
    wait_until_asleep(publisher.pid());
    kill_and_join(idler.unwrap());
    publisher.join_timeout(PATIENCE).unwrap();
    assert_eq!(broadcast.subscribers(), 0);
    assert!(matches!(broadcast.wait_for_subscribers(1, BRIEF), Err(PutError::Timeout)));
}

#[test]
fn a_shutdown_ends_every_wait_once_what_is_kept_has_been_read() {
    let broadcast = Broadcast::<u32>::new(2).unwrap();
    broadcast.put(1).unwrap();
    broadcast.shutdown().unwrap();
    assert!(matches!(broadcast.put(2), Err(PutError::Shutdown)));
    assert!(matches!(broadcast.wait_for_subscribers(1, PATIENCE), Err(PutError::Shutdown)));
    let subscriber = broadcast.subscribe().unwrap();
    assert!(matches!((subscriber.get(), subscriber.get()), (Ok(1), Err(GetError::Shutdown))));
}

#[test]
fn a_message_of_another_type_is_an_error_and_the_next_follows() {
    let name = format!("mixed-{}", std::process::id());
    let numbers = Broadcast::<u32>::builder(4).create(&name).unwrap();
    Broadcast::<String>::open(&name).unwrap().put("one".to_string()).unwrap();
    numbers.put(2).unwrap();
    numbers.shutdown().unwrap();
    let got = Vec::from_iter(numbers.subscribe().unwrap().iter());
    assert!(matches!(got[..], [Err(GetError::Decode(_)), Ok(2)]));
}

#[test]
fn a_name_is_a_queues_or_a_broadcasts_and_never_opens_as_the_other() {
    let [first, second] = ["news", "jobs"].map(|it| format!("{it}-{}", std::process::id()));
    let broadcast = Broadcast::<u32>::builder(1).create(&first).unwrap();
    let _queue = PicklingQueue::<u32>::create(&second).unwrap();
    assert_mentions(PicklingQueue::<u32>::open(&first).unwrap_err(), &["is a broadcast"]);
    assert_mentions(Broadcast::<u32>::open(&second).unwrap_err(), &["is a queue"]);
    assert!(matches!(PicklingQueue::<u32>::create(&first), Err(NameError::Taken(_))));
    broadcast.unlink();
    assert!(matches!(Broadcast::<u32>::open(&first), Err(NameError::NotFound(_))));
}

#[test]
fn a_message_with_descriptors_is_refused_and_leaves_nothing() {
    let broadcast = Broadcast::<Sender<()>>::new(1).unwrap();
    let (sender, receiver) = PicklingQueue::new().unwrap().split();
    assert_mentions(broadcast.put(sender).unwrap_err(), &["broadcast", "on a queue"]);
    assert!(broadcast.subscribe().unwrap().is_empty());
    assert!(matches!(receiver.recv_timeout(PATIENCE), Err(GetError::Disconnected)));
}

#[test]
fn subscribers_have_a_limit_cost_no_descriptor_and_give_their_places_back() {
    alone(|| {
        let (broadcast, before) = (Broadcast::<u32>::new(1).unwrap(), open_descriptors());
        let mut all = Vec::from_iter((0..1024).map(|_| broadcast.subscribe().unwrap()));
        assert_eq!(open_descriptors(), before);
        assert_mentions(broadcast.subscribe().unwrap_err(), &["1024 subscribers"]);
        all[500] = {
            all.swap_remove(0);
            broadcast.subscribe().unwrap()
        };
        broadcast.put(7).unwrap();
        assert!(all.iter().all(|subscriber| subscriber.try_get().unwrap() == 7));
        assert_mentions(Broadcast::<u32>::new(usize::MAX).unwrap_err(), &["cannot allocate"]);
    });
}

#[test]
fn a_forked_child_can_subscribe_but_neither_uses_nor_ends_its_parents_subscriber() {
    alone(|| {
        let broadcast = Broadcast::<u32>::new(1).unwrap();
        let mut subscriber = broadcast.subscribe().ok();
        broadcast.put(1).unwrap();
        fork(|| {
            assert_mentions(subscriber.take().unwrap().get().unwrap_err(), &["subscribe there"]);
            assert_eq!(broadcast.subscribe().unwrap().get().unwrap(), 1);
        })
        .join();
        assert!(matches!(broadcast.try_put(2), Err(PutError::Full)));
        assert_eq!(subscriber.unwrap().get().unwrap(), 1);
    });
}

#[test]
fn neither_a_late_start_nor_a_lost_publisher_passes_without_an_error() {
    let broadcast = Broadcast::<u8>::new(2).unwrap();
    (0..3).for_each(|number| broadcast.put(number).unwrap());
    assert_mentions(broadcast.subscribe().unwrap_err(), &["first 1 messages", "subscribe_late"]);
    let subscriber = broadcast.subscribe_late().unwrap();
    drop(broadcast);
    let got = Vec::from_iter(subscriber.iter());
    assert!(matches!(got[..], [Ok(1), Ok(2), Err(GetError::Disconnected)]), "{got:?}");
}
