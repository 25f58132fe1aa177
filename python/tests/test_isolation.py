"""What is received or loaded behaves as ordinary memory does across a fork."""

import os
import threading

import numpy as np
import psutil
import pytest
from common import MB, PATIENCE, finish, fork, run_script, start, through, torch

import pickling_queue as pq

#: How to make an object of ones, and how to see its memory as an array.
KINDS = {
    "array": (lambda n: np.ones(n, "f4"), lambda it: it),
    "record array": (lambda n: np.ones(n, [("a", "f4")]).view(np.recarray), lambda it: it.a),
    "tensor": (lambda n: torch.ones(n), lambda it: it.numpy()),
    "parameter": (lambda n: torch.nn.Parameter(torch.ones(n)), lambda it: it.detach().numpy()),
    "sparse": (lambda n: torch.ones(n).to_sparse(), lambda it: it.values().numpy()),
    "storage": (
        lambda n: torch.ones(n).untyped_storage(),
        lambda it: torch.empty(0).set_(getattr(it, "_untyped_storage", it)).numpy(),
    ),
}


def loaded_from(name):
    def load(obj, folder):
        pq.save(obj, folder / name)
        return pq.load(folder / name)

    return load


ROUTES = {
    "queue": lambda obj, _: through(obj),
    "joblib": loaded_from("x.joblib"),
    "torch": loaded_from("x.pt"),
    "pickle": loaded_from("x.pkl.gz"),
}


def assert_is_isolated(*arrays):
    """Neither side of a fork sees what the other writes afterwards."""
    ones = [array.copy() for array in arrays]
    parent_wrote = fork.Event()

    def child():
        assert parent_wrote.wait(PATIENCE)
        for array, before in zip(arrays, ones, strict=True):
            assert (array == before).all()
            array[...] = -1

    process = start(child)
    for array in arrays:
        array[: len(array) // 2] += 1
    expected = [array.copy() for array in arrays]
    parent_wrote.set()
    finish(process)
    assert all((array == it).all() for array, it in zip(arrays, expected, strict=True))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", KINDS)
def test_neither_side_of_a_fork_sees_the_others_writes(tmp_path, kind, route):
    make, view = KINDS[kind]
    arrays = [view(it) for it in ROUTES[route]([make(n) for n in (2047, 2048, MB)], tmp_path)]
    assert all((array == 1).all() for array in arrays)
    assert_is_isolated(*arrays)
    # And again, with what arrives between two forks.
    assert_is_isolated(*arrays, view(ROUTES[route](make(5000), tmp_path)))


def test_a_processs_arguments_are_isolated_from_its_own_children():
    arrays = np.ones(5000), np.ones(MB)
    process = pq.get_context("spawn").Process(target=assert_is_isolated, args=arrays)
    process.start()
    finish(process)


def test_a_file_that_is_shared_on_request_stays_shared(tmp_path):
    pq.save(np.ones(MB), tmp_path / "x.joblib")
    array = pq.load(tmp_path / "x.joblib", share=True)
    finish(start(array.fill, 2))
    assert (array == 2).all()


class Halving:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        row /= 2
        return row


@pytest.mark.parametrize("route", ["queue", "joblib"])
@pytest.mark.parametrize("context", ["fork", fork], ids=["stock", "ours"])
def test_a_dataset_that_writes_in_place_gives_equal_epochs(tmp_path, route, context):
    dataset = Halving(ROUTES[route](np.full((64, 512), 64.0), tmp_path))
    loader = torch.utils.data.DataLoader(
        dataset, 16, num_workers=2, multiprocessing_context=context
    )
    assert [torch.cat(list(loader)).mean().item() for _ in range(3)] == [32] * 3


def test_a_thread_that_writes_during_the_forks_loses_nothing():
    queue, latest, done = pq.Queue(), [through(np.zeros(MB, "i4"))], threading.Event()
    rounds = {}

    def add():
        while not done.is_set():
            array = latest[0]
            array += 1
            rounds[id(array)] = rounds.get(id(array), 0) + 1

    adder, arrays = threading.Thread(target=add), latest.copy()
    adder.start()
    for _ in range(20):
        finish(start(int))
        arrays.append(through(np.zeros(MB, "i4"), queue))
        latest[0] = arrays[-1]
    done.set()
    adder.join()
    assert all((array == rounds.get(id(array), 0)).all() for array in arrays)


def test_mappings_do_not_grow_with_forks_that_each_leave_an_array_alive():
    def mappings():
        return len(psutil.Process().memory_maps(grouped=False))

    queue, kept, before = pq.Queue(), [], mappings()
    for number in range(150):
        kept.append(through(np.full(2048, number), queue))
        if not (pid := os.fork()):
            kept[-1][:] = -1
            os._exit(0)
        os.waitpid(pid, 0)
    assert mappings() < before + 60
    assert [array.mean() for array in kept] == list(range(150))
    kept.clear()
    assert mappings() < before + 20


def test_pages_that_were_written_after_a_fork_go_with_their_array(tmp_path):
    code = """
        import os, numpy as np
        def own_mebibytes():
            status = open("/proc/self/status").read().split()
            return int(status[status.index("RssAnon:") + 1]) >> 10
        queue = pq.Queue()
        queue.put([np.ones(2048) for _ in range(8)] + [np.ones(1 << 17) for _ in range(24)])
        arrays, before = queue.get(), own_mebibytes()
        os.waitpid(os.fork() or os._exit(0), 0)
        for array in arrays:
            array += 1
        written = own_mebibytes()
        del arrays[8:], array
        print(written - before >= 23, own_mebibytes() - before < 3, arrays[0].mean())
    """
    assert run_script(tmp_path, code) == "True True 2.0\n"


def test_arrays_are_isolated_with_no_address_space_to_spare(tmp_path):
    code = """
        import os, resource, numpy as np
        queue = pq.Queue()
        queue.put(np.ones(5000))
        room = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (room + (16 << 20),) * 2)
        array = queue.get()
        os.waitpid(os.fork() or (array.fill(2), os._exit(0)), 0)
        print(array.mean())
    """
    assert run_script(tmp_path, code) == "1.0\n"
