"""Rust and Python on one named queue."""

import collections
import dataclasses
import os
import re
import subprocess
import sys
import threading
import typing
import uuid
from pathlib import Path

import joblib
import numpy as np
import pytest
from common import (
    MB,
    PATIENCE,
    as_tensor,
    finish,
    in_use,
    rust_example,
    script,
    start,
    through,
    torch,
)

import pickling_queue as pq

SIZES = pytest.mark.parametrize("size", [6, MB])


@pytest.fixture(scope="module")
def name():
    program, name = rust_example("peer"), uuid.uuid4().hex
    requests = pq.Queue.create(f"{name}-requests")
    with subprocess.Popen([program, name], stdout=subprocess.PIPE) as peer:
        assert peer.stdout.readline() == b"ready\n"
        yield name
        requests.shutdown()
    assert peer.returncode == 0


@pytest.fixture
def ask(name):
    def ask(request, **options):
        pq.Queue.open(f"{name}-requests").put(request)
        return pq.Queue.open(f"{name}-replies", **options).get(timeout=PATIENCE)

    return ask


@SIZES
@pytest.mark.parametrize("kind", [np.asarray, as_tensor])
def test_a_dict_is_a_struct_and_comes_back_as_a_dict(ask, kind, size):
    array = np.arange(size * 2, dtype="i2").reshape(2, size).T
    job = {"id": 2**63, "path": "é.png", "indices": [1, -2], "scale": None}
    got = ask({"Echo": job | {"tensor": kind(array)}})
    tensor = got.pop("tensor")
    assert got == job and type(tensor) is np.ndarray and tensor.dtype == array.dtype
    assert (tensor == array).all()


Size = collections.namedtuple("Size", "height width")


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSize:
    height: int
    width: int


@dataclasses.dataclass
class Square:
    width: int = dataclasses.field(default=6, init=False)


@pytest.mark.parametrize("file", ["a.pkl", "a.joblib.gz"])
def test_a_struct_is_filled_by_name_from_a_message_a_value_or_a_file(ask, tmp_path, file):
    class Local(typing.NamedTuple):
        height: int
        width: int

    sizes = [Size(1, 2), FrozenSize(np.ones(99), 4), Square()]
    (wide := Square()).width = 9
    pq.save(sizes, path := str(tmp_path / file))
    assert ask({"Widths": ([*sizes, Local(7, 8), wide], sizes, path)}) == [*"24689246246"]
    assert (
        pq.load(path, allow=[Size, FrozenSize, Square])[::2] == joblib.load(path)[::2] == sizes[::2]
    )


def test_an_object_whose_pickle_is_not_its_fields_is_refused(ask):
    class Backwards(collections.namedtuple("Backwards", "first second")):
        def __getnewargs__(self):
            return self[::-1]

    class Settings(collections.UserDict):
        pass

    assert "invalid type: object" in ask({"Words": [Backwards("a", "b")]})
    assert "invalid type: object" in ask({"Widths": ([Settings(width=1)], [], "")})


def test_an_array_of_strings_is_read(ask):
    assert ask({"Words": np.array([["a", "bb"], ["é", ""]]).T}) == ["a", "é", "bb", ""]


@SIZES
def test_a_tensor_in_torchs_shared_memory_is_copied_and_never_taken_for_shared(ask, size):
    rows = torch.arange(size * 4.0).reshape(4, size)
    [batch] = torch.utils.data.DataLoader(rows, 4, num_workers=1, multiprocessing_context="fork")
    assert batch.is_shared()
    for view in batch, batch[1:, 1::2].T:
        job = {"id": 1, "path": "", "indices": [], "scale": None, "tensor": view}
        assert (ask({"Echo": job})["tensor"] == view.numpy()).all()
    assert "can only be copied" in ask({"Bounce": batch})


