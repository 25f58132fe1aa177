//! The arena: nothing is reused too soon, and nothing is kept too long.

use std::fs;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, setrlimit};
use pickling_queue::memory::{ArenaStats, MemoryError};
use pickling_queue::tensor::TensorError;
use pickling_queue::{
    GetError, PicklingQueue, PutError, Select, Tensor, TensorMut, set_memory_limit, spawn, stats,
    trim,
};
use serde_bytes::ByteBuf;

use crate::common::*;

fn resident<T>(queue: &PicklingQueue<T>) -> usize {
    let stats = queue.stats();
    (stats.bytes_in_use + stats.bytes_cached) as usize
}

#[test]
fn tensors_outlive_their_sender() {
    on_both::<Tensor>(|builder| {
        let queue = builder.build().unwrap();
        spawn(queue.clone(), |queue| queue.put_many((0..10).map(|n| filled(n, 2 * MIB))).unwrap())
            .unwrap()
            .join()
            .unwrap();
        queue.stats();
        let _reuse: Vec<Tensor> = (0..10).map(|_| filled(0xff, 2 * MIB)).collect();
        assert!((0..10).all(|n| is_filled(&queue.try_get().unwrap(), n)));
    });
}

#[test]
fn what_a_dead_process_held_is_reclaimed_while_the_others_run() {
    alone(|| {
        set_memory_limit(25 * MIB as u64).unwrap();
        on_both::<Tensor>(|builder| {
            let queue = builder.build().unwrap();
            let before = queue.stats();
            for _ in 0..5 {
                queue.put(filled(1, 10 * MIB)).unwrap();
                let holder = spawn(queue.clone(), |queue| {
                    let _held = (queue.get(), TensorMut::zeros::<u8>(&[10 * MIB]).unwrap());
                    drop(queue.get());
                });
                let holder = holder.inspect(|holder| wait_until_asleep(holder.pid())).unwrap();
                let during = queue.stats();
                assert!(during.processes == 2 && during.bytes_in_use > 20 * MIB as u64);
                kill_and_join(holder);
            }
            assert_eq!(
                (queue.stats().bytes_in_use, queue.stats().processes),
                (before.bytes_in_use, 1)
            );
        });
    });
}

#[test]
fn nothing_is_left_once_every_process_is_killed() {
    /// The processes that have the arena with this inode open or mapped.
    fn holders(inode: &str) -> usize {
        let holds = |process: &fs::DirEntry| {
            let maps = fs::read_to_string(process.path().join("maps")).unwrap_or_default();
            maps.lines().any(|line| {
                line.contains("pickling-queue") && line.split_whitespace().nth(4) == Some(inode)
            })
        };
        fs::read_dir("/proc").unwrap().flatten().filter(holds).count()
    }
    alone(|| {
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let family = fork(|| {
            let queue = PicklingQueue::<Tensor>::builder().capacity(4).build().unwrap();
            let workers = [0, 1].map(|_| {
                spawn(queue.clone(), |queue| while queue.put(filled(1, MIB)).is_ok() {}).unwrap()
            });
            let _held = queue.get().unwrap();
            workers.iter().for_each(|worker| wait_until_asleep(worker.pid()));
            std::io::Write::write_all(&mut writer, &[0]).unwrap();
            std::thread::sleep(PATIENCE);
        });
        reader.read_exact(&mut [0]).unwrap();
        let maps = fs::read_to_string(format!("/proc/{}/maps", family.pid())).unwrap();
        let arena = maps.lines().find(|line| line.contains("/memfd:pickling-queue")).unwrap();
        let inode = arena.split_whitespace().nth(4).unwrap();
        // An anonymous file has no name to keep it, so it goes with its last holder.
        assert!(arena.ends_with("(deleted)") && !maps.contains("/dev/shm") && holders(inode) == 3);
        drop(family);
        eventually("no process has the arena", || holders(inode) == 0);
    });
}

