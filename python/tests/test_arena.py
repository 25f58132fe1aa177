"""The arena at the size of a real job: its limit, its idle pages, and who holds it."""

import os
import re
import signal
import time

import numpy as np
import psutil
import pytest
from common import MB, PATIENCE, finish, kill, run_script, start, through, wait_until_asleep

import pickling_queue as pq

#: Asks the kernel, and so does none of the arena's housekeeping.
RESIDENT = """
    import os, pathlib, sys, threading, time, numpy as np

    def resident():
        links = [fd for fd in pathlib.Path("/proc/self/fd").iterdir() if fd.exists()]
        arenas = [fd for fd in links if "pickling-queue" in os.readlink(fd)]
        return max(fd.stat().st_blocks for fd in arenas) >> 11

    def burst(queue):
        for _ in range(48):
            queue.put(np.ones(1 << 18))
        arrays = [queue.get() for _ in range(48)]
        assert resident() >= 96
        return arrays

    def falls():
        deadline = time.monotonic() + 60
        while resident() > 1 and time.monotonic() < deadline:
            time.sleep(0.01)
        return resident() <= 1
"""


@pytest.mark.parametrize(
    "code",
    [
        "burst(queue := pq.Queue()); queue.close(); print(resident() <= 1)",
        "burst(queue := pq.JoinableQueue()); queue.close(); print(resident() <= 1)",
        "burst(pq.Queue()); print(resident() <= 1)",
        "kept = burst(pq.Queue()); del kept; print(resident() <= 1)",
        "pq.empty(96 << 17).fill(1); print(resident() <= 1)",
        "burst(queue := pq.Queue()); print(pq.trim() >= 96 << 20 and resident() <= 1)",
        "burst(q := pq.Queue()); threading.Thread(target=q.get, daemon=True).start()"
        "; print(falls())",
        "burst(q := pq.Queue()); pq.get_context('fork').Process(target=q.get, daemon=True).start()"
        "; print(falls())",
    ],
)
def test_pages_go_back_after_a_burst(tmp_path, code):
    assert run_script(tmp_path, f"{RESIDENT}\n    {code}") == "True\n"


def test_a_worker_that_closes_its_queue_leaves_the_cache_to_the_others(tmp_path):
    code = """
    burst(queue := pq.Queue())
    os.waitpid(os.fork() or (pq.empty(1), queue.close(), os._exit(0)), 0)
    print(resident() >= 96)
    """
    assert run_script(tmp_path, RESIDENT + code) == "True\n"


def test_a_reader_that_has_given_pages_back_is_never_scheduled_again():
    queue = pq.Queue()
    through(np.ones(MB), queue)
    reader = start(queue.get)
    time.sleep(2)
    wait_until_asleep(reader)
    before = psutil.Process(reader.pid).num_ctx_switches()
    time.sleep(2)
    assert psutil.Process(reader.pid).num_ctx_switches() == before
    kill(reader)


@pytest.mark.parametrize("label", ["np.ones(1024)", "np.ones(1025)", "pq.empty(3)"])
def test_the_limit_bounds_resident_memory_when_labels_outlive_growing_images(tmp_path, label):
    code = f"""
    queue, kept, peak = pq.Queue(), [], 0
    for kibibytes in 100, 115, 130, 150, 175, 200, 230:
        count = (35 << 10) // kibibytes
        for _ in range(count):
            queue.put((np.ones(kibibytes << 10, "u1"), {label}))
        peak = max(peak, resident())
        kept += [queue.get()[1] for _ in range(count)]
    pq.trim()
    print(peak <= 65, resident() <= len(kept) * 12 // 1024 + 1)
    """
    assert run_script(tmp_path, RESIDENT + code, PICKLING_QUEUE_MEMORY_LIMIT="64M") == "True True\n"


@pytest.mark.parametrize(
    ("limit", "call", "words"),
    [
        ("AS", "pq.load(path)", "cannot map 400.0 MiB .* allowed; raise `ulimit -v`"),
        ("AS", "pq.load(path, share=True)", "cannot map .* MiB .* allowed; raise `ulimit -v`"),
        ("AS", "pq.load(open(path.with_suffix('.pkl'), 'rb').name)", "MiB .* raise `ulimit -v`"),
        ("AS", "pq.empty(400 << 20, 'u1')", "cannot map .* MiB .* allowed; raise `ulimit -v`"),
        ("AS", "pq.empty(400 << 30, 'u1')", "cannot .* GiB .* (raise `ulimit -v`|the limit)"),
        ("FSIZE", "pq.empty(400 << 20, 'u1')", "400.0 MiB .* 300.0 MiB is allowed; .*ulimit -f"),
    ],
)
def test_what_passes_a_ulimit_is_an_error_with_the_sizes(tmp_path, limit, call, words):
    code = f"""
        import os, pathlib, pickle, resource, sys, numpy as np
        path = pathlib.Path(sys.argv[1]) / "zeros.joblib"
        if "load" in {call!r}:
            pq.save(np.zeros(50 << 20), path.with_suffix(".pkl") if "pkl" in {call!r} else path)
        used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        room = (300 << 20) + (used if "{limit}" == "AS" else 0)
        resource.setrlimit(resource.RLIMIT_{limit}, (room, room))
        try:
            {call}
        except MemoryError as error:
            print(error)
        queue = pq.Queue()
        queue.put(np.ones(1 << 20))
        assert queue.get().all()
    """
    assert re.search(words, run_script(tmp_path, code, tmp_path))
    for file in tmp_path.glob("zeros.*"):
        file.unlink()


