import asyncio
import copy
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from queue import Empty, Full

import numpy as np
import psutil
import pytest
from common import (
    MB,
    PATIENCE,
    as_tensor,
    eventually,
    finish,
    in_use,
    kill,
    script,
    start,
    stop,
    torch,
)

import pickling_queue as pq

SIZES = pytest.mark.parametrize("size", [10, 50_000, MB])


def listen(broadcast, results):
    results.put([(who, number, int(array[-1])) for who, number, array in broadcast.subscribe()])


def publish(broadcast, who):
    for number in range(300):
        broadcast.put((who, number, np.full(1 + number * 20, number)))


def test_every_process_gets_every_message_in_one_order(ctx):
    broadcast, results = pq.Broadcast(4, ctx=ctx), ctx.Queue()
    listeners = [start(listen, broadcast, results, ctx=ctx) for _ in range(3)]
    broadcast.wait_for_subscribers(3, PATIENCE)
    finish(*[start(publish, broadcast, who, ctx=ctx) for who in "ab"])
    broadcast.shutdown()
    first, second, third = (results.get(timeout=PATIENCE) for _ in listeners)
    assert first == second == third
    for who in "ab":
        assert [rest for name, *rest in first if name == who] == [[n, n] for n in range(300)]
    finish(*listeners)


@SIZES
@pytest.mark.parametrize("kind", [np.asarray, as_tensor])
def test_each_subscribers_writes_are_its_own(kind, size):
    broadcast, sent = pq.Broadcast(1), kind(np.zeros(size))
    broadcast.put(sent)
    sent += 5
    first, second = (broadcast.subscribe().get() for _ in range(2))
    first += 1
    finish(start(lambda: [np.asarray(it).fill(7) for it in (second, broadcast.subscribe().get())]))
    assert type(first) is type(sent) and (first == 1).all() and not second.any()
    assert not broadcast.subscribe().get().any()
    # Once the message is dropped, its memory is reused for others.
    for _ in range(4):
        broadcast.put(kind(np.full(size, 9.0)))
    assert (first == 1).all() and not second.any()


