"""Functions and classes of a `__main__` that has no file."""

import sys

import pytest
from common import PATIENCE, run

CELLS = """
import dataclasses, os, pickling_queue as pq
ctx = pq.get_context(METHOD)
SCALE, model, seen = 2, None, []

@dataclasses.dataclass
class Point:
    x: int
    unit = "m"
    def scaled(self):
        return Point(self.x * SCALE)

def set_up(name):
    global model
    model = name
    seen.append(name)

def helper(n):
    return n * SCALE

def work(n):
    return helper(n), model, seen

def factorial(n):
    return n * factorial(n - 1) if n else 1

executor = pq.Executor(1, ctx, set_up, ["resnet"])
assert executor.submit(work, 1).result() == (2, "resnet", ["resnet"])
assert executor.submit(Point.scaled, Point(2)).result() == Point(4)
assert list(executor.map(factorial, [3, 4])) == [6, 24]
# %%
SCALE = 10
def helper(n):
    return -n * SCALE
assert executor.submit(work, 1).result() == (-10, "resnet", ["resnet"])
# %%
def work(n):
    return "new", model
assert list(executor.map(work, [1])) == [("new", "resnet")]
seen.append("changed in place")
assert executor.submit(lambda: seen).result() == ["resnet"]
assert (model, SCALE, Point(1).scaled()) == (None, 10, Point(10))
# %%
go = pq.Event()
late = executor.submit(lambda: go.wait() and Point(1))
Point.unit, SCALE = "km", 3
go.set()
assert late.result() == Point(1) and Point.unit == "km" and Point(1).scaled() == Point(3)
executor.shutdown()
# %%
def report(queue):
    queue.put(Point(1).scaled())

queue = ctx.Queue()
process = ctx.Process(target=report, args=(queue,))
process.start()
assert queue.get(timeout=60) == Point(3)
process.join()
with ctx.Pool(1, set_up, ["vit"]) as pool:
    assert pool.apply_async(work, [1]).get(60) == ("new", "vit")
    def work(n):
        return "newest", model
    assert pool.apply_async(work, [1]).get(60) == ("newest", "vit")
    assert pool.apply_async(Point.scaled, [Point(1)]).get(60) == Point(3)
# %%
def outer(n):
    return Point(inner(n))
def inner(n):
    return n

with ctx.Pool(1) as pool:
    assert pool.map_async(outer, [1]).get(60) == [Point(1)]
    FACTOR = 5
    def inner(n):
        return n * FACTOR
    assert pool.map_async(outer, [1]).get(60) == [Point(5)]
    class Late:
        def twin(self):
            return Late(), inner(2)
    twin, ten = pool.apply_async(Late().twin).get(60)
    assert (type(twin), ten, Late.twin.__globals__ is globals()) == (Late, 10, True)
"""

UNPICKLABLE_GLOBAL = """
import threading, pickling_queue as pq
lock = threading.Lock()
def work(n):
    return lock.locked(), n
with pq.get_context("fork").Pool(1) as pool:
    print(pool.apply(work, [1]))
    def work(n):
        return lock.locked(), -n
    print(pool.apply(work, [1]))
"""

DATASET = """
from torch.utils.data import DataLoader, Dataset

class Scaled(Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return helper(index)

loader = DataLoader(Scaled(), 4, num_workers=1, multiprocessing_context=ctx)
assert next(iter(loader)).tolist() == [0, -3, -6, -9]
"""


@pytest.mark.parametrize("source", ["-c", "stdin"])
def test_in_a_program_with_no_file(ctx, source):
    code = f"METHOD = {ctx.get_start_method()!r}" + CELLS + "print('done')"
    command = ["-c", code] if source == "-c" else ["-"]
    assert run(sys.executable, *command, input=code) == "done\n"


def test_a_forked_pool_still_inherits_what_cannot_be_pickled():
    assert run(sys.executable, "-c", UNPICKLABLE_GLOBAL) == "(False, 1)\n(False, -1)\n"


def test_in_a_jupyter_kernel(ctx, tmp_path, monkeypatch):
    import ipykernel  # noqa: F401 (it is what the kernel runs)
    from jupyter_client.manager import KernelManager

    monkeypatch.chdir(tmp_path)
    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        for cell in f"METHOD = {ctx.get_start_method()!r}", *CELLS.split("# %%"), DATASET:
            reply = client.execute(cell, reply=True, timeout=2 * PATIENCE)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
