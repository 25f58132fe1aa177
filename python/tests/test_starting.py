"""How the workers of a loader start, under spawn and forkserver."""

import os
import time

import psutil
import pytest
import torch
from common import eventually, is_running, run_script
from torch.utils.data import DataLoader

import pickling_queue as pq

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

KINDS = pytest.mark.parametrize("kind", [DataLoader, pq.DataLoader])


class Counted:
    """It counts how often it is pickled. Its samples say what their worker has found."""

    pickled = 0

    def __init__(self):
        self.epoch, self.paths = 0, [str(number) for number in range(50_000)]

    def __getstate__(self):
        Counted.pickled += 1
        return vars(self)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.epoch, os.getppid(), self.paths[index]

    def collate(self, samples):
        return *samples[0], self is torch.utils.data.get_worker_info().dataset


def loader(kind, dataset, method="forkserver", workers=4, **options):
    context = pq.get_context(method)
    return kind(dataset, num_workers=workers, multiprocessing_context=context, **options)


@KINDS
def test_each_epoch_has_the_dataset_as_it_is_from_one_pickle_and_the_same_template(kind):
    data, Counted.pickled, parents = Counted(), 0, set()
    one = loader(kind, data, collate_fn=data.collate)
    for data.epoch in range(3):
        epochs, found, paths, are_one_object = zip(*one, strict=True)
        assert set(epochs) == {data.epoch} and paths == tuple("0123") and all(are_one_object)
        assert Counted.pickled == data.epoch + 1
        parents.update(found)
    # A template has a twin.
    assert len(parents) <= 2 and os.getpid() not in parents
    for parent in parents:
        assert any("libtorch" in it.path for it in psutil.Process(parent).memory_maps())


SIDE_BY_SIDE = """
    import os, time
    from pathlib import Path

    from torch.utils.data import DataLoader

    if __name__ != "__main__":
        # No worker gets to read its dataset until all have been started.
        (folder := Path(__file__).with_name("started")).joinpath(str(os.getpid())).touch()
        while len(list(folder.iterdir())) < 2:
            time.sleep(0.01)
    else:
        Path(__file__).with_name("started").mkdir()
        paths, context = [str(n) for n in range(200_000)], pq.get_context("spawn")
        print(*next(iter(DataLoader(paths, 3, num_workers=2, multiprocessing_context=context))))
"""


def test_workers_start_side_by_side_however_large_the_dataset(tmp_path):
    assert run_script(tmp_path, SIDE_BY_SIDE).split() == ["0", "1", "2"]


def test_torchs_workers_outlast_their_templates_being_given_up_for_later_ones():
    from pickling_queue._processes import fresh_template

    epoch = iter(loader(DataLoader, Counted(), workers=1, prefetch_factor=1))
    template = psutil.Process(int(next(epoch)[1]))
    fresh_template._kept.clear()
    time.sleep(0.1)
    assert is_running(template) and len(list(epoch)) == 3
    del epoch
    eventually(lambda: not is_running(template))


def test_a_killed_worker_of_torchs_is_an_error_with_its_signal():
    epoch = iter(loader(DataLoader, range(100), workers=1))
    next(epoch)
    (worker,) = epoch._workers
    worker.kill()
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(epoch)
    assert worker.exitcode == -9
