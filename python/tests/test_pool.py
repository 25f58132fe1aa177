"""`ctx.Pool` when something goes wrong. CPython's own tests of it are in test_cpython.py."""

import gc
import itertools
import multiprocessing.pool
import os
import random
import signal
import sys
import time
import weakref
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
from common import MB, PATIENCE, eventually, fork, run_script, wait_until_asleep

import pickling_queue as pq


def die_at_seven(number):
    if number == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    return number


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_dead_workers_job_fails_and_the_pool_goes_on(ctx):
    with ctx.Pool(2) as pool:
        assert isinstance(pool, multiprocessing.pool.Pool)
        with pytest.raises(pq.WorkerDied, match=r"job \d+ failed: process \d+ .*SIGKILL") as error:
            pool.apply_async(die_at_seven, [7]).get(PATIENCE)
        assert error.value.exitcode == -signal.SIGKILL
        with pytest.raises(pq.WorkerDied):
            pool.map_async(die_at_seven, range(20)).get(PATIENCE)
        results = pool.imap(die_at_seven, [6, 7, 8])
        assert results.next(PATIENCE) == 6
        with pytest.raises(pq.WorkerDied):
            results.next(PATIENCE)
        assert results.next(PATIENCE) == 8
        with pytest.raises(pq.WorkerDied, match="exited with status 0"):
            pool.apply_async(os._exit, [0]).get(PATIENCE)
        with pytest.raises(pq.WorkerDied, match="exited with status 3"):
            pool.apply_async(sys.exit, [3]).get(PATIENCE)
        pool.close()
        pool.join()


def test_an_idle_worker_that_dies_or_is_recycled_fails_nothing():
    with pq.get_context("fork").Pool(1, maxtasksperchild=2) as pool:
        assert pool.map(abs, range(20), 1) == list(range(20))
        first = pool.apply(os.getpid)
        wait_until_asleep(pool._pool[0])
        os.kill(first, signal.SIGKILL)
        eventually(lambda: [worker.pid for worker in pool._pool] not in ([], [first]))
        assert pool.apply_async(os.getpid).get(PATIENCE) != first


def count_run(runs, number):
    runs[number] += 1
    return number


def test_in_a_storm_of_kills_each_job_ends_and_none_runs_twice():
    count, kills, chance = 20_000, 0, random.Random(1)
    runs = pq.share(np.zeros(count, "u1"))
    with pq.get_context("fork").Pool(3) as pool:
        results = [pool.apply_async(count_run, (runs, number)) for number in range(count)]
        while not results[-1].ready() and kills < 300:
            for worker in chance.sample(workers := list(pool._pool), min(1, len(workers))):
                worker.kill()
                kills += 1
            time.sleep(chance.random() / 200)
        failed = 0
        for number, result in enumerate(results):
            try:
                assert result.get(PATIENCE) == number and runs[number] == 1
            except pq.WorkerDied:
                failed += 1
    assert runs.max() == 1 and failed <= kills


def test_a_pool_that_is_dropped_ends_its_workers():
    with pytest.warns(ResourceWarning):
        pool = weakref.ref(pq.get_context("fork").Pool(1))
        gc.collect()
    assert pool() is None


class NeedsTwo(Exception):
    def __init__(self, status, url):
        super().__init__(f"{status} at {url}")


def raise_unreadable():
    raise NeedsTwo(404, "/")


def test_what_does_not_unpickle_fails_its_own_job():
    with fork.Pool(1) as pool:
        for job, why in [
            ((repr, [Unreadable()]), "not a number"),
            ((Unreadable,), "not a number"),
            ((raise_unreadable,), "exception cannot be unpickled"),
        ]:
            with pytest.raises(Exception, match=why):
                pool.apply_async(*job).get(PATIENCE)
        assert pool.apply(abs, [-1]) == 1


def test_if_the_initializer_always_raises_jobs_fail_with_its_error():
    with (
        fork.Pool(1, int, ["x"]) as pool,
        pytest.raises(BrokenProcessPool, match="invalid literal"),
    ):
        pool.apply_async(int).get(PATIENCE)


