"""Prints the milliseconds that replacing a worker takes under a start method, with torch loaded."""

import os
import sys
import time

import torch

import pickling_queue as pq

ROUNDS = 20


def double(number: int) -> int:
    return int(torch.tensor(number) * 2)


def replacement_time(method: str) -> float:
    """From a job that ends the only worker to the next job's result."""
    with pq.Executor(1, pq.get_context(method)) as pool:
        pool.submit(int).result()
        began = time.perf_counter()
        for number in range(ROUNDS):
            pool.submit(os._exit, 1)
            assert pool.submit(double, number).result() == 2 * number
        return time.perf_counter() - began


def fork_time() -> float:
    """The floor of that: a fork of this process, the job in the child, and its exit."""
    began = time.perf_counter()
    for number in range(ROUNDS):
        _, status = os.waitpid(os.fork() or os._exit(double(number)), 0)
        assert os.waitstatus_to_exitcode(status) == 2 * number
    return time.perf_counter() - began


if __name__ == "__main__":
    seconds = fork_time() if sys.argv[1] == "floor" else replacement_time(sys.argv[1])
    print(seconds / ROUNDS * 1000)
