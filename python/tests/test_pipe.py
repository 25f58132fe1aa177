"""`ctx.Pipe`, and libraries that take only the name of a start method."""

import multiprocessing
import os
import pickle
import socket
import threading
from multiprocessing import connection

import numpy as np
import pytest
from common import (
    MB,
    PATIENCE,
    as_tensor,
    descriptors,
    finish,
    fork,
    in_use,
    run_script,
    start,
    through,
)

import pickling_queue as pq

SIZES = pytest.mark.parametrize("size", [10, 10_000, MB])


def add_one(end):
    shared, own = end.recv()
    for array in shared, own:
        np.asarray(array)[:] += 1
    end.send(own)


@SIZES
@pytest.mark.parametrize("kind", [np.asarray, as_tensor])
def test_shared_memory_stays_shared_and_all_else_is_a_snapshot(kind, size):
    (here, there), shared, own = fork.Pipe(), kind(pq.share(np.zeros(size))), kind(np.zeros(size))
    child = start(add_one, there)
    here.send((shared, own))
    back = here.recv()
    assert type(back) is type(own) and (back == 1).all() and (shared == 1).all() and not own.any()
    finish(child)


def send_and_leave(end):
    end.send(np.arange(MB))
    end.send(range(2))


def test_a_message_outlives_its_sender_and_follows_the_contexts_reducers(ctx):
    ctx.register(range, lambda numbers: (list, (tuple(numbers),)))
    reader, writer = ctx.Pipe(duplex=False)
    finish(start(send_and_leave, writer, ctx=ctx))
    writer.close()
    assert (reader.recv() == np.arange(MB)).all() and reader.recv() == [0, 1]
    with pytest.raises(EOFError):
        reader.recv()
    with pytest.raises(OSError, match="read-only"):
        reader.send(1)


def test_an_array_is_in_the_arena_until_it_is_dropped_read_or_not():
    (reader, writer), before, opened = fork.Pipe(False), in_use(), descriptors()
    writer.send(np.ones(MB))
    got = reader.recv()
    writer.send(got)
    assert (in_use() - before) // MB == 16 and descriptors() == opened
    del got
    reader.close()
    assert in_use() == before
    with pytest.raises(BrokenPipeError):
        writer.send(np.ones(MB))


@pytest.mark.parametrize("size", [MB // 4, 32 * MB])
def test_a_quick_sender_waits_and_so_cannot_fill_the_arena(size):
    (reader, writer), before, count = fork.Pipe(False), in_use(), 256 * MB // size
    sender = start(lambda: [writer.send(np.full(size, n % 256, "u1")) for n in range(count)])
    sender.join(1)
    assert sender.is_alive() and in_use() - before < 20 * MB + 4 * size
    assert all((reader.recv() == number % 256).all() for number in range(count))
    finish(sender)


def test_a_full_arena_only_makes_it_copy():
    (reader, writer), limit = fork.Pipe(False), pq.Queue().stats().bytes_limit
    pq.set_memory_limit(in_use() + MB)
    try:
        sender = start(writer.send, np.ones(MB))
        assert reader.recv().sum() == MB
    finally:
        pq.set_memory_limit(limit)
    finish(sender)


@SIZES
def test_bytes_and_objects_mix_as_on_the_standard_connection(size):
    (first, second), array = fork.Pipe(), np.arange(size)

    def send():
        for _ in range(3):
            first.send(array)
        first.send_bytes(pickle.dumps(array))

    (sender := threading.Thread(target=send)).start()
    assert connection.wait([second], PATIENCE) == [second] and second.poll()
    early, late, buffer = second.recv_bytes(), second.recv_bytes(), bytearray(9 * size + 1000)
    into = buffer[: second.recv_bytes_into(buffer)]
    got = *map(pickle.loads, (early, late, into)), second.recv()
    assert all((one == array).all() for one in got)
    # All is read before the join: Linux wakes a waiting writer only once a socket is nearly empty.
    sender.join()
    first.send(array)
    with pytest.raises(OSError, match="bad message length"):
        second.recv_bytes(50)


def test_a_standard_connection_on_its_descriptor_can_talk_to_it():
    ours, other = fork.Pipe()
    with connection.Connection(os.dup(other.fileno())) as standard, socket.socket() as sock:
        ours.send((np.arange(1000), sock))
        array, copy = standard.recv()
        with copy:
            assert array.sum() == 499_500 and os.path.sameopenfile(copy.fileno(), sock.fileno())
        standard.send("reply")
    assert isinstance(ours, connection.Connection) and ours.recv() == "reply"


def test_an_end_travels_as_the_standard_one_does():
    reader, writer = fork.Pipe(False)
    carrier = fork.Pipe(False)
    carrier[1].send(writer)
    for end in through(writer), carrier[0].recv():
        end.send(np.ones(MB))
        assert reader.recv().sum() == MB
    child = start(send_and_leave, writer, ctx=multiprocessing.get_context("spawn"))
    assert reader.recv()[-1] == MB - 1
    finish(child)


def test_a_default_timeout_for_sockets_does_not_apply():
    socket.setdefaulttimeout(0.001)
    try:
        first, second = fork.Pipe()
    finally:
        socket.setdefaulttimeout(None)
    threading.Timer(0.1, first.send, [1]).start()
    assert os.get_blocking(second.fileno()) and second.recv() == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_name_of_the_start_method_reaches_gymnasium_and_torch(tmp_path, method):
    code = """
        import multiprocessing, sys
        import gymnasium, numpy as np

        class Camera(gymnasium.Env):
            observation_space = gymnasium.spaces.Box(0, 255, (512, 512), np.uint8)
            action_space = gymnasium.spaces.Discrete(9)

            def reset(self, *, seed=None, options=None):
                return np.zeros((512, 512), np.uint8), {}

            def step(self, action):
                return np.full((512, 512), action, np.uint8), 0.0, False, False, {}

            def count(self, totals):
                totals += 1

        if __name__ == "__main__":
            multiprocessing.set_start_method(sys.argv[1])
            pq.install()
            for shared_memory in False, True:
                envs = gymnasium.vector.AsyncVectorEnv(
                    [Camera], shared_memory=shared_memory, context="pickling_queue"
                )
                envs.reset()
                envs.call("count", totals := pq.share(np.zeros(1, int)))
                print(envs.step([7])[0].mean(), totals, type(envs.error_queue) is pq.Queue)
                envs.close()

            from torch.utils.data import DataLoader
            print(*DataLoader([5], num_workers=1, multiprocessing_context="pickling_queue"))
            multiprocessing.set_start_method("pickling_queue", force=True)
            with multiprocessing.Pool(1) as pool:
                print(pool.apply(lambda: "lambda"), multiprocessing.get_start_method())
            process = multiprocessing.Process(target=totals.fill, args=[3])
            process.start()
            process.join()
            print(totals, pq.get_context("pickling_queue").get_start_method())
    """
    assert run_script(tmp_path, code, method).splitlines() == [
        *["7.0 [1] True"] * 2,
        "tensor([5])",
        f"lambda {method}",
        f"[3] {method}",
    ]
