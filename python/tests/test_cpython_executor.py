"""CPython's own tests of `ProcessPoolExecutor`, from the installed interpreter, on `Executor`."""

import concurrent.futures
import importlib
import unittest

import pytest

import pickling_queue as pq

SUITE = "test.test_concurrent_futures"
util = pytest.importorskip(f"{SUITE}.util", reason="this Python has no tests of executors")

CLASSES = {
    "test_as_completed": ["AsCompletedTests"],
    "test_deadlock": ["ExecutorDeadlockTest"],
    "test_init": ["InitializerMixin"],
    "test_process_pool": ["ProcessPoolExecutorTest"],
    "test_shutdown": ["ExecutorShutdownTest"],
    "test_wait": ["WaitTests"],
}

# docs/executor.md lists the deliberate differences.
NOT_FOR_US = {
    "a death does not break the pool": "test_killed_child",
    "what does not unpickle fails with its own error": """
        test_error_at_task_unpickle test_error_during_result_unpickle_in_result_handler
        test_exit_at_task_unpickle test_exit_during_result_unpickle_in_result_handler""",
    "a job can be cancelled until a worker starts it": "test_cancel_futures",
    "all workers start with the first job": """
        test_idle_process_reuse_one test_idle_process_reuse_multiple""",
    "it reaches into private attributes": """
        test_saturation test_max_tasks_per_child test_python_finalization_error
        test_shutdown_deadlock_pickle test_gh105829_should_not_deadlock_if_wakeup_pipe_full""",
    "it runs another interpreter, which imports the standard executor": """
        test_interpreter_shutdown test_submit_after_interpreter_shutdown test_hang_gh83386""",
}


def cases():
    for module, names in CLASSES.items():
        for name in names:
            mixin = getattr(importlib.import_module(f"{SUITE}.{module}"), name)
            for test in unittest.defaultTestLoader.getTestCaseNames(mixin):
                if test not in " ".join(NOT_FOR_US.values()).split():
                    yield pytest.param(mixin, test, id=test)


@pytest.mark.parametrize(("mixin", "test"), list(cases()))
def test_cpython(mixin, test, ctx, monkeypatch):
    monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", pq.Executor)
    ours = {"executor_type": pq.Executor, "ctx": ctx.get_start_method(), "__module__": __name__}
    bases = mixin, *(() if issubclass(mixin, util.ExecutorMixin) else [util.ExecutorMixin])
    case = type(mixin.__name__, (*bases, util.BaseTestCase), ours)
    result = unittest.TestResult()
    unittest.TestSuite([case(test)]).run(result)
    assert result.wasSuccessful(), "\n".join(text for _, text in result.errors + result.failures)
    if result.skipped:
        pytest.skip(result.skipped[0][1])
