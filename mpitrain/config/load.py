"""From a YAML file and KEY=VALUE overrides to a Config, with errors that name the line or the override.

The schema decides how a value is read, not YAML's guess: `run_dir: 007` is text, `lr: 1e-3` a number.
"""

import difflib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from mpitrain.config import keys, yaml_file
from mpitrain.config.schema import Config
from mpitrain.errors import InputError

PLACEHOLDER = "???"
"""Stands for a required value in the config that `mpitrain config` prints without a file."""

_NULLS = {"", "~", "null"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE = re.compile(r"[-+]?[0-9]{1,30}")
_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_ERRORS_SHOWN = 5


class _Setting(NamedTuple):
    value: Any
    place: str


_Settings = dict[str, _Setting]
_Locate = Callable[[yaml.Node], str]


def load_config(path: Path | str | None, overrides: Sequence[str] = ()) -> Config:
    """Read a config file, or start from the defaults, and apply `KEY=VALUE` overrides in their order."""
    settings = _read(path, overrides)
    return _validate({key: found for key, found in settings.items() if found.value != PLACEHOLDER}, path)


def load_template(path: Path | str | None, overrides: Sequence[str] = ()) -> Config:
    """As `load_config`, but required values may be placeholders, and are so when there is no file."""
    required = [
        key for key, field in keys.all_keys().items() if field.is_required() and not keys.section_of(field)
    ]
    placeholders = {key: _Setting(PLACEHOLDER, "") for key in required if path is None}
    return _validate(placeholders | _read(path, overrides), path)


def _read(path: Path | str | None, overrides: Sequence[str]) -> _Settings:
    settings: _Settings = {}
    if path is not None and (document := yaml_file.read(Path(path))):
        settings |= _flatten("", document, lambda node: f"{path}:{node.start_mark.line + 1}")
    for override in overrides:
        settings |= _read_override(override)
    return settings


def _read_override(override: str) -> _Settings:
    key, equals, text = (part.strip() for part in override.partition("="))
    place = f"override {_short(override)}"
    if not (key and equals):
        raise InputError(f"{place}: not KEY=VALUE. Write it without spaces, such as batch.size=64.")
    _check_known(key, place)
    node: yaml.Node | None
    if keys.scalar_types(keys.all_keys()[key].annotation) - {NoneType} == {str} and not _is_yaml(key, text):
        # The shell has done the quoting, and a path may hold `#`, `:` or `*`.
        node = yaml.ScalarNode("", text)
    else:
        node = yaml_file.parse(text, place, lines=False)
    return _settings_of(key, node or yaml.ScalarNode("", ""), place, lambda _: place)


def _is_yaml(key: str, text: str) -> bool:
    is_list = text.startswith("[") and _takes_list(key) and not os.path.isdir(text)
    return is_list or text.startswith(("'", '"'))


def _takes_list(key: str) -> bool:
    return any(get_origin(kind) is tuple for kind in keys.alternatives(keys.all_keys()[key].annotation))


def _flatten(section: str, node: yaml.Node, locate: _Locate) -> _Settings:
    """A section's settings by their dotted keys. The file may use dotted keys itself."""
    if not isinstance(node, yaml.MappingNode):
        raise InputError(
            f"{locate(node)}: expected `key: value` lines{f' under {section!r}' if section else ''}, "
            f"with a space after the colon, but found {_found(node)}."
        )
    merged: _Settings = {}
    settings: _Settings = {}
    places: dict[str, str] = {}
    for name, value in node.value:
        place = locate(name)
        if not isinstance(name, yaml.ScalarNode):
            raise InputError(f"{place}: {_found(name)} is not a key. Write `key: value`.")
        if name.value == "<<":
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = _flatten(section, source, locate) | merged
            continue
        key = f"{section}.{name.value}" if section else name.value
        _check_known(key, place)
        found = _settings_of(key, value, place, locate)
        for given, where in ({key: place} | {inner: found[inner].place for inner in found}).items():
            if given in places:
                raise InputError(f"{where}: {given!r} is given twice, first at {places[given]}. Keep one.")
            places[given] = where
        settings |= found
    return merged | settings


def _settings_of(key: str, node: yaml.Node, place: str, locate: _Locate) -> _Settings:
    field = keys.all_keys()[key]
    if keys.section_of(field):
        if _is_null(node):
            return {}
        if isinstance(node, yaml.ScalarNode) and ":" not in node.value:
            inner = [other for other in keys.all_keys() if other.rpartition(".")[0] == key]
            raise InputError(f"{place}: {key!r} is a section, not a value. Set its keys: {', '.join(inner)}.")
        return _flatten(key, node, locate)
    value = _value(node, keys.scalar_types(field.annotation), f"{place}: {key}")
    kind, *others = keys.alternatives(field.annotation)
    if not others and get_args(kind)[-1:] == (...,) and not isinstance(value, list):
        value = [] if value is None else [value]
    return {key: _Setting(value, place)}


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value.lower() in _NULLS


def _value(node: yaml.Node, types: set[type], place: str) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, types, place) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        raise InputError(f"{place}: this key takes a value, not keys of its own. Check the indentation.")
    if not isinstance(node, yaml.ScalarNode) or _is_null(node) or not node.value:
        return None
    text: str = node.value
    if bool in types and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if types & {int, float}:
        digits = re.sub("(?<=[0-9])_(?=[0-9])", "", text)
        if _WHOLE.fullmatch(digits):
            return int(digits)
        if _DECIMAL.fullmatch(digits):
            return float(digits)
    if re.search("[\0\ufffd\ud800-\udfff]", text):
        raise InputError(f"{place}: the value is not UTF-8 text. Save it as UTF-8.")
    if not node.style and text.startswith(("“", "”", "‘", "’", "„", "«")):
        raise InputError(
            f"{place}: typographic quotes would be part of the value. Use straight ones, or none."
        )
    if not node.style and node.start_mark and node.start_mark.line != node.end_mark.line:
        raise InputError(f"{place}: the value runs on into the next line. Check that line's indentation.")
    return os.path.expanduser(text) if text.startswith("~/") else text


