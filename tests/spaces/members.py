"""Takes one member of a space out of a batch of samples."""

import numpy as np
from gymnasium import spaces


def member(space, sample, row):
    """Row `row` of `sample`, which must have exactly the space's structure, shape and dtype."""
    if isinstance(space, spaces.Dict):
        assert sample.keys() == space.keys()
        return {key: member(part, sample[key], row) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(member(*pair, row) for pair in zip(space, sample, strict=True))
    if isinstance(space, spaces.OneOf):
        index = np.asarray(sample[0])[row]
        return index, member(spaces.Tuple(space.spaces), sample[1], row)[index]
    value = np.asarray(sample)[row, ...]
    assert (value.shape, value.dtype) == (space.shape, space.dtype)
    assert np.isfinite(value).all()
    return value


def assert_members(space, out):
    for row in range(len(out["valid"])):
        action = member(space, out["sample"], row)
        assert space.contains(action), action
