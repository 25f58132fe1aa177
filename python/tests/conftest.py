import gc
import multiprocessing

import pytest

import pickling_queue as pq


@pytest.fixture(params=["fork", "spawn", "forkserver"])
def ctx(request):
    return pq.get_context(request.param)


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    if set(multiprocessing.active_children()) - before:
        gc.collect()  # A loader's iterator ends its workers when it is collected.
    left = set(multiprocessing.active_children()) - before
    for process in left:
        process.kill()
        process.join()
    assert not left
