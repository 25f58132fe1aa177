"""`device=` and `pin_memory`.

Without a GPU, `LateCopies` stands in for CUDA's calls. That tests the loader's bookkeeping, and
nothing of CUDA. With one, the same tests also run on it.
"""

import collections
import dataclasses
import multiprocessing
import os
import threading
import time

import numpy as np
import pytest
import torch
from common import MB, descriptors, eventually, in_use
from datasets_for_tests import Noisy
from test_data_loader import loader
from torch.utils.data import default_collate

from pickling_queue._loader import cuda

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class LateCopies:
    """It reads a copy's source as late as CUDA may, and keeps alive only what it has pinned."""

    device = torch.device("cpu")

    def __init__(self, registrations=1000):
        self.registered, self.own = {}, threading.local()
        self.registrations, self.direct, self.most, self.handed_over = registrations, 0, 0, 0

    def enter_thread(self):
        assert threading.current_thread() is not threading.main_thread()
        self.own.pinned, self.own.begun = {}, []

    def pin(self, tensor):
        pinned = tensor.clone()
        return self.own.pinned.setdefault(pinned.data_ptr(), pinned)

    def is_registered(self, source):
        ranges = list(self.registered.items())
        return any(0 <= source.data_ptr() - at <= size - source.nbytes for at, size in ranges)

    def copy(self, source):
        self.direct += (is_direct := self.is_registered(source))
        assert is_direct or source.data_ptr() in self.own.pinned
        self.own.begun.append((copy := torch.full_like(source, -1), source, is_direct))
        return copy

    def synchronize(self):
        time.sleep(0.002)
        for copy, source, is_direct in self.own.begun:
            assert not is_direct or self.is_registered(source)
            copy.copy_(source)
        self.own.begun.clear()
        self.own.pinned.clear()

    def hand_over(self, copy):
        assert threading.current_thread() is threading.main_thread()
        self.handed_over += 1

    def register(self, address, size):
        assert address not in self.registered
        self.registrations -= 1
        if self.registrations >= 0:
            self.registered[address] = size
            self.most = max(self.most, sum(self.registered.values()))
        return self.registrations >= 0

    def unregister(self, address):
        del self.registered[address]


@pytest.fixture
def late(monkeypatch):
    copies = LateCopies()
    monkeypatch.setattr(cuda, "SideStream", lambda device: copies)
    return copies


NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def lands_on(request):
    if request.param == "cpu":
        request.getfixturevalue("late")
    return request.param


class Images(Noisy):
    """A batch's images have one size, which may change from one batch to the next."""

    def __init__(self, length=96, varies=False, **faults):
        super().__init__(length, **faults)
        self.varies = varies

    def __getitem__(self, index):
        super().__getitem__(index)
        side = 32 + self.varies * (index // 4 * 37 % 200)
        return {"image": torch.full((3, side, side), float(index)), "label": index, "name": "x"}


def channels_last(samples):
    batch = default_collate(samples)
    return batch | {"image": batch["image"].contiguous(memory_format=torch.channels_last)}


def summary(batch, lands_on):
    assert batch["image"].device.type == batch["label"].device.type == lands_on
    images = batch["image"].flatten(1)
    return torch.stack([images.amin(1), images.amax(1), batch["label"]])


def assert_right(summaries, length=96):
    assert torch.cat(summaries, 1).tolist() == [list(range(length))] * 3


@pytest.mark.parametrize("direct_bytes", [0, MB // 8, 64 * MB])
@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_batches_that_are_dropped_at_once_or_kept_are_right_over_epochs_and_kills(
    lands_on, direct_bytes, varies, persistent
):
    options = {"device": "cuda", "direct_bytes": direct_bytes, "persistent_workers": persistent}
    one = loader(Images(varies=varies, bad=[41], times=2), **options)
    assert_right([summary(batch, lands_on) for batch in one])
    next(iter(one))
    assert_right([summary(batch, lands_on) for batch in list(one)])


def test_batches_are_right_when_the_loop_pauses_for_longer_than_pages_are_cached(lands_on):
    summaries = []
    for batch in loader(Images(), device="cuda", direct_bytes=64 * MB):
        summaries.append(summary(batch, lands_on))
        time.sleep(2.5 if len(summaries) == 12 else 0)
    assert_right(summaries)


def test_another_collate_function_and_spawned_workers_use_the_slots_too(late, ctx):
    options = {"collate_fn": channels_last, "multiprocessing_context": ctx}
    batches = list(loader(Images(), device="cuda", direct_bytes=MB, **options))
    assert_right([summary(batch, "cpu") for batch in batches])
    assert all(it["image"].is_contiguous(memory_format=torch.channels_last) for it in batches)
    assert late.direct >= 12 and late.handed_over == 2 * 24


@pytest.mark.parametrize("budget", [MB, 64 * MB])
def test_slots_keep_to_their_budget_are_reused_and_go_with_the_loader(late, budget):
    before = in_use(), descriptors()
    one = loader(Images(varies=True), device="cuda", direct_bytes=budget)
    list(one)
    list(one)
    file = one._run.slots.file.fd
    assert late.direct and late.most <= budget and os.fstat(file).st_blocks * 512 <= budget
    assert 1000 - late.registrations < 24
    del one
    eventually(lambda: not late.registered and (in_use(), descriptors()) == before)


@pytest.mark.parametrize("registrations", [0, 2])
def test_once_registering_fails_batches_go_through_pinned_memory(late, registrations):
    late.registrations = registrations
    assert_right(
        [summary(it, "cpu") for it in loader(Images(), device="cuda", direct_bytes=64 * MB)]
    )
    assert late.registrations == -1 and bool(late.direct) == bool(registrations)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Frozen:
    tensor: torch.Tensor


class Graph:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        return Graph(self.tensor.to(device))


@pytest.mark.parametrize("workers", [0, 2])
def test_tensors_are_found_in_whatever_holds_them(workers):
    def collate(_):
        one = torch.ones(3)
        packed = torch.nn.utils.rnn.pack_sequence([one])
        held = Pair([one], collections.OrderedDict(a=(one,))), Frozen(one), Graph(one)
        return *held, packed, "text", np.ones(2)

    (batch,) = loader(range(1), num_workers=workers, collate_fn=collate, device="meta")
    pair, frozen, graph, packed, text, array = batch
    tensors = pair.left[0], pair.right["a"][0], frozen.tensor, graph.tensor, packed.data
    assert all(it.is_meta for it in tensors) and packed.batch_sizes.is_cpu
    assert (text, array.tolist(), type(pair.right)) == ("text", [1, 1], collections.OrderedDict)


def test_a_copy_that_fails_raises_in_the_loop_and_its_batch_is_still_to_come():
    one = loader(range(8), collate_fn=lambda _: Graph(None), device="meta")
    with pytest.raises(AttributeError):
        list(one)
    assert (
        one.state_dict()["progress"]["pending"] == [0, 1] and not multiprocessing.active_children()
    )


def test_pin_memory_pins_on_another_thread_or_says_that_it_cannot(monkeypatch):
    if not torch.cuda.is_available():
        with pytest.warns(UserWarning, match="no accelerator"):
            assert len(list(loader(range(8), pin_memory=True))) == 2
        for name, stand_in in (
            ("is_available", lambda: True),
            ("current_device", int),
            ("set_device", int),
        ):
            monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda it, *_: (it.tolist(), threading.get_ident())
    )
    values, threads = zip(*loader(range(8), pin_memory=True), strict=True)
    assert values == ([0, 1, 2, 3], [4, 5, 6, 7]) and threading.get_ident() not in threads
