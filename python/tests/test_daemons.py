"""A process that closes all its descriptors and goes on. Its next files get our numbers."""

import pytest
from common import run_script

DAEMONISE = """
    import gc, os, pathlib, socket, sys, time, numpy as np
    folder = pathlib.Path(sys.argv[1])
    content = b"\\xab" * (4 << 20)
    files = []

    def daemonise():
        if sys.argv[2] == "fork" and (pid := os.fork()):
            os._exit(os.waitpid(pid, 0)[1] != 0)
        os.closerange(3, 1024)
        for number in range(24):
            (folder / str(number)).write_bytes(content)
            files.append(os.open(folder / str(number), os.O_RDWR))

    def check_files():
        gc.collect()
        for number, fd in enumerate(files):
            assert os.lseek(fd, 0, os.SEEK_CUR) == 0
            assert (folder / str(number)).read_bytes() == content
            assert os.path.samestat(os.fstat(fd), os.stat(folder / str(number)))
"""

pytestmark = pytest.mark.parametrize("how", ["fork", "in place"])


def test_it_can_make_new_queues_and_shared_memory_and_keeps_what_it_held(tmp_path, how):
    code = """
    pq.save(np.ones(6 << 20), folder / "model.joblib")
    old = pq.Queue()
    old.put([np.full(5000, 7), pq.share(np.full(3, 8)), np.ones(1 << 20)])
    received, shared = old.get()[:2]
    daemonise()
    del old
    for _ in range(6):
        assert pq.load(folder / "model.joblib", share=True).all()
        time.sleep(0.25)
    queue = pq.Queue()
    os.waitpid(os.fork() or (received.fill(0), queue.put(shared + 1), os._exit(0)), 0)
    print(received.mean(), shared.mean(), queue.get().mean())
    pq.trim()
    del queue, received, shared
    check_files()
    """
    assert run_script(tmp_path, DAEMONISE + code, tmp_path, how) == "7.0 8.0 9.0\n"


def test_its_old_queues_say_what_is_wrong_and_touch_none_of_its_files(tmp_path, how):
    code = """
    empty, full, rung = pq.Queue(), pq.Queue(1), pq.Queue()
    named = pq.Queue.create(f"daemon-{os.getpid()}")
    full.put(0), rung.put(0), rung.get()
    daemonise()
    calls = [
        lambda: empty.put(0), empty.get, full.get, lambda: full.put(0), rung.get,
        lambda: rung.put(socket.socket()), empty.shutdown, lambda: named.put(0),
    ]
    for call in calls:
        try:
            call()
        except OSError as error:
            print("closed a descriptor" in str(error))
    os.waitpid(os.fork() or (check_files(), os._exit(0)), 0)
    del empty, full, rung, named, calls, call
    check_files()
    """
    assert run_script(tmp_path, DAEMONISE + code, tmp_path, how).split() == ["True"] * 8


def test_it_frees_nothing_that_a_live_peer_holds(tmp_path, how):
    code = """
    go, verdict = pq.get_context().Event(), pq.empty(1)
    verdict[0] = 0
    if not os.fork():
        held = pq.share(np.full(5000, 7))
        verdict[0] = 1
        go.wait()
        verdict[0] = 2 + (held == 7).all()
        os._exit(0)
    while verdict[0] < 1:
        time.sleep(0.001)
    daemonise()
    for _ in range(6):
        pq.trim(), pq.share(np.zeros(5000)), time.sleep(0.1)
    go.set()
    while verdict[0] < 2:
        time.sleep(0.001)
    print(verdict[0])
    check_files()
    """
    assert run_script(tmp_path, DAEMONISE + code, tmp_path, how) == "3.0\n"