def test_many_forks_of_many_arrays_leave_the_arena_as_it_was(tmp_path):
    code = """
        import os, numpy as np
        queue = pq.Queue()
        before = queue.stats()
        held = [pq.empty(4, "int32") for _ in range(130_000)]
        for number, array in enumerate(held):
            array[:] = number
        wait, go = os.pipe()
        def child():
            os.close(go), os.read(wait, 1)
            os._exit(any(held[n][3] != n for n in range(0, 130_000, 97)))
        children = [os.fork() or child() for _ in range(40)]
        held.clear()
        for _ in range(1000):
            pq.empty(4, "int32").fill(-1)
        assert queue.stats().processes == 41
        os.close(go)
        assert not any(os.waitpid(pid, 0)[1] for pid in children)
        del array
        for _ in range(600):
            queue.put(np.zeros(1 << 17))
            queue.get()
        print(queue.stats().bytes_in_use - before.bytes_in_use, queue.stats().processes)
    """
    assert run_script(tmp_path, code, PICKLING_QUEUE_MEMORY_LIMIT="256M") == "0 1\n"


def test_stats_say_what_each_process_and_queue_holds():
    name = f"stats-{os.getpid()}"
    idle, full, named = pq.Queue(), pq.Queue(), pq.Queue.create(name)
    holder = start(lambda: (pq.empty(30 * MB, "u1"), named.put(0), signal.pause()))
    named.get(timeout=PATIENCE)
    began = time.monotonic()
    full.put(np.zeros(20 * MB, "u1"))
    time.sleep(0.2)
    full.put(np.zeros(MB, "u1"))

    stats = pq.stats()
    processes = {process.pid: process for process in stats.processes}
    queues = {queue.id: queue for queue in stats.queues}
    assert stats.processes[0].pid == holder.pid and stats.queues[0].id == full.id
    assert 30 * MB <= processes[holder.pid].bytes - processes[os.getpid()].bytes < 31 * MB
    assert (queues[full.id].messages, queues[full.id].bytes // MB) == (2, 21)
    assert 0.18 <= queues[full.id].oldest <= time.monotonic() - began + 0.02
    assert queues[idle.id] == pq.QueueStats(idle.id, None, os.getpid(), 0, 0, None)
    assert queues[named.id].name == name and stats.bytes_in_use == full.stats().bytes_in_use
    kill(holder)
    assert holder.pid not in [process.pid for process in pq.stats().processes]


def test_asking_for_stats_makes_no_arena(tmp_path):
    code = "print(pq.trim(), pq.stats(), 'memfd' in open('/proc/self/maps').read())"
    figures = "bytes_in_use=0, bytes_cached=0, bytes_limit=1024, processes=(), queues=()"
    printed = run_script(tmp_path, code, PICKLING_QUEUE_MEMORY_LIMIT="1K")
    assert printed == f"0 ArenaStats({figures}) False\n"


def test_the_error_at_the_limit_names_the_largest_holders_and_the_way_out(tmp_path):
    code = """
        import os, numpy as np
        queue, held = pq.Queue(), pq.empty(20 << 20, "u1")
        queue.put_many([np.zeros(10 << 20, "u1")] * 3)
        try:
            pq.empty(20 << 20, "u1")
        except pq.SharedMemoryError as error:
            print(str(error).replace(str(os.getpid()), "PID"))
    """
    assert run_script(tmp_path, code, PICKLING_QUEUE_MEMORY_LIMIT="64M").endswith(
        "raise the limit, with set_memory_limit or PICKLING_QUEUE_MEMORY_LIMIT. The largest "
        "holders are queue 1 of process PID with 30.0 MiB in 3 unread, "
        "process PID (this one) with 20.0 MiB\n"
    )


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_what_a_script_shares_at_its_top_can_be_sent_from_a_child(tmp_path, method):
    code = """
        import os, sys, numpy as np
        paths = pq.SharedList(["a", "b"])
        counts = [pq.share(np.full(2, n)) for n in range(300)]

        def grandchild(counts):
            counts[7] += 10

        def child(queue, answered):
            queue.put((paths, counts))
            answered.wait()
            assert counts[7].tolist() == [8, 8]
            process = pq.get_context(sys.argv[1]).Process(target=grandchild, args=(counts,))
            process.start(), process.join()
            queue.put(counts[9])

        if __name__ == "__main__":
            ctx = pq.get_context(sys.argv[1])
            queue, answered = ctx.Queue(), ctx.Event()
            process = ctx.Process(target=child, args=(queue, answered))
            process.start()
            their_paths, theirs = queue.get()
            theirs[7] += 1
            answered.set(), process.join()
            queue.put(theirs[7])
            print(process.exitcode, list(their_paths), queue.get(), queue.get(), theirs[299])
    """
    assert run_script(tmp_path, code, method) == "0 ['a', 'b'] [9 9] [18 18] [299 299]\n"


def test_a_shared_array_on_many_queues_at_once_lasts_until_the_last_is_read():
    queues, array = [pq.Queue() for _ in range(20)], pq.share(np.full(5000, 7))
    before = pq.stats().bytes_in_use - array.nbytes
    for queue in queues * 2:
        queue.put(array)
    del array
    for queue in queues * 2:
        pq.trim(), pq.empty(5000).fill(0)
        assert (queue.get() == 7).all()
    assert pq.stats().bytes_in_use == before


def test_a_fork_from_within_a_reducer_does_not_send_one_block_twice():
    class Forks:
        def __reduce__(self):
            children.append(os.fork())
            return int, ()

    def send():
        try:
            queue.put([np.ones(5000), Forks()])
        except ValueError as error:
            os._exit(children != [0] or "forked" not in str(error))
        assert os.waitpid(children[0], 0)[1] == 0

    queue, children = pq.Queue(), []
    finish(start(send))
    assert queue.qsize() == 1
