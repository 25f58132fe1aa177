//! Files, sockets and queues inside messages, and a reducer's last step.

use std::cell::RefCell;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::net::UnixStream;

use nix::sys::resource::{Resource, setrlimit};
use pickling_queue::{
    GetError, PicklingQueue, PutError, Reduced, ReducerSet, Reducers, Sender, Tensor, pickle, spawn,
};
use serde::{Deserialize, Serialize};

use crate::common::*;

fn null() -> Reduced<File> {
    Reduced(File::open("/dev/null").unwrap())
}

#[test]
fn files_and_sockets_cross_a_running_queue() {
    #[derive(Serialize, Deserialize)]
    struct Copy {
        #[serde(with = "pickling_queue::reduce")]
        from: File,
        #[serde(with = "pickling_queue::reduce")]
        to: UnixStream,
    }
    on_both::<Copy>(|builder| {
        let (sender, receiver) = builder.build().unwrap().split();
        let worker = spawn(receiver, |jobs| {
            jobs.iter()
                .map(Result::unwrap)
                .map(|mut job| std::io::copy(&mut job.from, &mut job.to).unwrap())
                .sum::<u64>()
        });
        for text in ["one", "two", "three"] {
            let (mut from, (to, mut ours), mut got) =
                (tempfile::tempfile().unwrap(), UnixStream::pair().unwrap(), String::new());
            from.write_all(text.as_bytes()).and_then(|()| from.rewind()).unwrap();
            sender.send(Copy { from, to }).unwrap();
            ours.read_to_string(&mut got).unwrap();
            assert_eq!(got, text);
        }
        drop(sender);
        assert_eq!(worker.unwrap().join().unwrap(), 11);
    });
}

#[test]
fn queues_and_halves_cross_a_running_queue_and_outlive_their_maker() {
    on_both::<(PicklingQueue<Tensor>, Sender<u8>)>(|builder| {
        let (carrier, (sender, receiver)) =
            (builder.build().unwrap(), PicklingQueue::<u8>::new().unwrap().split());
        let maker = spawn((carrier.clone(), sender), |(carrier, sender)| {
            let inner = PicklingQueue::new().unwrap();
            inner.put(filled(7, MIB)).unwrap();
            carrier.put((inner, sender)).unwrap();
        });
        maker.unwrap().join().unwrap();
        carrier.stats();
        let _reuse = filled(0xff, MIB);
        assert!(
            matches!(receiver.try_recv(), Err(GetError::Empty)),
            "a sender on its way still counts"
        );
        let (inner, sender) = carrier.get().unwrap();
        assert!(is_filled(&inner.try_get().unwrap(), 7));
        sender.send(1).unwrap();
        drop(sender);
        assert_eq!(all_of(receiver), [1]);
    });
}

#[test]
fn a_half_in_a_queue_that_is_dropped_unread_is_dropped_too() {
    alone(|| {
        on_both::<Sender<u8>>(|builder| {
            let (sender, receiver) = PicklingQueue::<u8>::new().unwrap().split();
            let before = receiver.stats().bytes_in_use;
            builder.build().unwrap().put(sender).unwrap();
            assert!(matches!(receiver.try_recv(), Err(GetError::Disconnected)));
            assert_eq!(receiver.stats().bytes_in_use, before);
        });
    });
}

#[test]
fn a_message_carries_253_descriptors_and_no_more() {
    alone(|| {
        let _turn = turn_with_descriptors();
        on_both::<Vec<Reduced<File>>>(|builder| {
            let (queue, before) = (builder.build().unwrap(), open_descriptors());
            let files = |count| Vec::from_iter((0..count).map(|_| null()));
            assert_mentions(queue.put(files(254)).unwrap_err(), &["254", "253"]);
            queue.put_many([files(253), files(0), files(1)]).unwrap();
            assert_eq!([0; 3].map(|_| queue.get().unwrap().len()), [253, 0, 1]);
            assert!(queue.is_empty() && open_descriptors() == before);
        });
    });
}

