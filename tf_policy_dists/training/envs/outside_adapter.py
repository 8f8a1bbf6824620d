"""Checks and converts the steps of an adapter that was written outside this package."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import optree
import wrapt
from gymnasium import spaces

from tf_policy_dists.spaces.observation_checks import IndexCheck
from tf_policy_dists.training.envs.action_masks import copy_of_mask
from tf_policy_dists.training.envs.environment import Agents, Behavior, Environment, Steps
from tf_policy_dists.training.envs.gymnasium_api import numeric, observation_reader

# The fields of `Agents` that hold a number for each agent.
_COLUMNS = {
    **dict.fromkeys(("ids", "groups", "games"), np.int64),
    **dict.fromkeys(("rewards", "group_rewards", "group_totals"), float),
    "truncated": bool,
}


def checked_if_outside(adapter: Any) -> Environment:
    """Our own adapters have checked their arrays already, and don't pay for it twice."""
    if not isinstance(adapter, Environment):
        raise TypeError(
            "`new_copy`, or a function given to `register_adapter`, must return an Environment "
            f"object or None, but returned {adapter!r}."
        )
    is_ours = type(adapter).__module__.startswith("tf_policy_dists.")
    return adapter if is_ours else cast(Environment, _CheckedAdapter(adapter))


class _CheckedAdapter(wrapt.ObjectProxy):
    """An adapter whose steps pass through `_AgentsReader`. All else is the adapter's own."""

    def __init__(self, adapter: Environment) -> None:
        super().__init__(adapter)
        # The proxy keeps attributes with the prefix `_self_`, and passes others to the adapter.
        self._self_readers: dict[str, _AgentsReader] = {}

    @property
    def behaviors(self) -> Mapping[str, Behavior]:
        found = getattr(self.__wrapped__, "behaviors", None)
        if not (
            isinstance(found, Mapping) and all(isinstance(x, Behavior) for x in found.values())
        ):
            raise ValueError(
                f"The adapter {self.name} must set `behaviors` to a dict of Behavior objects by "
                f"name, but it is {reprlib.repr(found)}."
            )
        return found

    def reset(self, seed: int) -> Mapping[str, Steps]:
        return self._read("reset", self.__wrapped__.reset(seed))

    def step(self, actions: Mapping[str, Any]) -> Mapping[str, Steps]:
        return self._read("step", self.__wrapped__.step(actions))

    def new_copy(self) -> Environment | None:
        copy = self.__wrapped__.new_copy()
        return None if copy is None else checked_if_outside(copy)

    def _read(self, method: str, given: Any) -> dict[str, Steps]:
        try:
            if not isinstance(given, Mapping) or not all(map(_is_steps, given.values())):
                raise ValueError(
                    "It must be {behaviour name: Steps(deciding, ended)}, where each part is an "
                    f"Agents or None. Received: {reprlib.repr(given)}."
                )
            return {name: self._read_steps(name, steps) for name, steps in given.items()}
        except ValueError as error:
            raise ValueError(
                f"Can't use what `{method}` of the adapter {self.name} returned. {error}"
            ) from None

    def _read_steps(self, name: str, steps: Steps) -> Steps:
        if name not in self._self_readers:
            if name not in self.behaviors:
                raise ValueError(
                    f"It has the key {name!r}, but `behaviors` has {list(self.behaviors)}. Use one "
                    "of those, or add the behaviour before reporting it."
                )
            self._self_readers[name] = _AgentsReader(name, self.behaviors[name])
        read = self._self_readers[name].read
        return Steps(read(steps.deciding, "deciding"), read(steps.ended, "ended"))


def _is_steps(steps: Any) -> bool:
    return isinstance(steps, Steps) and all(isinstance(part, Agents | None) for part in steps)


class _AgentsReader:
    """Turns one behaviour's `Agents` into arrays that fit its spaces, with a row for each id."""

    def __init__(self, name: str, behavior: Behavior) -> None:
        space = behavior.observation_space
        self._name, self._is_discrete = name, isinstance(behavior.action_space, spaces.Discrete)
        self._reader = functools.cache(lambda count: observation_reader(space, (count,)))
        self._check_indices = IndexCheck(space, f"the behaviour {name!r}")

    def read(self, agents: Agents | None, part: str) -> Agents | None:
        if agents is None or not (count := numeric(agents.ids, "ids").size):
            return None

        def misfit(field: str, rule: str, found: Any) -> ValueError:
            return ValueError(
                f"In the {part} agents of {self._name!r}, `{field}` must have {rule} for each of "
                f"the {count} ids, but has {found}."
            )

        fields: dict[str, Any] = {}
        for field, dtype in _COLUMNS.items():
            if (values := getattr(agents, field)) is not None or field == "rewards":
                if (array := numeric(values, field)).size != count:
                    raise misfit(field, "one number", f"shape {array.shape}")
                if dtype is np.int64 and array.dtype.kind == "f" and (array % 1).any():
                    raise misfit(field, "an integer", reprlib.repr(array.tolist()))
                fields[field] = array.astype(dtype).reshape(count)
        if agents.infos is not None and (
            isinstance(agents.infos, Mapping) or len(agents.infos) != count
        ):
            raise misfit("infos", "a dict, in a list,", reprlib.repr(agents.infos))
        mask: Any = None
        if (given := agents.action_mask) is not None:
            mask = numeric(given, "action_mask") if self._is_discrete else copy_of_mask(given)
            if any(leaf.shape[:1] != (count,) for leaf in optree.tree_leaves(mask)):
                raise misfit("action_mask", "a row", f"shape {optree.tree_map(np.shape, mask)}")
        observations = self._reader(count)(agents.observations)
        is_cut = fields.get("truncated", np.zeros(count, bool))
        self._check_indices(observations, terminated=~is_cut if part == "ended" else None)
        return agents._replace(observations=observations, action_mask=mask, **fields)