#[test]
fn a_tensor_that_changes_hands_during_a_collection_is_not_freed() {
    alone(|| {
        // These lie between the two processes' leases, so that a scan takes a while to get across.
        let (there, back) =
            (PicklingQueue::<Tensor>::new().unwrap(), PicklingQueue::<Tensor>::new().unwrap());
        let (ballast, parked) = (filled(0, 10_000), PicklingQueue::<Vec<Tensor>>::new().unwrap());
        let parker = spawn((parked.clone(), ballast), |(parked, ballast)| {
            parked.put(vec![ballast; 20_000]).unwrap()
        });
        parker.unwrap().join().unwrap();
        let echo = spawn((there.clone(), back.clone()), |(there, back)| {
            while there.get().is_ok_and(|t| back.put(t).is_ok()) {}
        });

        let mut tensor = filled(7, 10_000);
        std::thread::scope(|scope| {
            let collector = scope.spawn(|| {
                for _ in 0..60 {
                    parked.stats();
                    drop([0; 200].map(|_| filled(0xff, 10_000)));
                }
            });
            while !collector.is_finished() {
                there.put(std::mem::replace(&mut tensor, filled(0, 0))).unwrap();
                tensor = back.get_timeout(PATIENCE).unwrap();
                assert!(is_filled(&tensor, 7));
            }
        });
        there.shutdown().unwrap();
        echo.unwrap().join().unwrap();
    });
}

#[test]
fn dropping_the_last_handle_frees_unread_tensors() {
    alone(|| {
        let observer = PicklingQueue::<()>::new().unwrap();
        let before = observer.stats().bytes_in_use;
        on_both::<Tensor>(|builder| {
            let (sender, receiver) = builder.build().unwrap().split();
            sender.send_many((0..10).map(|n| filled(n, MIB))).unwrap();
            drop(sender);
            assert!(observer.stats().bytes_in_use > before + 10 * MIB as u64);
            drop(receiver);
            assert_eq!(observer.stats().bytes_in_use, before);
        });
    });
}

fn forked_view_survives(before_fork: impl Fn()) {
    on_both::<Tensor>(|builder| {
        let (queue, go) = (builder.build().unwrap(), PicklingQueue::<()>::new().unwrap());
        let held = filled(7, MIB);
        before_fork();
        let child = fork(|| {
            go.get().unwrap();
            assert!(is_filled(&held, 7));
        });
        setrlimit(Resource::RLIMIT_NOFILE, 1024, 1024).unwrap();
        drop(held);
        for n in 0..50 {
            queue.put(filled(n + 100, MIB)).unwrap();
            queue.get().unwrap();
            queue.stats();
        }
        go.put(()).unwrap();
        child.join();
    });
}

#[test]
fn a_forked_childs_view_outlives_its_parents() {
    alone(|| {
        let observer = PicklingQueue::<()>::new().unwrap();
        let before = observer.stats().bytes_in_use;
        forked_view_survives(|| ());
        assert_eq!(observer.stats().bytes_in_use, before);
    });
}

#[test]
fn a_grandchilds_view_outlives_both_its_ancestors() {
    alone(|| {
        let (queue, verdict) =
            (PicklingQueue::<()>::new().unwrap(), PicklingQueue::<bool>::new().unwrap());
        let held = filled(7, MIB);
        fork(|| {
            std::mem::forget(fork(|| {
                verdict.put(queue.get().is_ok() && is_filled(&held, 7)).unwrap()
            }))
        })
        .join();
        drop(held);
        queue.stats();
        let _reuse = [0; 4].map(|_| filled(0xff, MIB));
        queue.put(()).unwrap();
        assert!(verdict.get_timeout(PATIENCE).unwrap());
    });
}

#[test]
#[ignore = "it needs root"]
fn the_size_of_dev_shm_does_not_matter_as_root() {
    alone(|| {
        shrink_dev_shm("64m");
        on_both::<Tensor>(|builder| {
            let queue = builder.build().unwrap();
            spawn(queue.clone(), |queue| {
                queue.put_many((0..16).map(|n| filled(n, 16 * MIB))).unwrap()
            })
            .unwrap()
            .join()
            .unwrap();
            assert!((0..16).all(|n| is_filled(&queue.get().unwrap(), n)));
        });
    });
}

