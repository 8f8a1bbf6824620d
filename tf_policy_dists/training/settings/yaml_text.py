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
# The parser's time goes by values, and no real file has this many in MAX_BYTES.
MAX_WRITTEN_VALUES = 30_000

# The values of these keys are names, so `run_id: 007` must not become the number 7.
_KEYS_OF_NAMES = (
    "name",
    "behavior",
    "run_id",
    "results_dir",
    "initialize_from",
    "init_path",
    "demo_path",
)
# `max_steps: 500.000` may mean 500 or 500000. It is kept as text, which a count then refuses.
_KEYS_OF_COUNTS = re.compile(
    r"(max_|buffer_init_|save_|swap_)?steps|(batch|buffer)_size|(checkpoint_)?interval"
    r"|summary_freq|time_horizon"
)
# Slips that the parser's own message doesn't explain.
_HINTS = {
    r"^```": "is a Markdown fence. Remove it.",
    r"^ *\w+:[^\s:/\\]": "needs a space after its colon.",
    r'^(?>[^#\n]*?: +").*\\': (
        "has a backslash in double quotes. Put a Windows path in single quotes."
    ),
}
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
        root = yaml.compose(_without_tabs(_with_plain_spaces(text)))
        for mapping in _mappings_within_limits(root):
            _check_for_repeats(mapping)
            if keys_are_text:
                _keep_names_as_text(mapping)
        return None if root is None else _yaml().constructor.construct_document(root)
    except MaxDepthExceededError:
        raise ValueError(f"Can't read {source}: it nests deeper than {MAX_DEPTH} levels.") from None
    except (YAMLError, ValueError, TypeError, KeyError) as error:
        reason = str(error).replace('in "<unicode string>", ', "at ")
        raise ValueError(f"Can't read {source} as YAML: {reason}{_hint(text)}") from None


def as_yaml(data: Any) -> str:
    """Returns `data` as block-style YAML."""
    text = io.StringIO()
    _yaml().dump(data, text)
    return text.getvalue()


class _CountingComposer(Composer):
    """Stops parsing at the first value over the limit."""

    max_values = MAX_VALUES
    _count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._count += 1
        if self._count > self.max_values:
            raise ValueError(f"it holds more than {self.max_values:,} keys and values.")
        return super().compose_node(parent, index)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth, yaml.default_flow_style = MAX_DEPTH, False
    return yaml


def _hint(text: str) -> str:
    for pattern, hint in _HINTS.items():
        if slip := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, slip.start()) + 1
            return f"\nLine {line} {hint}"
    return ""


def _with_plain_spaces(text: str) -> str:
    """Text copied from a web page has no-break spaces. Only those inside a name are kept."""
    return re.sub(r"(?<!\w)\xa0|\xa0(?!\w)", " ", text)


def _without_tabs(text: str) -> str:
    """YAML allows tabs everywhere but in a block's indentation. The parser allows them nowhere."""
    is_json = text.lstrip("\ufeff \t\r\n").startswith("{")
    if not is_json and (tab := re.search(r"^ *\t[ \t]*[^\s#]", text, re.MULTILINE)):
        line = text.count("\n", 0, tab.start()) + 1
        raise ValueError(f"line {line} is indented with a tab. Indent with spaces.")
    return text.replace("\t", " ")


def _mappings_within_limits(root: Any) -> list[MappingNode]:
    """Counts values with aliases expanded, since a few lines of anchors can stand for billions."""
    waiting, mappings, count = [(root, 0)], [], 0
    while waiting:
        node, depth = waiting.pop()
        count += 1
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests deeper than {MAX_DEPTH} levels.")
        if count > MAX_VALUES:
            raise ValueError(f"it expands to more than {MAX_VALUES} values.")
        if isinstance(node, MappingNode):
            mappings.append(node)
            waiting.extend((part, depth + 1) for pair in node.value for part in pair)
        elif isinstance(node, SequenceNode):
            waiting.extend((item, depth + 1) for item in node.value)
    return mappings


def _check_for_repeats(mapping: MappingNode) -> None:
    """The parser's own error for this advises on its Python API, which is no help to a user."""
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if isinstance(key, ScalarNode):
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ValueError(
                    f"lines {lines[key.value]} and {line} have the duplicate key {key.value!r}. "
                    "Merge them, or remove one. ML-Agents would drop the first."
                )
            lines[key.value] = line


def _keep_names_as_text(mapping: MappingNode) -> None:
    def as_text(node: Any) -> Any:
        # A new node, because an alias may share the old one with a setting that is a number.
        is_lookalike = isinstance(node, ScalarNode) and node.tag in _TAGS_OF_LOOKALIKES
        return ScalarNode(_TAG + "str", node.value, node.start_mark) if is_lookalike else node

    def as_read(key: Any, value: Any) -> Any:
        if not (isinstance(key, ScalarNode) and isinstance(value, ScalarNode)):
            return value
        if key.value in _KEYS_OF_NAMES:
            _check_name(key.value, value)
            return as_text(value)
        is_ambiguous = _KEYS_OF_COUNTS.fullmatch(key.value) and DOTTED_THOUSANDS.match(value.value)
        return as_text(value) if is_ambiguous else value

    mapping.value = [(as_text(key), as_read(key, value)) for key, value in mapping.value]


def _check_name(key: str, node: ScalarNode) -> None:
    where = f"on line {node.start_mark.line + 1}, {key} is {node.value!r}"
    if not node.style and node.value.startswith(("\u201c", "\u2018", "\u201e")):
        raise ValueError(f"{where}, with typographic quotes. Use straight quotes, or none.")
    if node.style == '"' and re.search(r"[\x00-\x1f]", node.value):
        raise ValueError(f"{where}, with a control character.")
