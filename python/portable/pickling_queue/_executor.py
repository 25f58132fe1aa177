"""`ProcessPoolExecutor`, which pickles a job as it is submitted."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from typing import Any

from ._snapshots import Snapshot
from ._unavailable import absent, refuse

_IS_FROM_3_14 = sys.version_info >= (3, 14)


class Future(futures.Future[Any]):
    """`concurrent.futures.Future`."""

    kill, tries = absent("kill"), absent("tries")


def _run(call: tuple[Any, ...]) -> Snapshot:
    function, args, kwargs = call
    return Snapshot(function(*args, **kwargs))


class Executor(futures.ProcessPoolExecutor):
    """`ProcessPoolExecutor`. A worker's death breaks it."""

    if not _IS_FROM_3_14:
        kill_workers, terminate_workers = absent("kill_workers"), absent("terminate_workers")

    def __init__(
        self, *args: Any, retries: int = 0, timeout: float | None = None, **kwargs: Any
    ) -> None:
        refuse("an executor", retries=retries, timeout=timeout is not None)
        # There, the standard executor may hang once it has replaced a worker.
        if not _IS_FROM_3_14:
            refuse("an executor", max_tasks_per_child=kwargs.get("max_tasks_per_child"))
        super().__init__(*args, **kwargs)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        try:
            call = Snapshot((fn, args, kwargs))
        except Exception as error:
            (failed := Future()).set_exception(error)
            return failed
        future: Any = super().submit(_run, call)  # type: ignore[arg-type]
        future.__class__ = Future
        return future  # type: ignore[no-any-return]

    def schedule(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        retries: int = 0,
    ) -> Future:
        refuse("a job", retries=retries, timeout=timeout is not None)
        return self.submit(fn, *args, **(kwargs or {}))

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        buffersize: int | None = None,
        return_exceptions: bool = False,
        progress: bool = False,
        **options: Any,
    ) -> Iterator[Any]:
        refuse("map", return_exceptions=return_exceptions, progress=progress)
        if buffersize is not None:
            refuse("map", buffersize=not _IS_FROM_3_14)
            options["buffersize"] = buffersize
        # The standard `map` gathers a chunk before it submits, and an input may reuse its buffer.
        calls = (_snapshot_or_error(fn, args) for args in zip(*iterables, strict=False))
        return super().map(_run, calls, **options)


def _snapshot_or_error(function: Any, args: tuple[Any, ...]) -> Any:
    try:
        return Snapshot((function, args, {}))
    except Exception as error:
        return _raise, (error,), {}


def _raise(error: Exception) -> None:
    raise error
