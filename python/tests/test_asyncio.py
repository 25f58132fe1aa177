"""Queues and executors in an event loop."""

import asyncio
import os
import random
import select
import socket
import threading
import time
from queue import Empty

import numpy as np
import pytest
from common import PATIENCE, descriptors, finish, fork, kill, put_all, run_script, start

import pickling_queue as pq


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    factory = __import__(request.param).new_event_loop

    def run(main):
        with asyncio.Runner(loop_factory=factory) as runner:
            return runner.run(asyncio.wait_for(main, PATIENCE))

    return run


def send_and_shut(queue, items):
    for item in items:
        time.sleep(random.choice([0, 0, 0, 0.001]))
        queue.put(item)
    queue.shutdown()


def test_many_tasks_share_a_queue_with_no_thread_until_it_is_shut_down(run):
    async def take(queue):
        return [(int(array[0]), threading.active_count()) async for array in queue]

    async def main():
        queue, before, threads = pq.Queue(4), descriptors(), threading.active_count()
        sender = start(send_and_shut, queue, [np.full(n * 20 + 1, n) for n in range(500)])
        got = await asyncio.gather(*(take(queue) for _ in range(20)))
        finish(sender)
        sender.close()
        assert sorted(it for part in got for it in part) == [(n, threads) for n in range(500)]
        assert descriptors() <= before

    run(main())


def test_a_cancelled_get_loses_no_message(run):
    async def main():
        queue, got, cancelled = pq.Queue(1), [], 0
        sender = start(send_and_shut, queue, range(1500))
        while len(got) < 1500:
            task = asyncio.create_task(queue.get_async())
            for _ in range(random.randrange(4)):
                await asyncio.sleep(0)
            cancelled += task.cancel()
            await asyncio.wait([task])
            got += [] if task.cancelled() else [task.result()]
        finish(sender)
        assert got == list(range(1500)) and cancelled

    run(main())


@pytest.mark.parametrize("capacity", [{"maxsize": 1}, {"capacity_bytes": 100_000}])
def test_a_put_waits_for_room_and_sends_nothing_if_cancelled(run, capacity):
    async def main():
        queue = pq.Queue(**capacity)
        await queue.put_async(np.zeros(10_000))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(queue.put_async(np.full(10_000, -1)), 0.05)
        puts = asyncio.gather(*(queue.put_async(np.full(10_000, n)) for n in range(1, 30)))
        assert sorted([(await queue.get_async())[9999] for _ in range(30)]) == list(range(30))
        await puts
        assert queue.empty()

    run(main())


@pytest.mark.parametrize(
    ("readers", "seconds_each", "most"), [(1, 0, 50_000), (1, 0.002, 30), (300, 0, 50_000)]
)
def test_a_queue_that_is_never_empty_lets_other_tasks_run(run, readers, seconds_each, most):
    """They may have a millisecond of each pass of the loop between them, and a few messages."""

    async def read(queue, other):
        while not other.done():
            assert await queue.get_async() < most
            if seconds_each:
                time.sleep(seconds_each)

    async def main():
        queue = pq.Queue()
        queue.put_many(range(most + readers))
        other = asyncio.create_task(asyncio.sleep(0))
        await asyncio.gather(*(read(queue, other) for _ in range(readers)))

    run(main())


def test_a_task_that_polls_gets_a_waiting_message_at_once(run):
    async def main():
        queue = pq.Queue()
        queue.put_many(range(20))
        for number in range(20):
            await asyncio.sleep(0.002)
            async with asyncio.timeout(0):
                assert await queue.get_async() == number

    run(main())


def raise_one(kind):
    raise kind


class RaisesOnArrival:
    def __init__(self, kind):
        self.kind = kind

    def __reduce__(self):
        return raise_one, (self.kind,)


@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration, pq.ShutDown, Empty])
def test_a_message_that_does_not_unpickle_never_passes_for_the_end(run, kind):
    async def collect(messages):
        return [message async for message in messages]

    def in_a_task(messages):
        return run(collect(messages))

    queue, broadcast = pq.Queue(), pq.Broadcast(8)
    loops = [(in_a_task, queue), (in_a_task, broadcast.subscribe()), (list, broadcast.subscribe())]
    for channel in queue, broadcast:
        for message in 1, RaisesOnArrival(kind), 2:
            channel.put(message)
        channel.shutdown()
    for loop, messages in loops:
        with pytest.raises(pq.DecodeError) as raised:
            loop(messages)
        assert type(raised.value.__cause__) is kind and loop(messages) == [2]


def test_a_wait_ends_when_the_queue_is_closed_or_its_last_writer_dies(run):
    async def main():
        closed, orphaned = pq.Queue(), pq.Queue()
        writer = start(lambda: (put_all(orphaned, [1]), time.sleep(PATIENCE)))
        orphaned._writer.close()
        assert await orphaned.get_async() == 1
        waits = [asyncio.create_task(queue.get_async()) for queue in (closed, orphaned)]
        await asyncio.sleep(0.01)
        closed.close()
        kill(writer)
        errors = await asyncio.gather(*waits, return_exceptions=True)
        assert list(map(type, errors)) == [ValueError, EOFError]

    run(main())


def test_a_waiting_task_uses_no_cpu(run):
    async def main():
        queue, turns = pq.Queue(), []
        original = queue._pauses.wait
        queue._pauses.wait = lambda *awaited: turns.append(1) or original(*awaited)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(queue.get_async(), 0.5)
        # The arena's housekeeping may take a few, but polling would take hundreds.
        return len(turns)

    pq.trim()
    assert run(main()) < 20


def test_the_descriptor_is_readable_while_a_message_waits():
    queue = pq.Queue()
    states = []
    for step in int, lambda: queue.put(1), queue.get, queue.shutdown:
        step()
        states.append(bool(select.select([queue], [], [], 0)[0]))
    assert states == [False, True, False, True]


def test_run_in_executor(run):
    async def main(pool):
        call = asyncio.get_running_loop().run_in_executor
        jobs = call(pool, abs, -1), call(pool, os._exit, 1), call(pool, np.sum, np.ones(9999))
        one, died, total = await asyncio.gather(*jobs, return_exceptions=True)
        assert (one, type(died), total) == (1, pq.WorkerDied, 9999)

    with pq.Executor(2, fork) as pool:
        run(main(pool))


CROWD = """
    import asyncio, resource

    attempts, attempt_get = [], pq.Queue._attempt_get
    pq.Queue._attempt_get = lambda *it: attempts.append(None) or attempt_get(*it)

    async def main():
        queue = pq.Queue(8)
        gets = [asyncio.ensure_future(queue.get_async()) for _ in range(10_010)]
        await asyncio.sleep(0.05)
        for task in gets[:10]:
            task.cancel()
        await asyncio.gather(*map(queue.put_async, range(10_000)))
        assert sorted(await asyncio.gather(*gets[10:])) == list(range(10_000))
        assert len(attempts) < 30_000 and not queue._pauses.lines

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    asyncio.run(main())
"""


def test_ten_thousand_tasks_take_few_descriptors_and_few_attempts_each(tmp_path):
    assert run_script(tmp_path, CROWD) == ""


def test_put_async_takes_more_messages_with_descriptors_than_can_travel_with_them(run):
    async def main():
        for _ in range(2000):
            await queue.put_async(ours)

    queue, (ours, theirs) = pq.Queue(), socket.socketpair()
    with ours, theirs:
        run(main())
        for _ in range(2000):
            with queue.get() as received:
                received.send(b"a")
            assert theirs.recv(1) == b"a"
