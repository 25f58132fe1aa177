"""NumPy arrays arrive as a plain pickle would give them, on both sides of the size threshold."""

import pickle

import numpy as np
import pytest
from common import finish, in_use, start, through

import pickling_queue as pq


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", "fresh")


def tagged(array):
    view = array.view(Tagged)
    view.tag = "lost by pickle"
    return view


def read_only(array):
    array.flags.writeable = False
    return array


PADDED = np.dtype([("a", "u1"), ("b", "f8")], align=True)

FORMS = {
    "plain": lambda a: a,
    "transposed": lambda a: a.T,
    "permuted": lambda a: a.transpose(1, 0, 2),
    "stepped": lambda a: a[::2, :, ::3],
    "reversed": lambda a: a[::-1, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], (3, *a[0].shape)),
    "0-d": lambda a: a[1, 1, 1, ...],
    "scalar": lambda a: a[1, 1, 1],
    "empty": lambda a: a[:, :0],
    "read-only": read_only,
    "unaligned": lambda a: np.frombuffer(b"?" + a.tobytes(), a.dtype, offset=1),
    "big-endian": lambda a: a.astype(">f4"),
    "big-endian, read-only": lambda a: read_only(a.astype(">f4")),
    "bool": lambda a: a > 7,
    "half": lambda a: a.astype("f2"),
    "long double": lambda a: a.astype(np.clongdouble),
    "datetime": lambda a: a.astype("i8").astype("M8[ms]").T,
    "text": lambda a: a.astype("U7"),
    "bytes": lambda a: a.astype("S7")[::-1],
    "strings": lambda a: a.astype("U7").astype("T"),
    "objects": lambda a: a.astype(object),
    "records": lambda a: a.astype(PADDED)[::2],
    "field": lambda a: a.astype(PADDED)["b"],
    "metadata": lambda a: a.astype(np.dtype("f4", metadata={"unit": "m"})),
    "no fields": lambda a: np.zeros(a.shape, []),
    "recarray": lambda a: a.astype(PADDED).view(np.recarray),
    "masked": lambda a: np.ma.masked_greater(a, 7),
    "subclass": tagged,
}


def describe(array):
    flags = array.flags
    layout = flags.c_contiguous, flags.f_contiguous, flags.writeable, flags.aligned
    extras = array.dtype.metadata, getattr(array, "tag", None)
    return type(array), array.dtype, array.shape, layout, extras, array.tolist()


@pytest.mark.parametrize("side", [3, 40])
@pytest.mark.parametrize("form", FORMS)
def test_an_array_equals_its_plain_pickle(form, side):
    if form == "strings" and not hasattr(np.dtypes, "StringDType"):
        pytest.skip("NumPy has that dtype only from 2.0")
    array = FORMS[form](np.arange(side**3, dtype="f4").reshape(side, side, side))
    expected = pickle.loads(pickle.dumps(array, 4))
    if not array.dtype.isnative:
        # Protocol 5, the default from Python 3.14, keeps the byte order, and protocol 4 does not.
        expected = pickle.loads(pickle.dumps(array.copy()))
    assert describe(through({"deep": [(array,)]})["deep"][0][0]) == describe(expected)


@pytest.mark.parametrize("size", [8191, 8192, 8193])
def test_the_threshold_changes_neither_writability_nor_isolation(size):
    sent = np.ones(size, "u1")
    got, same = through([sent, sent])
    got += 1
    forwarded = through(got)
    forwarded += 1
    assert same is got and [set(a) for a in (sent, got, forwarded)] == [{1}, {2}, {3}]


@pytest.mark.parametrize("size", [10, 100_000])
def test_put_takes_a_snapshot(size):
    queue = pq.Queue(50)

    def refill():
        array = np.empty(size)
        for number in range(1000):
            array.fill(number)
            queue.put(array)

    sender = start(refill)
    assert all((queue.get() == number).all() for number in range(1000))
    finish(sender)


def test_only_the_view_is_copied_and_it_lies_in_the_arena():
    before = in_use()
    got = through(np.zeros((1000, 10_000))[:, ::100])
    assert got.nbytes <= in_use() - before < got.nbytes + 1000
