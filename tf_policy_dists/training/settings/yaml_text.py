"""Turns a YAML file into plain data, safely and within limits of size, and data into YAML."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml.composer import Composer, MaxDepthExceededError
from ruamel.yaml.reader import Reader, ReaderError

from tf_policy_dists.training.settings.section import DOTTED_THOUSANDS

MAX_BYTES = 256 * 1024
MAX_VALUES = 100_000
MAX_DEPTH = 20
# Bounds the time of parsing. No real file fits this many values into MAX_BYTES.
MAX_WRITTEN_VALUES = 30_000

# The values of these keys are names, so `run_id: 007` must not become the number 7.
_KEY_OF_NAME = re.compile("name|behavior|run_id|results_dir|initialize_from|init_path|demo_path")
_TAG = "tag:yaml.org,2002:"
_TAGS_OF_LOOKALIKES = {_TAG + kind for kind in ("int", "float", "bool", "timestamp")}


def read_yaml(path: Path) -> Any:
    """Returns the data in the file `path`. Keys and names stay text, however they look."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES // 1024} kB, the limit for a settings file.")
    try:
        text = content.decode(Reader(content).encoding or "utf-8")
    except ReaderError as error:
        raise ValueError(
            f"Can't read {path}: it isn't plain UTF-8 text, at position {error.position} "
            f"({error.reason}). Save it as UTF-8."
        ) from None
    return parse_yaml(text, str(path), keys_are_text=True, max_values=MAX_WRITTEN_VALUES)


def parse_yaml(
    text: str, source: str, keys_are_text: bool = False, max_values: int = MAX_VALUES
) -> Any:
    """Returns the data in `text`. An error names `source` as the place of the fault."""
    yaml = _yaml()
    yaml.Composer = _CountingComposer
    yaml.composer.max_values, yaml.composer.warn_double_anchors = max_values, False
    try:
        root = yaml.compose(_with_plain_spaces(text))
        for mapping in _mappings_within_limits(root):
            _check_for_repeats(mapping)
            if keys_are_text:
                mapping.value = [(_as_text(key), _value_of(key, x)) for key, x in mapping.value]
        return None if root is None else _yaml().constructor.construct_document(root)
    except MaxDepthExceededError:
        raise ValueError(f"Can't read {source}: it nests deeper than {MAX_DEPTH} levels.") from None
    except (YAMLError, ValueError, TypeError, KeyError) as error:
        reason = str(error).replace('in "<unicode string>", ', "at ")
        raise ValueError(f"Can't read {source} as YAML: {reason}") from None


def as_yaml(data: Any) -> str:
    """Returns `data` as block-style YAML."""
    text = io.StringIO()
    _yaml().dump(data, text)
    return text.getvalue()


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth, yaml.default_flow_style = MAX_DEPTH, False
    return yaml


class _CountingComposer(Composer):
    """Stops parsing at the first value over the limit."""

    max_values, _count = MAX_VALUES, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._count += 1
        if self._count > self.max_values:
            raise ValueError(f"it holds more than {self.max_values:,} keys and values.")
        return super().compose_node(parent, index)


def _with_plain_spaces(text: str) -> str:
    """Replaces tabs, which the parser allows nowhere, and no-break spaces outside a name."""
    is_json = text.lstrip("\ufeff \t\r\n").startswith("{")
    if not is_json and (tab := re.search(r"^ *\t[ \t]*[^\s#]", text, re.MULTILINE)):
        line = text.count("\n", 0, tab.start()) + 1
        raise ValueError(f"line {line} is indented with a tab. Indent with spaces.")
    return re.sub(r"\t|(?<!\w)\xa0|\xa0(?!\w)", " ", text)


def _mappings_within_limits(root: Any) -> list[MappingNode]:
    """Counts values with aliases expanded, since a few lines of anchors can stand for billions."""
    waiting, mappings, count = [(root, 0)], [], 0
    while waiting:
        node, depth = waiting.pop()
        count += 1
        if depth > MAX_DEPTH:
            raise MaxDepthExceededError
        if count > MAX_VALUES:
            raise ValueError(f"it expands to more than {MAX_VALUES} values.")
        if isinstance(node, MappingNode):
            mappings.append(node)
            waiting.extend((part, depth + 1) for pair in node.value for part in pair)
        elif isinstance(node, SequenceNode):
            waiting.extend((item, depth + 1) for item in node.value)
    return mappings


def _check_for_repeats(mapping: MappingNode) -> None:
    """The parser has such a check, but skips it for a block with a merge key, `<<`."""
    seen: dict[str, ScalarNode] = {}
    for key, _ in mapping.value:
        if isinstance(key, ScalarNode) and (first := seen.setdefault(key.value, key)) is not key:
            raise ValueError(
                f"lines {first.start_mark.line + 1} and {key.start_mark.line + 1} have the "
                f"duplicate key {key.value!r}. Merge them, or remove one."
            )


def _value_of(key: Any, value: Any) -> Any:
    """The node `value`, marked as text if reading it as a number could change its meaning."""
    if not isinstance(value, ScalarNode):
        return value
    if not (isinstance(key, ScalarNode) and _KEY_OF_NAME.fullmatch(key.value)):
        # 500.000 may mean 500 or 500000. It stays text, so that an integer setting can refuse it.
        return _as_text(value) if DOTTED_THOUSANDS.match(value.value) else value
    if value.style != "'" and re.search("^[\u201c\u2018\u201e]|[\x00-\x1f]", value.value):
        raise ValueError(
            f"on line {value.start_mark.line + 1}, {key.value} reads as {value.value!r}. Put a "
            "name or a Windows path in single quotes, not in double or typographic quotes."
        )
    return _as_text(value)


def _as_text(node: Any) -> Any:
    # A new node, because an alias may share the old one with a setting that is a number.
    is_lookalike = isinstance(node, ScalarNode) and node.tag in _TAGS_OF_LOOKALIKES
    return ScalarNode(_TAG + "str", node.value, node.start_mark) if is_lookalike else node
