//! Disconnection.

use std::time::Instant;

use pickling_queue::{GetError, PutError, spawn};

use crate::common::{PATIENCE, alone, fork, on_both, wait_until_asleep};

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
        assert_eq!(Vec::from_iter(&receiver), [2, 3]);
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
                spawn(receiver, |receiver| matches!(receiver.recv(), Err(GetError::Disconnected)))
                    .unwrap();
            wait_until_asleep(waiter.pid());
            holder.kill().unwrap();
            assert!(waiter.join().unwrap());

            let (sender, receiver) = builder.clone().capacity(1).build().unwrap().split();
            let holder = spawn(receiver, |_receiver| std::thread::sleep(PATIENCE)).unwrap();
            let waiter = spawn(sender, |sender| {
                matches!(sender.send_many([1, 2]), Err(PutError::Disconnected))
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
            let child = fork(|| sender.send(go.get().unwrap()).unwrap());
            drop(sender);
            assert!(matches!(receiver.try_recv(), Err(GetError::Empty)));
            go.put(7).unwrap();
            assert_eq!(Vec::from_iter(receiver), [7]);
            child.join();
        });
    });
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
        assert!(matches!(pipe.send(&1), Err(pickling_queue::ConnectionError::Disconnected)));
    });
}
