"""Prints one figure of a Python peer, for `cargo bench --bench peers`."""

import multiprocessing
import sys
import time


def double(job: int) -> int:
    return 2 * job


def thousands_of_jobs_a_second(count: int = 20_000) -> float:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(double, range(100))
        began = time.perf_counter()
        for job, result in enumerate(pool.imap(double, range(count), chunksize=1)):
            assert result == 2 * job
        return count / (time.perf_counter() - began) / 1000


def main(what: str) -> object:
    if what == "pool":
        return thousands_of_jobs_a_second()
    import loaders
    import torch

    if what == "photos":
        return loaders.sample_photos()
    torch.set_num_threads(1)
    stock = multiprocessing.get_context("fork")
    return loaders.batches_a_second(lambda: loaders.Ready((3, 224, 224)), stock)[0]


if __name__ == "__main__":
    print(main(sys.argv[1]))
