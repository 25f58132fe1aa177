"""`Executor`: each fault at each stage of a job, and what it does when all goes well."""

import _thread
import concurrent.futures
import contextlib
import ctypes
import dataclasses
import faulthandler
import functools
import gc
import itertools
import multiprocessing
import operator
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import psutil
import pytest
from common import (
    MB,
    PATIENCE,
    can_end_openmp_team,
    descriptors,
    eventually,
    fork,
    in_use,
    run_script,
    script,
    stop,
    templates,
    wait_until_asleep,
)

import pickling_queue as pq


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


def fail():
    raise ValueError("on purpose")


#: How to cause each fault, and what the job then raises.
FAULTS = {
    "exception": (fail, ValueError, "on purpose"),
    "sys.exit": (functools.partial(sys.exit, 5), SystemExit, "5"),
    "os._exit": (functools.partial(os._exit, 0), pq.WorkerDied, "exited with status 0"),
    "segfault": (segfault, pq.WorkerDied, r"signal 11 \(SIGSEGV\)"),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), pq.WorkerDied, "SIGKILL"),
    "hang": (functools.partial(time.sleep, 3600), TimeoutError, "did not finish within"),
}


def cause(fault, tries):
    tries[0] += 1
    FAULTS[fault][0]()


class Reduces:
    """Calls `function` as it is unpickled, or else as it is pickled."""

    def __init__(self, function, at_once=False):
        self.function, self.at_once = function, at_once

    def __reduce__(self):
        return self.function() if self.at_once else (self.function, ())


