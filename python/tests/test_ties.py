"""Tensors that overlap in a message still do, and a shared one stays with its sharers."""

import multiprocessing
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from common import MB, PATIENCE, finish, in_use, through

import pickling_queue as pq


def views_of(flat):
    count = len(flat)
    return {
        "layer": flat[count // 2 :].view(2, -1).T,
        "flat": flat[1:],
        "bytes": flat.view(torch.uint8)[-7:],
        "gaps": flat[::2],
        "parameter": torch.nn.Parameter(flat[4:8]),
        "lazy": flat[2:6].view(torch.complex64).conj(),
    }


def are_tied(views):
    wanted = views_of(flat := torch.arange(len(views["flat"]) + 1.0))
    views["flat"] += 1
    flat[1:] += 1
    return all(views[name].equal(wanted[name]) for name in wanted)


def by_pipe(message):
    ours, theirs = pq.get_context().Pipe()
    with ours, theirs, ThreadPoolExecutor(1) as sender:
        sender.submit(ours.send, message)
        return are_tied(theirs.recv())


def by_broadcast(message):
    (broadcast := pq.Broadcast(1)).put(message)
    return all(are_tied(broadcast.subscribe().get()) for _ in range(2))


def by_executor(message):
    with pq.Executor(1, pq.get_context("fork")) as pool:
        return all(pool.map(are_tied, [message] * 3))


@pytest.mark.parametrize("count", [16, 100_000])
@pytest.mark.parametrize(
    "send", [lambda it: are_tied(through(it)), by_pipe, by_broadcast, by_executor], ids=range(4)
)
def test_overlapping_tensors_arrive_so(send, count):
    assert send(views_of(flat := torch.arange(float(count))))
    assert flat.equal(torch.arange(float(count)))


def test_tensors_with_storages_of_their_own_on_one_array_arrive_apart_as_torchs_do():
    array = np.zeros(4096, "f4")
    first, second = through([torch.from_numpy(array), torch.from_numpy(array)])
    first += 1
    assert first.all() and not second.any()


def report_ties(views, answers):
    answers.put(are_tied(views))


def test_overlapping_tensors_reach_a_spawned_process_beside_a_queue():
    answers = (ctx := pq.get_context("spawn")).Queue()
    (child := ctx.Process(target=report_ties, args=(views_of(torch.arange(16.0)), answers))).start()
    finish(child)
    assert answers.get(timeout=PATIENCE)


def test_a_write_is_seen_through_the_same_views_as_in_the_sender():
    for seed in range(200):
        chance, matrix = random.Random(seed), torch.zeros(6, 8)

        def part(length, chance=chance):
            start = chance.randrange(length)
            return slice(start, chance.randint(start + 1, length), chance.randint(1, 3))

        views = [matrix[part(6), part(8)] for _ in range(3)]
        received = through(views)
        views[0].add_(1), received[0].add_(1)
        assert all(map(torch.equal, views, received)), seed


def test_only_the_elements_travel_and_only_what_overlaps_is_tied():
    matrix, queue, before = torch.zeros(MB // 100, 1000), pq.Queue(), in_use()
    queue.put([matrix[:, 0], matrix[:, 1]]), queue.put([matrix[:, 0], matrix[:, :2]])
    assert in_use() - before < MB and all(it.is_contiguous() for it in queue.get())


class HandsOver:
    def __init__(self):
        self.pending = [1, 2]

    def __getstate__(self):
        state, self.pending = dict(vars(self)), []
        return state


def test_a_message_with_ties_is_pickled_once_and_may_have_an_expanded_view():
    flat = torch.arange(4.0)
    holder, whole, rows = through((HandsOver(), flat, flat[1:].expand(2, 3)))
    whole += 1
    assert holder.pending == [1, 2] and rows.tolist() == [[2, 3, 4]] * 2


def add_one(given, queue):
    given += 1
    queue.get().add_(1)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_shared_tensor_stays_so_through_share_memory_and_a_standard_context(method):
    weights, ctx = pq.share(torch.zeros(4)), multiprocessing.get_context(method)
    sharer = through(weights)
    assert weights.share_memory_().is_shared()
    (queue := ctx.SimpleQueue()).put(weights[2:])
    (child := ctx.Process(target=add_one, args=(weights, queue))).start()
    finish(child)
    assert weights.tolist() == sharer.tolist() == [1, 1, 2, 2]
    with pytest.raises(RuntimeError, match="no longer be shared"):
        weights.untyped_storage()._share_fd_cpu_()


def test_a_queue_keeps_no_parameter_of_an_earlier_message():
    queue, parameter = pq.Queue(), torch.nn.Parameter(torch.empty(0))
    queue.put(parameter)
    watched = weakref.ref(parameter)
    del parameter
    assert watched() is None
