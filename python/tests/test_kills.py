"""Peers that are killed, stopped or forked at a bad moment. Most of these need no torch."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from multiprocessing import connection
from queue import Empty, Full

import pytest
from common import (
    MB,
    PATIENCE,
    eventually,
    finish,
    fork,
    in_use,
    kill,
    put_all,
    relay,
    start,
    stop,
    wait_until_asleep,
)

import pickling_queue as pq


def test_killing_the_reader_that_waited_first_leaves_the_other_everything():
    queue, results = pq.Queue(), pq.Queue()
    readers = []
    for _ in range(2):
        readers.append(start(relay, queue, results))
        wait_until_asleep(readers[-1])
    kill(readers[0])
    put_all(queue, range(100))
    assert [results.get(timeout=PATIENCE) for _ in range(100)] == list(range(100))
    kill(readers[1])


def test_a_message_whose_woken_reader_dies_goes_to_another():
    queue, results = pq.Queue(), pq.Queue()
    first = start(relay, queue, results)
    wait_until_asleep(first)
    second = start(relay, queue, results)
    wait_until_asleep(second)
    # Stopped, neither can act on being woken.
    stop(first)
    stop(second)
    queue.put("job")
    kill(first)
    os.kill(second.pid, signal.SIGCONT)
    assert results.get(timeout=PATIENCE) == "job"
    kill(second)


@pytest.mark.parametrize("kind", ["bytes", "tensor"])
def test_a_writer_killed_within_a_large_message_tears_and_leaks_nothing(kind):
    import torch

    big = bytes(range(250)) * 40_000
    message = big if kind == "bytes" else torch.frombuffer(bytearray(big), dtype=torch.uint8)
    before, queue, numbers = in_use(), pq.Queue(), []
    for turn in range(20):
        victim = start(put_all, queue, itertools.repeat(message))
        other = start(put_all, queue, range(50 * turn, 50 * turn + 50))
        eventually(lambda: queue.qsize() > 50)
        time.sleep(random.uniform(0, 0.003))
        kill(victim)
        finish(other)
        for item in queue.get_many(10**6):
            if isinstance(item, int):
                numbers.append(item)
            else:
                assert (item if kind == "bytes" else item.numpy().tobytes()) == big
    assert numbers == list(range(1000))
    queue = item = None
    assert in_use() == before


def churn(queue):
    """Spends much of its time holding one lock or the other."""
    while True:
        queue.put_many([0] * 500)
        queue.get_many(500)


def test_timeouts_hold_while_a_peer_is_stopped_with_a_lock():
    queue, busy = pq.Queue(), set()
    queue.put_many([0] * 10_000)
    peer = start(churn, queue)
    calls = {"put": lambda: queue.put(0, timeout=0.05), "get": lambda: queue.get(timeout=0.05)}

    def has_met_both_locks():
        stop(peer)
        for name, call in calls.items():
            try:
                call()  # The peer goes on only if this returns.
            except pq.Busy as error:
                assert "a peer may be stopped" in str(error)
                busy.add(name)
        os.kill(peer.pid, signal.SIGCONT)
        return len(busy) == 2

    eventually(has_met_both_locks)
    kill(peer)


def test_a_reader_woken_by_a_writer_that_then_dies_does_not_hang():
    queue = pq.Queue(1)
    writer = start(put_all, queue, itertools.repeat(0))
    # It must be stopped between ringing and committing. On a core of its own, that happens by
    # chance. On this process's core, it happens when its ring wakes us and we take its place.
    os.sched_setscheduler(writer.pid, os.SCHED_IDLE, os.sched_param(0))

    def is_woken_for_nothing():
        os.kill(writer.pid, signal.SIGCONT)
        for _ in range(random.randrange(1, 50)):
            queue.get(timeout=PATIENCE)
        if random.getrandbits(1):
            connection.wait([queue._reader], PATIENCE)
        stop(writer)
        with contextlib.suppress(Empty):
            queue.get(timeout=0.001)
        return queue.empty() and connection.wait([queue._reader], 0)

    eventually(is_woken_for_nothing)
    kill(writer)
    with pytest.raises(OSError, match="the sender was killed"):
        queue._reader.recv()
    assert connection.wait([queue._reader], 0) == []


def put_and_get(queue):
    while True:
        with contextlib.suppress(Full):
            queue.put(0, timeout=0.001)
        with contextlib.suppress(Empty):
            queue.get(timeout=0.001)


def test_a_capacity_of_one_survives_many_kills():
    queue = pq.Queue(1)
    for _ in range(100):
        peer = start(put_and_get, queue)
        time.sleep(random.uniform(0.005, 0.02))
        kill(peer)
        with contextlib.suppress(Empty):
            queue.get_nowait()
        queue.put_nowait(1)
        with pytest.raises(Full):
            queue.put_nowait(2)
        assert queue.get_nowait() == 1


def test_a_killed_putter_leaves_the_count_of_tasks_exact():
    queue = pq.JoinableQueue()
    for _ in range(30):
        putter = start(put_all, queue, itertools.count())
        eventually(queue.qsize)
        kill(putter)
        for _ in queue.get_many(10**9):
            queue.task_done()
        queue.join()
        with pytest.raises(ValueError, match="too many times"):
            queue.task_done()


def test_an_event_survives_the_kill_of_those_who_use_it():
    event = fork.Event()

    def flicker():
        while True:
            event.set(), event.is_set(), event.clear(), event.wait(0)

    for _ in range(30):
        user = start(flicker)
        eventually(event.is_set)
        kill(user)
        event.clear()
        assert not event.wait(0)


def test_a_value_that_cannot_be_pickled_leaves_nothing_behind():
    import torch

    queue = pq.Queue()
    before = in_use()
    with pytest.raises(TypeError, match=r"_thread\.lock") as kept_with_its_frames:
        queue.put([torch.zeros(MB), threading.Lock()])
    assert in_use() == before and kept_with_its_frames
    queue.put("good")
    assert queue.get_many() == ["good"]


def test_forking_while_another_thread_puts_harms_nobody():
    import torch

    queue, done, sent = pq.Queue(), threading.Event(), []
    tensor = torch.arange(5000)
    queue.put(tensor)
    held = queue.get()

    def keep_putting():
        while not done.is_set():
            queue.put(("thread", len(sent), tensor if len(sent) % 64 == 0 else None))
            sent.append(len(sent))
            time.sleep(0)

    putter = threading.Thread(target=keep_putting)
    putter.start()
    for number in range(200):
        pid = os.fork()
        if pid == 0:
            try:
                queue.put(("child", number, tensor))
                held = None
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
    done.set()
    putter.join()

    got = queue.get_many(10**9)
    assert [number for who, number, _ in got if who == "child"] == list(range(200))
    assert [number for who, number, _ in got if who == "thread"] == sent
    assert all(data is None or data.equal(tensor) for *_, data in got) and held.equal(tensor)
