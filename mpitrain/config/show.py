"""A Config as YAML with comments, which loads back to an equal Config."""

import math
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from mpitrain.config import keys
from mpitrain.config.load import PLACEHOLDER
from mpitrain.config.section import Section

WIDTH = 100


def dump_config(config: Section) -> str:
    return "\n".join(_lines(config, "")) + "\n"


def _lines(section: Section, indent: str) -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        comment = " ".join(
            (field.description or (isinstance(value, Section) and value.__doc__) or "").split()
        )
        if not all(re.search(rf"\b{choice}\b", comment) for choice in keys.choices(field.annotation)):
            comment += f" Takes {keys.describe(field.annotation)}."
        if value == PLACEHOLDER:
            comment += " Required."
        if isinstance(value, Section) and not indent:
            yield ""
        yield from textwrap.wrap(
            comment.strip(), WIDTH, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# "
        )
        if isinstance(value, Section):
            yield f"{indent}{name}:"
            yield from _lines(value, indent + "  ")
        else:
            yield f"{indent}{name}: {format_value(value)}"


def format_value(value: Any) -> str:
    """One line that any YAML reader takes for this value."""
    if isinstance(value, Path):
        value = str(value)
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, str) and (not re.fullmatch(r"[\w./][\w./+-]*", value) or value.lower() == "null"):
        return yaml.safe_dump(
            value, default_style='"', allow_unicode=value.isprintable(), width=math.inf
        ).strip()
    return yaml.safe_dump(value, allow_unicode=True, width=math.inf).splitlines()[0]