def test_a_message_is_pickled_once_and_its_array_is_in_memory_once():
    calls = []
    broadcast = pq.Broadcast(1, reducers={range: lambda it: calls.append(it) or (list, ())})
    subscribers, before = [broadcast.subscribe() for _ in range(8)], in_use()
    broadcast.put((range(3), np.ones(4 * MB)))
    got = [subscriber.get() for subscriber in subscribers]
    assert sum(array.sum() for _, array in got) == 32 * MB
    assert calls == [range(3)] and (in_use() - before) // MB == 32
    kept = next(it for it in pq.stats().queues if it.id == broadcast.id)
    assert (kept.messages, kept.bytes // MB) == (1, 32)


def test_put_waits_for_the_slowest_subscriber_until_that_leaves():
    broadcast = pq.Broadcast(2)
    quick, slow = broadcast.subscribe(), broadcast.subscribe()
    for number in range(2):
        broadcast.put_nowait(number)
    assert (quick.qsize(), quick.get(), quick.get_nowait(), quick.empty()) == (2, 0, 1, True)
    for full in lambda: broadcast.put_nowait(2), lambda: broadcast.put(2, timeout=0.02):
        with pytest.raises(Full):
            full()
    for empty in quick.get_nowait, lambda: quick.get(timeout=0.02):
        with pytest.raises(Empty):
            empty()
    with slow:
        assert broadcast.subscribers() == 2
    broadcast.put_nowait(2)
    assert (quick.get(), quick.missed, slow.missed) == (2, 0, 0)
    quick.close()
    broadcast.subscribe(late=True)  # Dropping one ends it too.
    assert broadcast.subscribers() == 0
    with pytest.raises(ValueError, match="closed"):
        slow.get()
    with pytest.raises(TimeoutError, match="0 of 1 subscribers"):
        broadcast.wait_for_subscribers(1, 0.02)


def test_overwriting_keeps_the_newest_and_counts_the_rest():
    weights = pq.Broadcast(2, overwrite=True)
    early = weights.subscribe()
    for number in range(1000):
        weights.put_nowait(number)
    late = weights.subscribe()
    assert [(it.get(), it.get(), it.missed) for it in (early, late)] == [
        (998, 999, 998),
        (998, 999, 0),
    ]


def hoard(broadcast, ready):
    subscriber = broadcast.subscribe()
    ready.put(len(held := subscriber.get()))
    signal.pause()
    return held


def test_messages_on_either_side_of_a_slots_size_arrive_whole():
    broadcast, messages = pq.Broadcast(2), [bytes([size % 251]) * size for size in range(1100)]
    subscriber = broadcast.subscribe()
    for message in messages:
        broadcast.put(message)
        assert subscriber.get() == message


def test_a_subscriber_that_is_overtaken_never_reads_a_torn_message():
    def publish():
        for number in range(200_000):
            broadcast.put([number] * 60)
        broadcast.shutdown()

    broadcast = pq.Broadcast(63, overwrite=True)
    subscriber, publisher = broadcast.subscribe(), start(publish)
    numbers = [number for message in subscriber for (number,) in [set(message)]]
    finish(publisher)
    assert numbers == sorted(set(numbers)) and len(numbers) + subscriber.missed == 200_000


def test_a_stopped_subscriber_holds_up_puts_and_a_dead_one_nothing():
    broadcast, ready = pq.Broadcast(1), pq.Queue()
    before = in_use()
    hoarder = start(hoard, broadcast, ready)
    broadcast.put(np.ones(8 * MB, "u1"))
    assert ready.get(timeout=PATIENCE) == 8 * MB
    stop(hoarder)
    broadcast.put(1)
    with pytest.raises(Full):
        broadcast.put(2, timeout=0.2)
    assert (in_use() - before) // MB == 8
    threading.Timer(0.1, hoarder.kill).start()
    broadcast.put(2, timeout=PATIENCE)
    kill(hoarder)
    assert in_use() == before


@pytest.mark.parametrize("wait", ["get", "put", "put_async", "subscribers"])
def test_a_long_wait_leaves_the_processor_alone(wait):
    broadcast, ready = pq.Broadcast(1), pq.Queue()
    broadcast.put(b"")
    hoarder = start(hoard, broadcast, ready)
    ready.get(timeout=PATIENCE)
    broadcast.put(1)
    waits = {
        "get": lambda: list(broadcast.subscribe(late=True)),
        "put": lambda: broadcast.put(2),
        "put_async": lambda: asyncio.run(broadcast.put_async(2)),
        "subscribers": lambda: broadcast.wait_for_subscribers(2),
    }
    watched = psutil.Process((waiter := start(waits[wait])).pid)

    def is_still_for_many_naps():
        before = watched.num_ctx_switches()
        waiter.join(0.5)
        return watched.status() == psutil.STATUS_SLEEPING and watched.num_ctx_switches() == before

    eventually(is_still_for_many_naps)
    kill(waiter, hoarder)


def test_a_loop_raises_when_the_program_that_publishes_is_killed(tmp_path):
    name = f"news-{os.getpid()}"
    code = f"""
        import signal
        news = pq.Broadcast.create("{name}", 4)
        print(flush=True)
        news.wait_for_subscribers(1)
        news.put("first")
        signal.pause()
    """
    with subprocess.Popen([sys.executable, script(tmp_path, code)], stdout=subprocess.PIPE) as it:
        it.stdout.readline()
        with pytest.raises(ValueError, match="is a broadcast"):
            pq.Queue.open(name)
        subscriber = pq.Broadcast.open(name).subscribe()
        assert subscriber.get(timeout=PATIENCE) == "first"
        threading.Timer(0.1, it.kill).start()
        with pytest.raises(EOFError):
            list(subscriber)
    with pytest.raises(EOFError):
        subscriber.get_nowait()


class Truncated:
    def __reduce__(self):
        return pickle.loads, (b"",)


def test_a_message_that_does_not_unpickle_raises_in_a_loop_and_the_next_follows():
    broadcast = pq.Broadcast(2)
    broadcast.put(Truncated())
    broadcast.put(1)
    broadcast.shutdown()
    subscriber = broadcast.subscribe()
    with pytest.raises(EOFError, match="Ran out of input"):
        list(subscriber)
    assert list(subscriber) == [1]
    with pytest.raises(pq.ShutDown):
        broadcast.put(2)


def test_threads_that_share_a_subscriber_get_each_message_once():
    broadcast, got = pq.Broadcast(4), []
    subscriber = broadcast.subscribe()
    threads = [threading.Thread(target=lambda: got.extend(list(subscriber))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for number in range(5000):
        broadcast.put(number)
    broadcast.shutdown()
    for thread in threads:
        thread.join()
    assert sorted(got) == list(range(5000))


def first_of(broadcast):
    return broadcast.subscribe().get(timeout=PATIENCE)


def test_it_travels_in_messages_and_jobs_with_its_reducers():
    broadcast, queue = pq.Broadcast(1, overwrite=True), pq.Queue()
    broadcast.register(range, lambda it: (list, (tuple(it),)))
    queue.put(broadcast)
    queue.get().put(range(2))
    with pq.Executor(1) as pool:
        assert pool.submit(first_of, broadcast).result() == [0, 1]
    with pytest.raises(RuntimeError, match="Broadcast objects should only be shared"):
        pickle.dumps(broadcast)


def test_a_subscriber_says_that_it_cannot_be_passed_on():
    broadcast = pq.Broadcast(1)
    subscriber = broadcast.subscribe()
    for passing in copy.copy, pq.Queue().put:
        with pytest.raises(TypeError, match="subscribe there"):
            passing(subscriber)

    def inherit():
        with pytest.raises(ValueError, match="subscribe there"):
            subscriber.get()
        subscriber.close()

    finish(start(inherit))
    assert broadcast.subscribers() == 1


def test_what_only_one_receiver_could_own_is_refused():
    broadcast = pq.Broadcast(1)
    with socket.socket() as sock:
        for handle in sock, pq.Queue(), broadcast, torch.ones(3).share_memory_():
            with pytest.raises(pickle.PicklingError, match="a broadcast carries no"):
                broadcast.put([handle])
    broadcast.put(shared := pq.empty(3, np.int8))
    broadcast.subscribe().get()[:] = 4
    assert shared.tolist() == [4, 4, 4]
    with pytest.raises(ValueError, match="at least 1"):
        pq.Broadcast(0)


def test_ctrl_c_ends_each_wait_and_changes_nothing():
    broadcast = pq.Broadcast(1)
    broadcast.put(1)
    quick, slow = broadcast.subscribe(), broadcast.subscribe()
    assert quick.get() == 1
    for wait in quick.get, lambda: broadcast.put(2), lambda: broadcast.wait_for_subscribers(3):
        main = threading.get_ident()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGINT)).start()
            wait()
    assert slow.get() == 1 and quick.empty()


def test_tasks_publish_and_subscribe_on_one_thread():
    async def collect(subscriber):
        return [message async for message in subscriber]

    async def main():
        broadcast, threads = pq.Broadcast(2), threading.active_count()
        subscribers = [broadcast.subscribe() for _ in range(3)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(subscribers[0].get_async(), 0.01)
        readers = asyncio.gather(*map(collect, subscribers))
        for number in range(500):
            await broadcast.put_async(number)
        assert threading.active_count() <= threads
        broadcast.shutdown()
        assert await readers == [list(range(500))] * 3

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_an_awaited_put_goes_on_when_its_subscriber_is_killed():
    broadcast = pq.Broadcast(1)
    broadcast.put(b"")
    hoarder = start(hoard, broadcast, pq.Queue())
    eventually(broadcast.subscribers)
    broadcast.put(1)

    async def main():
        asyncio.get_running_loop().call_later(0.1, hoarder.kill)
        await asyncio.wait_for(broadcast.put_async(2), PATIENCE)

    asyncio.run(main())
    kill(hoarder)
    assert broadcast.subscribe(late=True).get() == 2


def test_subscribing_after_messages_were_dropped_is_an_error_unless_it_is_asked_for():
    broadcast = pq.Broadcast(2)
    broadcast.put(0), broadcast.put(1)
    assert broadcast.subscribe().get() == 0
    broadcast.put(2)
    with pytest.raises(ValueError, match=r"dropped its first 1 messages.*late=True"):
        broadcast.subscribe()
    assert broadcast.subscribers() == 0 and broadcast.subscribe(late=True).get() == 1


def test_an_async_loop_raises_if_the_publishers_go_with_no_shutdown():
    async def read():
        return [message async for message in subscriber]

    subscriber = (broadcast := pq.Broadcast(2)).subscribe()
    broadcast.close()
    with pytest.raises(EOFError):
        asyncio.run(read())
