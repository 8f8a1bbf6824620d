"""run.json: what a run was given beside its settings, so that a resume trains the same problem.

Data is reused. Code, such as a wrapper or an object, is only described, because nothing in a run's
files is ever executed. A resume that lacks it is refused.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np
import optree
import pydantic

from tf_policy_dists.specs.numbers import python_number

LONGEST_TEXT = 100_000
_SECRET_KEY = re.compile(r"password|secret|credential|api_?key|(^|_)token$", re.IGNORECASE)
_LITERAL_TYPES = (bool, int, float, complex, str, bytes, set)
_CODE = object()


class Given(NamedTuple):
    """The arguments of `train` that define the problem.

    Attributes:
        is_made: Whether `env` is an environment object, which has had its arguments already.
        wrappers: The text of each --wrapper, or None if `env` isn't an id and so takes none.
        custom: Which of the two arguments holds a network of the user's, if any.
    """

    env_kwargs: Mapping[str, Any]
    is_made: bool
    wrappers: list[str] | None
    eval_env: Any
    custom: Literal["model", "head"] | None


class RunRecord(pydantic.BaseModel):
    """`Given` as text, and the environment's `made_with`. A dict that is None is unknown."""

    model_config = pydantic.ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    env_kwargs: dict[str, str] | None = None
    wrappers: list[str] = []
    eval_env: str | None = None
    custom: Literal["model", "head"] | None = None
    made_with: dict[str, str] | None = None

    @classmethod
    def of(cls, given: Given) -> RunRecord:
        """Call it before the environment is made, since that may change its arguments."""
        env_kwargs = {key: as_text(key, value) for key, value in given.env_kwargs.items()}
        return cls(
            env_kwargs=None if given.is_made else env_kwargs,
            wrappers=given.wrappers or [],
            eval_env=None if given.eval_env is None else as_text("eval_env", given.eval_env),
            custom=given.custom,
        )

    @classmethod
    def read(cls, path: Path) -> RunRecord:
        try:
            return cls.model_validate_json(path.read_bytes())
        except pydantic.ValidationError as error:
            raise ValueError(
                f"{path} is damaged, or from a newer release. Upgrade tf_policy_dists, or delete "
                "the file and give the run's arguments again."
            ) from error

    def with_facts(self, made_with: Mapping[str, str]) -> RunRecord:
        """Adds the environment's `made_with`. A game has none, so its wrappers stand for that."""
        if not made_with and self.wrappers:
            made_with = {"wrappers": _without_spaces(",".join(self.wrappers))}
        return self.model_copy(update={"made_with": dict(made_with)})

    def complete(self, given: Given, learns: bool) -> Given:
        """`given`, with the recorded data that it leaves out. Raises if it lacks recorded code."""
        recorded = {key: _data(text) for key, text in (self.env_kwargs or {}).items()}
        if given.is_made and learns and not self.made_with and recorded.keys() - {"render_mode"}:
            raise ValueError(
                f"The run was started with the `env_kwargs` {sorted(recorded)}, and an object "
                "doesn't show whether it had them. Give `env` as the run had it: a class, an id or "
                "a function."
            )
        env_kwargs = ({} if given.is_made else recorded) | dict(given.env_kwargs)
        lacking = [f"env_kwargs[{key!r}]" for key, value in env_kwargs.items() if value is _CODE]
        if given.wrappers is not None:
            present = {_without_spaces(text) for text in given.wrappers}
            absent = [text for text in self.wrappers if _without_spaces(text) not in present]
            lacking += [f"--wrapper {text!r}" for text in absent if learns or not present]
        if self.custom and not given.custom:
            lacking.append(f"`{self.custom}`")
        eval_env = given.eval_env
        if eval_env is None and self.eval_env is not None and learns:
            eval_env = _data(self.eval_env)
            # Any other text may name a module to import.
            if not (isinstance(eval_env, str) and eval_env in gymnasium.registry):
                lacking.append("`eval_env`")
        if lacking:
            raise ValueError(
                f"The run was started with {', '.join(lacking)}, which its record can't hold as "
                "data. Give that again."
            )
        return given._replace(env_kwargs=env_kwargs, eval_env=eval_env)

    def check_same_problem(self, present: RunRecord, path: Path) -> None:
        """Raises if the `present` run's environment isn't the one that is recorded at `path`."""
        pairs = [(self.env_kwargs, present.env_kwargs), (self.made_with, present.made_with)]
        for old, new in pairs:
            if old is None or new is None:
                continue
            for key in sorted((old.keys() | new.keys()) - {"render_mode"}):
                texts = old.get(key, "not given"), new.get(key, "not given")
                if not _are_equal(*texts):
                    raise ValueError(
                        f"The environment's {key} was {texts[0]:.200} in this run, and is now "
                        f"{texts[1]:.200}. To train on another problem, start a new run with "
                        f"`initialize_from`. If the problem is the same, delete {path}."
                    )


def as_text(key: str, value: Any) -> str:
    """A Python literal for plain data. Anything else is described, alike in every process."""
    if _SECRET_KEY.search(key):
        return "<secret>"
    text = repr(optree.tree_map_with_path(_literal_or_description, value))
    return text if len(text) <= LONGEST_TEXT else f"<data {_digest(text.encode())}>"


@dataclasses.dataclass(repr=False)
class _Description:
    text: str

    def __repr__(self) -> str:
        return f"<{self.text}>"


def _literal_or_description(path: tuple[Any, ...], value: Any) -> Any:
    if any(_SECRET_KEY.search(str(key)) for key in path):
        return _Description("secret")
    if type(value := python_number(value)) in _LITERAL_TYPES:
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _Description(f"array {value.shape} {_digest(value.tobytes())}")
    if isinstance(value, os.PathLike | enum.Enum | range):
        return _Description(str(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
        # A field that isn't plain data may lead back to `value`.
        plain = {name: x for name, x in fields.items() if type(python_number(x)) in _LITERAL_TYPES}
        return _Description(f"{type(value).__name__} {as_text('fields', plain)}")
    return _Description(getattr(value, "__name__", type(value).__name__))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _data(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return _CODE


def _are_equal(first: str, second: str) -> bool:
    return first == second or _CODE is not _data(first) == _data(second)


def _without_spaces(text: str) -> str:
    return "".join(text.split())