#[test]
fn passing_the_limit_is_an_error_with_the_sizes() {
    alone_with(&[("PICKLING_QUEUE_MEMORY_LIMIT", "16 MiB")], || {
        let queue = PicklingQueue::<ByteBuf>::new().unwrap();
        let held = filled(1, 10 * MIB);
        let error = TensorMut::zeros::<u8>(&[8 * MIB]).unwrap_err();
        assert_mentions(error, &["cannot allocate 8.0 MiB", "10.0 MiB of 16.0 MiB are in use"]);
        let refused = queue.put(ByteBuf::from(vec![0; 8 * MIB]));
        assert!(
            matches!(refused, Err(PutError::Memory(MemoryError::Limit { requested, .. })) if requested == 8 << 20)
        );
        queue.put(ByteBuf::from([1])).unwrap();
        drop(held);
        TensorMut::zeros::<u8>(&[15 * MIB]).unwrap();
        set_memory_limit(64 << 20).unwrap();
        assert!(
            TensorMut::zeros::<u8>(&[60 * MIB]).is_ok() && queue.stats().bytes_limit == 64 << 20
        );
    });
}

#[test]
fn a_limit_that_is_not_a_size_is_an_error() {
    alone_with(&[("PICKLING_QUEUE_MEMORY_LIMIT", "lots")], || {
        assert_mentions(
            PicklingQueue::<u8>::new().unwrap_err(),
            &["PICKLING_QUEUE_MEMORY_LIMIT", "lots"],
        );
    });
}

#[test]
fn a_timed_allocation_gets_the_room_that_a_drop_or_a_kill_leaves() {
    alone(|| {
        set_memory_limit(16 << 20).unwrap();
        let queue = PicklingQueue::<()>::new().unwrap();
        for by_kill in [false, true] {
            let holder = spawn(queue.clone(), |queue| {
                let held = filled(1, 10 * MIB);
                drop((queue.get(), held));
                drop(queue.get());
            });
            let holder = holder.inspect(|holder| wait_until_asleep(holder.pid())).unwrap();
            let timed = |timeout| TensorMut::empty_timeout::<u8>(&[10 * MIB], timeout);
            assert!(matches!(
                timed(Duration::from_millis(5)),
                Err(TensorError::Memory(MemoryError::Limit { .. }))
            ));
            std::thread::scope(|scope| {
                let waiter = scope.spawn(|| timed(PATIENCE));
                if by_kill {
                    holder.kill().unwrap()
                } else {
                    queue.put(()).unwrap()
                }
                waiter.join().unwrap().unwrap();
            });
            kill_and_join(holder);
        }
        // What can never fit is refused at once.
        assert!(TensorMut::empty_timeout::<u8>(&[17 * MIB], Duration::MAX).is_err());
    });
}

#[test]
fn limits_on_file_size_and_address_space_are_errors_and_not_signals() {
    alone(|| {
        setrlimit(Resource::RLIMIT_FSIZE, 64 << 20, 64 << 20).unwrap();
        setrlimit(Resource::RLIMIT_AS, 1 << 30, 1 << 30).unwrap();
        let queue = PicklingQueue::<Tensor>::new().unwrap();
        spawn(queue.clone(), |queue| queue.put(filled(1, 20 * MIB)).unwrap())
            .unwrap()
            .join()
            .unwrap();
        assert_mentions(
            TensorMut::zeros::<u8>(&[64 * MIB]).unwrap_err(),
            &["64.0 MiB is allowed", "ulimit -f"],
        );
        assert!(is_filled(&queue.get().unwrap(), 1));
    });
}

