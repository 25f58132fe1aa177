"""Tests that need CUDA. test_device.py runs them on a GPU if there is one, and on the stand-in.

The stand-in's kernels do nothing, so a tensor is brought back to the CPU to be looked at.
"""

import ctypes
import gc
import os
import threading
import time

import pytest
import torch
from common import MB, descriptors, eventually, in_use
from datasets_for_tests import Noisy
from test_data_loader import loader
from test_device import Graph, probed
from torch.utils.data import default_collate

import pickling_queue as pq

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class StandIn:
    """The counts that stand_in.c keeps."""

    def __getattr__(self, name):
        return ctypes.c_long.in_dll(ctypes.CDLL(None), f"stand_in_{name}").value

    def __setattr__(self, name, value):
        ctypes.c_long.in_dll(ctypes.CDLL(None), f"stand_in_{name}").value = value


@pytest.fixture
def stand_in():
    if not hasattr(ctypes.CDLL(None), "stand_in_direct_copies"):
        pytest.skip("it reads the stand-in's counts")
    counts = StandIn()
    counts.direct_copies, counts.most_registered_bytes, counts.registrations_left = 0, 0, 1000
    yield counts
    counts.registrations_left = 1000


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


def summary(batch):
    assert batch["image"].is_cuda and batch["label"].is_cuda
    images = batch["image"].cpu().flatten(1)
    return torch.stack([images.amin(1), images.amax(1), batch["label"].cpu()])


def assert_right(summaries, length=96):
    assert torch.cat(summaries, 1).tolist() == [list(range(length))] * 3


@pytest.mark.parametrize("direct_bytes", [0, MB // 8, 64 * MB])
@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_batches_that_are_dropped_at_once_or_kept_are_right_over_epochs_and_kills(
    direct_bytes, varies, persistent
):
    options = {"device": "cuda", "direct_bytes": direct_bytes, "persistent_workers": persistent}
    one = loader(Images(varies=varies, bad=[41], times=2), **options)
    assert_right([summary(batch) for batch in one])
    next(iter(one))
    assert_right([summary(batch) for batch in list(one)])


def test_batches_are_right_when_the_loop_pauses_for_longer_than_pages_are_cached():
    summaries = []
    for batch in loader(Images(), device="cuda", direct_bytes=64 * MB):
        summaries.append(summary(batch))
        time.sleep(2.5 if len(summaries) == 12 else 0)
    assert_right(summaries)


def test_another_collate_function_and_spawned_workers_use_the_slots_too(stand_in, ctx):
    options = {"collate_fn": channels_last, "multiprocessing_context": ctx}
    batches = list(loader(Images(), device="cuda", direct_bytes=MB, **options))
    assert_right([summary(batch) for batch in batches])
    assert all(it["image"].is_contiguous(memory_format=torch.channels_last) for it in batches)
    assert stand_in.direct_copies >= 12


@pytest.mark.parametrize("budget", [MB, 64 * MB])
def test_slots_keep_to_their_budget_are_reused_and_go_with_the_loader(stand_in, budget):
    before = in_use(), descriptors()
    one = loader(Images(varies=True), device="cuda", direct_bytes=budget)
    list(one)
    list(one)
    file = one._run.slots.file.fd
    assert (
        stand_in.direct_copies
        and stand_in.most_registered_bytes <= budget
        and os.fstat(file).st_blocks * 512 <= budget
    )
    assert 1000 - stand_in.registrations_left < 24
    del one
    eventually(lambda: not stand_in.registered_bytes and (in_use(), descriptors()) == before)


@pytest.mark.parametrize("registrations", [0, 2])
def test_once_registering_fails_batches_go_through_pinned_memory(stand_in, registrations):
    stand_in.registrations_left = registrations
    assert_right([summary(it) for it in loader(Images(), device="cuda", direct_bytes=64 * MB)])
    assert stand_in.registrations_left == -1 and bool(stand_in.direct_copies) == bool(registrations)


def test_an_object_with_its_own_to_is_moved_by_the_loops_thread():
    assert probed("cuda")[0] == threading.get_ident()


@pytest.mark.parametrize("holder", [lambda it: it[0], lambda it: Graph(it[0])])
def test_a_batch_stays_intact_while_the_loops_stream_has_yet_to_read_it(holder):
    rows = torch.arange(16.0).view(16, 1).repeat(1, 4096)
    seen = torch.empty_like(rows, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)  # A real GPU must be behind the loop too.
        for step, batch in enumerate(loader(rows, 1, collate_fn=holder, device="cuda")):
            seen[step].copy_(getattr(batch, "tensor", batch))
    torch.cuda.synchronize()
    assert seen.cpu().equal(rows)


def test_an_expanded_tensor_arrives_and_the_gpus_memory_does_not_grow_with_the_epochs():
    options = {"device": "cuda", "persistent_workers": True}
    one = loader(range(8), collate_fn=lambda _: torch.arange(MB).expand(2, MB), **options)
    torch.cuda.empty_cache()
    reserved = []
    for _ in range(20):
        assert [batch.cpu()[1, -1] for batch in one] == [MB - 1] * 2
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= 3 * reserved[0]


def test_a_batch_that_is_garbage_does_not_abort_the_next_workers():
    def collect(samples):
        gc.collect()
        return default_collate(samples)

    one = loader(range(8), collate_fn=collect, device="cuda")
    (cycle := list(one)).append(cycle)
    gc.collect()  # It is now in the oldest generation, which is seldom collected.
    del cycle
    assert len(list(one)) == 2 and not one.report().replaced


def test_pin_memory_pins():
    assert all(batch.is_pinned() for batch in loader(range(8), pin_memory=True))


def test_a_broadcast_or_a_list_gives_a_copy_on_the_device():
    weights, broadcast = torch.arange(4.0).cuda(), pq.Broadcast(4)
    subscriber = broadcast.subscribe()
    broadcast.put(weights)
    for copy in subscriber.get_nowait(), pq.SharedList([weights])[0]:
        assert copy.is_cuda and copy.data_ptr() != weights.data_ptr()
        assert copy.cpu().tolist() == [0, 1, 2, 3]
