"""Fuzzes the native decoder of messages against CPython's unpickler, for a number of seconds.

    python fuzz/messages.py SECONDS [FIRST SEED]

Each input is a generated message's pickle, with a few opcodes changed. A failure shows its bytes.
"""

import itertools
import random
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "python" / "tests"))

import torch
from messages_for_tests import check_against_cpython, damaged, message, native_pickle

import pickling_queue as pq


def main(seconds: int, first_seed: int = 0) -> None:
    pq.Queue().put(torch.ones(1))  # From its first tensor on, the codec takes them.
    deadline, tried, taken = time.monotonic() + seconds, 0, 0
    for seed in itertools.count(first_seed):
        chance = random.Random(seed)
        data = native_pickle(message(chance, is_known=True, has_tensors=True))
        taken += sum(check_against_cpython(damaged(chance, data)) for _ in range(200))
        tried += 200
        if time.monotonic() > deadline:
            print(f"{tried} pickles, of which the decoder took {taken}")
            return


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
