"""Makes joblib's own tests of `Parallel` run on our backend. `scripts/test release` uses it."""

import joblib

import pickling_queue as pq

pq.register_joblib()
joblib.parallel.BACKENDS["loky"] = joblib.parallel.BACKENDS.pop("pickling_queue")

# docs/executor.md lists the deliberate differences.
NOT_FOR_US = {
    "a large array arrives as an array, and not as an np.memmap": """
        test_memmapping_leaks test_auto_memmap_on_arrays_from_generator""",
    "a nested multiprocessing backend gets its processes": "test_nested_parallel_warnings",
    "dropping a generator fails no other call": "test_multiple_generator_call_separated_gc",
    "it looks for the default backend's class or private attributes": """
        test_backend_context_manager test_backend_hinting_and_constraints test_error_capture
        test_nested_parallelism_limit""",
    "it runs another interpreter, which has the default backend": """
        test_parallel_with_interactively_defined_functions
        test_parallel_with_interactively_defined_functions_loky
        test_parallel_with_interactively_defined_bound_method_loky
        test_parallel_with_unpicklable_functions_in_args""",
}


def pytest_collection_modifyitems(items):
    left_out, others = " ".join(NOT_FOR_US.values()).split(), ("threading", "multiprocessing")
    items[:] = [
        it
        for it in items
        if it.originalname not in left_out
        and ("loky" in it.name or not any(name in it.name for name in others))
    ]
