"""`ctx.Pool` when its workers die. CPython's own tests of it are in test_cpython.py."""

import gc
import multiprocessing.pool
import os
import random
import signal
import time
import weakref

import numpy as np
import pytest
from common import PATIENCE, eventually, wait_until_asleep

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
        for dying in (os._exit, [0]), (repr, [Unreadable()]):
            with pytest.raises(pq.WorkerDied, match="exited with status"):
                pool.apply_async(*dying).get(PATIENCE)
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
