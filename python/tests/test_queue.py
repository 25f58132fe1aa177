"""The queues' own behaviour, with no process killed."""

import inspect
import multiprocessing
import multiprocessing.queues
import os
import pickle
import resource
import signal
import socket
import threading
import time
from multiprocessing import connection
from queue import Empty, Full

import psutil
import pytest
from common import (
    MB,
    PATIENCE,
    descriptors,
    eventually,
    finish,
    fork,
    in_use,
    kill,
    put_all,
    start,
    through,
    wait_until_asleep,
)

import pickling_queue as pq


def outcome(call, *args, **kwargs):
    try:
        return call(*args, **kwargs)
    except Exception as error:
        return type(error)


def one_script(module):
    queue, big = module.Queue(maxsize=2), os.urandom(50 * MB)
    seen = [queue.empty(), queue.full(), outcome(queue.get_nowait), outcome(queue.get, True, 0.01)]
    seen += [queue.put(big), queue.put_nowait("two"), queue.full(), queue.qsize()]
    seen += [outcome(queue.put_nowait, 3), outcome(queue.put, 3, timeout=0.01)]
    seen += [outcome(queue.put, 3, timeout=-1), outcome(queue.put, 3, False, 100)]
    seen += [queue.get() == big, queue.get(timeout=PATIENCE), outcome(queue.get, timeout=0)]
    seen += [outcome(pickle.dumps, queue), outcome(queue.join_thread)]
    seen += [queue.close(), queue.close(), queue.join_thread(), queue.cancel_join_thread()]
    seen += [outcome(queue.put, 1), outcome(queue.get), outcome(queue.empty)]
    seen += [queue.qsize(), queue.full(), queue._reader.closed]

    tasks = module.JoinableQueue()
    seen += [outcome(tasks.task_done), tasks.join(), tasks.put(1), tasks.get(), tasks.close()]
    seen += [tasks.task_done(), tasks.join(), outcome(tasks.task_done)]

    simple = module.SimpleQueue()
    seen += [simple.empty(), simple.put(1), simple.empty(), simple.get(), simple.close()]
    return [*seen, outcome(simple.put, 1), outcome(simple.get), outcome(simple.empty)]


def test_one_script_gives_the_same_results_as_on_the_standard_queue():
    assert one_script(pq) == one_script(multiprocessing)


@pytest.mark.parametrize("name", ["Queue", "JoinableQueue", "SimpleQueue"])
def test_methods_have_the_standard_signatures(name):
    def parameters(method):
        return [(p.name, p.default) for p in inspect.signature(method).parameters.values()]

    standard = getattr(multiprocessing.queues, name)
    for method, function in inspect.getmembers(standard, inspect.isfunction):
        if not method.startswith("_"):
            assert parameters(getattr(getattr(pq, name), method)) == parameters(function)


@pytest.mark.parametrize("size", [0, 4000, 4096, 16_300, 16_384, 65_536, 70_000, 3 * MB])
def test_bytes_of_any_size_keep_their_type(size):
    data = os.urandom(size)
    sent = [data, bytearray(data), data.hex(), pickle.PickleBuffer(data)]
    assert [(type(got), got) for got in through(sent)] == [(type(x), x) for x in (*sent[:3], data)]


def test_a_child_that_puts_a_megabyte_can_be_joined_before_it_is_read(ctx):
    queue = ctx.Queue()
    finish(start(put_all, queue, [bytes(MB)], ctx=ctx))
    assert queue.get_nowait() == bytes(MB)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_standard_process_can_be_given_our_queues_and_events(method):
    queue, event = pq.Queue(reducers={complex: lambda _: (str, ("reduced",))}), fork.Event()
    process = start(put_when_set, queue, event, ctx=multiprocessing.get_context(method))
    event.set()
    finish(process)
    assert queue.get_nowait() == "reduced"


def put_when_set(queue, event):
    assert event.wait(PATIENCE)
    queue.put(1j)


def test_put_never_waits_without_a_capacity():
    queue = pq.Queue()
    queue.cancel_join_thread()
    for number in range(200_000):
        queue.put_nowait(number)
    assert queue.get_many(10**6) == list(range(200_000))


def test_a_capacity_in_bytes_holds_but_an_empty_queue_takes_any_size():
    queue = pq.Queue(capacity_bytes=MB)
    queue.put_nowait(bytes(2 * MB))
    assert queue.full() and outcome(queue.put_nowait, 1) is Full
    queue.get()
    queue.put_nowait(bytes(600_000))
    assert outcome(queue.put_nowait, bytes(600_000)) is Full
    queue.put_nowait(bytes(300_000))
    with pytest.raises(ValueError, match="capacity_bytes must be at least 1"):
        pq.Queue(capacity_bytes=0)


def test_a_simple_queue_holds_as_much_as_the_standard_one_and_then_waits():
    queue = pq.SimpleQueue()
    put_all(queue, [0] * 8192)
    writer = start(put_all, queue, ["last"])
    wait_until_asleep(writer)
    queue.put(None)
    assert queue.get_many(8193) == [0] * 8192 + [None]
    assert queue.get() == "last"
    finish(writer)


