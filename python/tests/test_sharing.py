"""Memory that is shared on purpose."""

import copy
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from common import MB, PATIENCE, finish, fork, in_use, start, through, torch

import pickling_queue as pq


def add_one(arguments, queue):
    for data in *arguments, *queue.get(timeout=PATIENCE):
        data += 1


def test_writes_are_seen_both_ways_through_arguments_and_messages(ctx):
    def all_kinds():
        array, tensor = pq.empty(1, "u1"), pq.empty((100, 100), torch.bfloat16)
        array[:] = tensor[:] = 0
        both = pq.share(np.zeros((2, 3)))
        return [array, tensor, torch.from_numpy(both), pq.share(torch.zeros(2)).numpy()]

    queue, given, sent, private = ctx.Queue(), all_kinds(), all_kinds(), np.zeros(MB)
    child = start(add_one, [*given, private], queue, ctx=ctx)
    for data in sent:
        data += 10
    queue.put(sent)
    finish(child)
    assert all((data == 1).all() for data in given) and all((data == 11).all() for data in sent)
    assert not private.any()


def test_a_view_of_shared_memory_is_shared_and_costs_none():
    array = pq.share(np.arange(MB).reshape(1024, -1))
    tensor, before = torch.from_numpy(array), in_use()
    views = [array[::-2, 5:].T, array[3, 3, ...], array.view(np.recarray), tensor[7:, ::3].T]
    got = through(through(views))
    array *= 3
    assert all(type(a) is type(b) and (a == b).all() for a, b in zip(got, views, strict=True))
    assert in_use() == before


def test_a_read_only_view_stays_read_only():
    view = pq.empty(3)[:]
    view.flags.writeable = False
    assert not through(view).flags.writeable


def test_shared_memory_outlives_its_maker_and_goes_with_its_last_holder():
    queue = pq.Queue()
    before = in_use()
    finish(start(lambda: queue.put(pq.share(np.ones(MB)))))
    assert queue.get().sum() == MB
    assert in_use() == before


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(5, "f4"), ((), int), ((2, 0), "f2"), ([2, 3], "U"), (np.int8(2), "(2,3)f4"), (9, bool)],
)
def test_empty_takes_what_numpy_takes(shape, dtype):
    got, expected = pq.empty(shape, dtype), np.empty(shape, dtype)
    assert (got.shape, got.dtype, got.flags.writeable) == (expected.shape, expected.dtype, True)
    assert through(got).shape == expected.shape


def test_new_bools_are_never_leftover_bytes():
    through(np.full(MB, 200, "u1"))
    in_use()
    assert not pq.empty(MB, bool).view("u1").any()
    assert not pq.empty(MB, torch.bool).view(torch.uint8).any()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pq.empty(3, object), TypeError, "holds Python objects"),
        (lambda: pq.empty(-1), ValueError, "negative"),
        (lambda: pq.empty(3, "float33"), TypeError, "float33"),
        (lambda: pq.share("text"), TypeError, "cannot share a str"),
        (lambda: pq.share(np.array([None])), TypeError, "holds Python objects"),
        (lambda: pq.share(np.ma.array([1])), TypeError, "MaskedArray"),
        (lambda: pq.share(torch.eye(2).to_sparse()), TypeError, "sparse_coo"),
    ],
)
def test_what_cannot_be_shared_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def tied_model():
    model = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(2)], torch.nn.BatchNorm1d(4))
    model[1].weight = model[0].weight
    return model


def test_a_state_dict_keeps_its_ties_and_its_metadata():
    state = tied_model().state_dict()
    shared = pq.share(state)
    got = through(shared)
    got["0.weight"].fill_(5)
    assert list(shared) == list(state) and got._metadata == state._metadata
    assert (shared["1.weight"] == 5).all() and not (state["1.weight"] == 5).any()
    assert pq.share(shared)["0.bias"] is shared["0.bias"]


def train_one_step(model):
    torch.set_num_threads(1)
    model(torch.arange(32.0).reshape(8, 4).sin()).pow(3).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


def test_a_child_trains_a_shared_module_for_its_parent(ctx):
    model = tied_model()
    expected, weight = copy.deepcopy(model), model[0].weight
    assert pq.share(model) is model and model[1].weight is weight
    finish(start(train_one_step, model, ctx=ctx))
    # In a child too: after a `backward` here, torch may refuse one in any process that is forked.
    with fork.Pool(1) as pool:
        expected = pool.apply(train_one_step, [expected])
    assert model[2].num_batches_tracked == 1
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def fill_in(outputs, number):
    for output in outputs:
        output[number] = number + 1
    return outputs[0]


def test_shared_memory_stays_shared_through_the_standard_executor(ctx):
    outputs = pq.share(np.zeros(20)), pq.share(torch.zeros(30))[10:], np.zeros(20)
    with ProcessPoolExecutor(2, ctx) as pool:
        assert "pickle" in str(pool.submit(len, [outputs, threading.Lock()]).exception())
        returned = list(pool.map(fill_in, [outputs] * 20, range(20)))
    assert outputs[0].tolist() == outputs[1].tolist() == list(range(1, 21))
    assert (returned[0] == outputs[0]).all() and not outputs[2].any()
