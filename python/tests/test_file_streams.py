"""A stream may hold several values, and `load` reads the next, as `pickle.load` does."""

import contextlib
import gzip
import io
import os
import pickle

import joblib
import numpy as np
import pytest
from common import MB, torch
from test_files import same

import pickling_queue as pq

VALUES = [None, 0.5, "a.b", [1, 2], np.arange(MB // 7), {"a": "é" * 9000}, np.ones(1)]
WRITERS = {
    "ours": pq.save,
    "protocol 0": lambda value, file: pickle.dump(value, file, 0),
    "protocol 1": lambda value, file: pickle.dump(value, file, 1),
    "joblib": joblib.dump,
    "npy": lambda it, file: np.save(file, it) if type(it) is np.ndarray else pq.save(it, file),
    "torch": lambda value, file: torch.save(value, file, _use_new_zipfile_serialization=False),
}


class OnlyReads:
    def __init__(self, data):
        self.read = io.BytesIO(data).read


@contextlib.contextmanager
def opened(kind, data, path):
    path.write_bytes(gzip.compress(data, 0) if kind == "gzip" else data)
    with (gzip.open if kind == "gzip" else open)(path, "rb") as file:
        yield {"memory": io.BytesIO(data), "raw": getattr(file, "raw", None)}.get(kind, file)


@pytest.mark.parametrize("kind", ["memory", "file", "raw", "gzip"])
@pytest.mark.parametrize("writer", WRITERS)
def test_each_value_comes_in_turn_and_then_the_end(tmp_path, writer, kind):
    written, ends = io.BytesIO(), []
    for value in VALUES:
        WRITERS[writer](value, written)
        ends.append(written.tell())
    with opened(kind, written.getvalue(), tmp_path / "a") as file:
        for value, end in zip(VALUES, ends, strict=True):
            same(pq.load(file), value)
            assert file.tell() == end
        with pytest.raises(EOFError):
            pq.load(file)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pipe_is_not_waited_on_for_more_than_the_value(protocol):
    reading, writing = os.pipe()
    with open(reading, "rb") as source, open(writing, "wb", 0) as sink:
        for value in VALUES[:4]:
            sink.write(pickle.dumps(value, protocol))
            assert pq.load(source) == value


def test_a_value_that_is_cut_short_is_no_end():
    whole = pickle.dumps([np.ones(2), "a"])
    for length in range(1, len(whole)):
        for stream in io.BytesIO(whole[:length]), OnlyReads(whole[:length]):
            with pytest.raises(pq.FileError) as caught:
                pq.load(stream)
            assert not isinstance(caught.value, EOFError)


def test_what_cannot_be_left_for_the_next_load_is_an_error(tmp_path):
    assert pq.load(OnlyReads(pickle.dumps(1) + b"\n")) == 1
    (path := tmp_path / "a").write_bytes(twice := pickle.dumps(1) * 2)
    for file in path, OnlyReads(twice), io.BytesIO(gzip.compress(twice)):
        with pytest.raises(pq.FileError, match="more bytes follow"):
            pq.load(file)


def test_a_streams_own_error_comes_through():
    class Broken:
        def read(self, size):
            raise ConnectionError

    with pytest.raises(ConnectionError):
        pq.load(Broken())


def test_rusts_some_none_loads_as_none():
    nested = pickle.NONE + pickle.DUP + pickle.POP
    assert pq.load(io.BytesIO(b"\x80\5" + nested + pickle.TUPLE1 + pickle.STOP)) == (None,)