def test_put_many_puts_all_or_says_how_many():
    queue = pq.Queue(3)
    with pytest.raises(TypeError, match="lock"):
        queue.put_many([1, threading.Lock()])
    assert queue.empty()
    with pytest.raises(Full) as full:
        queue.put_many(iter(range(5)), timeout=0.02)
    assert full.value.sent == 3
    assert (queue.get_many(2), queue.get_many(2)) == ([0, 1], [2])
    assert outcome(queue.get_many, block=False) is Empty
    assert outcome(queue.get_many, 0) is ValueError


class Explodes:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_message_that_does_not_decode_is_consumed_alone():
    queue = pq.Queue()
    queue.put_many([Explodes(), 1, 2, Explodes(), 3])
    with pytest.raises(ValueError, match="not a number"):
        queue.get()
    with pytest.raises(pq.DecodeError, match=r"1 of 4 .*not a number") as error:
        queue.get_many()
    assert error.value.items == [1, 2, 3] and queue.empty()


@pytest.mark.parametrize(
    "error",
    [
        pq.Busy("b"),
        pq.ShutDown("s"),
        pq.SharedMemoryError("m"),
        pq.DecodeError("d", [1, 2]),
        pq.FileError("f"),
        pq.WorkerDied("w", 4242, -9),
    ],
)
def test_our_exceptions_round_trip(error):
    for copy in pickle.loads(pickle.dumps(error)), through(error):
        assert (type(copy), copy.args, vars(copy)) == (type(error), error.args, vars(error))


def test_that_list_of_exceptions_is_complete():
    exported = [getattr(pq, name) for name in pq.__all__]
    assert sum(isinstance(x, type) and issubclass(x, Exception) for x in exported) == 6


def drain(queue, results):
    got = []
    try:
        while True:
            got.append(queue.get_nowait())
    except Empty:
        results.put((got, queue.qsize()))


def test_readers_that_do_not_block_see_empty_only_at_the_end():
    queue, results = pq.Queue(), pq.Queue()
    queue.put_many(range(100_000))
    finish(*[start(drain, queue, results) for _ in range(4)])
    shares, left = zip(*results.get_many(), strict=True)
    assert left == (0, 0, 0, 0)
    assert sorted(item for share in shares for item in share) == list(range(100_000))


def test_threads_share_a_queue_and_their_waits_release_the_gil():
    queue, shares, ticks = pq.Queue(), [[] for _ in range(4)], [0]
    readers = [threading.Thread(target=s.extend, args=[iter(queue.get, None)]) for s in shares]

    def count():
        while any(reader.is_alive() for reader in readers):
            ticks[0] += 1

    threads = [*readers, threading.Thread(target=count)]
    for thread in threads:
        thread.start()
    eventually(lambda: ticks[0] > 200_000)
    finish(start(put_all, queue, [*range(2000), None, None, None, None]))
    for thread in threads:
        thread.join()
    assert sorted(item for share in shares for item in share) == list(range(2000))


def full_queue():
    queue = pq.JoinableQueue(1)
    queue.put(0)
    return queue


TIMED_WAITS = {
    "get": lambda timeout: pq.Queue().get(timeout=timeout),
    "get_many": lambda timeout: pq.Queue().get_many(timeout=timeout),
    "put": lambda timeout: full_queue().put(1, timeout=timeout),
    "put_many": lambda timeout: full_queue().put_many([1], timeout=timeout),
    "poll": lambda timeout: pq.Queue()._reader.poll(timeout),
    "event": lambda timeout: fork.Event().wait(timeout),
}
ENDLESS_WAITS = TIMED_WAITS | {
    "simple get": lambda _: pq.SimpleQueue().get(),
    "join": lambda _: full_queue().join(),
}


def wait_under_signals(kind, results):
    handled = []
    signal.signal(signal.SIGALRM, lambda *_: handled.append(1))
    signal.setitimer(signal.ITIMER_REAL, 0.015, 0.015)
    began = time.monotonic()
    result = outcome(TIMED_WAITS[kind], 0.4)
    signal.setitimer(signal.ITIMER_REAL, 0)
    results.put((result, time.monotonic() - began, len(handled)))


@pytest.mark.parametrize("kind", TIMED_WAITS)
def test_a_wait_resumes_after_harmless_signals_and_keeps_its_deadline(kind):
    results = pq.Queue()
    # A wait that started afresh after each signal would never end.
    finish(start(wait_under_signals, kind, results))
    result, elapsed, handled = results.get()
    assert result in (Empty, Full, False) and elapsed >= 0.4 and handled > 1


def wait_for_ctrl_c(kind):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        ENDLESS_WAITS[kind](None)