PRODUCER = """
    import multiprocessing, os, sys
    def work(words, way):
        if way != "early kill":
            words.put("a")
        if way.endswith("kill"):
            os.kill(os.getpid(), 9)
        {"raise": lambda: 1 / 0, "fail": lambda: sys.exit(1), "exit": sys.exit}.get(way, int)()

    def work_on_global():
        work(words, "return")

    if __name__ == "__main__":
        name, where, way = sys.argv[1:]
        pq.Queue.open(name + "-requests").put("Loop")
        words = pq.Queue.open(name + "-replies").get()
        if where == "main":
            work(words, way)
        elif where == "pool":
            with pq.get_context("fork").Pool(2) as pool:
                pool.apply(work_on_global)
        else:
            child = multiprocessing.get_context(where).Process(target=work, args=[words, way])
            child.start()
            child.join()
            if way == "early kill":
                words.put("a")
"""


@pytest.mark.parametrize(
    ("where", "way"),
    [("pool", "return"), ("forkserver", "raise"), ("spawn", "fail"), ("spawn", "return")]
    + [("main", way) for way in ("exit", "raise", "fail")]
    + [("fork", way) for way in ("return", "exit", "kill", "early kill", "raise", "fail")],
)
def test_a_rust_loop_ends_quietly_only_if_python_has_ended_as_planned(tmp_path, name, where, way):
    command = [sys.executable, script(tmp_path, PRODUCER), name, where, way]
    printed = subprocess.run(command, capture_output=True, text=True).stderr
    got = pq.Queue.open(f"{name}-replies").get(timeout=PATIENCE)
    deaths = [True] * (way not in ("return", "exit"))
    assert got[0] == "a" and ["died" in it for it in got[1:]] == deaths
    assert "pickling_queue" not in printed


LATE_IMPORTER = """
import multiprocessing, sys
def work(name, way, keeps):
    import pickling_queue as pq
    pq.Queue.open(name + "-requests").put("Loop")
    words = pq.Queue.open(name + "-replies").get()
    words.put("a")
    if keeps == "True":
        globals()["kept"] = words
    {"raise": lambda: 1 / 0, "fail": lambda: sys.exit(1), "exit": sys.exit}.get(way, int)()

if __name__ == "__main__":
    multiprocessing.get_context(sys.argv[1]).Process(target=work, args=sys.argv[2:]).start()
"""


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("way", ["return", "exit", "raise", "fail"])
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_rust_loop_knows_how_a_process_ended_that_imported_us_late(
    tmp_path, name, method, way, keeps
):
    (program := tmp_path / "late.py").write_text(LATE_IMPORTER)
    subprocess.run([sys.executable, program, method, name, way, str(keeps)], capture_output=True)
    got = pq.Queue.open(f"{name}-replies").get(timeout=PATIENCE)
    assert got[0] == "a" and ["died" in it for it in got[1:]] == [True] * (way in ("raise", "fail"))


def test_a_message_of_the_wrong_shape_is_an_error_there_and_the_queue_goes_on(ask):
    assert "missing field `path`" in ask({"Echo": {"id": 1}})
    assert ask({"Double": np.ones(1, "f4")})[0] == [2]


@SIZES
def test_rust_reads_a_tensor_that_overlaps_another(ask, size):
    flat = torch.arange(size + 9.0)
    job = {"id": 1, "path": "", "indices": [], "scale": None, "ignored": flat}
    assert (ask({"Echo": job | {"tensor": flat[3::2]}})["tensor"] == flat[3::2].numpy()).all()


def test_rust_writes_what_python_sent_without_copying_it(ask):
    sent = torch.ones(4 * MB, requires_grad=True)
    doubled, copied = ask({"Double": sent})
    assert not copied and (doubled == 2).all() and (sent == 1).all()


@SIZES
def test_a_rust_tensor_is_a_read_only_array_that_nothing_can_unlock(ask, size):
    odd, backwards, whole = ask({"Count": {"len": size, "keep": True}})
    assert (odd == whole[1::2]).all() and (backwards == np.arange(size)[::-1]).all()
    assert np.shares_memory(odd, whole)
    with pytest.raises(ValueError, match="WRITEABLE"):
        whole.flags.writeable = True
    assert through(whole).flags.writeable


@SIZES
def test_a_torch_tensor_is_writable_and_leaves_rusts_own_alone(ask, size):
    odd, backwards, whole = ask({"Count": {"len": size, "keep": True}}, tensors="torch")
    assert whole.equal(torch.arange(size).float()) and backwards.equal(whole.flip(0))
    whole.zero_()
    assert not odd.any() and ask("SumKept") == size * (size - 1) / 2


