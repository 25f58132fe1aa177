//! Kernels that lack a system call. A seccomp filter makes this one refuse it in the same way.

#![allow(unsafe_code)]

use pickling_queue::{PicklingQueue, Pool, spawn};

use crate::common::*;
use crate::workers;

/// From now on, `call` fails with `errno` here and in every descendant. With a `command`, it does
/// so only if that is its second argument.
fn refuse(call: libc::c_long, command: Option<libc::c_int>, errno: libc::c_int) {
    const CALL_AT: u32 = 0;
    const SECOND_ARGUMENT_AT: u32 = 24;
    let step = |code: u32, k, skip| libc::sock_filter { code: code as u16, jt: 0, jf: skip, k };
    let load = |offset| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0);
    let unless_equal_skip = |value, skip| step(libc::BPF_JMP | libc::BPF_JEQ, value, skip);
    let (offset, value) =
        command.map_or((CALL_AT, call as u32), |command| (SECOND_ARGUMENT_AT, command as u32));
    let mut steps = [
        load(CALL_AT),
        unless_equal_skip(call as u32, 3),
        load(offset),
        unless_equal_skip(value, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the filter outlives the call, which copies it.
    let outcome = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) };
    assert_eq!(outcome, 0);
}

fn without_pidfds(errno: libc::c_int) {
    refuse(libc::SYS_pidfd_open, None, errno);
    refuse(libc::SYS_pidfd_send_signal, None, errno);
    // SAFETY: the call takes no pointers.
    assert_eq!(unsafe { libc::syscall(libc::SYS_pidfd_open, std::process::id(), 0) }, -1);
}

#[test]
fn workers_are_joined_killed_and_reaped_without_pidfds() {
    alone(|| {
        without_pidfds(libc::ENOSYS);
        workers::a_worker_is_another_process_and_can_have_workers_of_its_own();
        workers::a_kill_or_an_exit_comes_back_with_its_signal_or_status();
        workers::workers_end_with_their_parent_whether_idle_or_busy();
        workers::a_worker_outlives_the_thread_that_spawned_it_and_its_handle();
    });
}

#[test]
fn a_pool_outlives_its_workers_where_a_container_forbids_pidfds() {
    alone(|| {
        without_pidfds(libc::EPERM);
        let work = |job: u32| if job == 7 { kill_self() } else { job };
        let pool = Pool::builder().workers(2).build(work).unwrap();
        let done = Vec::from_iter(pool.map(0..20).filter_map(Result::ok));
        assert_eq!(done, Vec::from_iter((0..20).filter(|&job| job != 7)));
    });
}

#[test]
fn without_pidfds_a_fork_of_the_parent_hides_neither_sides_end() {
    alone(|| {
        without_pidfds(libc::ENOSYS);
        let pids = PicklingQueue::<(u32, u32)>::new().unwrap();
        let parent = spawn::<_, ()>(pids.clone(), |pids| {
            let [first, second] = [(); 2].map(|()| spawn::<_, ()>((), |()| hang()).unwrap());
            let forked = fork(|| hang());
            kill_and_join(first);
            pids.put((second.pid(), forked.pid())).unwrap();
            hang()
        });
        let (worker, forked) = pids.get_timeout(PATIENCE).unwrap();
        kill_and_join(parent.unwrap());
        eventually("the worker ends", || has_ended(worker));
        kill_worker(forked);
    });
}

#[test]
fn a_name_is_withdrawn_where_a_listener_cannot_be_shut_down() {
    alone(|| {
        refuse(libc::SYS_shutdown, None, libc::ENOTCONN);
        let name = format!("not-shut-down-{}", std::process::id());
        for _ in 0..3 {
            let queue = PicklingQueue::<u8>::create(&name).unwrap();
            PicklingQueue::<u8>::open(&name).unwrap();
            queue.unlink();
            assert!(PicklingQueue::<u8>::open(&name).is_err());
        }
    });
}

#[test]
fn a_kernel_without_open_file_description_locks_gets_an_error_that_says_so() {
    alone(|| {
        refuse(libc::SYS_fcntl, Some(libc::F_OFD_SETLK), libc::EINVAL);
        assert_mentions(PicklingQueue::<u8>::new().unwrap_err(), &["F_OFD_SETLK", "gVisor"]);
    });
}