@pytest.mark.parametrize("kind", ENDLESS_WAITS)
def test_an_endless_wait_uses_no_cpu_and_ends_on_ctrl_c(kind):
    waiter = start(wait_for_ctrl_c, kind)
    wait_until_asleep(waiter)
    switches = psutil.Process(waiter.pid).num_ctx_switches()
    time.sleep(0.3)
    assert psutil.Process(waiter.pid).num_ctx_switches() == switches
    os.kill(waiter.pid, signal.SIGINT)
    finish(waiter)


def expect_shutdown(call, *args):
    with pytest.raises(pq.ShutDown):
        call(*args)


def test_shutdown_wakes_every_process_and_leaves_the_items():
    empty, full = pq.Queue(), pq.Queue(2)
    full.put_many("ab")
    waiters = [start(expect_shutdown, *call) for call in [(empty.get,), (full.put, "c")] * 2]
    for waiter in waiters:
        wait_until_asleep(waiter)
    empty.shutdown()
    full.shutdown()
    finish(*waiters)
    assert [outcome(full.get) for _ in range(3)] == ["a", "b", pq.ShutDown]


def test_an_immediate_shutdown_discards_the_items_and_ends_a_join():
    queue = pq.JoinableQueue()
    queue.put_many(range(3000))
    joiner = start(queue.join)
    wait_until_asleep(joiner)
    queue.shutdown(immediate=True)
    finish(joiner)
    assert outcome(queue.get) is pq.ShutDown


def test_close_may_run_inside_a_put_and_affects_only_its_own_process():
    queue = pq.Queue()

    class Closes:
        def __reduce__(self):
            queue.close()
            return int, ()

    def close_within_put():
        queue.put("before")
        assert outcome(queue.put, Closes()) is OSError

    finish(start(close_within_put))
    queue.put("after")
    assert queue.get_many() == ["before", "after"]


def test_a_reducer_may_put_on_the_queue_that_called_it():
    queue = pq.Queue()
    queue.register(complex, lambda number: (queue.put("inner"), (float, (number.imag,)))[1])
    queue.put(["outer", 2j])
    assert queue.get_many() == ["inner", ["outer", 2.0]]


def test_queues_that_come_and_go_leak_nothing(ctx):
    finish(start(put_all, ctx.Queue(), [], ctx=ctx))  # This starts the method's own helpers.
    before = in_use(), descriptors()
    for _ in range(300):
        queue = ctx.JoinableQueue()
        queue.put(bytes(100_000))
        assert queue._reader.poll()
    finish(start(put_all, queue, [1], ctx=ctx))
    del queue
    assert (in_use(), descriptors()) == before


def test_the_reader_is_readable_exactly_while_a_message_is_pending():
    queue = pq.Queue()
    queue.put(0)
    queue.get()
    assert connection.wait([queue._reader], 0) == []
    writer = start(put_all, queue, range(5000))
    for number in range(5000):
        assert connection.wait([queue._reader], PATIENCE) == [queue._reader]
        assert queue._reader.recv() == number
    finish(writer)
    assert connection.wait([queue._reader], 0) == []


def test_a_reader_meets_the_end_once_every_writer_is_closed_or_killed():
    queue = pq.SimpleQueue()
    holder = start(signal.pause)
    queue.put(1)
    queue._writer.close()
    assert queue.get() == 1 and not queue._reader.poll(0.02)
    kill(holder)
    assert queue._reader.poll() and outcome(queue.get) is EOFError


def send_handles(queue):
    ours, theirs = socket.socketpair()
    reader, writer = multiprocessing.Pipe(duplex=False)
    inner = pq.JoinableQueue()
    ours.send(b"socket")
    writer.send("pipe")
    inner.put("queue")
    queue.put((theirs, reader, inner))


def test_sockets_connections_and_queues_in_a_message_outlive_their_sender():
    queue = pq.Queue()
    finish(start(send_handles, queue))
    sock, reader, inner = queue.get()
    with sock, reader:
        assert (sock.recv(6), reader.recv(), inner.get()) == (b"socket", "pipe", "queue")
    inner.task_done()


def send_many_sockets(queue, done):
    with socket.socket() as sock:
        queue.put([sock.dup() for _ in range(260)])
        for _ in range(1500):
            queue.put(sock)
        queue.put_many([sock] * 10)
    done.wait()


def test_more_descriptors_than_a_queue_holds_are_fetched_from_the_sender():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4096, hard)), hard))
    queue, done = pq.Queue(), fork.Event()
    sender = start(send_many_sockets, queue, done)
    eventually(lambda: queue.qsize() == 1511 or not sender.is_alive())
    assert len({sock.fileno() for sock in queue.get_nowait()}) == 260
    assert all(queue.get_nowait().family == socket.AF_INET for _ in range(1510))
    done.set()
    finish(sender)


def test_an_event_that_is_set_and_cleared_at_once_still_wakes_its_waiters():
    event, results = fork.Event(), pq.Queue()
    waiters = [start(lambda: results.put(event.wait())) for _ in range(3)]
    for waiter in waiters:
        wait_until_asleep(waiter)
    event.set()
    event.clear()
    finish(*waiters)
    assert results.get_many() == [True] * 3 and not event.is_set()
