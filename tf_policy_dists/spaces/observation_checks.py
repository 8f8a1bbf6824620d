"""Checks that an observation space fits a network, and that observations lie in their space."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tf_policy_dists.spaces.description import describe_space, parts_of
from tf_policy_dists.specs.action_spaces import ArraySpace

if TYPE_CHECKING:
    import gymnasium


def check_observation_space(space: "gymnasium.Space", name: str = "observation_space") -> None:
    """Raises unless every part of `space` is an array. The error names the part and a remedy."""
    from gymnasium import spaces

    if (problem := _problem(space, name)) is None:
        return
    remedy = "Encode it as numbers, as with gymnasium.wrappers.TransformObservation."
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        if kept := [key for key, part in parts if _problem(part, name) is None]:
            remedy += (
                " Or, if the policy doesn't need it, leave it out of the space, as with "
                f"gymnasium.wrappers.FilterObservation(env, {kept}) or "
                f'--wrapper "FilterObservation({kept})".'
            )
    raise TypeError(f"{problem} {remedy}")


def _problem(space: Any, name: str) -> str | None:
    from gymnasium import spaces

    try:
        for place, part in parts_of(space, name):
            if isinstance(part, spaces.OneOf):
                return (
                    f"`{place}` is a OneOf space, whose members differ in shape. "
                    "gymnasium.wrappers.FlattenObservation makes one array of it."
                )
    except TypeError as error:
        return str(error)
    return None


class IndexCheck:
    """Checks the Discrete, MultiDiscrete and MultiBinary parts of observations.

    A Box isn't checked: real environments often overstep one, and a network reads any number.

    Args:
        space: The space of one observation.
        owner: Whose observations these are, for errors.
    """

    def __init__(self, space: "gymnasium.Space", owner: str) -> None:
        self._owner, self._parts = owner, list(_index_parts(space, ()))

    def __call__(self, observations: Any, terminated: np.ndarray | None = None) -> None:
        """Raises ValueError if one observation, or any of a batch, is outside the space.

        The rows of a batch that the bools `terminated` mark are clipped in place instead. Nothing
        acts on those, and many environments end an episode by stepping off their grid.
        """
        for path, space, low, high in self._parts:
            values = observations
            for key in path:
                values = values[key]
            values = np.asarray(values)
            if terminated is not None:
                values[terminated] = values[terminated].clip(low, high)
            if np.count_nonzero(is_outside := (values < low) | (values > high)):
                name = "observation" + "".join(f"[{key!r}]" for key in path)
                raise ValueError(
                    f"In {self._owner}, `{name}` holds {values[is_outside][0]}, which "
                    f"is outside its space, {space}. Correct the observation or the space."
                )


def _index_parts(space: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Yields the keys that lead to each part that holds indices, its space, and its bounds."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _index_parts(part, (*path, key))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        members = ArraySpace(describe_space(space))
        yield path, space, members.low.reshape(space.shape), members.high.reshape(space.shape)
