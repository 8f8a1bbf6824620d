"""`points_at`: the action is one of the entities that the standard network attends to."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import keras
from keras import ops

from tf_policy_dists.layers.discrete.categorical import MultiCategoricalHead
from tf_policy_dists.layers.discrete.pointer import PointerHead
from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.spaces.actions import head_for_space
from tf_policy_dists.specs.action_spaces import ArraySpace
from tf_policy_dists.specs.names import leaves
from tf_policy_dists.training.networks.attention import WIDTH, Entities, small_dense

_POINTER_OPTIONS = {*inspect.signature(PolicyHead.__init__).parameters, "name", "dtype"}


def head_for_entities(
    space: gymnasium.Space,
    options: Mapping[str, Any],
    make_default: Callable[[Mapping[str, Any]], PolicyHead],
    given: PolicyHead | None,
) -> PolicyHead:
    """The head of a network with `points_at`, whose samples are members of `space`.

    A `PointerHead` replaces the plain categorical head. Any other default, such as DQN's head or
    one with a temperature, stays and reads a score for each entity.

    Args:
        space: The action space.
        options: The setting `head`.
        make_default: Makes the algorithm's usual head from such options.
        given: The user's own head, if any.
    """
    # Unity gives one discrete branch as a MultiDiscrete.
    is_discrete = isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete)
    if not is_discrete or space.shape not in ((), (1,)):
        raise ValueError(
            "With network_settings.points_at, the action must be one Discrete with a value for "
            f"each entity. Its space is {space}. For any other action, remove points_at, and give "
            "a `model` with a PointerHead."
        )
    if given is None:
        given = make_default({**options, "project": False})
        if type(given.leaves()[0]) is MultiCategoricalHead and options.keys() <= _POINTER_OPTIONS:
            given = PointerHead(**options)
    inner, *others = given.leaves()
    points = isinstance(inner, PointerHead) and inner.top_k == 1
    if others or not (points or (inner.mask_size and not inner.project)):
        raise ValueError(
            "With network_settings.points_at, the head must be a PointerHead with top_k=1, or a "
            "masked head with project=False, which reads a score for each entity. The given "
            f"{type(inner).__name__} is neither. Leave out `head`, or give tpd.PointerHead()."
        )
    return head_for_space(space, given)


def choose_among(candidates: Entities, query: Any, head: PolicyHead, mask: Any) -> Any:
    """The outputs of `head`, for a choice among the `candidates` that are present.

    Args:
        candidates: N entities, after attention.
        query: [B, F], what the rest of the network makes of the observation.
        head: From `head_for_entities`.
        mask: The environment's action mask, [B, N], or None.
    """
    count = candidates.size
    if (actions := ArraySpace(head.describe_actions()).branches) != [count]:
        raise ValueError(
            f"network_settings.points_at names an observation of {count} rows, so the action must "
            f"be Discrete({count}), but it has {actions[0]} values. Give each action a row. An "
            "action such as waiting can be an entity with a feature of its own."
        )
    allowed = ops.reshape(candidates.is_present, (-1, count))
    for _, part in leaves(mask):
        allowed = allowed * ops.reshape(part, (-1, count))
    if head.project:
        return head([query, candidates.features], action_mask=allowed)
    return head(entity_scores(candidates, query), action_mask=allowed)


def entity_scores(candidates: Entities, query: Any, outputs: int = 1) -> Any:
    """[B, outputs * N]: a pointer's scores, plus a level that all the entities share.

    With that level, the scores can be the values of actions as well as logits.
    """
    queries = ops.reshape(small_dense(outputs * WIDTH)(query), (-1, outputs, WIDTH))
    scores = ops.matmul(queries, ops.transpose(candidates.features, (0, 2, 1))) / math.sqrt(WIDTH)
    level = keras.layers.Dense(outputs, kernel_initializer="zeros")(query)
    scores += ops.reshape(level, (-1, outputs, 1))
    return ops.reshape(scores, (-1, outputs * candidates.size))
