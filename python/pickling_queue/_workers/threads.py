"""Keeping the workers' own thread pools from oversubscribing the cores."""

import ctypes
import os
import re
import sys
import threading
from pathlib import Path
from typing import Any

from .._native import usable_cores
from .._private import stdlib
from .._processes.procfs import status_of

#: For each variable, the libraries that read it, as threadpoolctl names them.
_VARIABLES = {
    "OMP_NUM_THREADS": "openmp",
    "OPENBLAS_NUM_THREADS": "openblas",
    "MKL_NUM_THREADS": "mkl",
    "BLIS_NUM_THREADS": "blis",
    "NUMBA_NUM_THREADS": None,
    "NUMEXPR_NUM_THREADS": None,
}

_SOFT_PAUSE = 1

_libraries: list[Any] | None = None


def cores() -> int:
    """What Python is told to assume, or else what the affinity and the control group allow."""
    chosen = str(stdlib.X_OPTIONS.get("cpu_count", os.environ.get("PYTHON_CPU_COUNT")))
    return int(chosen) if chosen.isdecimal() and int(chosen) else usable_cores()


def limits_for(workers: int) -> dict[str, str]:
    """Each worker's share of the cores, for the variables that the user has not set."""
    # The other libraries go by this one too, unless their own is set.
    if "OMP_NUM_THREADS" in os.environ:
        return {}
    return {name: str(max(cores() // workers, 1)) for name in _VARIABLES if name not in os.environ}


def find_libraries() -> None:
    """This takes longer than all the rest of a worker's start, so forks inherit what it finds."""
    global _libraries
    import threadpoolctl

    _libraries = threadpoolctl.ThreadpoolController().lib_controllers


def end_openmp_team() -> dict[str, str]:
    """GNU's OpenMP keeps a team of threads for the calling one, for which a fork would wait.

    The next parallel work makes a new team. Where it cannot be ended, as by a copy from before
    OpenMP 5, this returns the limits under which a fork needs no team.
    """
    limits, needs_no_team = {}, {"OMP_NUM_THREADS": "1"}
    paths = set(re.findall(rb"/.*/libgomp[^/\s]*$", Path("/proc/self/maps").read_bytes(), re.M))
    # Its team may be one from before the fork, and ending that waits for threads that are gone.
    if paths and _has_come_through_fork():
        return needs_no_team
    for path in paths:
        try:
            ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD).omp_pause_resource_all(_SOFT_PAUSE)
        except (OSError, AttributeError):
            limits = needs_no_team
    return limits


def _has_come_through_fork() -> bool:
    """Whether the calling thread is the first of a fork, which has run no new program since."""
    return threading.get_native_id() == os.getpid() and status_of(os.getpid()).is_fork


def apply(limits: dict[str, str]) -> None:
    """Sets the variables for the libraries that are yet to be loaded, and tells the others."""
    if limits.items() <= os.environ.items():
        return  # This interpreter was started with them.
    if _libraries is None:
        find_libraries()
    # Numba refuses a change once it has started its threads.
    os.environ.update(
        {k: v for k, v in limits.items() if "NUMBA" not in k or "numba" not in sys.modules}
    )
    tell_libraries(limits)
    torch, count = sys.modules.get("torch"), int(limits.get("OMP_NUM_THREADS", 0))
    if torch and 0 < count < torch.get_num_threads():
        torch.set_num_threads(count)


def tell_libraries(limits: dict[str, str]) -> None:
    """For those that have been found.

    After a fork, this makes OpenBLAS start a thread for each core, and those spin for a tenth of a
    second. So a template does it once for all its workers, and its next fork ends the threads.
    """
    counts = {_VARIABLES.get(name): int(count) for name, count in limits.items()}
    for library in _libraries or ():
        if (count := counts.get(library.internal_api)) and count < (library.num_threads or 0):
            library.set_num_threads(count)
