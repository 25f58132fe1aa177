"""The package's names inside pickles and digests. Users have stored those, so all must hold.

`stored.txt` has a line for each expression: its digest and its pickle, as a released build gave
them. Those are never changed. Running this file prints the lines for any expression that has none.
"""

import base64
import functools
import io
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from common import run_script, torch

import pickling_queue as pq

EXPRESSIONS = """
    pq.dumps, pq.empty, pq.fingerprint, pq.get_context, pq.install, pq.load, pq.save, pq.share
    pq.set_memory_limit, pq.stats, pq.trim
    pq.Busy, pq.Context, pq.DecodeError, pq.FileError, pq.SharedMemoryError
    pq.Queue, pq.JoinableQueue, pq.SimpleQueue, pq.SharedList
    pq.Queue.put, pq.Queue.get, pq.JoinableQueue.join, pq.SimpleQueue.put, pq.Context.register
    functools.partial(pq.load, trusted=True)
    pq.get_context("fork"), pq.get_context("forkserver").Queue
    pq.get_context("spawn", reducers={"re.Pattern": repr, complex: repr})
    [pq.get_context(it).Process.__base__ for it in ("fork", "spawn", "forkserver")]
    type(pq.get_context().Event()), type(pq.get_context().Event()).wait
    pq.SharedList(["a", (1, 2)]), pq.SharedList("b").__getitem__
    type(pq.Queue().stats())(1, 2, 3, 4, 5, 6)
    pq.ArenaStats(1, 2, 3, (pq.ProcessStats(4, 5, 6),), (pq.QueueStats(7, "q", 8, 9, 10, 0.5),))
    pq._errors.FileTooLarge("no room"), pq.DecodeError("bad", [1])
    pq.load(io.BytesIO(b"cmystery\\nBox\\n(I1\\ntR."), inert=True)
    torch.arange(3), torch.ones(2, dtype=torch.bfloat16).untyped_storage(), np.arange(3), pq
"""
LINES = Path(__file__).with_name("stored.txt").read_text().splitlines()
RELEASED = {expression: rest for *rest, expression in (line.split(" ", 2) for line in LINES)}
CURRENT = [line.strip() for line in EXPRESSIONS.strip().splitlines()]


def value_of(expression):
    return eval(expression, {"functools": functools, "io": io, "np": np, "pq": pq, "torch": torch})


def strings_in(data):
    return {arg for _, arg, _ in pickletools.genops(data) if isinstance(arg, str)}


@pytest.mark.parametrize("expression", CURRENT)
def test_digests_and_pickles_are_those_of_the_released_build(expression):
    value, (digest, data) = value_of(expression), RELEASED[expression]
    if digest != "-":
        assert pq.fingerprint(value) == digest
    if data != "-":
        again = pickle.loads(base64.b64decode(data))
        assert strings_in(pickle.dumps(again, 4)) == strings_in(pickle.dumps(value, 4))


#: Each name that pickles have had for a class or function that has since moved, or might.
NAMES = """
    _attached: descriptor Broadcast Queue Receiver Sender
    _context: install Context ForkContext ForkServerContext SpawnContext get_context
    _contexts.context: ForkContext ForkServerContext SpawnContext get_context Context.register
    _digests.canonical: dumps
    _digests.fingerprint: fingerprint
    _errors: FileTooLarge TooManyDescriptors
    _event: Event
    _files: load save
    _files.unknown: _blank _restore
    _fingerprint: described dumps fingerprint
    _list: SharedList
    _loader.install: install
    _memory.sharing: empty share
    _memory.stats: set_memory_limit stats trim
    _numpy: rebuild
    _pickling.reducers: Reducers
    _process: ForkProcess ForkServerProcess Process SpawnProcess
    _processes.process: ForkProcess ForkServerProcess SpawnProcess
    _queue: BaseQueue.register JoinableQueue Queue Queue.get SimpleQueue Stats
    _queues.base: Stats
    _queues.event: Event
    _reducers: Reducers
    _sharing: empty share
    _stats: set_memory_limit stats trim
    _torch: rebuild rebuild_lazy rebuild_shared rebuild_storage storage
    _unknown: Unknown _blank _restore
"""


def test_every_name_that_a_pickle_may_have_resolves():
    for module, names in (line.strip().split(": ") for line in NAMES.strip().splitlines()):
        for name in names.split():
            found = pickle.loads(f"\x80\4cpickling_queue.{module}\n{name}\n.".encode("latin-1"))
            is_a_half = name in ("Sender", "Receiver")
            assert found.__name__ == ("Queue" if is_a_half else name.rpartition(".")[2])


def test_a_stored_name_resolves_in_a_program_that_has_not_imported_the_package(tmp_path):
    code = """
        import subprocess, sys
        load = r"import pickle, sys; print(pickle.loads(b'cpickling_queue._queue\\nStats\\n.'))"
        subprocess.run([sys.executable, "-c", f"{load}; print('torch' in sys.modules)"], check=True)
    """
    assert run_script(tmp_path, code) == "<class 'pickling_queue._queues.base.Stats'>\nFalse\n"


if __name__ == "__main__":
    for expression in (it for it in CURRENT if it not in RELEASED):
        value = value_of(expression)
        # An inert object has no digest, and the pickles of NumPy and torch are not ours.
        digest = "-" if "mystery" in expression else pq.fingerprint(value)
        data = "-" if "np." in expression else base64.b64encode(pickle.dumps(value, 4)).decode()
        print(digest, data, expression)
