import copy
import multiprocessing
import pickle
import socket

import numpy as np
import psutil
import pytest
from common import MB, finish, fork, in_use, kill, start, through

import pickling_queue as pq

ITEMS = ["a/é.jpg", "", "\udcff", b"s", 2**70, None, ("path", 3), {"boxes": [1.5]}, np.str_("x")]


def test_it_reads_as_a_list_does():
    items = pq.SharedList(iter(ITEMS))
    assert [(type(item), item) for item in items] == [(type(item), item) for item in ITEMS]
    assert (len(items), items[-1], items[np.int64(4)]) == (9, "x", 2**70)
    assert (items[7:1:-2], list(reversed(items))) == (ITEMS[7:1:-2], ITEMS[::-1])
    assert None in items and items.index(b"s") == 3 and list(pq.SharedList()) == []
    for index, error in (9, IndexError), (-10, IndexError), (1.0, TypeError):
        with pytest.raises(error):
            items[index]


def test_nothing_changes_it():
    items = pq.SharedList([[1], np.zeros(MB), pq.share(np.zeros(2))])
    items[0].append(2)
    items[1][0] = items[2][0] = 1
    assert items[0] == [1] and not items[1].any() and not items[2].any()
    with pytest.raises(TypeError):
        items[0] = 1


def test_an_item_that_cannot_be_stored_is_an_error():
    with socket.socket() as sock, pytest.raises(pickle.PicklingError, match="socket"):
        pq.SharedList([1, sock])


def test_it_is_sent_as_a_handle_and_saved_by_value():
    items = pq.SharedList(map(str, range(100_000)))
    before = in_use()
    copies = [through(items), copy.deepcopy(items)]
    assert in_use() == before
    copies.append(pickle.loads(pickle.dumps(items)))
    assert all(list(one) == list(items) for one in copies)


def report(items, queue):
    queue.put((items[-1], queue.stats().bytes_in_use))


@pytest.mark.parametrize("module", [pq, multiprocessing])
def test_a_process_of_any_context_is_given_it_without_a_copy(ctx, module):
    items, queue = pq.SharedList(["x" * MB] * 8), pq.Queue()
    before = in_use()
    finish(start(report, items, queue, ctx=module.get_context(ctx.get_start_method())))
    last, during = queue.get()
    assert last == "x" * MB and during < before + MB


def test_reading_it_all_copies_none_of_it():
    items, results = pq.SharedList(f"train/{n:040}.jpg" for n in range(500_000)), pq.Queue()

    def read():
        before = psutil.Process().memory_full_info().uss
        assert sum(map(len, items)) == 500_000 * 50
        results.put(psutil.Process().memory_full_info().uss - before)
        fork.Event().wait()

    reader = start(read)
    assert results.get() < 3 * MB
    kill(reader)


class EndsLoops:
    def __reduce__(self):
        return next, (iter(()),)


def test_an_item_that_does_not_unpickle_never_passes_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(pq.SharedList([1, EndsLoops(), 2]))
