"""CPython's own tests of queues and pools, from the installed interpreter, on our classes."""

import multiprocessing
import sys
import unittest

import pytest

import pickling_queue as pq
from pickling_queue._contexts.pool import Pool

suite = pytest.importorskip("test._test_multiprocessing", reason="this Python has no test suite")

CLASSES = "_TestQueue", "TestSimpleQueue", "_TestPool", "_TestPoolWorkerErrors"
CLASSES += "_TestPoolWorkerLifetime", "_TestEvent"
FACTORIES = "Queue", "JoinableQueue", "SimpleQueue", "Pool", "Process", "Event"

# docs/python.md lists the deliberate differences.
NOT_FOR_US = {
    "test_queue_feeder_donot_stop_onexc": "a pickling error is raised by put",
    "test_queue_feeder_on_queue_feeder_error": "a pickling error is raised by put",
    "test_unpickleable_result": "a lambda can be pickled",
    "test_worker_finalization_via_atexit_handler_of_multiprocessing": "it runs another interpreter",
}


def combine(name):
    base = getattr(suite, name)
    bases = () if issubclass(base, unittest.TestCase) else (suite.ProcessesMixin, unittest.TestCase)
    return type(name, (base, *bases), {"__module__": __name__, "__test__": False})


# At module level, where a spawned child finds them.
globals().update({name: combine(name) for name in CLASSES})


def cases():
    for name in CLASSES:
        for test in unittest.defaultTestLoader.getTestCaseNames(getattr(suite, name)):
            if test not in NOT_FOR_US:
                yield name, test


@pytest.fixture
def built(ctx, monkeypatch):
    """Puts our factories wherever the suite looks for the standard ones, and counts their use."""
    built = []

    def count(kind, method):
        original = getattr(kind, method)

        def counted(self, *args, **kwargs):
            built.append(kind)
            return original(self, *args, **kwargs)

        monkeypatch.setattr(kind, method, counted)

    for kind in pq.Queue, pq.SimpleQueue, type(ctx.Event()), Pool:
        count(kind, "__init__")
    for name in FACTORIES:
        monkeypatch.setattr(multiprocessing, name, getattr(ctx, name))
        if hasattr(suite.ProcessesMixin, name):
            monkeypatch.setattr(suite.ProcessesMixin, name, staticmethod(getattr(ctx, name)))
    for name in "Lock", "RLock", "Condition", "Semaphore", "Value":
        monkeypatch.setattr(suite.ProcessesMixin, name, staticmethod(getattr(ctx, name)))
    return built


@pytest.mark.parametrize(("name", "test"), list(cases()))
def test_cpython(name, test, built):
    # One test does its work as it imports this.
    sys.modules.pop("imported_by_an_imported_module", None)
    result = unittest.TestResult()
    unittest.TestSuite([globals()[name](test)]).run(result)
    assert result.wasSuccessful(), "\n".join(text for _, text in result.errors + result.failures)
    if result.skipped:
        pytest.skip(result.skipped[0][1])
    assert built, "the test never made one of our objects"


def test_an_unpicklable_result_is_reported_as_cpythons_test_expects(ctx):
    with ctx.Pool(1) as pool, pytest.raises(multiprocessing.pool.MaybeEncodingError):
        pool.apply(lambda: (number for number in range(3)))