@pytest.mark.parametrize("keep", [False, True])
def test_a_torch_tensor_is_copied_only_as_it_is_written_and_if_rust_still_holds_it(ask, keep):
    def private_megabytes():
        return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    ask({"Count": {"len": 1, "keep": True}}, tensors="torch")
    shared = in_use()
    held = ask({"Count": {"len": 4 * MB, "keep": keep}}, tensors="torch")[2].numpy()
    private = private_megabytes()
    held[:] = 0
    assert (in_use() - shared) // MB == 16
    assert round((private_megabytes() - private) / 16) == keep


@SIZES
@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_shared_memory_stays_shared_through_rust(ask, tensors, size):
    array = pq.share(np.zeros(size, "i8"))
    ask({"Bounce": array[1:]}, tensors=tensors)[:] = 5
    assert array[0] == 0 and (array[1:] == 5).all()


@SIZES
def test_the_threshold_changes_no_type(ask, size):
    got = ask({"Others": size})
    assert [(type(got[key]), got[key]) for key in ("buffer", "bytes")] == [
        (bytes, bytes([value]) * size) for value in (1, 2)
    ]
    assert got["floats"].tolist() == [3] * size and not got["floats"].flags.writeable
    assert ask({"Others": size}, tensors="torch")["brain"].equal(torch.ones(size).bfloat16())


def test_bfloat16_goes_to_rust(ask):
    job = {"id": 0, "path": "", "indices": [], "tensor": torch.arange(5).bfloat16()}
    got = ask({"Echo": job}, tensors="torch")["tensor"]
    assert got.dtype == torch.bfloat16 and got.tolist() == [0, 1, 2, 3, 4]


def test_files_sockets_and_queues_come_from_rust(ask, tmp_path):
    (tmp_path / "note").write_text("hello")
    file, sock, numbers = ask({"Handles": str(tmp_path / "note")})
    with file, sock:
        numbers.put_many([1, 2, 3])
        numbers.close()
        assert (file.read(), sock.recv(9)) == (b"hello", b"6")


@SIZES
def test_broadcasts_work_between_the_languages(ask, name, size):
    ones = pq.Broadcast.create(f"{name}-ones-{size}", 1)
    ones.put(np.ones(size, "f4"))
    doubled = ask({"Relay": f"{name}-ones-{size}"})
    got = doubled.subscribe().get_nowait()
    assert (got == 2).all() and not got.flags.writeable and (ones.subscribe().get() == 1).all()


@pytest.mark.parametrize("kind", [pq.Queue, pq.Broadcast])
def test_an_opener_may_start_before_the_creator(kind):
    name, created = uuid.uuid4().hex, []
    with pytest.raises(FileNotFoundError):
        kind.open(name, timeout=0.02)
    create = pq.Queue.create if kind is pq.Queue else lambda name: pq.Broadcast.create(name, 1)
    (timer := threading.Timer(0.1, lambda: created.append(create(name)))).start()
    opened = kind.open(name, timeout=None)
    timer.join()
    reader = created[0] if kind is pq.Queue else created[0].subscribe()
    opened.put(7)
    assert reader.get(timeout=PATIENCE) == 7


def test_a_name_is_taken_until_it_is_given_up():
    name = f"jobs-{os.getpid()}"
    with pytest.raises(FileNotFoundError, match=name):
        pq.Queue.open(name)
    queue = pq.JoinableQueue.create(name, 1)
    with pytest.raises(FileExistsError, match=name):
        pq.Queue.create(name)
    finish(start(lambda: pq.Queue.open(name).put(7)))
    assert queue.full() and queue.get() == 7
    pq.JoinableQueue.open(name).task_done()
    queue.join()
    queue.unlink()
    pq.Queue.create(name).close()
    with pytest.raises(ValueError, match="cannot name a queue"):
        pq.Queue.create("")
    with pytest.raises(ValueError, match='"numpy" or "torch"'):
        pq.Queue.open(name, tensors="jax")
