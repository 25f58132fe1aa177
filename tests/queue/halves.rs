//! Disconnection.

use std::time::Instant;

use pickling_queue::channel::PartlyPut;
use pickling_queue::{GetError, PicklingQueue, PutError, Sender, SpawnBuilder, spawn};

use crate::common::{PATIENCE, all_of, alone, fork, kill_self, on_both, wait_until_asleep};

#[test]
fn messages_are_drained_before_disconnection_is_reported() {
    on_both::<u8>(|builder| {
        let (sender, receiver) = builder.build().unwrap().split();
        let second = sender.clone();
        sender.send(1).unwrap();
        drop(sender);
        assert_eq!(receiver.recv_deadline(Instant::now()).unwrap(), 1);
        assert!(matches!(receiver.try_recv(), Err(GetError::Empty)));
        second.send_many([2, 3]).unwrap();
        drop(second);
        assert_eq!(all_of(&receiver), [2, 3]);
        for result in [receiver.recv(), receiver.try_recv(), receiver.recv_timeout(PATIENCE)] {
            assert!(matches!(result, Err(GetError::Disconnected)));
        }
    });
}

#[test]
fn an_unsplit_handle_counts_as_both_sides() {
    on_both::<u8>(|builder| {
        let queue = builder.build().unwrap();
        let (sender, receiver) = (queue.clone().split().0, queue.clone().split().1);
        drop(receiver);
        sender.send(1).unwrap();
        drop(queue);
        assert!(matches!(sender.send(2), Err(PutError::Disconnected)));
    });
}

#[test]
fn a_killed_peer_disconnects_those_who_wait_and_those_who_come_later() {
    alone(|| {
        on_both::<u8>(|builder| {
            let (sender, receiver) = builder.clone().build().unwrap().split();
            let holder = spawn(sender, |_sender| std::thread::sleep(PATIENCE)).unwrap();
            let waiter =
                spawn(receiver, |receiver| matches!(receiver.recv(), Err(GetError::SenderDied)))
                    .unwrap();
            wait_until_asleep(waiter.pid());
            holder.kill().unwrap();
            assert!(waiter.join().unwrap());

            let (sender, receiver) = builder.clone().capacity(1).build().unwrap().split();
            let holder = spawn(receiver, |_receiver| std::thread::sleep(PATIENCE)).unwrap();
            let waiter = spawn(sender, |sender| {
                let sent = sender.send_many([1, 2]);
                matches!(sent, Err(PartlyPut { count: 1, error: PutError::Disconnected, .. }))
            })
            .unwrap();
            wait_until_asleep(waiter.pid());
            holder.kill().unwrap();
            assert!(waiter.join().unwrap());

            let (sender, receiver) = builder.build().unwrap().split();
            let reader = spawn(receiver, |receiver| receiver.iter().count()).unwrap();
            (0..10_000).for_each(|_| sender.send(1).unwrap());
            reader.kill().unwrap();
            assert!(
                reader.join().is_err() && matches!(sender.send(1), Err(PutError::Disconnected))
            );
        });
    });
}

#[test]
fn a_forked_copy_of_a_half_keeps_the_queue_connected() {
    alone(|| {
        on_both::<u8>(|builder| {
            let ((sender, receiver), go) =
                (builder.clone().build().unwrap().split(), builder.build().unwrap());
            let mut sender = Some(sender);
            let child = fork(|| sender.take().unwrap().send(go.get().unwrap()).unwrap());
            drop(sender);
            assert!(matches!(receiver.try_recv(), Err(GetError::Empty)));
            go.put(7).unwrap();
            assert_eq!(all_of(receiver), [7]);
            child.join();
        });
    });
}

#[test]
fn a_loop_ends_with_an_error_if_any_sender_was_not_dropped() {
    fn stage((sender, way): (Sender<u8>, u8)) {
        sender.send(7).unwrap();
        match way {
            0 => kill_self(),
            1 => std::process::exit(0),
            2 => std::panic::resume_unwind(Box::new(())),
            _ => {}
        }
    }
    alone(|| {
        on_both::<u8>(|builder| {
            for (way, is_forked) in (0..4).flat_map(|way| [(way, false), (way, true)]) {
                let (sender, receiver) = builder.clone().build().unwrap().split();
                let mut sender = Some(sender);
                let _child = is_forked.then(|| fork(|| stage((sender.take().unwrap(), way))));
                let _worker = (!is_forked).then(|| spawn((sender.clone().unwrap(), way), stage));
                // The sender that is dropped last does not hide the other's death.
                assert_eq!(receiver.recv().unwrap(), 7);
                sender.take().unwrap().send(8).unwrap();
                match Vec::from_iter(&receiver)[..] {
                    [Ok(8), Err(GetError::SenderDied)] => assert!(way < 3),
                    [Ok(8)] => assert_eq!(way, 3),
                    ref other => panic!("{other:?}"),
                }
                let rest = Vec::from_iter(receiver.try_iter());
                assert_eq!(matches!(rest[..], [Err(GetError::SenderDied)]), way < 3);
                receiver.shutdown().unwrap();
                assert!(receiver.into_iter().next().is_none());
            }
        });
    });
}

#[test]
fn a_death_reaches_the_end_of_a_pipeline() {
    let ((first, middle), (second, last)) =
        (PicklingQueue::<u8>::new().unwrap().split(), PicklingQueue::<u8>::new().unwrap().split());
    let _relay = pickling_queue::spawn_fallible((middle, second), |(from, to)| {
        from.into_iter().try_for_each(|number| anyhow::Ok(to.send(number?)?))
    });
    let _source = spawn(first, |to| drop(to.send(7).map(|()| kill_self())));
    assert!(matches!(Vec::from_iter(last)[..], [Ok(7), Err(GetError::SenderDied)]));
}

#[test]
fn a_sender_is_lost_with_a_worker_that_never_ran_but_not_with_a_failed_start_or_put() {
    let (sender, receiver) = PicklingQueue::<u8>::new().unwrap().split();
    spawn(sender, |_sender| std::thread::sleep(PATIENCE)).unwrap().kill().unwrap();
    assert!(matches!(receiver.recv(), Err(GetError::SenderDied)));

    let (sender, receiver) = PicklingQueue::<u8>::new().unwrap().split();
    assert!(
        SpawnBuilder::new().current_dir("/no/such/folder").spawn(sender.clone(), drop).is_err()
    );
    let carrier = PicklingQueue::<Sender<u8>>::builder().capacity(1).build().unwrap();
    carrier.put(&sender).unwrap();
    assert!(matches!(carrier.try_put(sender), Err(PutError::Full)));
    drop(carrier);
    assert!(matches!(receiver.recv(), Err(GetError::Disconnected)));
}

#[test]
fn sending_to_nobody_raises_no_sigpipe() {
    alone(|| {
        #[allow(unsafe_code)]
        // SAFETY: it installs no handler.
        let _ = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        on_both::<u8>(|builder| {
            let (sender, receiver) = builder.build().unwrap().split();
            let reader = spawn(receiver, |receiver| receiver.recv().unwrap()).unwrap();
            while sender.send(1).is_ok() {}
            assert_eq!(reader.join().unwrap(), 1);
        });
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut pipe = pickling_queue::Connection::new(writer.try_clone().unwrap(), writer);
        assert!(matches!(
            pipe.send(&1),
            Err(pickling_queue::channel::ConnectionError::Disconnected)
        ));
    });
}