#[test]
fn descriptors_and_mappings_do_not_grow_with_the_tensors_held() {
    alone(|| {
        let _turn = turn_with_descriptors();
        setrlimit(Resource::RLIMIT_NOFILE, 256, 256).unwrap();
        let mappings = || {
            fs::read_to_string("/proc/self/maps")
                .unwrap()
                .matches("pickling-queue (deleted)")
                .count()
        };
        on_both::<Tensor>(|builder| {
            let queue = builder.capacity(8).build().unwrap();
            let worker = spawn(queue.clone(), |queue| {
                (0..5000).for_each(|n| queue.put(filled(n as u8, 10_000)).unwrap())
            });
            let before = (open_descriptors(), mappings());
            let held: Vec<Tensor> = (0..5000).map(|_| queue.get().unwrap()).collect();
            assert!(open_descriptors() == before.0 && mappings() <= before.1 + 2);
            assert!(held.iter().enumerate().all(|(n, tensor)| is_filled(tensor, n as u8)));
            worker.unwrap().join().unwrap();
        });
    });
}

#[test]
fn memory_stays_near_what_is_live_and_is_given_back() {
    alone(|| {
        on_both::<Tensor>(|builder| {
            let queue = builder.build().unwrap();
            for size in (1..=40).map(|n| n * 2 * MIB) {
                queue.put(TensorMut::zeros::<u8>(&[size]).unwrap().freeze()).unwrap();
                assert_eq!(queue.get().unwrap().len(), size);
                assert!(resident(&queue) < 3 * size + MIB, "{} for {size}", resident(&queue));
            }
            assert!(resident(&queue) > 80 * MIB);
            eventually("the pages go back", || {
                queue.put(filled(0, 8)).is_ok() && queue.get().is_ok() && resident(&queue) < MIB
            });
        });
    });
}

#[test]
fn memory_is_flat_over_many_tensors_and_after_a_backlog() {
    alone(|| {
        on_both::<Tensor>(|builder| {
            let queue = builder.clone().capacity(4).build().unwrap();
            let worker = spawn(queue.clone(), |queue| {
                (0..20_000).for_each(|_| queue.put(filled(1, 16 << 10)).unwrap())
            });
            (0..20_000).for_each(|_| drop(queue.get().unwrap()));
            worker.unwrap().join().unwrap();
            assert!(resident(&queue) < 2 * MIB, "{:?}", queue.stats());

            let backlog = builder.build().unwrap();
            backlog.put_many((0..4000).map(|_| filled(1, 8000))).unwrap();
            assert!(backlog.stats().bytes_in_use > 30 << 20);
            backlog.get_many(&mut Vec::new(), usize::MAX).unwrap();
            assert!(backlog.stats().bytes_in_use < 2 << 20);
            eventually("the pages go back", || {
                queue.put(filled(0, 8)).is_ok() && queue.get().is_ok() && resident(&queue) < 2 * MIB
            });
            drop(backlog);
            eventually("all go back", || {
                queue.put(filled(0, 8)).is_ok() && queue.get().is_ok() && resident(&queue) < MIB
            });
        });
    });
}

#[test]
fn pages_go_back_on_request_and_with_the_last_queue() {
    alone(|| {
        let in_all = || stats().map(|it| (it.bytes_in_use + it.bytes_cached) as usize).unwrap();
        for by_closing in [false, true] {
            let queue = PicklingQueue::<Tensor>::new().unwrap();
            queue.put_many((0..20).map(|n| filled(n, MIB))).unwrap();
            let kept = queue.get().unwrap();
            (0..10).for_each(|_| drop(queue.get().unwrap()));
            assert!(in_all() > 20 * MIB);
            if by_closing {
                drop(queue);
                assert!((MIB..2 * MIB).contains(&in_all()));
            } else {
                assert!(trim().unwrap() >= 10 << 20 && (10 * MIB..11 * MIB).contains(&in_all()));
                assert!((11..20).all(|n| is_filled(&queue.get().unwrap(), n)));
            }
            assert!(is_filled(&kept, 0));
        }
    });
}

