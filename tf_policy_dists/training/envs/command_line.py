"""Reads the text of `--env-kwargs` and `--wrapper`. Their values are data, and are never run."""

from __future__ import annotations

import ast
import contextlib
import pkgutil
import re
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium

from tf_policy_dists.training.envs.games.api import is_game, wraps_other_interface
from tf_policy_dists.training.settings.section import with_booleans
from tf_policy_dists.training.settings.yaml_text import parse_yaml


def parse_env_kwargs(texts: Iterable[str]) -> dict[str, Any]:
    """Joins texts such as `g=9.8` or `{"g": 9.8}`. Values are Python literals, JSON or YAML."""
    keywords: dict[str, Any] = {}
    for text in texts:
        pair = re.fullmatch(r"\s*(\w+)\s*=(.*)", text, re.DOTALL)
        given = {pair[1]: _literal(pair[2])} if pair else _literal(text)
        is_dict = isinstance(given, dict) and all(str(key).isidentifier() for key in given)
        holds_more_pairs = pair and re.fullmatch(r"[^'\"]*[,;\s]\w+\s*=.*", pair[2])
        if not is_dict or holds_more_pairs:
            raise ValueError(
                "--env-kwargs takes KEY=VALUE, with the option repeated for each key, or a dict "
                f"such as '{{\"g\": 9.8}}'. Received: {text!r}."
            )
        keywords.update(given)
    return keywords


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return with_booleans(parse_yaml(text, f"--env-kwargs {text!r}"))


def parse_wrapper(text: str) -> Callable[[Any], Any]:
    """Returns a function that applies a wrapper such as `FrameStackObservation(stack_size=4)`.

    The name is one in `gymnasium.wrappers` or `pettingzoo.utils.wrappers`, or MODULE:NAME. Its
    arguments are Python literals. The function's attribute `text` is for a run's record.
    """
    name, parenthesis, rest = text.strip().partition("(")
    try:
        call: Any = ast.parse(f"wrapper({rest if parenthesis else ')'}", mode="eval").body
        arguments = [ast.literal_eval(argument) for argument in call.args]
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (ValueError, TypeError, SyntaxError, AttributeError):
        raise ValueError(
            f"The arguments in --wrapper {text!r} must be Python literals, as in "
            "'FrameStackObservation(stack_size=4)'. For others, name a function of your own."
        ) from None
    name = name.strip()
    try:
        wrapper = pkgutil.resolve_name(name) if re.search("[.:]", name) else _stock_wrapper(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Can't find the wrapper {name!r}: {error}. Give a name in gymnasium.wrappers or "
            "pettingzoo.utils.wrappers, or MODULE:NAME."
        ) from error

    def wrap(env: Any) -> Any:
        try:
            wrapped = wrapper(env, *arguments, **keywords)
        except (TypeError, AssertionError, gymnasium.error.Error) as error:
            raise ValueError(f"Can't apply --wrapper {text!r} to {env}: {error!r}") from error
        if not (is_game(wrapped) if is_game(env) else isinstance(wrapped, gymnasium.Env)):
            raise ValueError(f"--wrapper {text!r} must return an environment, not {wrapped!r}.")
        if is_game(env) and wraps_other_interface(wrapped, env):
            raise ValueError(
                f"--wrapper {text!r} is for PettingZoo's other interface. Use the wrapper's "
                "parallel or turn-based (AEC) counterpart, or choose the game's interface with "
                "MODULE:env or MODULE:parallel_env."
            )
        return wrapped

    wrap.text = text  # type: ignore[attr-defined]
    return wrap


def _stock_wrapper(name: str) -> Any:
    if not hasattr(gymnasium.wrappers, name):
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(f"pettingzoo.utils.wrappers:{name}")
    return getattr(gymnasium.wrappers, name)
