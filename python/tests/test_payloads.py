"""Large payloads of other libraries go by handle, and arrive as their own pickles would."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from common import run_script
from PIL import Image

import pickling_queue as pq

SIZES = pytest.mark.parametrize("size", [10, 100_000])


def sent(obj):
    """What arrives, and the bytes of the blocks that it came in."""
    queue = pq.Queue()
    by_handle = sum(map(len, queue._encoder.encode(obj).blocks))
    queue.put(obj)
    return queue.get(), by_handle


@SIZES
@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_any_buffer_keeps_its_type_and_its_writability(kind, size):
    data = kind(size)
    assert type(got := sent(pickle.PickleBuffer(data))[0]) is kind and got == data
    buffer, by_handle = sent(pa.py_buffer(data))
    assert (type(buffer), buffer.is_mutable) == (pa.Buffer, kind is bytearray)
    assert buffer.to_pybytes() == data and by_handle == size * (size > 10)


@SIZES
def test_a_buffer_in_fortrans_order_arrives_by_every_face(size):
    array = np.asfortranarray(np.arange(3.0 * size).reshape(size, 3))
    buffer, (receiver, sender) = pickle.PickleBuffer(array), pq.get_context().Pipe()
    expected = pickle.loads(pickle.dumps(buffer, 5))
    with pq.Executor(1) as pool, ThreadPoolExecutor(1) as thread:
        assert sent(buffer)[0] == pool.submit(bytearray, buffer).result() == expected
        received = thread.submit(receiver.recv)
        with sender:
            sender.send(buffer)
        assert received.result() == expected


def columns(size):
    numbers = pa.array(range(size), mask=np.arange(size) % 7 == 0)
    text = pa.array([f"a word that is not short: {n}" for n in range(size)])
    return {
        "numbers": numbers,
        "text": text,
        "view": text.cast(pa.string_view()),
        "flags": pa.array(np.arange(size) % 3 == 0),
        "lists": pa.ListArray.from_arrays(range(size + 1), numbers),
        "records": pa.StructArray.from_arrays([numbers, text], ["n", "t"]),
        "labels": pa.array(["a", "b"] * (size // 2)).dictionary_encode(),
    }


@SIZES
def test_an_arrow_table_arrives_whole_and_by_handle(size):
    table = pa.table(columns(size), metadata={"a": "b"})
    got, by_handle = sent(table)
    got.validate(full=True)
    assert got.equals(table, check_metadata=True)
    assert by_handle >= 0.9 * table.get_total_buffer_size() if size > 10 else not by_handle


@pytest.mark.parametrize("start", [0, 3, 99_000])
def test_a_slice_of_an_arrow_table_costs_its_own_size(start):
    part = pa.table(columns(100_000)).slice(start, 20)
    for obj in part, part.to_batches()[0], part["text"], part["view"].chunk(0):
        got, _ = sent(obj)
        assert got.equals(obj) and got.get_total_buffer_size() < 4096


@SIZES
def test_pandas_text_arrives_as_from_its_own_pickle(size):
    text = pd.array([f"word {n}" for n in range(size - 1)] + [None], "string[pyarrow]")
    frame = pd.DataFrame({"text": text, "n": pd.array(range(size), "int64[pyarrow]")})
    for obj in frame, frame.iloc[5:], pd.concat([frame, frame]):
        got, by_handle = sent(obj)
        pd.testing.assert_frame_equal(got, pickle.loads(pickle.dumps(obj)))
        assert by_handle > 16 * size or size == 10
        got.iloc[0, 0] = "changed"
        assert obj.iloc[0, 0] != "changed"


POLARS = """
    import pickle, numpy as np, polars as pl
    queue = pq.Queue()
    for size in 10, 100_000:
        n = pl.int_range(size, eager=True)
        frame = pl.DataFrame({
            "": n,
            "a\\0b": n,
            "down": n.reverse().set_sorted(descending=True),
            "text": "a word that is not short " + n.cast(pl.String),
            "holes": n.cast(pl.Float32).set(n % 3 == 0, None),
            "when": n.cast(pl.Datetime("ms", "Europe/Paris")),
            "label": (n % 2).cast(pl.String).cast(pl.Enum(["1", "0"])),
            "pairs": pl.Series(np.ones((size, 2), "f4")),
        })
        for obj in frame, frame[5:9], frame.filter(n % 5 == 0), pl.concat([frame, frame]):
            queue.put((obj, obj["text"]))
            (got, text), standard = queue.get(), pickle.loads(pickle.dumps(obj))
            assert got.equals(standard) and text.equals(obj["text"], check_names=True)
            assert (got.schema, got.flags) == (standard.schema, standard.flags)
            assert sum(map(len, queue._encoder.encode(obj).blocks)) < 200 * len(obj)
        print(sum(map(len, queue._encoder.encode(frame).blocks)) > 40 * size)
