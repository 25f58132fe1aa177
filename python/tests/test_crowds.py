"""Who is woken when many wait, and what a kill or a stop at that moment does."""

import ctypes
import os
import platform
import signal
import struct

import psutil
import pytest
from common import PATIENCE, eventually, finish, fork, kill, start, stop, wait_until_asleep

import pickling_queue as pq


def serve(jobs, results):
    try:
        while True:
            results.put((jobs.get(), os.getpid()))
    except pq.ShutDown:
        pass


def sleeping_crowd(size, *arguments, target=serve):
    readers = [start(target, *arguments) for _ in range(size)]
    for reader in readers:
        wait_until_asleep(reader)
    return readers


def test_a_message_wakes_few_of_many_readers():
    jobs, results = pq.Queue(), pq.Queue()
    readers = sleeping_crowd(24, jobs, results)

    def switches():
        return [psutil.Process(reader.pid).num_ctx_switches() for reader in readers]

    def wake_for(number):
        before = switches()
        jobs.put(number)
        assert results.get(timeout=PATIENCE)[0] == number
        return sum(then != now for then, now in zip(before, switches(), strict=True))

    # The first two listen for every message. All wake if the chosen one is slow to be scheduled.
    assert min(wake_for(number) for number in range(20)) <= 3
    jobs.shutdown()
    finish(*readers)


@pytest.mark.parametrize("size", [5, 40])
def test_a_burst_reaches_as_many_readers_as_it_has_messages(size):
    jobs, results = pq.Queue(), pq.Queue()
    readers = sleeping_crowd(size, target=lambda: (results.put(jobs.get()), signal.pause()))
    jobs.put_many(range(size))
    assert sorted(results.get(timeout=PATIENCE) for _ in readers) == list(range(size))
    kill(*readers)


@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGSTOP])
def test_a_message_reaches_the_last_reader_when_all_others_go_as_it_is_sent(sign):
    jobs, results = pq.Queue(), pq.Queue()
    for number in range(5):
        *doomed, last = sleeping_crowd(6, jobs, results)
        # They are still in the kernel's line until they have been scheduled.
        for reader in doomed:
            os.kill(reader.pid, sign)
        jobs.put(number)
        assert results.get(timeout=PATIENCE) == (number, last.pid)
        kill(*doomed, last)


def test_writers_of_every_size_get_the_room_that_fits_them():
    for _ in range(10):
        queue = pq.Queue(capacity_bytes=1000)
        queue.put_many([bytes(450)] * 2)
        small, *large = [start(queue.put, bytes(size)) for size in (200, 900, 900, 900)]
        for writer in small, *large:
            wait_until_asleep(writer)
        queue.get()
        finish(small)
        kill(*large)


def test_a_small_writer_that_was_stopped_finds_the_room_that_it_missed():
    queue = pq.Queue(capacity_bytes=1000)
    queue.put_many([bytes(450)] * 2)
    small, large = [start(queue.put, bytes(size)) for size in (200, 900)]
    wait_until_asleep(small)
    stop(small)
    queue.get()
    wait_until_asleep(large)
    os.kill(small.pid, signal.SIGCONT)
    finish(small)
    kill(large)


def die_at_next_futex_call(call):
    """Has the kernel kill this process as `call` enters the system call that would wake others."""
    futex = {"x86_64": 202, "aarch64": 98}[platform.machine()]
    load_number, if_futex, kill_it, allow = (32, 0, 0, 0), (21, 0, 1, futex), 1 << 31, 0x7FFF0000
    steps = load_number, if_futex, (6, 0, 0, kill_it), (6, 0, 0, allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, word = ctypes.PyDLL(None).prctl, ctypes.c_ulong
    no_core_dump, no_new_privileges, seccomp, as_filter = 4, 38, 22, 2
    assert prctl(no_core_dump, word(0)) == 0
    assert prctl(no_new_privileges, word(1), word(0), word(0), word(0)) == 0
    assert (
        prctl(seccomp, word(as_filter), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
    )
    call()


def killed_in(call):
    victim = start(die_at_next_futex_call, call)
    victim.join(PATIENCE)
    assert victim.exitcode == -signal.SIGSYS


def test_an_event_is_never_set_without_its_waiters_being_woken():
    event = fork.Event()
    [waiter] = sleeping_crowd(1, target=event.wait)
    killed_in(event.set)
    assert not event.is_set() and waiter.is_alive()
    event.set()
    finish(waiter)


def test_the_last_task_is_never_done_without_join_being_woken():
    queue = pq.JoinableQueue()
    queue.put_many([1, 2])
    [waiter] = sleeping_crowd(1, target=queue.join)
    queue.task_done()
    killed_in(queue.task_done)
    assert waiter.is_alive()
    queue.task_done()
    finish(waiter)


def test_racing_calls_finish_each_task_once():
    queue, counts = pq.JoinableQueue(), pq.Queue()

    def finish_tasks():
        done = 0
        while not stopping.is_set():
            try:
                queue.task_done()
                done += 1
            except ValueError:
                pass
        counts.put(done)

    stopping = fork.Event()
    workers = [start(finish_tasks) for _ in range(3)]
    for _ in range(300):
        queue.put_many([0] * 3)
        queue.join()
    stopping.set()
    finish(*workers)
    eventually(lambda: counts.qsize() == 3)
    assert sum(counts.get_many()) == 900
