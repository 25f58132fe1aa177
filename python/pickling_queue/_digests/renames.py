"""The names that this package's own classes and functions have in digests, which never move."""

from typing import Any

_PREFIX = "pickling_queue."

#: For each module, the one that its code was released in.
_MODULES = {
    "_contexts.context": "_context",
    "_digests.canonical": "_fingerprint",
    "_digests.fingerprint": "_fingerprint",
    "_files.unknown": "_unknown",
    "_loader.install": "_context",
    "_memory.shared_list": "_list",
    "_memory.sharing": "_sharing",
    "_memory.stats": "_stats",
    "_pickling.reducers": "_reducers",
    "_processes.process": "_process",
    "_queues.base": "_queue",
    "_queues.ends": "_queue",
    "_queues.event": "_event",
    "_queues.queue": "_queue",
    "_queues.simple": "_queue",
}
_METHODS = {
    "Getter.get": "Queue.get",
    "Getter.get_async": "BaseQueue.get_async",
    "Putter.put_async": "BaseQueue.put_async",
    "Putter.register": "BaseQueue.register",
}


def released_name(code: Any) -> tuple[str, str] | None:
    """The module and the qualified name of a class or function, if it has had others."""
    module, name = code.__module__, code.__qualname__
    if not (isinstance(module, str) and module.startswith(_PREFIX)):
        return None
    released = _MODULES.get(module.removeprefix(_PREFIX))
    return (_PREFIX + released, _METHODS.get(name, name)) if released else None
