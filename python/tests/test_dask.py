"""Our pools inside daemonic processes, such as the workers of a Dask cluster."""

import multiprocessing
import os

import psutil
import pytest
from common import eventually, finish, fork, is_running, kill, run_script, start

import pickling_queue as pq


def has_a_child():
    finish(start(int))
    return True


def use_every_pool(method):
    ctx = pq.get_context(method)
    with pq.Executor(1, ctx) as pool, ctx.Pool(1) as other, pq.Service(list, mp_context=ctx) as one:
        assert type(pool.submit(os._exit, 1).exception()) is pq.WorkerDied
        assert pool.submit(has_a_child).result() and other.map(abs, [-1]) == [1]
        assert one.submit("copy").result() == []
    assert multiprocessing.current_process().daemon


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_pools_start_in_a_daemonic_process(method):
    finish(start(use_every_pool, method))


def test_a_loader_does_too():
    def load():
        assert len(list(pq.DataLoader(range(8), 2, num_workers=2))) == 4

    assert pq.DataLoader
    finish(start(load))


def test_they_end_with_it():
    def wait_in_a_job():
        pq.Executor(1, fork).submit(lambda: (pids.put(os.getpid()), pq.Event().wait())).result()

    pids = pq.Queue()
    daemon = start(wait_in_a_job)
    pids.get()
    family = psutil.Process(daemon.pid).children(recursive=True)
    kill(daemon)
    eventually(lambda: not any(map(is_running, family)))


CLUSTER = """
    import os, signal
    from pathlib import Path

    import dask, numpy as np, psutil
    from distributed import Client, LocalCluster

    HOST = "127.0.0.1"

    def decode(number):
        if number == 13 and not (mark := Path(__file__).with_name("killed")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.full(100_000, number)

    def partition(numbers):
        import multiprocessing
        assert multiprocessing.current_process().daemon
        with pq.Executor(2, retries=1) as pool:
            return sum(int(image[-1]) for image in pool.map(decode, numbers))

    if __name__ == "__main__":
        local = {"host": HOST, "dashboard_address": None}
        local["scheduler_kwargs"] = {"dashboard_address": f"{HOST}:0", "dashboard": False}
        with LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster:
            with Client(cluster) as client:
                family = psutil.Process(), *psutil.Process().children(recursive=True)
                assert {it.laddr.ip for one in family for it in one.net_connections()} == {HOST}
                parts = client.map(partition, [range(at, at + 10) for at in (0, 10)])
                print(client.gather(parts), Path(__file__).with_name("killed").exists())
        with pq.Executor(2) as pool:
            images = [dask.delayed(decode)(number) for number in range(4)]
            print(*dask.compute(dask.delayed(np.sum)(images), scheduler=pool))
"""


def test_a_dask_task_outlives_one_of_our_workers_and_dask_can_schedule_on_our_pool(tmp_path):
    assert run_script(tmp_path, CLUSTER).splitlines() == ["[45, 145] True", "600000"]
