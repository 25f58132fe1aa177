"""Saves and loads that take long: Ctrl-C, progress, and memory."""

import gzip
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest
from common import MB, PATIENCE, eventually, run_script

import pickling_queue as pq


def interrupt_when(condition):
    main = threading.get_ident()

    def watch():
        eventually(condition)
        signal.pthread_kill(main, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


def bytes_moved(kind):
    with open("/proc/self/io") as file:
        return int(dict(line.split(": ") for line in file)[kind])


@pytest.mark.parametrize("name", ["a.xz", "a.pt.bz2", "a.npy.zst", "a.pkl.gz"])
def test_ctrl_c_ends_a_save_long_before_its_end_and_leaves_the_old_file(tmp_path, name):
    pq.save(np.arange(3), path := tmp_path / name)
    # It packs to 64 MiB, and takes any compressor many seconds.
    noise = np.random.default_rng(0).integers(0, 4, 256 * MB, "u1")
    before, began = bytes_moved("wchar"), time.process_time()
    with pytest.raises(KeyboardInterrupt):
        interrupt_when(lambda: time.process_time() > began + 0.3)
        pq.save(noise, path, level=9)
    assert bytes_moved("wchar") - before < 32 * MB
    assert pq.load(path).tolist() == [0, 1, 2] and os.listdir(tmp_path) == [name]


def test_ctrl_c_ends_the_save_of_an_array_that_torchs_protocol_turns_into_text(tmp_path):
    code = """
        import contextlib, numpy as np, resource, signal, sys
        noise = np.random.default_rng(0).integers(0, 256, 256 << 20, "u1")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        with contextlib.suppress(KeyboardInterrupt):
            pq.save(noise, sys.argv[1])
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
    """
    # The whole text would take 384 MiB, and the pickle as much again.
    assert int(run_script(tmp_path, code, tmp_path / "a.pt")) < 384


def test_a_zip_that_cannot_be_written_prints_nothing(capfd):
    with open("/dev/full", "wb", 0) as full, pytest.raises(OSError, match="No space"):
        pq.save({"a": np.ones(MB)}, full, format="npz")
    assert not capfd.readouterr().err


def test_ctrl_c_ends_a_load_long_before_its_end(tmp_path):
    blank = gzip.compress(b" " * 64 * MB)
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(pickle.dumps(1)) + blank * 1000)
    before = bytes_moved("rchar")
    with pytest.raises(KeyboardInterrupt):
        interrupt_when(lambda: bytes_moved("rchar") > before + MB // 2)
        pq.load(path, max_size=1 << 40)
    assert bytes_moved("rchar") - before < path.stat().st_size // 2


@pytest.mark.timeout(PATIENCE)
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("action", [pq.load, lambda path: pq.save(bytes(MB), path)])
def test_ctrl_c_ends_a_wait_for_a_pipe(tmp_path, action, is_open):
    os.mkfifo(path := tmp_path / "pipe")
    other_end = os.open(path, os.O_RDWR) if is_open else None
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        action(path)
    if other_end:
        os.close(other_end)


def test_progress_is_shown_on_the_way_and_to_the_end(tmp_path, monkeypatch):
    import tqdm.auto

    shown = []

    class Bar(tqdm.auto.tqdm):
        def update(self, more):
            super().update(more)
            shown.append(self.n / self.total)

    monkeypatch.setattr(tqdm.auto, "tqdm", Bar)
    noise, path = np.random.default_rng(0).random(MB), tmp_path / "a.bz2"
    for action in lambda: pq.save(noise, path, progress=True), lambda: pq.load(path, progress=True):
        shown.clear()
        action()
        assert shown == sorted(shown) and shown[0] < shown[-1] == 1


@pytest.mark.parametrize("options", ["", "tensors='numpy', allow=['fractions.Fraction']"])
@pytest.mark.parametrize("how", ["4", "5", "pq", "released", "with a wrapper's name"])
def test_a_pickled_array_is_loaded_in_one_copy(tmp_path, how, options):
    array, path = np.ones(16 * MB), tmp_path / "a.pkl"
    if how == "pq":
        pq.save([array], path)
    elif how == "released":
        pq.save([array, np.float32(1)], path)
    else:
        extra = [] if how.isdigit() else ["joblib.numpy_pickle"]
        path.write_bytes(pickle.dumps([array, *extra], 4 if how == "4" else 5))
    code = f"""
        import sys, numpy
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        before = peak()
        array = pq.load(sys.argv[1], {options})[0]
        array += 1
        print(peak() - before, array.sum())
    """
    growth, total = run_script(tmp_path, code, path).split()
    assert 120 < int(growth) < 160 and float(total) == 32 * MB
