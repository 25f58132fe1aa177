import gc
import multiprocessing
import os
import signal

import pytest

import pickling_queue as pq

#: The packages that `scripts/test` could not install for this interpreter, by the name of a module.
ABSENT = (
    os.environ.get("ABSENT_PACKAGES", "").replace("pillow", "PIL").replace("scikit-", "sk").split()
)

# Otherwise torch 2.3 forks a pool of compilers, which would count as processes left behind.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

# A shell starts a background job with Ctrl-C ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def skipped_if_absent(report, path):
    """Turns a failure for want of such a package into a skip that names it."""
    for name in ABSENT:
        # The first is Python's wording, and the second is `load`'s.
        errors = f"No module named '{name}'", f"the file has tensors; install {name},"
        if report.failed and any(error in str(report.longrepr) for error in errors):
            report.outcome, report.longrepr = (
                "skipped",
                (str(path), 0, f"this Python has no {name}"),
            )
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skipped_if_absent((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skipped_if_absent((yield), item.path)


def pytest_pyfunc_call():
    # A kept template serves only an unchanged environment, and a new one imports torch again.
    os.environ["PYTEST_CURRENT_TEST"] = "a test"


def pytest_collection_finish():
    # The libraries that are imported by now would make each later collection take a quarter second.
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["fork", "spawn", "forkserver"])
def ctx(request):
    return pq.get_context(request.param)


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    if set(multiprocessing.active_children()) - before:
        gc.collect()  # A loader's iterator ends its workers when it is collected.
    left = set(multiprocessing.active_children()) - before
    for process in left:
        process.kill()
        process.join()
    assert not left
