"""Where shared memory goes, and that it comes back."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from common import (
    MB,
    eventually,
    finish,
    fork,
    in_use,
    kill,
    put_all,
    run,
    run_script,
    script,
    start,
    through,
    wait_until_asleep,
)

import pickling_queue as pq


def test_tensors_outlive_their_sender():
    queue = pq.Queue()
    finish(start(put_all, queue, [torch.full((MB,), number) for number in range(10)]))
    assert [queue.get_nowait().unique().tolist() for _ in range(10)] == [[n] for n in range(10)]


def shared_memory_of_the_machine():
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("Shmem:"))


def test_killing_every_process_leaves_nothing(tmp_path):
    code = """
        import signal, torch
        ctx, big = pq.get_context("fork"), torch.empty(128 << 20, dtype=torch.uint8)
        queue, event = ctx.Queue(4), ctx.Event()
        queue.put(big)
        held = queue.get()
        ctx.Process(target=lambda: [queue.put(big) for _ in range(9)]).start()
        while queue.stats().bytes_in_use < 6 * big.nbytes:
            event.wait(0.01)
        print(flush=True)
        signal.pause()
    """
    files, before = set(os.listdir("/dev/shm")), shared_memory_of_the_machine()
    command = sys.executable, script(tmp_path, code)
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as family:
        family.stdout.readline()
        during = shared_memory_of_the_machine()
        os.killpg(family.pid, signal.SIGKILL)
    assert during > before + 512 * MB
    eventually(lambda: shared_memory_of_the_machine() < before + 64 * MB)
    assert set(os.listdir("/dev/shm")) <= files


def test_what_a_killed_process_held_comes_back_while_others_run():
    queue = pq.Queue()
    before = in_use()
    queue.put(torch.zeros(4 * MB))
    holder = start(lambda: (queue.get(), signal.pause()))
    eventually(queue.empty)
    wait_until_asleep(holder)
    assert in_use() >= before + 16 * MB
    kill(holder)
    assert in_use() == before


@pytest.mark.parametrize("how", ["drop", "close"])
def test_unread_tensors_go_with_the_last_handle(how):
    before, queue = in_use(), pq.Queue()
    queue.put_many([torch.zeros(MB)] * 5)
    assert in_use() >= before + 20 * MB
    queue = queue.close() or queue if how == "close" else None
    # No collection of cycles is needed for that.
    assert pq.Queue().stats().bytes_in_use == before


def test_a_forked_childs_view_does_not_change():
    queue, go = pq.Queue(), fork.Event()
    held = [through(torch.full((MB,), 7.0))]

    def check():
        go.wait()
        assert (held[0].numpy() == 7).all()

    child = start(check)
    held.clear()
    for number in range(50):
        through(torch.full((MB,), -1.0 - number), queue)
    go.set()
    finish(child)


def test_a_view_keeps_its_block_after_the_tensor_is_gone():
    views = [through(torch.full((MB,), 7.0))[5:].numpy()[::2]]
    for _ in range(20):
        through(torch.zeros(MB))
    assert (views[0] == 7).all()


def test_a_small_dev_shm_does_not_matter(tmp_path):
    code = """
        import shutil, torch
        assert shutil.disk_usage("/dev/shm").total == 64 << 20
        data = torch.utils.data.TensorDataset(torch.ones(1, 1 << 20).expand(64, -1))
        options = dict(batch_size=8, num_workers=2, multiprocessing_context=pq.get_context("fork"))
        kept = [batch for (batch,) in torch.utils.data.DataLoader(data, **options)]
        print(sum(batch.nbytes for batch in kept if batch.all()) >> 20)
    """
    shrink = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    namespace = "unshare", "--map-root-user", "--mount", "sh", "-c", shrink, "sh"
    if subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    assert run(*namespace, sys.executable, script(tmp_path, code)) == "256\n"


def test_passing_the_limit_is_an_error_with_the_sizes(tmp_path):
    code = """
        import torch
        queue = pq.Queue()
        for ask in lambda: queue.put(torch.zeros(25 << 20)), lambda: pq.empty(1 << 40, "uint8"):
            try:
                ask()
            except pq.SharedMemoryError as error:
                print(error)
        pq.set_memory_limit(1 << 30)
        queue.put(torch.zeros(25 << 20))
        print(queue.qsize())
    """
    first, second, count = run_script(
        tmp_path, code, PICKLING_QUEUE_MEMORY_LIMIT="64M"
    ).splitlines()
    assert "100.0 MiB" in first and "64.0 MiB" in first and "1.0 TiB" in second and count == "1"


def test_descriptors_and_mappings_do_not_grow_with_tensors(tmp_path):
    code = """
        import os, resource, torch
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        ctx = pq.get_context("fork")
        queue = ctx.Queue(8)
        ctx.Process(target=lambda: [queue.put(torch.full((4096,), n)) for n in range(5000)]).start()
        count = lambda: (len(os.listdir("/proc/self/fd")), len(open("/proc/self/maps").readlines()))
        kept = [queue.get()]
        before = count()
        kept += [queue.get() for _ in range(4999)]
        assert [int(tensor[-1]) for tensor in kept] == list(range(5000))
        print(*(now - then for now, then in zip(count(), before)))
    """
    more_descriptors, more_mappings = map(int, run_script(tmp_path, code).split())
    assert more_descriptors == 0 and more_mappings < 20


def test_memory_follows_what_is_live_and_is_given_back(tmp_path):
    code = """
        import time, torch
        queue, peak = pq.Queue(), 0
        def resident():
            stats = queue.stats()
            return (stats.bytes_in_use + stats.bytes_cached) >> 20
        for size in range(1, 61):
            queue.put(torch.empty(size << 20, dtype=torch.uint8))
            queue.get()
            peak = max(peak, resident())
        deadline = time.monotonic() + 30
        while resident() > 4 and time.monotonic() < deadline:
            queue.put(torch.empty(1 << 16))
            queue.get()
        print(peak, resident())
    """
    peak, last = map(int, run_script(tmp_path, code).split())
    # The sizes add up to 1,830 MiB.
    assert 60 <= peak < 200 and last <= 4


def test_keeping_many_label_tensors_costs_neither_the_arena_nor_a_fork():
    queue, process = pq.Queue(1000), psutil.Process()
    before, resident = in_use(), process.memory_info().rss
    kept = []
    for _ in range(2):
        worker = start(lambda: put_all(queue, (torch.tensor([n, n]) for n in range(100_000))))
        kept += [queue.get() for _ in range(100_000)]
        finish(worker)
    assert kept[-1].tolist() == [99_999] * 2
    # A fork's extra work is to copy a bit for each block that is held.
    assert in_use() < before + MB
    assert process.memory_info().rss < resident + 200_000 * 1000
