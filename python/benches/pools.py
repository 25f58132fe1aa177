"""Jobs through each pool, with two workers, and messages through an event loop."""

import asyncio
import concurrent.futures
import contextlib
import mmap
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import joblib
import mpire
import numpy as np
import pebble
from joblib.externals import loky

import pickling_queue as pq

FORK = multiprocessing.get_context("fork")
BATCH = 32 * 3 * 224 * 224


def double(number: Any) -> Any:
    return number * 2


def same(value: Any) -> Any:
    return value


@contextlib.contextmanager
def warm(name: str) -> Iterator[tuple[Callable[..., Callable[[], Any]], Callable[..., Any]]]:
    """A pool's `submit`, which gives what waits for the result, and its `map`."""
    pool: Any
    if name == "mpire":
        with mpire.WorkerPool(2, keep_alive=True) as pool:
            pool.map(double, range(100))
            yield (lambda f, x: pool.apply_async(f, (x,)).get), pool.map
    elif name == "pebble":
        with pebble.ProcessPool(2, context=FORK) as pool:
            list(pool.map(double, range(100)).result())
            yield (lambda f, x: pool.schedule(f, (x,)).result), lambda *a: pool.map(*a).result()
    else:
        kinds = {"ours": pq.Executor, "ProcessPoolExecutor": concurrent.futures.ProcessPoolExecutor}
        with loky.ProcessPoolExecutor(2) if name == "loky" else kinds[name](2, FORK) as pool:
            list(pool.map(time.sleep, [0.05] * 2))
            list(pool.map(double, range(100)))
            yield (lambda f, x: pool.submit(f, x).result), pool.map


def small_arrays(name: str) -> float:
    """Jobs a second, each of which takes a list of 10,000 small arrays and returns it."""
    arrays = [np.full(16, number, "f4") for number in range(10_000)]
    with warm(name) as (submit, _):
        submit(same, arrays)()
        began = time.perf_counter()
        assert all(submit(same, arrays)()[-1][0] == 9999 for _ in range(3))
        return 3 / (time.perf_counter() - began)


def submitted(name: str) -> float:
    """Thousands of jobs a second."""
    count = 10_000
    with warm(name) as (submit, _):
        began = time.perf_counter()
        waits = [submit(double, number) for number in range(count)]
        assert [wait() for wait in waits] == list(range(0, 2 * count, 2))
        return count / (time.perf_counter() - began) / 1000


def mapped(name: str) -> float:
    count = 100_000 if name in ("ours", "mpire") else 3000
    with warm(name) as (_, map_):
        began = time.perf_counter()
        assert list(map_(double, range(count))) == list(range(0, 2 * count, 2))
        return count / (time.perf_counter() - began) / 1000


def round_trips(name: str) -> float:
    with warm(name) as (submit, _):
        began = time.perf_counter()
        assert all(submit(double, number)() == 2 * number for number in range(2000))
        return 2 / (time.perf_counter() - began)


def _echo(jobs: Any, results: Any) -> None:
    while True:
        number, function, argument = jobs.get()
        results.put((number, function(argument)))


def on_bare_queues(one_at_a_time: bool) -> float:
    """The floor: two of our queues, real futures and a thread that fills them, and no recovery."""
    jobs, results, futures = pq.Queue(), pq.Queue(), {}
    count = 2000 if one_at_a_time else 10_000
    workers = [FORK.Process(target=_echo, args=(jobs, results)) for _ in range(2)]

    def collect() -> None:
        for _ in range(count):
            number, result = results.get()
            futures[number].set_result(result)

    for worker in workers:
        worker.start()
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        threads.submit(collect)
        began = time.perf_counter()
        for number in range(count):
            futures[number] = concurrent.futures.Future()
            jobs.put((number, double, number))
            if one_at_a_time:
                futures[number].result()
        assert all(future.result() == 2 * number for number, future in futures.items())
        took = time.perf_counter() - began
    for worker in workers:
        worker.kill()
        worker.join()
    return count / took / 1000


def arrays_there_and_back(name: str) -> float:
    array, count = np.ones(BATCH, "f4"), 40 if name == "ours" else 6
    with warm(name) as (submit, _):
        submit(same, array)()
        began = time.perf_counter()
        assert all(submit(same, array)().sum(dtype="f8") == BATCH for _ in range(count))
        return count / (time.perf_counter() - began)


def replacement_time(method: str) -> float:
    """In a script of its own, since each worker under forkserver runs the script again."""
    program = [sys.executable, Path(__file__).with_name("replacement.py"), method]
    return float(subprocess.check_output(program))


def _parallel(backend: str) -> joblib.Parallel:
    pq.register_joblib()
    parallel = joblib.Parallel(2, backend=backend)
    parallel(joblib.delayed(np.sum)([1]) for _ in range(20))
    return parallel


def arrays_through_joblib(backend: str) -> float:
    """Each task has another array, and returns a new one."""
    parallel, arrays = _parallel(backend), [np.full(BATCH, n, "f4") for n in range(12)]
    began = time.perf_counter()
    results = parallel(joblib.delayed(np.negative)(array) for array in arrays)
    assert [result.mean(dtype="f8") for result in results] == list(range(0, -12, -1))
    return 12 / (time.perf_counter() - began)


def arrays_in_one_process() -> float:
    """The floor of that: only making the results, which are kept, and so all lie on new pages."""
    arrays = [np.full(BATCH, n, "f4") for n in range(12)]
    began = time.perf_counter()
    results = [np.frombuffer(mmap.mmap(-1, array.nbytes), "f4") for array in arrays]
    for array, result in zip(arrays, results, strict=True):
        np.negative(array, out=result)
    assert [result.mean(dtype="f8") for result in results] == list(range(0, -12, -1))
    return 12 / (time.perf_counter() - began)


def tasks_on_one_array(backend: str) -> float:
    parallel, array = _parallel(backend), np.ones(8_000_000)
    began = time.perf_counter()
    assert parallel(joblib.delayed(np.sum)(array) for _ in range(100)) == [8e6] * 100
    return 100 / (time.perf_counter() - began)


def grid_search(backend: str, only_the_fits: bool = False) -> float:
    """Fits a second. The first search has the workers import scikit-learn.

    The floor counts only the time that the workers spend in fitting and scoring.
    """
    from sklearn import datasets, model_selection, svm

    pq.register_joblib()
    images, labels = datasets.load_digits(return_X_y=True)
    grid = {"C": [0.1, 1, 10], "gamma": [1e-4, 1e-3]}
    search = model_selection.GridSearchCV(svm.SVC(), grid, n_jobs=2, refit=False)
    with joblib.parallel_config(backend=backend):
        search.fit(images[:200], labels[:200])
        began = time.perf_counter()
        assert search.fit(images, labels).best_score_ > 0.95
    took = time.perf_counter() - began
    if only_the_fits:
        took = 5 * sum(search.cv_results_[f"mean_{it}_time"].sum() for it in ("fit", "score")) / 2
    return 30 / took


def _send(queue: Any, count: int) -> None:
    for number in range(count):
        queue.put(number)


def messages(is_async: bool) -> float:
    count, queue = 200_000, pq.Queue(1024)

    async def take_all() -> list[int]:
        return [await queue.get_async() for _ in range(count)]

    (sender := FORK.Process(target=_send, args=(queue, count + 1))).start()
    queue.get()
    began = time.perf_counter()
    got = asyncio.run(take_all()) if is_async else [queue.get() for _ in range(count)]
    took = time.perf_counter() - began
    sender.join()
    assert got == list(range(1, count + 1))
    return count / took / 1000
