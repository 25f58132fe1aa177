"""What the objects of particular libraries consist of, without their caches and scratch state."""

import contextlib
import dataclasses
import inspect
import json
import typing
from collections.abc import Callable, Iterator
from typing import Any

from .behaviour import dict_orders


def is_mark(name: object) -> bool:
    """Whether `torch.compile` left this attribute on a module or its tensors."""
    return isinstance(name, str) and name.startswith(("_dynamo_", "_is_torch_compile"))


def unmarked(state: Any) -> Any:
    return {k: v for k, v in state.items() if not is_mark(k)} if type(state) is dict else state


def _module(module: Any) -> Any:
    """A module is described, since pickle lets no wrapper reduce to another class's instance."""
    if "parametrizations" in vars(module).get("_modules", ()):
        # Its class is made for it alone, and refuses to be pickled.
        parts: Any = type(module).__base__, unmarked(vars(module))
    else:
        parts = map(unmarked, module.__reduce_ex__(5)[:3])
    return *parts, *_ties(module), *dict_orders([module])


def _ties(module: Any) -> list[tuple[str, Any]]:
    """Which of its weights are one tensor, or lie in one place, as one part or none."""
    first, ties = dict[object, int](), []
    for place, weight in enumerate(_weights(module, ())):
        keys: list[object] = [id(weight)]
        with contextlib.suppress(RuntimeError, ValueError):  # It is sparse, or yet to be made.
            keys += [(weight.device, weight.data_ptr())] if weight.data_ptr() else []
        earlier = [first.setdefault(key, place) for key in keys]
        ties += [(place, earlier)] if min(earlier) < place else []
    return [("ties", ties)] if ties else []


def _weights(module: Any, outer: tuple[int, ...]) -> Iterator[Any]:
    """Each as often as it is used, which torch's own methods cannot do if there is a cycle."""
    tables = vars(module) if module is not None and id(module) not in outer else {}
    for name in "_parameters", "_buffers":
        yield from (it for _, it in tables.get(name, {}).items() if it is not None)
    for _, inner in tables.get("_modules", {}).items():
        yield from _weights(inner, (*outer, id(module)))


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


def _vectoriser(vectoriser: Any) -> Any:
    """scikit-learn notes the address of the stop words that it has checked."""
    state = {key: it for key, it in vectoriser.__getstate__().items() if key != "_stop_words_id"}
    return type(vectoriser), state


def _validated_call(call: Any) -> Any:
    """Such a call also holds its caller's namespace, in which it looks up the annotations."""
    try:
        hints = typing.get_type_hints(call.function, include_extras=True)
    except NameError as error:
        raise TypeError(f"an annotation of {call.qualname} cannot be looked up: {error}") from error
    types = [(name, _type(it)) for name, it in hints.items()]
    return call.function, types, call.validate_return, call.config_wrapper.config_dict


def _pandas(obj: Any) -> Any:
    from . import frames

    return frames.describe(obj)


def _arrow(obj: Any) -> Any:
    from . import arrow

    return arrow.describe(obj)


def fields_of(kind: type) -> list[tuple[Any, ...]]:
    """What a class declares, whose types a program may read, as to parse by them."""
    members = vars(kind)
    # pydantic takes them out of the class, with the types and defaults that they name.
    if fields := members.get("__pydantic_fields__"):
        return list(fields.items())
    if fields := members.get("__dataclass_fields__") or members.get("__attrs_attrs__"):
        listed = fields.values() if type(fields) is dict else fields
        return [(it.name, _type(it.type), dict(it.metadata)) for it in listed]
    with contextlib.suppress(NameError):
        return [(name, _type(it)) for name, it in inspect.get_annotations(kind).items()]
    return []


def _type(annotation: Any) -> Any:
    """Without what `typing` notes as it evaluates one."""
    if (origin := typing.get_origin(annotation)) is not None:
        return _type(origin), *map(_type, typing.get_args(annotation))
    if type(annotation) is list:
        return list(map(_type, annotation))
    if type(annotation) is dataclasses.InitVar:
        return "InitVar", _type(annotation.type)
    if type(annotation) is typing.NewType:
        return annotation.__name__, _type(annotation.__supertype__)
    is_form = type(annotation).__module__ in ("typing", "dataclasses", "annotationlib")
    if is_form and not isinstance(annotation, type):
        return getattr(annotation, "__forward_arg__", None) or str(annotation).partition(" at ")[0]
    return annotation


#: By a class's top-level package and its name, what describes an instance. It may leave one to
#: pickle, by giving `NotImplemented`.
LIBRARY_TYPES: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("_regex", "Pattern"): lambda pattern: (pattern.pattern, pattern.flags, pattern.named_lists),
    ("pandas", "DataFrame"): _pandas,
    ("pandas", "ExtensionArray"): _pandas,
    ("pandas", "Index"): _pandas,
    ("pandas", "Series"): _pandas,
    ("pyarrow", "Array"): _arrow,
    ("pyarrow", "ChunkedArray"): _arrow,
    ("pyarrow", "RecordBatch"): _arrow,
    ("pyarrow", "Table"): _arrow,
    ("pydantic", "ValidateCallWrapper"): _validated_call,
    ("sklearn", "_VectorizerMixin"): _vectoriser,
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
