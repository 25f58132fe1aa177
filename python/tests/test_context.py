"""Pools, executors and the rest of `multiprocessing`, on our contexts."""

import copy
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import psutil
import pytest
from common import MB, PATIENCE, eventually, finish, fork, run_script, start, wait_until_asleep

import pickling_queue as pq


def test_a_context_answers_as_the_standard_one_does(ctx):
    method = ctx.get_start_method()
    assert isinstance(ctx, type(multiprocessing.get_context(method)))
    assert ctx.get_context() is ctx and ctx.get_context(method) is ctx
    assert isinstance(ctx.get_context("spawn").Queue(), pq.Queue)
    assert copy.deepcopy(ctx).get_start_method() == method
    assert ctx.Process().name.startswith(multiprocessing.get_context(method).Process.__name__)
    with pytest.raises(ValueError, match="cannot find context"):
        pq.get_context("thread")


def test_the_default_method_is_followed_and_not_fixed(tmp_path):
    code = """
        import multiprocessing
        pq.get_context().Queue()
        multiprocessing.set_start_method("spawn")
        print(pq.get_context().get_start_method())
    """
    assert run_script(tmp_path, code) == "spawn\n"


def use_the_rest(lock, value, array, pipe, table):
    with lock:
        value.value, array[1], table["key"] = 1, 2, 3
    pipe.send(4)


def test_locks_values_pipes_and_managers_work_as_arguments(ctx):
    value, array, (here, there) = ctx.Value("i"), ctx.Array("i", 2), ctx.Pipe()
    with ctx.Manager() as manager:
        lock, table = ctx.Lock(), manager.dict()
        finish(start(use_the_rest, lock, value, array, there, table, ctx=ctx))
        assert (value.value, array[1], table["key"], here.recv()) == (1, 2, 3, 4)


def test_a_class_may_derive_from_a_contexts_process(ctx):
    class Doubler(ctx.Process):
        def __init__(self, number):
            super().__init__()
            self.number, self.results = number, ctx.Queue()

        def run(self):
            self.results.put((2 * self.number, multiprocessing.current_process() is self))

    doubler = Doubler(4)
    doubler.start()
    finish(doubler)
    assert doubler.results.get_nowait() == (8, True)


def put_on_each(queues):
    for number, queue in enumerate(queues):
        queue.put(number)


def test_a_process_may_be_given_many_queues(ctx):
    queues = [ctx.Queue() for _ in range(40)]
    finish(start(put_on_each, queues + queues, ctx=ctx))
    assert [queue.get_many() for queue in queues] == [[n, n + 40] for n in range(40)]


def test_a_pool_takes_lambdas_and_large_results(ctx):
    with ctx.Pool(2, maxtasksperchild=3) as pool:
        results = pool.imap(lambda n: bytes([n]) * 20 * MB, range(8))
        assert [(result[0], len(result)) for result in results] == [(n, 20 * MB) for n in range(8)]


@pytest.mark.parametrize("size", [1, 20 * MB])
def test_a_pool_in_full_flow_can_be_terminated(size):
    for _ in range(15):
        with fork.Pool(3) as pool:
            results = pool.imap_unordered(bytes, iter(lambda: size, None))
            assert len(next(results)) == size


def test_a_pool_goes_on_after_its_idle_workers_are_killed():
    # One of them holds the standard pool's lock, which is then never released.
    with fork.Pool(2) as pool:
        for worker in list(pool._pool):
            wait_until_asleep(worker)
            worker.kill()
        assert pool.map_async(abs, range(-50, 0)).get(PATIENCE) == list(range(50, 0, -1))


def run_a_pool(results):
    with fork.Pool(2) as pool:
        results.put([worker.pid for worker in pool._pool])
        signal.pause()


def test_a_pools_workers_end_when_their_parent_is_killed():
    results = pq.Queue()
    parent = fork.Process(target=run_a_pool, args=[results])
    parent.start()
    workers = [psutil.Process(pid) for pid in results.get(timeout=PATIENCE)]
    parent.kill()
    parent.join()

    def has_ended(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(has_ended, workers)))


def make_closure(number):
    return lambda: number


def test_an_executor_works_and_notices_a_dead_worker(ctx):
    with ProcessPoolExecutor(2, ctx, lambda: time.sleep(0)) as executor:
        assert [closure() for closure in executor.map(make_closure, range(300))] == [*range(300)]
        with pytest.raises(BrokenProcessPool):
            executor.submit(os._exit, 1).result(PATIENCE)
