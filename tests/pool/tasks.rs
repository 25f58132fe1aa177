//! A pool in a tokio runtime of one thread, which any blocking call would stall.

use std::sync::Arc;
use std::time::Duration;

use pickling_queue::Cause;
use tokio::time::timeout;

use crate::common::{PATIENCE, has_ended, kill_self};
use crate::control::gated;
use crate::two;

#[tokio::test]
async fn thousands_of_tasks_get_their_own_results_though_workers_die() {
    let work = |job: u32| if job % 500 == 7 { kill_self() } else { job * 2 };
    let pool = Arc::new(two().backlog(4).build(work).unwrap());
    pool.ready_async().await.unwrap();
    let ask = |job| {
        let pool = pool.clone();
        tokio::spawn(async move {
            // Some give up while they wait for room, and must not take another's turn with them.
            let _ = timeout(Duration::from_millis(u64::from(job) % 20), pool.submit_async(0)).await;
            pool.submit_async(job).await.await
        })
    };
    for (job, task) in (0..).zip(Vec::from_iter((0..3000).map(ask))) {
        match timeout(PATIENCE, task).await.unwrap().unwrap() {
            Ok(double) => assert_eq!(double, job * 2),
            Err(error) => assert!(job % 500 == 7 && matches!(error.cause(), Cause::Died { .. })),
        }
    }
    Arc::into_inner(pool).unwrap().join_async().await.unwrap();
}

#[tokio::test]
async fn submitting_awaits_room_and_an_awaited_job_can_be_cancelled() {
    let (pool, started, gate) = gated(two().backlog(1));
    let first = pool.submit_async(1).await;
    assert!(timeout(Duration::from_millis(20), pool.submit_async(2)).await.is_err());
    let (canceller, first) = (first.canceller(), tokio::spawn(first));
    started.get_async().await.unwrap();
    canceller.cancel();
    assert!(matches!(first.await.unwrap().unwrap_err().cause(), Cause::Cancelled));

    let third = pool.submit_async(3).await;
    gate.put_many([10, 10]).unwrap();
    assert_eq!(timeout(PATIENCE, third).await.unwrap().unwrap(), 13);
}

#[tokio::test]
async fn timeouts_around_hung_jobs_and_around_join_leave_nothing_running() {
    let brief = Duration::from_millis(20);
    let (pool, started, _gate) = gated(two());
    let mut pids = Vec::new();
    // With two workers, the third starts only if a timeout has freed one.
    for job in 0..3 {
        let job = pool.submit_async(job).await.cancel_on_drop();
        pids.push(timeout(PATIENCE, started.get_async()).await.unwrap().unwrap());
        assert!(timeout(brief, job).await.is_err());
    }
    let hung = pool.submit_async(3).await;
    pids.push(started.get_async().await.unwrap());
    assert!(timeout(brief, pool.join_async()).await.is_err());
    assert!(pids.into_iter().all(has_ended) && hung.await.is_err());

    let (pool, started, _gate) = gated(two());
    let (pool, _hung) = (Arc::new(&pool), pool.submit(1));
    let pid = started.get_async().await.unwrap();
    assert!(pool.shutdown_async(brief).await.is_err() && has_ended(pid));
}
