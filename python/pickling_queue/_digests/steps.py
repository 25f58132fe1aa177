"""Bytecode as steps that read the same on every CPython.

| Step | Does | With |
| --- | --- | --- |
| `global`, `local` | Loads a variable. A closure's are local | Its name |
| `store` | Stores a local variable | Its name |
| `constant` | Loads a constant | Its value |
| `attribute` | Loads an attribute or a method | Its name |
| `item` | Loads `a[b]` | |
| `call` | Calls | How many arguments, and the names of the last ones |

Any other step keeps the name of its opcode.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple


class Step(NamedTuple):
    does: str
    argument: Any = None


_IGNORED = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "LOAD_FAST_AND_CLEAR"}
_RENAMED = {
    "BINARY_SUBSCR": "item",
    "LOAD_ATTR": "attribute",
    "LOAD_CLASSDEREF": "local",
    "LOAD_COMMON_CONSTANT": "constant",
    "LOAD_CONST": "constant",
    "LOAD_DEREF": "local",
    "LOAD_FROM_DICT_OR_DEREF": "local",
    "LOAD_FROM_DICT_OR_GLOBALS": "global",
    "LOAD_GLOBAL": "global",
    "LOAD_METHOD": "attribute",
    "LOAD_NAME": "global",
    "LOAD_SMALL_INT": "constant",
    "STORE_DEREF": "store",
}


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of each function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def steps_of(code: CodeType) -> list[Step]:
    """The steps of `code` and of all that is nested in it, one after another."""
    return [step for part in nested(code) for step in _steps(part)]


def _steps(code: CodeType) -> list[Step]:
    steps: list[Step] = []
    keywords: tuple[str, ...] = ()
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if name in _IGNORED:
            continue
        if name == "KW_NAMES":
            keywords = code.co_consts[instruction.arg or 0]
        elif name in ("CALL", "CALL_KW"):
            keywords = steps.pop().argument if name == "CALL_KW" else keywords
            steps.append(Step("call", (argument, keywords)))
            keywords = ()
        elif name == "BINARY_OP" and instruction.argrepr == "[]":
            steps.append(Step("item"))
        elif name.startswith(("LOAD_FAST", "STORE_FAST")):
            steps += _fast(code, name, argument)
        else:
            steps.append(Step(_RENAMED.get(name, name), argument))
    return steps


def _fast(code: CodeType, opcode: str, names: Any) -> Iterator[Step]:
    """From 3.13, one instruction may do two of these, as `STORE_FAST_LOAD_FAST` does."""
    verbs = [word for word in opcode.split("_") if word in ("LOAD", "STORE")]
    for verb, name in zip(verbs, [names] if isinstance(names, str) else names, strict=True):
        if verb == "STORE":
            yield Step("store", name)
        elif name in code.co_cellvars or name in code.co_freevars:
            yield Step("LOAD_CLOSURE", name)  # The cell itself, for a nested function.
        else:
            yield Step("local", name)
