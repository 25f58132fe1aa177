"""An exception from a signal handler, at every bytecode of a call in turn."""

import _imp
import collections
import concurrent.futures
import dataclasses
import dis
import enum
import functools
import gc
import importlib
import itertools
import multiprocessing
import os
import signal
import socket
import sys
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import psutil
import pytest
from common import MB, PATIENCE, descriptors, eventually, finish, in_use, kill, start, stop, torch
from PIL import Image

import pickling_queue as pq
from pickling_queue import _pool
from pickling_queue._files.unpickler import Unpickler


class Interrupt(Exception):
    """Harder to tell from a call's own errors than `KeyboardInterrupt` is."""


def interrupted_at(step, call):
    """Raises before the `step`th bytecode that `call` runs. Returns false if it has fewer.

    The one after a subscript does not count: `get` relies on CPython's running no handler there,
    which the test with real signals checks.
    """
    steps, last = itertools.count(), ""

    def trace(frame, event, argument):
        nonlocal last
        frame.f_trace_opcodes = True
        if event == "opcode":
            before, last = last, dis.opname[frame.f_code.co_code[frame.f_lasti]]
            if before not in ("BINARY_SUBSCR", "BINARY_OP") and next(steps) == step:
                raise Interrupt
        return trace

    # A finaliser that ran meanwhile would swallow the exception.
    gc.disable()
    sys._getframe().f_trace_opcodes = True
    sys.settrace(trace)
    try:
        call()
    except Interrupt:
        return True
    finally:
        sys.settrace(None)
        gc.enable()
    assert next(steps) <= step, "the interrupt was swallowed"
    return False


def at_every_step(call, prepare=lambda: None):
    """Yields after each interruption, and last after the call that runs through."""
    for step in itertools.count():
        prepare()
        was_cut = interrupted_at(step, call)
        yield step
        if not was_cut:
            assert step > 5
            return


def interrupted_in(files, step, call):
    """Like `interrupted_at`, with a step only where CPython runs a handler in one of `files`: as
    a function begins, and after a built-in one returns. That serves for a call which forks."""
    steps, pid = itertools.count(), os.getpid()

    def profile(frame, event, function):
        is_ours = Path(frame.f_code.co_filename).stem in files and os.getpid() == pid
        # From Python 3.14, the profiler also sees a `with` statement's own call.
        is_step = event == "call" or (event == "c_return" and function.__name__ != "__enter__")
        if is_ours and is_step and next(steps) == step:
            raise Interrupt

    gc.disable()
    sys.setprofile(profile)
    try:
        call()
    except Interrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    # A finaliser or a hook of the fork swallows the exception.
    return next(steps) > step


def drain(queue):
    return [queue.get() for _ in range(queue.qsize())]


@dataclasses.dataclass
class Sample:
    image: np.ndarray


Pair = collections.namedtuple("Pair", "image label")


class Split(enum.Enum):
    TRAIN = 1


class Tag:
    def __init__(self):
        self.words = ["a", {"b": Split.TRAIN}]

    def __setstate__(self, state):
        vars(self).update(state)


def with_socket(number):
    ours, theirs = socket.socketpair()
    with ours:
        ours.send(bytes([number]))
    return theirs


#: How to make a message of a number, and how to get that number back.
KINDS = {
    "plain": (lambda n: [n, "text"], lambda it: it[0]),
    "long": (lambda n: [n] * 50_000, lambda it: sum(it) / len(it)),
    "array": (lambda n: np.full(2048, n), lambda it: it.mean()),
    "tensor": (lambda n: {"x": torch.full((4096,), float(n))}, lambda it: it["x"].mean()),
    "dataclass": (lambda n: Sample(np.full(2048, n)), lambda it: it.image.mean()),
    "named tuple": (lambda n: Pair(np.full(2048, n), 0), lambda it: it.image.mean()),
    "beside code that is not given it": (
        lambda n: Pair(np.full(2048, n), [Split.TRAIN, Tag(), uuid.UUID(int=n), Decimal(n)]),
        lambda it: it.image.mean(),
    ),
    "image": (lambda n: Image.new("L", (200, 200), n), lambda it: it.getpixel((0, 0))),
    "arrow": (
        lambda n: importlib.import_module("pyarrow").array(np.full(2048, n)),
        lambda it: it[0].as_py(),
    ),
    "shared": (lambda n: pq.share(np.full(3, n)), lambda it: it.mean()),
    "lambda": (lambda n: lambda: n, lambda it: it()),
    "socket": (with_socket, lambda it: it.recv(1)[0]),
}

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("many", [False, True])
def test_an_interrupted_put_sends_all_or_nothing_and_spoils_no_later_one(kind, many):
    (make, read), queue, old = KINDS[kind], pq.Queue(), []
    queue.put(make(0))
    queue.get()
    before = in_use(), descriptors()

    def prepare():
        old[:] = [make(1)]

    for _ in at_every_step(lambda: queue.put_many(old) if many else queue.put(*old), prepare):
        queue.put(make(2))
        assert [read(message) for message in drain(queue)] in ([2], [1, 2])
        assert multiprocessing.context.get_spawning_popen() is None
    old.clear()
    # The log may have grown.
    assert in_use() - before[0] < 300_000 and descriptors() == before[1]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "socket"])
