"""An executor's job gets its arguments as they were submitted, in whatever memory there is."""

import functools
import socket
import tracemalloc

import numpy as np
import pytest
from common import MB, PATIENCE, descriptors, eventually, fork, in_use, run_script, torch

import pickling_queue as pq

#: How to make an argument of zeros, and how to fill it with a number.
ARGUMENTS = {
    "small array": (lambda: np.zeros(9), np.ndarray.fill),
    "array": (lambda: np.zeros(50_000), np.ndarray.fill),
    "array with gaps": (lambda: np.zeros(50_000)[::2], np.ndarray.fill),
    "tensor": (lambda: torch.zeros(50_000), lambda it, n: it.numpy().fill(n)),
    "bytearray": (lambda: bytearray(MB), lambda it, n: np.frombuffer(it, "u1").fill(n)),
    "list": (lambda: [0] * 50_000, lambda it, n: it.__setitem__(-1, n)),
}


def last_and_spoil(argument):
    last, argument[-1] = int(argument[-1]), 255
    return last


@pytest.mark.parametrize("kind", ARGUMENTS)
@pytest.mark.parametrize("how", ["submit", "map", "chunks"])
def test_an_argument_that_is_used_again_arrives_as_it_was(kind, how):
    (make, fill), go, numbers = ARGUMENTS[kind], pq.Event(), [n // 2 for n in range(40)]
    argument = make()
    versions = ((fill(argument, number), argument)[1] for number in numbers)
    with pq.Executor(2, fork, go.wait) as pool:
        if how == "submit":
            got = map(pq.Future.result, [pool.submit(last_and_spoil, it) for it in versions])
        else:
            got = pool.map(last_and_spoil, versions, chunksize=1 if how == "map" else 3)
        go.set()
        assert list(got) == numbers


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_no_item_of_a_map_sees_what_another_wrote_to_the_functions_arguments(kind):
    job = functools.partial(lambda bound, _: last_and_spoil(bound), ARGUMENTS[kind][0]())
    with pq.Executor(1, fork) as pool:
        assert list(pool.map(job, range(9))) == [0] * 9


@pytest.mark.parametrize(
    "make", [lambda: np.ones(MB), lambda: np.ones(2 * MB)[::2], lambda: [0.5] * MB]
)
def test_what_many_waiting_jobs_take_is_in_memory_once(make):
    go, argument, before = pq.Event(), make(), in_use()
    with pq.Executor(1, fork, go.wait) as pool:
        pool.submit(int)
        tracemalloc.start()
        futures = [pool.submit(len, argument[:]) for _ in range(20)]
        held = tracemalloc.get_traced_memory()[0] + in_use() - before
        tracemalloc.stop()
        go.set()
    assert held < 5 * 8 * MB and {future.result() for future in futures} == {MB}


def add_one(*shared):
    for it in shared:
        it += 1


def test_memory_that_is_shared_stays_shared_in_jobs_that_wait():
    go, shared = pq.Event(), (pq.share(np.zeros(1)), torch.zeros(1).share_memory_())
    with pq.Executor(1, fork, go.wait) as pool:
        futures = [pool.submit(add_one, *shared) for _ in range(20)]
        pool.map(functools.partial(add_one, shared[0]), [shared[1]] * 20, chunksize=3)
        go.set()
    assert [it.item() for it in shared] == [40, 40] and not any(it.exception() for it in futures)


def test_waiting_jobs_hold_no_descriptors_of_their_own():
    go, queue, (ours, theirs) = pq.Event(), pq.Queue(), socket.socketpair()
    with ours, theirs, pq.Executor(1, fork, go.wait) as pool:
        pool.submit(int)
        before = descriptors()
        futures = [pool.submit(queue.put, theirs) for _ in range(100)]
        assert descriptors() < before + 30
        go.set()
        for future in futures:
            queue.get(timeout=PATIENCE).close()
            assert future.result(PATIENCE) is None


def test_a_cancelled_job_lets_go_of_its_arguments_and_the_others_keep_their_order():
    go, ran = pq.Event(), pq.Queue()
    with pq.Executor(1, fork) as pool:
        eventually(pool.submit(go.wait).running)
        pool.submit(ran.put, 0)
        before = in_use()
        for _ in range(20):
            assert pool.submit(len, np.ones(MB)).cancel()
        pool.submit(ran.put, 1)
        go.set()
    assert ran.get_many() == [0, 1] and in_use() < before + MB


def test_a_cancelled_job_that_was_already_on_the_queue_lets_go_too():
    go = pq.Event()
    with pq.Executor(1, fork) as pool:
        eventually(pool.submit(go.wait).running)
        before, future = in_use(), pool.submit(len, np.ones(MB))
        during = in_use()
        is_cancelled, after = future.cancel(), in_use()
        go.set()
    assert is_cancelled and after < before + MB < during


def test_at_the_limit_a_large_result_waits_for_the_small_ones_that_fill_its_queue(tmp_path):
    code = """
        import numpy as np
        def widened(item):
            return np.full(3000, item) if type(item) is int and item < 3000 else item

        with pq.Executor(2, pq.get_context("fork")) as pool:
            items = (np.full(500_000, n) if n % 2000 == 1 else n for n in range(60_000))
            print([np.max(it) for it in pool.map(widened, items)] == list(range(60_000)))
    """
    assert run_script(tmp_path, code, PICKLING_QUEUE_MEMORY_LIMIT="2M") == "True\n"


def test_at_the_arenas_limit_jobs_and_results_go_around_it(tmp_path):
    code = """
        import numpy as np
        def negated(array, text, runs):
            runs += 1
            return -array, text

        runs, text = pq.share(np.zeros(1)), "long" * 100_000
        with pq.Executor(2, pq.get_context("fork")) as pool:
            arrays = [np.full(size << 17, size) for size in (*range(1, 12), 40)]
            results = list(pool.map(negated, arrays, [text] * 12, [runs] * 12))
            assert all((-got == sent).all() for (got, _), sent in zip(results, arrays, strict=True))
            assert {it for _, it in results} == {text} and runs[0] > 0
            many = [np.full(2000, n) for n in range(3000)]
            assert [it[-1] for it in pool.submit(list, many).result()] == list(range(3000))
            print(len(results))
    """
    assert run_script(tmp_path, code, PICKLING_QUEUE_MEMORY_LIMIT="16M") == "12\n"