#[test]
fn too_many_unread_attachments_are_an_error_and_none_is_lost() {
    alone(|| {
        let _turn = turn_with_descriptors();
        setrlimit(Resource::RLIMIT_NOFILE, 512, 512).unwrap();
        on_both::<Reduced<File>>(|builder| {
            let (queue, file) = (builder.build().unwrap(), null());
            let error = std::iter::repeat_with(|| queue.put(&file)).find_map(Result::err).unwrap();
            assert!(matches!(error, PutError::Io(_)) && queue.len() >= 200);
            assert_mentions(error, &["too many wait unread"]);
            (0..queue.len()).for_each(|_| drop(queue.try_get().unwrap()));
            queue.put(&file).unwrap();
        });
    });
}

#[test]
fn a_receiver_that_is_out_of_descriptors_leaves_the_message_in_the_queue() {
    alone(|| {
        let _turn = turn_with_descriptors();
        on_both::<(Tensor, Vec<Reduced<File>>)>(|builder| {
            let queue = builder.build().unwrap();
            queue.put((filled(1, MIB), Vec::from_iter((0..100).map(|_| null())))).unwrap();
            let before = open_descriptors();
            setrlimit(Resource::RLIMIT_NOFILE, 64, 1024).unwrap();
            assert_mentions(queue.get().unwrap_err(), &["descriptors", "Too many open files"]);
            assert_eq!((queue.len(), open_descriptors()), (1, before));
            // Room for each descriptor once is enough.
            setrlimit(Resource::RLIMIT_NOFILE, before as u64 + 100, 1024).unwrap();
            assert_eq!(queue.get().unwrap().1.len(), 100);
            setrlimit(Resource::RLIMIT_NOFILE, 1024, 1024).unwrap();
        });
    });
}

#[test]
fn descriptors_outside_a_message_and_the_wrong_half_are_errors() {
    assert_mentions(pickle::to_vec(&null()).unwrap_err(), &["File", "only travel on a queue"]);
    let (sender, receiver) = PicklingQueue::<u8>::new().unwrap().split();
    assert_mentions(pickle::to_vec(&sender).unwrap_err(), &["only travel on a queue"]);
    let name = format!("wrong-half-{}", std::process::id());
    PicklingQueue::create(&name)
        .map(|sending: PicklingQueue<pickling_queue::Receiver<u8>>| {
            sending.put(receiver).unwrap();
            let error = PicklingQueue::<Sender<u8>>::open(&name).unwrap().get().unwrap_err();
            assert_mentions(error, &["expected a Sender, found a Receiver"]);
        })
        .unwrap();
}

#[test]
fn a_reducers_step_runs_once_the_whole_value_is_rebuilt() {
    thread_local! {
        static EVENTS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    }
    struct Part(u8);
    struct Table;
    impl ReducerSet for Table {
        fn register(table: &mut Reducers) {
            table.register_with_context(
                "a.Part",
                |part: &Part, _| Ok((part.0,)),
                |(n,), message| {
                    EVENTS.with_borrow_mut(|events| events.push(format!("made {n}")));
                    message.after(move || {
                        EVENTS.with_borrow_mut(|events| events.push(format!("after {n}")));
                        if n == 0 { Err("part zero".into()) } else { Ok(()) }
                    });
                    if n == 9 { Err("part nine".into()) } else { Ok(Part(n)) }
                },
            );
        }
    }
    on_both::<[Reduced<Part>; 2]>(|builder| {
        let queue = builder.reducers::<Table>().build().unwrap();
        queue
            .put_many([[1, 2], [1, 9], [0, 1]].map(|parts| parts.map(|n| Reduced(Part(n)))))
            .unwrap();
        assert!(queue.get().is_ok());
        assert_eq!(EVENTS.take(), ["made 1", "made 2", "after 1", "after 2"]);
        assert_mentions(queue.get().err().unwrap(), &["part nine"]);
        assert_eq!(EVENTS.take(), ["made 1", "made 9"]);
        assert_mentions(queue.get().err().unwrap(), &["last step failed: part zero"]);
        assert_eq!(EVENTS.take(), ["made 0", "made 1", "after 0"]);
    });
}