@pytest.mark.parametrize("many", [False, True])
def test_an_interrupted_get_keeps_its_messages_for_the_next(kind, many):
    (make, read), queue, got, lost = KINDS[kind], pq.Queue(), [], []

    def prepare():
        got.clear()
        queue.put_many([make(1), make(2), make(3)])

    def get():
        got.extend(queue.get_many(2) if many else [queue.get()])

    for step in at_every_step(get, prepare):
        numbers = [read(message) for message in got + drain(queue)]
        if numbers != [1, 2, 3]:
            assert numbers == ([3] if many else [2, 3])
            lost.append(step)
    # Only as the result is returned and stored, where CPython runs no handler.
    assert len(lost) <= 6 and all(step - at <= 12 for at in lost)


class Halved:
    def __init__(self, array):
        self.array = array

    def __setstate__(self, state):
        state["array"] /= 2
        vars(self).update(state)


def halve(holders):
    holders[0].image /= 2
    return holders[0]


class HalvedByACall(Halved):
    def __reduce__(self):
        return halve, ([Sample(self.array)],)


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda n: Halved(np.full(2048, 2.0 * n)), lambda it: it.array.mean()),
        (lambda n: HalvedByACall(np.full(2048, 2.0 * n)), lambda it: it.image.mean()),
        KINDS["socket"],
    ],
)
def test_a_message_that_cannot_be_decoded_twice_is_right_or_lost(make, read):
    queue, got = pq.Queue(), []

    def prepare():
        got.clear()
        queue.put_many([make(1), make(2)])

    for _ in at_every_step(lambda: got.append(queue.get()), prepare):
        assert [read(message) for message in got + drain(queue)] in ([1, 2], [2])