@pytest.mark.parametrize("chunksize", [1, 2])
@pytest.mark.parametrize("method", ["map", "starmap", "imap", "imap_unordered"])
def test_stop_iteration_is_an_error_and_not_the_end(method, chunksize):
    items = [iter("a"), iter(""), iter("c")]
    items = [[it] for it in items] if method == "starmap" else items
    with fork.Pool(2) as pool, pytest.raises(RuntimeError, match="StopIteration"):
        list(getattr(pool, method)(next, items, chunksize))


def test_a_callback_that_raises_fails_its_own_result():
    with fork.Pool(1) as pool:
        for result in (
            pool.apply_async(int, callback=lambda it: 1 / it),
            pool.map_async(abs, [0], callback=lambda it: 1 / it[0]),
        ):
            with pytest.raises(ZeroDivisionError):
                result.get(PATIENCE)
        assert pool.apply(abs, [-1]) == 1


def test_apply_async_takes_its_arguments_at_once_and_waits_its_turn():
    frame, order = np.zeros(MB), pq.Queue()
    with fork.Pool(1) as pool:
        pool.map_async(order.put, range(2000), 1)
        results = []
        for number in range(5):
            frame[:] = number
            results.append(pool.apply_async(np.max, [frame]))
        pool.apply(order.put, ["last"])
        assert [it.get() for it in results] == list(range(5))
    assert order.get_many(3000) == [*range(2000), "last"]


def test_imap_reads_an_endless_input_only_a_little_ahead():
    numbers, go = itertools.count(), pq.Event()
    with fork.Pool(1, go.wait) as pool:
        results = pool.imap(abs, numbers)
        with pytest.raises(multiprocessing.TimeoutError):
            results.next(0.5)
        assert next(numbers) < 1000
        go.set()
        assert list(itertools.islice(results, 3)) == [0, 1, 2]


def sleep_through_sigterm(is_ready, saved):
    stop = []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    is_ready.set()
    eventually(lambda: stop)
    saved.set()


def test_terminate_waits_for_a_worker_that_handles_it_and_starts_nothing_more():
    is_ready, saved, ran = pq.Event(), pq.Event(), pq.Event()
    with fork.Pool(1) as pool:
        pool.apply_async(sleep_through_sigterm, [is_ready, saved])
        later = pool.apply_async(ran.set)
        assert is_ready.wait(PATIENCE)
    assert saved.is_set() and not ran.is_set() and not later.ready()
    assert pool._pool[0].exitcode == 0


def test_what_jobs_print_is_not_lost_when_the_pool_is_left(tmp_path):
    code = """
        with pq.get_context("fork").Pool(1) as pool:
            pool.map(print, range(3))
    """
    assert run_script(tmp_path, code, PYTHONUNBUFFERED="") == "0\n1\n2\n"


def test_a_signal_handler_may_terminate_a_pool_that_is_taking_jobs(tmp_path):
    code = """
        import contextlib, signal
        for turn in range(20):
            pool = pq.get_context("fork").Pool(1)
            signal.signal(signal.SIGALRM, lambda *_: pool.terminate())
            signal.setitimer(signal.ITIMER_REAL, 0.001 + turn / 10_000)
            with contextlib.suppress(ValueError):
                while True:
                    pool.apply_async(int)
            pool.join()
        print(pool._pool[0].is_alive())
    """
    assert run_script(tmp_path, code) == "False\n"


def wait_for_ctrl_c(is_ready):
    try:
        is_ready.set()
        eventually(lambda: False)
    except KeyboardInterrupt:
        return "partial"


def test_a_job_gets_ctrl_c_as_in_the_standard_pool():
    with fork.Pool(1) as pool:
        result = pool.apply_async(wait_for_ctrl_c, [is_ready := pq.Event()])
        assert is_ready.wait(PATIENCE)
        os.kill(pool._pool[0].pid, signal.SIGINT)
        assert result.get(PATIENCE) == "partial"


def test_no_worker_is_replaced_once_the_handlers_state_says_so():
    with fork.Pool(1) as pool:
        pool._worker_handler._state = multiprocessing.pool.TERMINATE
        with pytest.raises(pq.WorkerDied):
            pool.apply(os._exit, [1])
        with pytest.raises(BrokenProcessPool, match="start no more workers"):
            pool.apply(int)