"""


def test_a_polars_frame_arrives_as_from_its_own_pickle(tmp_path):
    # Importing polars makes Ctrl-C restart system calls, which other tests must be able to end.
    assert run_script(tmp_path, POLARS) == "False\nTrue\n"


@pytest.mark.parametrize("side", [3, 301])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "CMYK", "I", "F", "P", "1", "LA"])
def test_an_image_arrives_as_from_its_own_pickle(mode, side):
    pixels = np.random.default_rng(0).integers(256, size=(side, side + 2, 3), dtype="u1")
    image = Image.fromarray(pixels).convert(mode)
    image.info["dpi"] = 72, 72
    (got, by_handle), standard = sent(image), pickle.loads(pickle.dumps(image))
    assert got == standard and (type(got), got.readonly) == (type(standard), standard.readonly)
    assert bool(by_handle) == (side > 3 and mode not in ("P", "1", "LA"))


def test_a_jax_array_arrives_as_from_its_own_pickle(tmp_path):
    code = """
        import pickle, jax.numpy as jnp
        queue, large = pq.Queue(), jnp.arange(100_000.0).reshape(100, -1)
        for it in large, large.astype("bfloat16").T, large[0, :3], jnp.full(100_000, 1.0):
            queue.put(it)
            got, standard = queue.get(), pickle.loads(pickle.dumps(it))
            assert (got == it).all() and (type(got), got.aval) == (type(standard), standard.aval)
            print(len(queue._encoder.encode(it).blocks), end="")
    """
    assert run_script(tmp_path, code) == "1100"


def test_pages_are_kept_for_a_steady_rhythm_and_go_back_when_it_ends(tmp_path):
    code = """
        import threading, time, numpy as np
        queue, array, is_kept = pq.Queue(), np.ones(32 << 20, "u1"), []
        for _ in range(4):
            time.sleep(1.6)
            for _ in range(100):  # Each call gives housekeeping a turn.
                queue.put(0), queue.get()
            is_kept.append(queue.stats().bytes_cached >= 32 << 20)
            queue.put(array)
            queue.get()
        print(is_kept[1], is_kept[3])
        threading.Thread(target=queue.get, daemon=True).start()
        while queue.stats().bytes_cached > 8 << 20:
            time.sleep(0.05)
    """
    assert run_script(tmp_path, code) == "False True\n"


@pytest.mark.parametrize("held_for", [0.3, 2])
def test_an_idle_executor_gives_back_the_pages_of_its_last_result(tmp_path, held_for):
    code = f"""
        import glob, os, time, numpy as np

        def resident():
            arenas = [it for it in glob.glob("/proc/self/fd/*") if "memfd" in os.path.realpath(it)]
            return max(os.stat(it).st_blocks * 512 for it in arenas)

        if __name__ == "__main__":
            with pq.Executor(1, pq.get_context("fork")) as pool:
                result = pool.submit(np.ones, 64 << 20, "u1").result()
                time.sleep({held_for})
                assert resident() > 64 << 20
                del result
                while resident() > 16 << 20:
                    time.sleep(0.05)
                print("gone")
    """
    assert run_script(tmp_path, code) == "gone\n"


@pytest.mark.parametrize("way", ["poll", "wait on a pipe", "keep a pipe busy"])
def test_pages_go_back_with_no_reader_asleep_on_a_queue(tmp_path, way):
    code = f"""
        import contextlib, glob, os, queue, threading, time, numpy as np
        way, array = {way!r}, np.ones(32 << 20, "u1")

        def resident():
            arenas = [it for it in glob.glob("/proc/self/fd/*") if "memfd" in os.path.realpath(it)]
            return max(os.stat(it).st_blocks * 512 for it in arenas)

        if way == "poll":
            (polled := pq.Queue()).put(array)
            polled.get()
        else:
            near, far = pq.get_context().Pipe()
            near.send(array)
            far.recv()
        if way == "wait on a pipe":
            threading.Thread(target=far.recv, daemon=True).start()
        assert resident() > 32 << 20
        while resident() > 8 << 20:
            time.sleep(0.001)
            if way == "keep a pipe busy":
                near.send(0), far.recv()
            elif way == "poll":
                with contextlib.suppress(queue.Empty):
                    polled.get_nowait()
        print("gone")
    """
    assert run_script(tmp_path, code) == "gone\n"


@pytest.mark.parametrize("beside", [None, 1j], ids=["native", "declined"])
def test_a_bytearray_that_another_thread_resizes_is_sent_as_it_was_at_one_moment(beside):
    queue, data, is_over = pq.Queue(), bytearray(8 << 20), threading.Event()

    def grow():
        while not is_over.is_set():
            data.append(0)

    with ThreadPoolExecutor(1) as thread:
        growing = thread.submit(grow)
        try:
            for _ in range(10):
                queue.put([np.ones(100_000), data, beside])
                assert len(got := queue.get()[1]) >= 8 << 20 and got.count(0) == len(got)
        finally:
            is_over.set()
        growing.result()


@SIZES
def test_numbers_that_are_records_too_keep_their_fields(tmp_path, size):
    pixels = np.arange(size, dtype="u4").view(("u4", [(name, "u1") for name in "rgba"]))
    pq.save(pixels, tmp_path / "pixels.pkl")
    for got in sent(pixels)[0], pq.load(tmp_path / "pixels.pkl", trusted=True):
        assert got.dtype.names == tuple("rgba") and (got["r"] == pixels["r"]).all()
    assert pq.fingerprint(pixels) != pq.fingerprint(pixels.view("u4"))
