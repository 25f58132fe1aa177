"""Canonical pickles and fingerprints. Rust sorts and hashes; this says what an object consists of.

The name `described`, and what it is given, are part of every digest that covers them.
"""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable
from typing import Any

from . import _code
from ._codec import derives_from
from ._errors import FileError
from ._reducers import Table
from ._storing import Storer, store_plain


def fingerprint(obj: object, *, keep_order: bool = False, reducers: Table | None = None) -> str:
    """A digest that equal values share, in any process, as 64 hexadecimal digits.

    It does not depend on the order of dicts and sets, on object identity, or on an array's layout.
    With `keep_order`, the order of dicts counts. Your own functions and classes count by their code
    and the values that it uses. What cannot be covered raises `TypeError`: give it a reducer.
    """
    try:
        pickled = None if reducers else store_plain(obj)
        return (pickled or _Describer(reducers).store(obj)).fingerprint(keep_order)
    except (TypeError, AttributeError, pickle.PicklingError, RecursionError, FileError) as error:
        raise TypeError(f"cannot fingerprint this {type(obj).__name__}: {error}") from error


def dumps(
    obj: object, *, canonical: bool = False, keep_order: bool = False, reducers: Table | None = None
) -> bytes:
    """A pickle for `pickle.loads`. If `canonical`, equal values give the same bytes.

    Functions and classes are written by name. `keep_order` is as for `fingerprint`.
    """
    if canonical:
        return _Canonical(reducers).store(obj).canonical(keep_order)
    parts: list[bytes] = []
    Storer(reducers).store(obj).save(parts.append, (None, None), None, None, False)
    return b"".join(parts)


class _Canonical(Storer):
    """Removes what order and layout Rust cannot see."""

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, set | frozenset) and kind.__reduce__ in _SET_REDUCERS:
            return kind, (set(obj),), *obj.__reduce__()[2:]
        return super().reduce(obj)

    def reduce_array(self, array: Any) -> Any:
        import numpy as np

        if type(array) in (np.ndarray, np.memmap) and array.dtype.kind in "biufc":
            return super().reduce_array(array.view(np.ndarray))
        if type(array) is not np.ndarray:
            return array.copy(order="C").__reduce_ex__(4)
        # Zeros first, for the padding in a record.
        dense = np.zeros(
            array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        )
        dense[...] = array
        return dense.__reduce_ex__(4)


_SET_REDUCERS = set.__reduce__, frozenset.__reduce__


def described(kind: str) -> None:
    """Stands for something that is known by a description, which is its state."""


class _Describer(_Canonical):
    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if derives_from(kind, "torch._dynamo.eval_frame", "OptimizedModule"):
            return self._as(obj._orig_mod)
        if (original := _code.uncompiled(obj)) is not obj:
            return self._as(original)
        if derives_from(kind, "torch", "Tensor") and any(map(_is_mark, vars(obj))):
            twin = kind._make_subclass(kind, obj.detach(), obj.requires_grad)
            vars(twin).update(_unmarked(vars(obj)))
            return self._as(twin)
        for base in kind.__mro__:
            describe = _LIBRARY_TYPES.get((base.__module__.partition(".")[0], base.__name__))
            if describe:
                return described, (base.__name__,), describe(obj)
        if (description := _code.describe(obj)) is not None:
            return described, description[:1], description[1:]
        return super().reduce(obj)

    def _as(self, original: Any) -> Any:
        """Reduces to what `original` does, even if that goes by name."""
        reduced = self.reducer_override(original)
        return original.__reduce_ex__(5) if reduced is NotImplemented else reduced


def _is_mark(name: object) -> bool:
    """Whether `torch.compile` left this attribute on a module or its tensors."""
    return isinstance(name, str) and name.startswith(("_dynamo_", "_is_torch_compile"))


def _unmarked(state: Any) -> Any:
    return {k: v for k, v in state.items() if not _is_mark(k)} if type(state) is dict else state


def _module(module: Any) -> Any:
    """It is described, since pickle lets no wrapper reduce to an instance of another class."""
    return tuple(map(_unmarked, module.__reduce_ex__(5)[:3]))


def _tokenizer(tokenizer: Any) -> Any:
    """transformers sets its backend's truncation and padding anew for each call."""
    scratch = "cache", "deprecation_warnings", "name_or_path", "init_kwargs", "verbose"
    state = {key: value for key, value in tokenizer.__getstate__().items() if key not in scratch}
    if backend := state.get("_tokenizer"):
        state["_tokenizer"] = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    if "sp_model_proto" in state:
        state.pop("vocab_file", None)
    return type(tokenizer), state


def _language(nlp: Any) -> Any:
    """spaCy adds each word that it meets to its vocabulary."""
    vocab = nlp.vocab
    tables = vocab.vectors.to_bytes(exclude=["strings"]), vocab.lookups.to_bytes()
    return type(nlp), nlp.to_bytes(exclude=["vocab", "tokenizer"]), nlp.tokenizer, tables


_LIBRARY_TYPES: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("_regex", "Pattern"): lambda pattern: (pattern.pattern, pattern.flags, pattern.named_lists),
    ("spacy", "Language"): _language,
    ("spacy", "Tokenizer"): lambda tokenizer: tokenizer.to_bytes(exclude=["vocab"]),
    ("tiktoken", "Encoding"): lambda code: (
        code._pat_str,
        code._mergeable_ranks,
        code._special_tokens,
    ),
    ("tokenizers", "Tokenizer"): lambda tokenizer: json.loads(tokenizer.to_str()),
    ("torch", "Generator"): lambda generator: (generator.device.type, generator.get_state()),
    ("torch", "Module"): _module,
    ("transformers", "PreTrainedTokenizerBase"): _tokenizer,
}
