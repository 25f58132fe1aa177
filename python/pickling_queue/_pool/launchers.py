"""How an executor's workers are started, under each start method."""

from __future__ import annotations

import dataclasses
import multiprocessing
import threading

from .._processes.context import Context
from .._processes.template import Template, TemplateLost
from . import worker
from .driver import Process
from .worker import Kit


class FromContext:
    """Under spawn and forkserver, neither of which forks the live program."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def launch(self, kit: Kit) -> Process:
        process = self._context.Process(target=_serve, args=(kit,))
        process.start()
        return process

    def repair(self) -> None:
        pass

    def close(self) -> None:
        pass


class FromTemplate:
    """Under fork. The first launch forks the template, so it must be on the user's thread."""

    def __init__(self, context: Context) -> None:
        self._context, self._lock = context, threading.Lock()
        self._template: Template | None = None
        #: While there is no template to be had, the kit for the next.
        self._lost: Kit | None = None

    def launch(self, kit: Kit) -> Process:
        with self._lock:
            if self._template is None:
                self._template = Template(self._context, _serve_in_seat, (kit,))
            process = self._template.process(kit.seat, kit.is_retry)
            try:
                process.start()
            except TemplateLost:
                self._lost = kit
                raise
            return process

    def repair(self) -> None:
        if self._lost is None:
            return
        with self._lock:
            if (kit := self._lost) is not None and (old := self._template) is not None:
                self._template, self._lost = Template(self._context, _serve_in_seat, (kit,)), None
                old.close()

    def close(self) -> None:
        with self._lock:
            template, self._template, self._lost = self._template, None, None
        if template is not None:
            template.close()


def _serve_in_seat(first: Kit, seat: int, is_retry: bool) -> None:
    _serve(dataclasses.replace(first, seat=seat, is_retry=is_retry))


def _serve(kit: Kit) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    worker.serve(kit, parent.sentinel)