def test_real_signals_lose_and_repeat_nothing():
    queue, got, is_armed = pq.Queue(), [], False
    queue.put_many(np.full(1024, n) if n % 2 else n for n in range(20_000))

    def handler(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise KeyboardInterrupt

    def read_all():
        nonlocal is_armed
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
        interrupts = 0
        while not queue.empty():
            try:
                is_armed = True
                message = queue.get()
                is_armed = False
                got.append(message)
            except KeyboardInterrupt:
                interrupts += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert interrupts > 0 and list(map(np.mean, got)) == list(range(20_000))

    finish(start(read_all))


@pytest.mark.parametrize("verb", ["put", "get"])
def test_an_interrupted_import_leaves_other_threads_able_to_import(tmp_path, verb):
    (tmp_path / "late.py").write_text("")

    class Late:
        def __reduce__(self):
            if verb == "put":
                importlib.import_module("late")
            return importlib.import_module, ("late",)

    def check():
        sys.path.insert(0, str(tmp_path))
        for step in itertools.count():
            sys.modules.pop("late", None)
            queue = pq.Queue()
            if verb == "get":
                queue.put(Late())
            call = queue.get if verb == "get" else functools.partial(queue.put, Late())
            was_cut = interrupted_in(["<frozen importlib"], step, call)
            assert not _imp.lock_held(), step
            if not was_cut:
                assert step > 20
                break

    finish(start(check))


def test_an_import_hook_may_use_a_queue(tmp_path):
    (tmp_path / "late.py").write_text("")
    queue, got = pq.Queue(), []

    class Finder:
        def find_spec(self, name, *_):
            queue.put(collections.deque([name]))
            got.extend(queue.get())

    def check():
        sys.path.insert(0, str(tmp_path))
        sys.meta_path.insert(0, Finder())
        assert importlib.import_module("late") and got == ["late"]

    finish(start(check))


def fails_to_load():
    raise KeyboardInterrupt


class Poison:
    def __reduce__(self):
        return fails_to_load, ()


def test_a_message_that_itself_raises_keyboard_interrupt_is_consumed():
    queue = pq.Queue()
    queue.put_many([Poison(), "next", Poison(), "last"])
    with pytest.raises(KeyboardInterrupt):
        queue.get()
    with pytest.raises(KeyboardInterrupt):
        queue.get_many()
    assert drain(queue) == ["next", "last"]


def test_a_forked_child_does_not_get_what_its_parent_has_kept():
    queue = pq.Queue()
    for step in itertools.count():
        queue.put("job")
        interrupted_at(step, queue.get)
        counts = multiprocessing.SimpleQueue()
        finish(start(lambda counts=counts: counts.put(queue.qsize())))
        if (counts.get(), queue.qsize()) == (0, 1):
            break
        assert drain(queue) == ["job"]
    assert queue.get_nowait() == "job"


def test_an_interrupted_close_is_finished_by_the_next():
    gc.collect()
    queues, before = [], descriptors()
    for _ in at_every_step(lambda: queues[-1].close(), lambda: queues.append(pq.Queue())):
        queues[-1].close()
        assert descriptors() == before


def test_an_interrupted_shutdown_leaves_the_count_of_tasks_exact():
    queues = []

    def prepare():
        queues[:] = [pq.JoinableQueue()]
        queues[0].put_many(range(3))

    for _ in at_every_step(lambda: queues[0].shutdown(immediate=True), prepare):
        queues[0].shutdown(immediate=True)
        with pytest.raises(ValueError, match="too many times"):
            queues[0].task_done()


@pytest.mark.parametrize("share", [False, True])
def test_an_interrupted_load_spoils_no_later_one(tmp_path, share):
    pq.save({"x": np.full(2048, 7)}, path := tmp_path / "data.joblib")
    pq.load(path)
    before = in_use()
    for _ in at_every_step(lambda: pq.load(path, share=share)):
        assert (pq.load(path, share=share)["x"] == 7).all()
    assert in_use() == before


def raise_timeout(*_):
    raise TimeoutError


def test_a_handlers_exception_is_not_taken_for_a_fault_of_what_is_fingerprinted(tmp_path):
    (tmp_path / "slow.py").write_text("import signal\nsignal.raise_signal(signal.SIGUSR1)")

    def job():
        import slow

        return slow

    def check():
        sys.path.insert(0, str(tmp_path))
        signal.signal(signal.SIGUSR1, raise_timeout)
        with pytest.raises(TimeoutError):
            pq.fingerprint(job)

    finish(start(check))


def test_a_load_that_never_gets_to_clean_up_is_collected(tmp_path, monkeypatch):
    pq.save({"x": np.full(1 << 16, 7)}, path := tmp_path / "data.joblib")
    pq.load(path, share=True)
    before = in_use()
    monkeypatch.setattr(Unpickler, "_close", lambda _: None)
    assert (pq.load(path, share=True)["x"] == 7).all()
    assert in_use() == before


def stopped_with_the_arenas_lock(queue):
    peer = start(lambda: [pq.trim() for _ in itertools.count()])

    def is_caught():
        os.kill(peer.pid, signal.SIGCONT)
        queue.put(bytes(50_000))
        queue.get()
        stop(peer)
        try:
            queue.put(np.zeros(1 << 20), timeout=0.05)
        except pq.Busy:
            return True
        queue.get()
        return False

    eventually(is_caught)
    return peer


def test_ctrl_c_ends_every_call_that_waits_for_a_stopped_peer(tmp_path):
    queue, held = pq.Queue(), [pq.empty(1, "i1") for _ in range(20_000)]
    pq.save(np.zeros(1 << 21), path := tmp_path / "data.joblib")
    creator = start(lambda: (pq.Queue.create(str(path)[-80:]), queue.put(0), signal.pause()))
    queue.get(timeout=PATIENCE)
    stop(creator)
    peer = stopped_with_the_arenas_lock(queue)
    calls = [
        lambda: [pq.Queue() for _ in range(100)],
        lambda: pq.empty(1 << 21),
        lambda: pq.load(path, share=True),
        lambda: queue.put(np.zeros(1 << 21)),
        lambda: pq.Queue.open(str(path)[-80:]),
    ]

    def wait_for_ctrl_c(call):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            call()

    try:
        finish(*[start(wait_for_ctrl_c, call) for call in calls])
        # Files need the arena only to share.
        pq.save(pq.load(path)[::2], path)
    finally:
        kill(peer, creator)
    assert held


def test_a_future_whose_cancelling_is_interrupted_is_cancelled_or_runs():
    gate, futures = pq.Queue(), []
    with pq.Executor(1, pq.get_context("fork")) as pool:
        pool.submit(gate.get)

        def submit():
            futures.append(pool.submit(abs, -1))

        for _ in at_every_step(lambda: futures[-1].cancel(), submit):
            # A real signal cannot come between the end of a `with` block and its unlocking.
            for lock in pool._dispatcher._gate, futures[-1]._condition, _pool.future._watching:
                while lock._is_owned():
                    lock.release()
        gate.put(None)
        assert not concurrent.futures.wait(futures, PATIENCE).not_done
    assert {it.cancelled() or it.result() for it in futures} == {1} and futures[-1].cancelled()
    assert not futures[0].cancelled()


@pytest.mark.parametrize("then", ["result", "wait", "shutdown"])
def test_a_wait_that_is_interrupted_as_it_locks_its_futures_holds_up_no_job(then):
    class Interrupting(pq.Future):
        @property
        def _condition(self):
            raise Interrupt

    gate = pq.Queue()
    with pq.Executor(1, pq.get_context("fork")) as pool:
        pool.submit(gate.get)
        futures = sorted((pool.submit(abs, -1) for _ in range(3)), key=id)
        futures[2].__class__ = Interrupting  # They are locked in the order of their ids.
        with pytest.raises(Interrupt):
            concurrent.futures.wait(futures)
        futures[2].__class__ = pq.Future
        gate.put(None)
        if then == "result":
            assert pool.submit(abs, -2).result(PATIENCE) == 2
        elif then == "wait":
            assert not concurrent.futures.wait(futures, PATIENCE).not_done
    assert [it.result(0) for it in futures] == [1] * 3


class Model:
    def plain(self, array):
        return len(array)

    @pq.batched
    def batched(self, arrays):
        return list(map(len, arrays))


@pytest.mark.parametrize("how", ["submit", "map", "plain", "batched"])
def test_a_job_whose_submitting_is_interrupted_runs_or_is_let_go_of(how):
    array, fork, is_pool = np.zeros(MB, "u1"), pq.get_context("fork"), how in ("submit", "map")
    files = "executor", "mapping", "service", "host", "line", "dispatcher", "driver", "snapshot"
    with pq.Executor(1, fork) if is_pool else pq.Service(Model, mp_context=fork) as pool:

        def call():
            if how == "map":
                return pool.map(len, [array])
            return pool.submit(len if is_pool else how, array)

        assert (next(call()) if how == "map" else call().result()) == MB
        dispatcher = (pool if is_pool else pool._pool)._dispatcher
        for step in itertools.count():
            was_cut = interrupted_in(files, step, call)
            eventually(lambda: not dispatcher.owners and not dispatcher.copies)
            if not was_cut:
                assert step > 20
                break


@pytest.mark.parametrize("is_loader", [False, True])
def test_an_interrupted_start_leaves_no_process_behind(is_loader):
    def start_and_stop():
        if is_loader:
            started.append(iter(pq.DataLoader([0], num_workers=1, multiprocessing_context="fork")))
        else:
            started.append(pq.Executor(1, pq.get_context("fork")))
            started[0].submit(int)

    def check():
        files = "driver", "launchers", "forked_template", "template", "template_server"
        files += ("run", "epoch", "workers") if is_loader else ("executor", "dispatcher", "exiting")
        gc.freeze()  # Each step collects, which over all the imported libraries is slow.
        for step in itertools.count():
            # Every fork inherits this pipe, so it ends when the last of them has.
            reader, writer = multiprocessing.Pipe(duplex=False)
            was_cut = interrupted_in(files, step, start_and_stop)
            started.clear()
            gc.collect()
            writer.close()
            assert reader.poll(PATIENCE), step
            eventually(lambda: not psutil.Process().children())
            if not was_cut:
                assert step > 20
                break

    started = []
    finish(start(check))
