"""From an observation space to a model's inputs."""

import re
from typing import TYPE_CHECKING, Any

import keras

from tf_policy_dists.layers.space_input import Bounds, SpaceInput
from tf_policy_dists.spaces.description import describe_space, is_container
from tf_policy_dists.spaces.observation_checks import check_observation_space
from tf_policy_dists.specs.action_spaces import ArraySpace
from tf_policy_dists.specs.nesting import Nesting

if TYPE_CHECKING:
    import gymnasium


def inputs_for_space(space: "gymnasium.Space", name: str = "observation") -> Any:
    """`keras.Input`s that take batches of the members of `space`, nested like it.

    An input has its part's shape, so that of a Discrete is [B]. Floats come as Keras's default
    float; integers keep their dtype and their values, for the model to scale, embed or one-hot.
    An export reports a Discrete or MultiDiscrete value outside its space as an invalid row.

    Args:
        space: A Box, Discrete, MultiDiscrete or MultiBinary, or Dicts and Tuples of them, up to 16
            levels deep and 1,024 parts.
        name: The name of a single input. A part's name adds its keys, as in "observation_goal".

    Example:
        >>> from gymnasium import spaces
        >>> space = spaces.Dict(room=spaces.Discrete(5), pose=spaces.Box(-1, 1, (3,)))
        >>> {key: (x.shape, x.dtype) for key, x in tpd.inputs_for_space(space).items()}
        {'pose': ((None, 3), 'float32'), 'room': ((None,), 'int64')}
    """
    check_observation_space(space, "space")
    return _inputs(space, name, None, set())


def _inputs(space: Any, name: str, key: str | None, taken: set[str]) -> Any:
    if is_container(space):
        nesting = Nesting.of(space.spaces, "space")
        return nesting.pack(
            _inputs(space[part], f"{name}_{part}", part if nesting.is_dict else None, taken)
            for part in nesting.keys
        )
    # A layer's name must be unique, and a valid name for a TensorFlow op.
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    while name in taken:
        name += "_"
    taken.add(name)
    dtype = keras.config.floatx() if space.dtype.kind == "f" else space.dtype.name
    bounds = _bounds(space)
    if key is None and bounds is None:
        return keras.Input(space.shape, dtype=dtype, name=name)
    return SpaceInput(key, bounds, shape=space.shape, dtype=dtype, name=name).output


def _bounds(space: Any) -> Bounds | None:
    """The bounds of a space of indices. A Box has none: environments often overstep a Box."""
    from gymnasium import spaces

    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return None
    members = ArraySpace(describe_space(space))
    low, high = (bound.reshape(members.shape).tolist() for bound in (members.low, members.high))
    return {"low": low, "high": high}
