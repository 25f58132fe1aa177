//! How a pool's workers start and end.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pickling_queue::{Cause, PicklingQueue, Sender, Tensor, spawn};
use serde::{Deserialize, Serialize, Serializer};

use crate::common::*;
use crate::two;

#[test]
fn eight_workers_set_up_side_by_side_on_a_dataset_that_is_encoded_once() {
    static ENCODED: AtomicUsize = AtomicUsize::new(0);

    #[derive(Deserialize)]
    struct Dataset(Tensor);

    impl Serialize for Dataset {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            ENCODED.fetch_add(1, Relaxed);
            self.0.serialize(serializer)
        }
    }

    alone(|| {
        let arrived = PicklingQueue::<()>::new().unwrap();
        let setup = |(dataset, arrived): (Dataset, PicklingQueue<()>)| {
            // One after another, the first would wait here for ever.
            arrived.put(())?;
            eventually("all eight are setting up", || arrived.len() >= 8);
            Ok(dataset.0)
        };
        let args = (Dataset(filled(7, 100 * MIB)), arrived.clone());
        let pool = two().workers(8).build_with(args, setup, |data, ()| data.len()).unwrap();
        assert_eq!(pool.submit(()).wait().unwrap(), 100 * MIB);
        kill_worker(pool.pids()[0]);
        eventually("a ninth has set up", || arrived.len() == 9);
        assert!(ENCODED.load(Relaxed) == 1 && arrived.stats().bytes_in_use < 101 * MIB as u64);
    });
}

#[test]
fn a_worker_keeps_its_state_until_it_is_recycled() {
    let count = |done: &mut u32, ()| (std::process::id(), std::mem::replace(done, *done + 1));
    let pool = two().jobs_per_worker(3).build_with(0, Ok, count).unwrap();
    let mut by_worker = BTreeMap::<_, Vec<_>>::new();
    for (pid, done) in pool.map([(); 60]).map(Result::unwrap) {
        by_worker.entry(pid).or_default().push(done);
    }
    assert!(by_worker.values().all(|done| [0, 1, 2].starts_with(done)) && by_worker.len() <= 21);
}

#[test]
fn no_job_sees_the_state_that_a_panic_left() {
    let work = |is_whole: &mut bool, panics: bool| {
        let was_whole = std::mem::replace(is_whole, !panics);
        assert!(!panics);
        was_whole
    };
    let pool = two().workers(1).build_with(true, Ok, work).unwrap();
    assert!(pool.map([true, false]).map(Result::ok).eq([None, Some(true)]));
}

#[test]
fn dropping_the_pool_leaves_no_process_and_answers_every_job() {
    let begun = PicklingQueue::<()>::new().unwrap();
    let work = |begun: PicklingQueue<()>| -> () {
        begun.put(()).unwrap();
        hang()
    };
    let pool = two().workers(3).backlog(9).build(work).unwrap();
    let (jobs, pids) = ([(); 2].map(|()| pool.submit(begun.clone())), pool.pids());
    eventually("both hang", || begun.len() == 2);
    drop(pool);
    assert!(pids.len() == 3 && pids.into_iter().all(is_gone));
    assert!(
        jobs.into_iter().all(|job| matches!(job.wait().unwrap_err().cause(), Cause::Cancelled))
    );
}

#[test]
fn joining_finishes_the_jobs_and_lets_each_worker_drop_its_state() {
    struct Tally(u32, Sender<u32>);

    impl Drop for Tally {
        fn drop(&mut self) {
            self.1.send(self.0).unwrap();
        }
    }

    let (sender, totals) = PicklingQueue::<u32>::new().unwrap().split();
    let pool = two().jobs_per_worker(40).backlog(100);
    let pool =
        pool.build_with(sender, |sender| Ok(Tally(0, sender)), |tally, job: u32| tally.0 += job);
    let pool = pool.unwrap();
    (1..=100).for_each(|job| drop(pool.submit(job)));
    pool.join().unwrap();
    assert_eq!(totals.iter().map(Result::unwrap).sum::<u32>(), 5050);
}

#[test]
fn an_idle_and_a_busy_worker_both_end_when_their_parent_is_killed() {
    let pids = PicklingQueue::<Vec<u32>>::new().unwrap();
    let parent = spawn(pids.clone(), |pids| {
        let work = |pids: PicklingQueue<Vec<u32>>| -> () {
            pids.put(vec![]).unwrap();
            loop {
                std::hint::spin_loop();
            }
        };
        let pool = two().build(work).unwrap();
        pids.put(pool.pids()).unwrap();
        pool.submit(pids).wait().unwrap();
    });
    let (workers, _is_busy) = (pids.get().unwrap(), pids.get().unwrap());
    kill_and_join(parent.unwrap());
    assert_eq!(workers.len(), 2);
    eventually("both are gone", || workers.iter().all(|&pid| has_ended(pid)));
}

#[test]
fn a_pool_that_was_built_on_a_thread_that_has_ended_keeps_serving() {
    let build = || two().build(|()| std::process::id()).unwrap();
    let pool = std::thread::spawn(build).join().unwrap();
    let first = pool.pids();
    assert!(pool.map([(); 100]).all(|pid| first.contains(&pid.unwrap())));
}

#[test]
fn an_idle_pool_uses_no_cpu_and_a_forked_child_leaves_it_alone() {
    alone(|| {
        let pool = two().timeout(std::time::Duration::from_secs(1)).build(|job: u8| job).unwrap();
        assert_eq!(pool.submit(1).wait().unwrap(), 1);
        let is_pool = |task: &std::path::PathBuf| {
            std::fs::read_to_string(task.join("comm")).is_ok_and(|name| name == "pool\n")
        };
        let mut tasks =
            std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
        let supervisor = tasks.find(is_pool).unwrap();
        // The third argument of `ppoll` is its timeout.
        eventually("the supervisor sleeps without end", || {
            let call = std::fs::read_to_string(supervisor.join("syscall")).unwrap();
            let call: Vec<_> = call.split(' ').collect();
            call[0] == libc::SYS_ppoll.to_string() && call[3] == "0x0"
        });

        let mut pool = Some(pool);
        fork(|| drop(pool.take())).join();
        assert_eq!(pool.unwrap().submit(2).wait().unwrap(), 2);
    });
}