def _check_known(key: str, place: str) -> None:
    if key in keys.all_keys():
        return
    fix = "`mpitrain config` lists every key."
    if meant := keys.suggest(key[:100]):
        fix = f"Did you mean {' or '.join(map(repr, meant))}?"
    raise InputError(f"{place}: unknown key {_short(key)}. {fix}")


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _found(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return _short(node.value)
    return "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"


def _validate(settings: _Settings, path: Path | str | None) -> Config:
    tree: dict[str, Any] = {}
    # Sections with a required key exist even when empty, so that the error names that key.
    values: dict[str, Any] = {
        key: {} for key, field in keys.all_keys().items() if field.is_required() and keys.section_of(field)
    }
    for key, value in (values | {key: setting.value for key, setting in settings.items()}).items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        problems = list(_problems(error.errors(), settings, "config" if path is None else str(path)))
    else:
        if not (problems := list(_extreme_numbers(settings))):
            return config
    if len(problems) > _ERRORS_SHOWN:
        problems[_ERRORS_SHOWN:] = [f"(and {len(problems) - _ERRORS_SHOWN} more)"]
    raise InputError("\n".join(problems))


def _extreme_numbers(settings: _Settings) -> Iterator[str]:
    """This check is outside the schema, so that it never refuses a stored checkpoint or model."""
    for key, (value, place) in settings.items():
        smallest, largest = keys.number_range(key)
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, int | float) and number and not smallest <= abs(number) <= largest:
                bound = f"at most {largest:.10g}" if abs(number) > largest else f"at least {smallest:g}"
                yield f"{place}: {key}: {number} is out of range. Its magnitude must be {bound}."


def _problems(errors: list[ErrorDetails], settings: _Settings, file: str) -> Iterator[str]:
    """One line per key, though pydantic reports once for each member of a union."""
    by_key: dict[str, list[ErrorDetails]] = {}
    for error in errors:
        prefixes = [".".join(map(str, error["loc"][:end])) for end in range(len(error["loc"]), 0, -1)]
        by_key.setdefault(next((key for key in prefixes if key in keys.all_keys()), ""), []).append(error)
    for key, found in by_key.items():
        if found[0]["type"] == "value_error":
            message = found[0]["msg"].removeprefix("Value error, ").rstrip(".") + "."
            if not re.match(r"[\w.]+: ", message):
                message = f"{key}: {message}"
            # The key that the message starts with may be at its default: then another one is the cause.
            named = [word for word in re.findall(r"\w+(?:\.\w+)+", message) if word in settings]
            nearby = [other for other in settings if key and other.startswith(key)]
            related = named or sorted(nearby, key=lambda other: -message.rfind(other.rpartition(".")[2]))
            yield f"{settings[related[0]].place if related else file}: {message}"
        elif key in settings:
            yield f"{settings[key].place}: {key}: {_wrong_value(key, settings[key].value, found)}"
        else:
            yield f"{file}: {key} is required. Set it in the file, or add {key}=... to the command."


def _wrong_value(key: str, value: Any, errors: list[ErrorDetails]) -> str:
    annotation = keys.all_keys()[key].annotation
    bounds = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
    for error in errors:
        for name, limit in error.get("ctx", {}).items():
            if name in bounds:
                return f"{_short(error['input'])} is out of range. It must be {bounds[name]} {limit:g}."
    fix = f"Give {keys.describe(annotation)}."
    if value in (None, ""):
        return f"the value is missing. {fix}"
    if close := difflib.get_close_matches(str(value)[:100].lower(), keys.choices(annotation), 1):
        fix += f" Did you mean {close[0]!r}?"
    elif re.fullmatch(r"[-+]?[0-9.]+,[0-9,.]+", str(value)) and not _takes_list(key):
        fix += " Write numbers with a decimal point and without commas."
    return f"{_short(value)} is not allowed. {fix}"
