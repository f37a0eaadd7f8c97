"""What the schema says about a dotted key: whether it exists, what it takes, and which keys resemble it."""

import difflib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from mpitrain.config.schema import Config
from mpitrain.config.section import Section

# Any finite value works for these, and a huge one usually means "never".
_ONLY_COMPARED = {
    "seed",
    *("optim.clip", "optim.halve_every", "optim.patience", "parallel.timeout", "server.max_staleness"),
    *("train.check_every", "train.checkpoint_every", "train.log_every", "train.timing_every"),
    *("train.check_frames", "train.keep_checkpoints", "train.average", "train.time_limit"),
    *("train.max_skips", "train.max_rollbacks"),
}
# Where 32 bits are too few, or enough to overflow the size of an array or exhaust the machine's threads.
_LARGEST = {
    **dict.fromkeys(("train.steps", "optim.schedule_steps"), 10**38),
    **dict.fromkeys(("sampling.max_age", "sampling.utterances", "sampling.interval"), 10**18),
    **dict.fromkeys(("batch.size", "batch.frames", "simulate.workers"), 10**6),
    **dict.fromkeys(("model.width", "model.dim", "loss.dplda.dim", "loss.multiclass.subcentres"), 10**5),
    "parallel.threads": 4096,
}


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if inner := section_of(field):
            yield from _walk(inner, f"{prefix}{name}.")


@functools.cache
def all_keys() -> dict[str, FieldInfo]:
    """Sections and their keys, in the schema's order."""
    return dict(_walk(Config, ""))


def section_of(field: FieldInfo) -> type[Section] | None:
    kind = field.annotation
    return kind if isinstance(kind, type) and issubclass(kind, Section) else None


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, without their constraints."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in alternatives(member)]
    return [annotation]


def scalar_types(annotation: Any) -> set[type]:
    """The types of the single values that a key takes, alone or in a list."""
    found: set[type] = set()
    for kind in alternatives(annotation):
        if get_origin(kind) is Literal:
            found |= {type(choice) for choice in get_args(kind)}
        elif get_origin(kind):
            found = found.union(*(scalar_types(item) for item in get_args(kind) if item is not ...))
        else:
            found.add(str if kind is Path else kind)
    return found


def choices(annotation: Any) -> list[str]:
    kinds = alternatives(annotation)
    return [str(choice) for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]


def describe(annotation: Any) -> str:
    """What a key takes, for people: `a whole number or null`."""
    nouns = {int: "a whole number", float: "a number", str: "text", Path: "a path", NoneType: "null"}
    words = choices(annotation)
    for kind in alternatives(annotation):
        if kind is bool:
            words += ["true", "false"]
        elif get_origin(kind) is tuple:
            items = ["…" if item is ... else describe(item) for item in get_args(kind)]
            words.append(f"[{', '.join(items)}]")
        elif get_origin(kind) is not Literal:
            words.append(nouns.get(kind, "another kind of value"))
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else words[0]


def number_range(key: str) -> tuple[float, float]:
    """The smallest and largest magnitude, other than 0, that the arithmetic behind a key can hold."""
    if key in _ONLY_COMPARED:
        return 0, sys.float_info.max
    if float in scalar_types(all_keys()[key].annotation):
        return 1e-38, 1e38  # float32
    return 0, _LARGEST.get(key, 2**31 - 1)


def suggest(key: str) -> list[str]:
    """The known keys that an unknown one may stand for: misspelt, in another case, or in another section."""
    known = all_keys()
    key = key.lower().replace("-", "_").replace(" ", "_")
    section, _, name = key.rpartition(".")
    siblings = {other.rpartition(".")[2]: other for other in known if other.rpartition(".")[0] == section}
    spelt_alike = [other for other in known if other.replace("_", ".") == key.replace("_", ".")]
    elsewhere = [other for other in known if other.rpartition(".")[2] == name]
    return (
        spelt_alike
        or [siblings[close] for close in difflib.get_close_matches(name, siblings, 1, 0.74)]
        or sorted(elsewhere, key=lambda other: not other.startswith(section))[:3]
        or [siblings[close] for close in difflib.get_close_matches(name, siblings, 1)]
        or ([] if section in known else difflib.get_close_matches(key, known, 1, 0.7))
    )
