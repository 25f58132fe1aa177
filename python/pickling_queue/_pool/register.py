"""Making the joblib backend known, without importing joblib until then."""


def register_joblib() -> None:
    """Adds the joblib backend `"pickling_queue"`, for `n_jobs` in scikit-learn and elsewhere.

    Like joblib's default, it needs no main guard and keeps its workers between calls. An array that
    many tasks use is sent once. Each task may write to it, and sees only its own writes. Writes to
    an `np.memmap` go to its file.

    Raises:
        ImportError: joblib 1.5 or later is not installed.

    >>> import joblib
    >>> pq.register_joblib()
    >>> with joblib.parallel_config(backend="pickling_queue"):
    ...     joblib.Parallel(2)(joblib.delayed(abs)(n) for n in (-1, -2))
    [1, 2]
    """
    import joblib

    from .joblib_backend import Backend

    joblib.register_parallel_backend("pickling_queue", Backend)


register_joblib.__module__ = "pickling_queue"
