"""What the objects of particular libraries consist of, without their caches and scratch state."""

import json
from collections.abc import Callable
from typing import Any


def is_mark(name: object) -> bool:
    """Whether `torch.compile` left this attribute on a module or its tensors."""
    return isinstance(name, str) and name.startswith(("_dynamo_", "_is_torch_compile"))


def unmarked(state: Any) -> Any:
    return {k: v for k, v in state.items() if not is_mark(k)} if type(state) is dict else state


def _module(module: Any) -> Any:
    """It is described, since pickle lets no wrapper reduce to an instance of another class."""
    return tuple(map(unmarked, module.__reduce_ex__(5)[:3]))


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


def _pandas(obj: Any) -> Any:
    from . import frames

    return frames.describe(obj)


def _arrow(obj: Any) -> Any:
    from . import arrow

    return arrow.describe(obj)


def fields_of(kind: type) -> list[tuple[Any, ...]]:
    """pydantic takes a model's fields out of its class, with the types and defaults they name."""
    fields = vars(kind).get("__pydantic_fields__") or {}
    return [(name, field) for name, field in fields.items()]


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