STAGES = {
    "unpickling the job": lambda it: (id, Reduces(it)),
    "running": lambda it: (it,),
    "pickling the result": lambda it: (Reduces, it, True),
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_its_own_job_and_no_other(fault, stage):
    _, kind, words = FAULTS[fault]
    tries = pq.share(np.zeros(1))
    function, *args = STAGES[stage](functools.partial(cause, fault, tries))
    with pq.Executor(2, fork, retries=2) as pool:
        others = [pool.submit(abs, -n) for n in range(50)]
        faulty = pool.schedule(function, args, timeout=1 if fault == "hang" else None)
        others += [pool.submit(abs, -n) for n in range(50, 100)]
        with pytest.raises(kind, match=words):
            faulty.result(PATIENCE)
        assert [future.result(PATIENCE) for future in others] == list(range(100))
    assert tries[0] == faulty.tries == (3 if kind is pq.WorkerDied else 1)


class NeedsTwo(Exception):
    def __init__(self, one, two):
        super().__init__(one)


def raise_it(make):
    raise make()


def test_what_does_not_travel_fails_alone_and_keeps_its_traceback(ctx):
    with pq.Executor(1, ctx) as pool:
        for call, words in [
            ((id, threading.Lock()), "cannot pickle"),
            ((threading.Lock,), "cannot pickle"),
            ((Reduces, fail), "on purpose"),
            ((raise_it, lambda: ValueError(threading.Lock())), "raised ValueError, which cannot"),
            ((raise_it, lambda: NeedsTwo(1, 2)), "exception cannot be unpickled"),
        ]:
            error = pool.submit(*call).exception(PATIENCE)
            assert words in str(error)
            assert call[0] is not raise_it or "raise make()" in str(error.__cause__)
        assert pool.submit(os.getpid).result() == pool.submit(os.getpid).result()


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen(Exception):
    code: int


class Falsy(Exception):
    def __len__(self):
        return 0


class Unprintable(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class ComesBackAsANumber(Exception):
    def __reduce__(self):
        return int, ()


class ExitsAsItComesBack(Exception):
    def __reduce__(self):
        return sys.exit, ()


def count_and_raise(tries, kind):
    tries += 1
    raise kind(404)


@pytest.mark.parametrize(
    ("kind", "arrives_as"),
    [
        (Frozen, Frozen),
        (Falsy, Falsy),
        (Unprintable, Unprintable),
        (KeyboardInterrupt, KeyboardInterrupt),
        (ComesBackAsANumber, pickle.UnpicklingError),
        (ExitsAsItComesBack, pickle.UnpicklingError),
    ],
)
def test_an_odd_exception_fails_its_own_job_once(kind, arrives_as):
    tries = pq.share(np.zeros(1))
    with pq.Executor(1, fork, retries=3) as pool:
        pid, future = pool.submit(os.getpid), pool.submit(count_and_raise, tries, kind)
        results = pool.map(count_and_raise, [tries], [kind])
        for get in future.result, results.__next__:
            with pytest.raises(arrives_as) as raised:
                get()
            assert "raise kind(404)" in str(raised.value.__cause__)
        assert pool.submit(os.getpid).result(PATIENCE) == pid.result() and tries[0] == 2


def test_a_death_names_the_job_the_process_and_the_signal(ctx):
    with pq.Executor(1, ctx) as pool:
        pid = pool.submit(os.getpid).result()
        error = pool.submit(segfault).exception(PATIENCE)
        assert str(error) == (
            f"job 1 (segfault) failed: process {pid} was killed by signal 11 (SIGSEGV)"
        )
        assert (error.pid, error.exitcode) == (pid, -11) and isinstance(error, BrokenProcessPool)
        assert pool.submit(os.getpid).result() != pid


def test_by_default_no_job_runs_twice():
    tries = pq.share(np.zeros(1))
    with pq.Executor(1, fork) as pool:
        future = pool.submit(cause, "kill", tries)
        assert isinstance(future.exception(PATIENCE), pq.WorkerDied)
    assert tries[0] == future.tries == 1


def spoil_and_die_once(array, tries):
    total = array.sum()
    array[:] = 7
    tries[0] += 1
    if tries[0] == 1:
        os._exit(1)
    return total


@pytest.mark.parametrize("size", [100, 10_000, MB])
def test_another_try_gets_the_arguments_as_they_were(size):
    array = np.ones(size)
    with pq.Executor(1, fork, retries=1) as pool:
        future = pool.submit(spoil_and_die_once, array, pq.share(np.zeros(1)))
        array[:] = 2
        assert future.result(PATIENCE) == size and future.tries == 2


def kill_at_random(running_templates, count):
    """Kills workers and templates, but never both templates, which test_template.py does."""
    killed, spared = set(), None
    for _ in range(count):
        time.sleep(random.uniform(0, 0.02))
        group = set(running_templates()) - killed
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            workers = [psutil.Process(it.pid) for it in multiprocessing.active_children()]
            # Only a worker's parent is sure to be a template, and not a worker that is just born.
            spared = random.choice([*group & {it.parent() for it in workers}] or [spared])
            killed.add(victim := random.choice([*workers, *group - {spared}]))
            victim.kill()


def count_and_return(counts, number, array):
    counts[number] += 1
    return number, array + number


@pytest.mark.parametrize("retries", [0, 100])
def test_a_storm_of_kills_loses_nothing_repeats_nothing_and_leaks_nothing(retries):
    before, counts = (in_use(), descriptors()), pq.share(np.zeros(1 << 20, "i2"))
    with pq.Executor(3, fork, retries=retries) as pool:
        (storm := threading.Thread(target=kill_at_random, args=(templates(pool), 100))).start()
        futures, numbers, died = [], itertools.count(), 0
        while futures or storm.is_alive():
            while len(futures) < 20 and (storm.is_alive() or not futures):
                number = next(numbers)
                array = np.ones(random.choice([1, 5000]))
                futures.append((number, pool.submit(count_and_return, counts, number, array)))
            number, future = futures.pop(0)
            if isinstance(future.exception(PATIENCE), pq.WorkerDied):
                died += 1
            else:
                assert future.result()[0] == number and (future.result()[1] == number + 1).all()
    assert died <= (0 if retries else 100) and (retries or counts.max() == 1)
    counts = future = pool = None
    eventually(lambda: (in_use(), descriptors()) == before)


def start_programs_and_hang(pids):
    for is_apart in False, True:
        pids.put(subprocess.Popen(["sleep", "3600"], start_new_session=is_apart).pid)
    pids.put(int(subprocess.check_output("sleep 3600 >/dev/null & echo $!", shell=True)))
    pids.put(os.getpid())
    time.sleep(3600)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", ["kill", "kill_workers", "timeout"])
def test_ending_a_job_ends_the_programs_that_it_started(ctx, how):
    pids = ctx.Queue()
    with pq.Executor(1, ctx) as pool:
        pool.submit(has_ended, 1).result()
        future = pool.schedule(
            start_programs_and_hang, [pids], timeout=3 if how == "timeout" else None
        )
        started = [pids.get(timeout=PATIENCE) for _ in range(4)]
        if how == "timeout":
            assert isinstance(future.exception(PATIENCE), TimeoutError)
        else:
            assert future.running() and not future.cancel()
            future.kill() if how == "kill" else pool.kill_workers()
            assert future.cancelled() and concurrent.futures.wait([future], 0).done
        eventually(lambda: all(map(has_ended, started)))
        assert how == "kill_workers" or pool.submit(abs, -1).result() == 1


def start_a_program():
    return subprocess.Popen(["sleep", "3600"]).pid


def test_ending_a_job_spares_the_programs_of_earlier_jobs():
    with pq.Executor(1, fork) as pool:
        earlier, pids = pool.submit(start_a_program).result(PATIENCE), pq.Queue()
        future = pool.submit(start_programs_and_hang, pids)
        started = [pids.get(timeout=PATIENCE) for _ in range(4)]
        future.kill()
        eventually(lambda: all(map(has_ended, started)))
        assert pool.submit(os._exit, 1).exception(PATIENCE) and not has_ended(earlier)
    os.kill(earlier, signal.SIGKILL)


def test_a_job_can_read_the_terminal(tmp_path):
    code = """
        import fcntl, getpass, termios
        fcntl.ioctl(0, termios.TIOCSCTTY)
        with pq.Executor(1, pq.get_context("fork")) as pool:
            assert pool.submit(getpass.getpass, "word?").result() == "secret"
    """
    keyboard, terminal = os.openpty()
    command = [sys.executable, script(tmp_path, code)]
    with subprocess.Popen(command, stdin=terminal, start_new_session=True) as program:
        assert os.read(keyboard, 99) == b"word?"
        os.write(keyboard, b"secret\n")
        assert program.wait(PATIENCE) == 0
    os.close(keyboard)
    os.close(terminal)


def test_with_a_timeout_a_worker_that_is_stopped_at_any_moment_holds_up_no_other_job():
    chance = random.Random(2)
    with pq.Executor(3, fork, timeout=1) as pool:
        for _ in range(6):
            pool.submit(int).result(PATIENCE)
            results = pool.map(abs, range(3000), buffersize=256, return_exceptions=True)
            got = list(itertools.islice(results, chance.randrange(1000)))
            with contextlib.suppress(ProcessLookupError):
                os.kill(chance.choice(multiprocessing.active_children()).pid, signal.SIGSTOP)
            got += results
            wrong = [it for number, it in enumerate(got) if it != number]
            assert len(got) == 3000 and all(type(it) is TimeoutError for it in wrong)
            assert len(wrong) <= 2  # The last round's worker may be found only now.
        pool.kill_workers()


def test_a_lone_worker_that_dies_before_claiming_a_job_leaves_the_order_as_it_was():
    with pq.Executor(1, fork) as pool:
        pool.submit(int).result()
        (worker,) = multiprocessing.active_children()
        wait_until_asleep(worker)
        stop(worker)
        futures = [pool.submit(time.monotonic_ns) for _ in range(3)]
        # In the worker's place, so that its death comes between taking the job and claiming it.
        pool._dispatcher.channel.get([], 1, None)
        worker.kill()
        times = [future.result(PATIENCE) for future in futures]
        assert times == sorted(times)


def note_sigterm(heard, is_ready):
    signal.signal(signal.SIGTERM, lambda *_: heard.set())
    is_ready.set()
    time.sleep(3600)


def test_terminate_workers_signals_them_and_then_kills_any_that_goes_on():
    pool, heard, is_ready = pq.Executor(1, fork), pq.Event(), pq.Event()
    futures = [pool.submit(note_sigterm, heard, is_ready) for _ in range(5)]
    assert is_ready.wait(PATIENCE)
    pool.terminate_workers()
    assert heard.is_set() and all(future.cancelled() for future in futures)


def test_a_timeout_counts_neither_setting_up_nor_waiting():
    with pq.Executor(1, fork, time.sleep, [2.5], timeout=2) as pool:
        assert list(pool.map(time.sleep, [0.1] * 25)) == [None] * 25


def test_a_job_can_be_cancelled_until_it_starts_however_many_wait():
    go, ran = pq.Event(), pq.Queue()
    with pq.Executor(1, fork) as pool:
        first, futures = pool.submit(go.wait), [pool.submit(ran.put, n) for n in range(300)]
        eventually(first.running)
        assert all(future.cancel() for future in futures[::2]) and not futures[1].running()
        go.set()
    assert ran.get_many() == list(range(1, 300, 2)) and not first.kill()


def test_many_submits_of_one_large_array_do_not_fill_the_arena():
    go, array, before = pq.Event(), np.ones(MB), in_use()
    with pq.Executor(1, fork, go.wait) as pool:
        futures = [pool.submit(len, array) for _ in range(200)]
        assert in_use() - before < 3 * array.nbytes
        go.set()
    assert {future.result() for future in futures} == {MB}


def test_workers_are_replaced_on_request(ctx):
    with pq.Executor(1, ctx, max_tasks_per_child=2) as pool:
        pids = list(pool.map(lambda _: os.getpid(), range(6)))
    assert pids[::2] == pids[1::2] and len(set(pids)) == 3


def need(path):
    path.read_text()


def test_a_set_up_that_fails_is_tried_again(tmp_path):
    with pq.Executor(2, fork, need, [tmp_path / "licence"]) as pool:
        with pytest.raises(BrokenProcessPool, match=r"(?s)initializer raised.*FileNotFoundError"):
            pool.submit(int).result(PATIENCE)
        (tmp_path / "licence").touch()
        eventually(lambda: pool.submit(int).exception(PATIENCE) is None)


def test_jobs_go_through_the_contexts_reducers_and_carry_sockets():
    ours, theirs = socket.socketpair()
    ctx = pq.get_context("fork", reducers={complex: lambda z: (float, (z.real,))})
    with ours, theirs, pq.Executor(1, ctx) as pool:
        assert pool.submit(repr, 1 + 2j).result() == "1.0" == repr(pool.submit(complex, 1).result())
        assert list(pool.map(theirs.send, [b"a", b"bc"])) == [1, 2]
        assert ours.recv(9) == b"abc"


def test_with_a_buffersize_map_reads_only_a_little_ahead_and_cancels_what_is_left():
    numbers = itertools.count()
    with pq.Executor(2, fork) as pool:
        results = pool.map(abs, numbers, buffersize=8)
        assert list(itertools.islice(results, 100)) == list(range(100)) and next(numbers) <= 108
        endless = pool.map(abs, itertools.count(), buffersize=8)
        assert next(endless) == 0
        del results
    with pytest.raises(RuntimeError, match="shut down before"):
        list(endless)


@pytest.mark.parametrize("buffersize", [None, 8])
@pytest.mark.parametrize("taken", [None, 0, 1])
def test_a_map_that_nobody_finishes_still_runs(taken, buffersize):
    ran = pq.Queue()
    with pq.Executor(2, fork) as pool:
        results = pool.map(ran.put, range(3000), buffersize=buffersize)
        if taken is None:
            del results
        else:
            assert list(itertools.islice(results, taken)) == [None] * taken
    assert sorted(ran.get_many(5000)) == list(range(3000))
    assert taken is None or len(list(results)) == 3000 - taken


def fault_at_700(fault, counts, number):
    counts[number] += 1
    return FAULTS[fault][0]() if number == 700 else number


@pytest.mark.parametrize("fault", FAULTS)
def test_in_a_map_of_tiny_jobs_a_fault_belongs_to_its_own_item(fault):
    counts, got = pq.share(np.zeros(2000)), []
    with pq.Executor(2, fork, timeout=2) as pool:
        with pytest.raises(FAULTS[fault][1]) as raised:
            got.extend(pool.map(functools.partial(fault_at_700, fault, counts), range(2000)))
        assert "item 700 of the map (fault_at_700)" in str(raised.value) or raised.value.__cause__
    assert got == list(range(700)) and counts.max() == 1


def test_an_error_of_a_maps_inputs_is_raised_and_none_passes_for_the_end():
    with pq.Executor(2, fork) as pool:
        with pytest.raises(ZeroDivisionError):
            pool.map(abs, (1 // n for n in (1, -1, 0)))
        results = pool.map(abs, (1 // n for n in (1, -1, 0)), buffersize=8)
        assert [next(results), next(results)] == [1, 1]
        with pytest.raises(ZeroDivisionError):
            next(results)
        assert list(results) == [] == list(pool.map(abs, []))
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(pool.map(next, [iter("a"), iter("")]))


def test_a_map_whose_inputs_are_interrupted_at_shutdown_does_not_end_quietly():
    def inputs():
        yield 1
        raise KeyboardInterrupt

    pool = pq.Executor(1, fork)
    results = pool.map(abs, inputs(), buffersize=1)
    pool.submit(int).result(PATIENCE)
    with pytest.raises(KeyboardInterrupt):
        pool.shutdown()
    pool.shutdown()
    assert next(results) == 1
    with pytest.raises(KeyboardInterrupt):
        next(results)


def test_with_return_exceptions_each_items_error_takes_its_place():
    jobs = [int, fail, FAULTS["kill"][0], threading.Lock(), iter(()).__next__, str]
    with pq.Executor(2, fork) as pool:
        got = pool.map(operator.call, jobs, return_exceptions=True, chunksize=4)
        kinds = [int, ValueError, pq.WorkerDied, TypeError, StopIteration, str]
        assert list(map(type, got)) == kinds


@pytest.mark.parametrize("chunksize", [1, 2])
def test_what_a_map_cannot_pickle_fails_in_its_turn(chunksize):
    with pq.Executor(1, fork) as pool:
        results = pool.map(str, [1, 2, threading.Lock()], chunksize=chunksize)
        assert [next(results), next(results)] == ["1", "2"]
        for rest in results, pool.map(threading.Lock().acquire, [0], chunksize=chunksize):
            with pytest.raises(TypeError, match="cannot pickle"):
                next(rest)


def test_a_map_reads_and_runs_everything_before_anyone_asks():
    ran, items = pq.Queue(), list(range(3000))
    with pq.Executor(2, fork) as pool:
        results = pool.map(ran.put, items)
        items.clear()
        eventually(lambda: ran.qsize() == 3000)
        assert len(list(results)) == 3000


def test_a_maps_large_function_is_sent_once():
    table, go, before = np.arange(MB), pq.Event(), in_use()
    with pq.Executor(2, fork, go.wait) as pool:
        results = pool.map(
            functools.partial(lambda text, n: table[n], "x" * 99_999), range(99), buffersize=99
        )
        assert in_use() - before < 1.5 * table.nbytes
        go.set()
        assert list(results) == list(range(99))


def test_map_shows_its_progress(capfd):
    with pq.Executor(2, fork) as pool:
        assert sum(pool.map(abs, range(40), progress=True)) == 780
    assert "40/40" in capfd.readouterr().err


def test_shutting_down_can_cancel_a_map_and_what_was_submitted():
    pool = pq.Executor(1, fork)
    pool.submit(time.sleep, 1)
    results, futures = (
        pool.map(time.sleep, [1] * 999),
        [pool.submit(time.sleep, 1) for _ in range(999)],
    )
    pool.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in futures[-900:])
    with pytest.raises(CancelledError):
        list(results)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)


def test_threads_share_an_executor_and_callbacks_may_submit():
    with pq.Executor(2, fork) as pool, concurrent.futures.ThreadPoolExecutor(4) as threads:
        pool.submit(int).result()
        sums = [threads.submit(lambda: sum(pool.map(abs, range(3000)))) for _ in range(3)]
        chained = pq.Queue()
        for number in range(500):
            pool.submit(abs, number).add_done_callback(
                lambda it: pool.submit(chained.put, it.result())
            )
        assert sorted(chained.get(timeout=PATIENCE) for _ in range(500)) == list(range(500))
        assert {it.result() for it in sums} == {sum(range(3000))}


@pytest.mark.parametrize("way", ["result", "wait", "as_completed", "callback"])
def test_a_future_that_is_first_watched_as_it_finishes_tells_each_watcher_once(way):
    def watch(futures):
        if way == "callback":
            called = pq.Queue()
            for future in futures:
                future.add_done_callback(lambda it: called.put(it.result()))
            return sorted(called.get(timeout=PATIENCE) for _ in futures), called.empty()
        if way == "wait":
            futures = concurrent.futures.wait(futures, PATIENCE).done
        elif way == "as_completed":
            futures = concurrent.futures.as_completed(futures, PATIENCE)
        return sorted(it.result(PATIENCE) for it in futures), True

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with pq.Executor(2, fork) as pool, concurrent.futures.ThreadPoolExecutor(3) as threads:
            for _ in range(40):
                futures = [pool.submit(abs, number) for number in range(50)]
                assert list(threads.map(watch, [futures] * 3)) == [(list(range(50)), True)] * 3
    finally:
        sys.setswitchinterval(interval)


def test_a_forked_worker_starts_no_threads_of_blas():
    def threads():
        return len(os.listdir("/proc/self/task")) - threading.active_count()

    np.ones((200, 200)) @ np.ones((200, 200))
    with pq.Executor(len(os.sched_getaffinity(0)), fork) as pool:
        assert pool.submit(threads).result() == 1  # That one watches the parent.


def test_a_dropped_executor_finishes_its_jobs_and_ends_its_workers():
    pool = pq.Executor(2, fork)
    future, reference = pool.submit(time.sleep, 0.1), weakref.ref(pool)
    del pool
    gc.collect()
    assert reference() is None and future.result(PATIENCE) is None
    eventually(lambda: not multiprocessing.active_children())


def nested(number):
    return pq.Executor(1, fork).submit(abs, number).result()


def test_a_job_may_have_an_executor_but_not_use_its_parents():
    with pq.Executor(1, fork) as pool:
        assert pool.submit(nested, -3).result(PATIENCE) == 3
        with pq.Executor(1, fork, lambda: globals().update(PARENTS=pool)) as other:
            error = other.submit(
                eval, "__import__('test_executor').PARENTS.submit(int)"
            ).exception()
        assert "only by the process that started it" in str(error)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_share_the_cores_unless_the_user_has_chosen(tmp_path, method, monkeypatch):
    code = """
        import os, sys, numpy, threadpoolctl, torch

        def threads():
            counts = {it["num_threads"] for it in threadpoolctl.threadpool_info()}
            return counts | {torch.get_num_threads()}

        if __name__ == "__main__":
            cores = len(os.sched_getaffinity(0))
            with pq.Executor(max(cores, 2), pq.get_context(sys.argv[1])) as pool:
                print(pool.submit(threads).result() == ({1} if sys.argv[2:] else threads()))
    """
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert run_script(tmp_path, code, method, "limited") == "True\n"
    if method == "fork" and can_end_openmp_team():
        assert run_script(tmp_path, code, method, OMP_NUM_THREADS="2") == "True\n"


def test_the_default_count_of_workers_is_the_one_that_python_is_told(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "37")
    assert pq.Executor()._max_workers == 37
    monkeypatch.setenv("PYTHON_CPU_COUNT", "default")
    assert 1 <= pq.Executor()._max_workers <= len(os.sched_getaffinity(0))


BUSY = """
    import ctypes, os, subprocess, sys

    def work(log, number):
        with open(log, "a") as file:
            print(number, os.getpid(), subprocess.Popen(["sleep", "3600"]).pid, file=file)
        ctypes.PyDLL(None).sleep(3600)  # With the GIL held.

    if __name__ == "__main__":
        pool = pq.Executor(2, pq.get_context(sys.argv[1]), retries=5)
        futures = [pool.submit(work, sys.argv[2], number) for number in range(100)]
        print(flush=True)
        exec(sys.argv[3])
"""


@pytest.mark.parametrize(
    ("method", "how", "waiting"),
    [
        ("fork", signal.SIGKILL, "futures[0].result()"),
        ("spawn", signal.SIGKILL, "futures[0].result()"),
        ("forkserver", signal.SIGKILL, "futures[0].result()"),
        ("spawn", signal.SIGINT, "futures[0].result()"),
        ("forkserver", signal.SIGINT, "with pool: futures[0].result()"),
        ("fork", signal.SIGINT, "pool.shutdown()"),
        ("fork", signal.SIGINT, ""),
    ],
)
def test_ctrl_c_or_a_kill_of_the_parent_ends_everything_and_runs_no_job_twice(
    tmp_path, method, how, waiting
):
    (log := tmp_path / "log").touch()
    command = [sys.executable, script(tmp_path, BUSY), method, log, waiting]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    restore = functools.partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, process_group=0, preexec_fn=restore, **pipes) as parent:
        parent.stdout.readline()
        eventually(lambda: len(log.read_text().split()) == 6)
        eventually(lambda: psutil.Process(parent.pid).status() == psutil.STATUS_SLEEPING)
        (os.killpg if how == signal.SIGINT else os.kill)(parent.pid, how)
        _, errors = parent.communicate(timeout=PATIENCE)
    assert how == signal.SIGKILL or errors.count("KeyboardInterrupt") == 1, errors
    numbers, *pids = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert len(set(numbers)) == len(numbers)
    eventually(lambda: all(has_ended(int(pid)) for pid in itertools.chain(*pids)))


def test_ctrl_c_that_is_caught_fails_only_a_job_whose_programs_it_has_reached(tmp_path):
    code = """
        import os, signal, subprocess
        started, go = pq.Queue(), pq.Event()

        def count_lines():
            program = subprocess.Popen(["sleep", "3600"], stdout=subprocess.PIPE)
            started.put(None)
            return len(program.stdout.readlines())

        def wait():
            started.put(None)
            return go.wait()

        os.setpgid(0, 0)
        with pq.Executor(2, pq.get_context("fork"), retries=5) as pool:
            counted, waited = pool.submit(count_lines), pool.submit(wait)
            started.get(), started.get()
            signal.signal(signal.SIGINT, lambda *_: None)
            os.killpg(0, signal.SIGINT)
            go.set()
            print(counted.exception().exitcode, counted.tries, waited.result())
    """
    assert run_script(tmp_path, code) == "-2 1 True\n"


def interrupt_itself(how):
    threading.Timer(0.01, how).start()
    with contextlib.suppress(KeyboardInterrupt):
        eventually(lambda: False)
    return "interrupted"


@pytest.mark.parametrize(
    "how", [_thread.interrupt_main, lambda: signal.raise_signal(signal.SIGINT)]
)
def test_a_job_can_interrupt_itself(how):
    with pq.Executor(1, fork) as pool:
        assert pool.submit(interrupt_itself, how).result() == "interrupted"


def test_jobs_are_finished_before_the_program_ends(tmp_path):
    code = """
        import time
        if __name__ == "__main__":
            pool = pq.Executor(1)
            pool.submit(time.sleep, 0.2)
            kept = pool.map(print, range(2000))
    """
    assert run_script(tmp_path, code).split() == [str(n) for n in range(2000)]


def test_a_child_that_a_job_forks_does_not_become_a_worker():
    def fork_and_return():
        child = os.fork()
        return os.getpid() if not child else os.waitpid(child, 0)[1]

    with pq.Executor(1, fork) as pool:
        assert [pool.submit(fork_and_return).result(PATIENCE) for _ in range(3)] == [0] * 3


@pytest.mark.parametrize("turn", range(5))
def test_shutting_down_from_another_thread_loses_no_item_of_a_map(turn):
    pool = pq.Executor(2, fork)
    results = pool.map(abs, range(20_000))
    (timer := threading.Timer(turn / 100, pool.shutdown)).start()
    assert list(results) == list(range(20_000))
    timer.join()


def test_a_program_ends_while_a_daemon_thread_starts_a_pool(tmp_path):
    code = """
        import threading, time
        from multiprocessing import util

        has_workers, start = threading.Event(), threading.Thread.start

        def start_slowly(thread):
            start(thread)
            has_workers.set()
            while not util.is_exiting():
                time.sleep(0.01)
            time.sleep(0.2)  # By now, the main thread waits for its children.

        def feed():
            threading.Thread.start = start_slowly
            pool.submit(abs, 1)

        pool, threading.excepthook = pq.Executor(1, pq.get_context("fork")), lambda _: None
        threading.Thread(target=feed, daemon=True).start()
        print(has_workers.wait(60))
    """
    assert run_script(tmp_path, code) == "True\n"
