"""What one rank's workers may take of the machine, and what they do take."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from .._memory.stats import stats
from .._native import usable_memory
from .._processes.procfs import status_of
from .._workers import threads
from .samplers import process_rank

#: How torchrun, Open MPI, MPICH and Slurm say how many ranks a machine has.
_RANKS_HERE = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
_WORKERS_FOR_A_CORE, _MOST_WORKERS = 16, 128


class Budget(NamedTuple):
    cores: int
    #: The bytes for the workers' own memory, and for the batches that are prefetched.
    for_workers: int
    for_batches: int

    @classmethod
    def now(cls) -> Budget:
        quarter = usable_memory() // _ranks_here() // 4
        return cls(_share_of_cores(), quarter, min(quarter, stats().bytes_limit // 4))


def most_workers() -> int:
    """That is more than the cores, since a worker may spend its time asleep."""
    return min(_WORKERS_FOR_A_CORE * _share_of_cores(), _MOST_WORKERS)


def _ranks_here() -> int:
    counts = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in _RANKS_HERE)
    return next((int(count[0]) for count in counts if count), process_rank()[1])


def _share_of_cores() -> int:
    cores, own = threads.cores(), os.sched_getaffinity(0)
    # A launcher that pins each rank to some of its own cores has shared them out already.
    with contextlib.suppress(OSError):
        if own < (launchers := os.sched_getaffinity(os.getppid())):
            return max(min(cores, len(launchers) // _ranks_here()), 1)
    return max(cores // _ranks_here(), 1)


def seconds_on_cores(pid: int) -> float:
    """How long a process and its finished programs have run, and it has waited for a core."""
    seconds = 0.0
    # It may have died, and some kernels do not count the waiting.
    with contextlib.suppress(OSError):
        seconds += status_of(pid).seconds
        seconds += int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
    return seconds


def private_bytes(pid: int) -> int:
    """The memory that a process has to itself. It is 0 if the kernel does not say."""
    with contextlib.suppress(OSError):
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_bytes()
        return sum(int(it) << 10 for it in re.findall(rb"(?m)^Pss_Anon: +(\d+)", rollup))
    return 0