#[test]
fn pages_go_back_while_a_reader_waits_in_any_way() {
    let waits: [fn(&PicklingQueue<Tensor>); 3] = [
        |queue| drop(queue.get()),
        |queue| while matches!(queue.get_timeout(PATIENCE / 1000), Err(GetError::Timeout)) {},
        |queue| {
            let mut select = Select::new();
            select.get(queue);
            select.ready();
        },
    ];
    alone(|| {
        for wait in waits {
            let queue = PicklingQueue::<Tensor>::new().unwrap();
            drop([0; 20].map(|n| filled(n, MIB)));
            std::thread::scope(|scope| {
                scope.spawn(|| wait(&queue));
                let gone = || eventually("the pages go back", || resident(&queue) < MIB);
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(gone));
                queue.shutdown().unwrap();
                outcome.unwrap();
            });
        }
    });
}

#[test]
fn stats_say_what_each_process_and_queue_holds() {
    alone(|| {
        let (idle, full) =
            (PicklingQueue::<()>::new().unwrap(), PicklingQueue::<Tensor>::new().unwrap());
        let holder = spawn(idle.clone(), |queue| drop((filled(1, 9 * MIB), queue.get()))).unwrap();
        wait_until_asleep(holder.pid());
        // The log has moved on to another segment by the time of the oldest message.
        full.put_many((0..3000).map(|_| filled(0, 500))).unwrap();
        let began = Instant::now();
        full.get_many(&mut Vec::new(), usize::MAX).unwrap();
        full.put_many([filled(2, 3 * MIB), filled(3, MIB)]).unwrap();
        std::thread::sleep(Duration::from_millis(100));

        let ArenaStats { processes, queues, .. } = stats().unwrap();
        let processes = Vec::from_iter(processes.iter().map(|it| (it.pid, it.bytes >> 20)));
        assert_eq!(processes, [(holder.pid(), 9), (std::process::id(), 0)]);
        assert_eq!((queues[0].id, queues[0].messages, queues[0].bytes >> 20), (full.id(), 2, 4));
        let tick = Duration::from_millis(20);
        assert!((4 * tick..began.elapsed() + tick).contains(&queues[0].oldest.unwrap()));
        assert!(queues.iter().any(|it| (it.id, it.bytes, it.oldest) == (idle.id(), 0, None)));
        kill_and_join(holder);
    });
}

#[test]
fn a_child_forked_with_no_descriptor_to_spare_keeps_its_view_and_gives_it_back() {
    alone(|| {
        let observer = PicklingQueue::<()>::new().unwrap();
        let before = observer.stats().bytes_in_use;
        forked_view_survives(|| setrlimit(Resource::RLIMIT_NOFILE, 3, 1024).unwrap());
        assert_eq!(observer.stats().bytes_in_use, before);
    });
}

#[test]
#[allow(unsafe_code)]
fn a_daemons_files_are_never_touched_through_our_stale_descriptors() {
    alone(|| {
        on_both::<Tensor>(|builder| {
            let queue = builder.clone().build().unwrap();
            queue.put_many([filled(1, 8), filled(2, 8), filled(3, 4 * MIB)]).unwrap();
            fork(|| {
                // SAFETY: it is not, which is what this tests.
                unsafe { libc::syscall(libc::SYS_close_range, 3, 1024, 0) };
                let files = [0; 16].map(|_| tempfile::tempfile().unwrap());
                files.iter().for_each(|file| file.write_all_at(&[7; 4096], 0).unwrap());
                if let Err(error) = queue.put(filled(4, 8)) {
                    assert_mentions(error, &["closed a descriptor"]);
                }
                let error = std::iter::repeat_with(|| queue.get()).find_map(Result::err).unwrap();
                assert_mentions(error, &["closed a descriptor"]);
                let (large, new) = (filled(5, 40 * MIB), builder.clone().build().unwrap());
                new.put(large).unwrap();
                assert!(is_filled(&new.get().unwrap(), 5) && trim().is_ok());
                for mut file in &files {
                    let mut bytes = Vec::new();
                    assert!(file.read_to_end(&mut bytes).is_ok() && bytes == [7; 4096]);
                }
            })
            .join();
        });
    });
}
