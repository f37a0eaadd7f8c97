"""YAML as people save it, parsed into nodes that know their lines. No value is interpreted here."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from mpitrain.errors import InputError

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000
MAX_LEVELS = 20
MAX_VALUE_LENGTH = 4096

_BLANK = "[ \t\u00a0]"
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}


class _Composer(yaml.BaseLoader):
    """Limits the document's size. It counts the values behind each alias without expanding it."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = self._levels = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self._values

        def refuse(problem: str) -> yaml.YAMLError:
            return _Refused(problem=problem, problem_mark=event.start_mark)

        self._levels += 1
        if self._levels > MAX_LEVELS:
            raise refuse(f"nested more than {MAX_LEVELS} levels deep. No config needs that.")
        node: Any = super().compose_node(parent, index)
        self._levels -= 1
        if isinstance(event, yaml.AliasEvent):
            if id(node) not in self._sizes:
                raise refuse("this alias refers to a value that contains it. Write the value out.")
            self._values += self._sizes[id(node)]
        else:
            self._values += 1
            self._sizes[id(node)] = self._values - before
        if self._values > MAX_VALUES:
            raise refuse(f"more than {MAX_VALUES:,} values, with aliases written out. No config needs that.")
        if node.tag not in _PLAIN_TAGS:
            raise refuse(
                f"the tag {node.tag.replace('tag:yaml.org,2002:', '!!')} is not read. Give a plain value."
            )
        if isinstance(node, yaml.ScalarNode) and len(node.value) > MAX_VALUE_LENGTH:
            raise refuse(f"a value of more than {MAX_VALUE_LENGTH:,} characters. Is this a config?")
        return node


class _Refused(yaml.MarkedYAMLError):
    """Valid YAML that a config may not hold."""


def parse(text: str, name: str, *, lines: bool = True) -> yaml.Node | None:
    """The document in `text`, or None for an empty one. Errors start with `name`, and the line if asked."""
    try:
        composer = _Composer(text)
        document = None
        while composer.check_node():
            node = composer.get_node()
            if isinstance(node, yaml.ScalarNode) and not node.value:
                continue
            if document and node:
                raise _Refused(problem="a second document. Remove the `---`.", problem_mark=node.start_mark)
            document = node
        return document
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        problem = f"the control character U+{error.character:04X}. Save the config as plain UTF-8 text."
    except yaml.MarkedYAMLError as error:
        line, problem = _explain(error)
    except (ValueError, OverflowError):
        line, problem = composer.line, "an escape that is no character. Use single quotes around backslashes."
    raise InputError(f"{name}:{line + 1}: {problem}" if lines else f"{name}: {problem}")


def _explain(error: yaml.MarkedYAMLError) -> tuple[int, str]:
    problem, context = error.problem or "", error.context or ""
    # For an unclosed quote or bracket, report the line where it opened.
    left_open = "end of stream" in problem or "<stream end>" in problem or "simple key" in context
    mark = (error.context_mark if left_open or "flow" in context else None) or error.problem_mark
    line = mark.line if mark else 0
    if isinstance(error, _Refused):
        return line, problem
    if "double-quoted" in context and not left_open:
        fix = "Use single quotes around backslashes."
    elif "quoted" in context or "flow" in context:
        fix = "Check the quotes, brackets and commas."
    else:
        fix = "Write `key: value`, indent a section's keys alike, and quote a value with special characters."
    return line, f"not valid YAML ({problem}). {fix}"


def _plain_blanks(text: str, path: Path) -> str:
    """Turn the tabs and no-break spaces that lay a file out into the spaces that YAML wants."""
    lines, indented_with = [], set()
    for number, line in enumerate(re.split("\r*\n|\r", text.rstrip("\x1a")), 1):
        # A config that was pasted from Markdown may still have its fences.
        content = "" if re.fullmatch(r"```\w*\s*", line) else line.lstrip(" \t\u00a0")
        indent = line[: len(line) - len(content)].replace("\u00a0", " ") if content else ""
        if content and not content.startswith("#"):
            indented_with |= set(indent)
            if len(indented_with) > 1:
                raise InputError(
                    f"{path}:{number}: the file is indented with both tabs and spaces, "
                    "so its sections are ambiguous. Use spaces."
                )
        # Odd pieces are quoted, and stay as they are.
        pieces = re.split(r"""("[^"]*"|'[^']*')""", content)
        pieces[::2] = [re.sub(_BLANK, " ", piece) for piece in pieces[::2]]
        lines.append(indent.replace("\t", "  ") + "".join(pieces))
    return "\n".join(lines)


def read(path: Path) -> yaml.Node | None:
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except IsADirectoryError:
        inside = path / "config.yaml"
        fix = f"Did you mean {inside}?" if inside.is_file() else "Give a YAML file."
        raise InputError(f"{path}: a directory, not a config. {fix}") from None
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. `mpitrain config` prints a config to start from.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES // 1024} KiB. Is this a config?")
    # YAML and JSON tell UTF-8, -16 and -32 apart in one way. Other bytes do no harm in a comment.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    return parse(_plain_blanks(text, path), str(path))
