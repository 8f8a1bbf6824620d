"""Checks an action against its space and mask, and draws a legal one at random."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from tf_policy_dists.masks.layouts import mask_layout
from tf_policy_dists.masks.parser import allowed
from tf_policy_dists.spaces.description import describe_space
from tf_policy_dists.specs.action_spaces import ArraySpace


class LegalMoves:
    """The moves of one action space. A mask may have any layout that `train` takes, or be None.

    Among several branches, one whose mask allows nothing is out of play: any of its values will do.
    """

    def __init__(self, space: Space, is_whole_action: bool = True) -> None:
        self._is_whole_action = is_whole_action
        self._space, described = copy.deepcopy(space), describe_space(space)
        self._layout: Any = mask_layout(described)
        self._parts: dict[Any, LegalMoves] = {}
        self._members: Any = None if "spaces" in described else ArraySpace(described)
        if isinstance(space, spaces.Dict | spaces.Tuple):
            self._parts = {key: LegalMoves(space[key], False) for key in self._layout.parts}

    def allows(self, action: Any, mask: Any) -> bool:
        """Continuous parts aren't checked, since many games clip them."""
        if self._parts:
            return all(part.allows(action[key], own) for key, part, own in self._split(mask))
        if not (branches := self._branches(mask)):
            return True
        if np.size(action) != len(branches) or np.asarray(action).dtype.kind not in "biuf":
            return False
        indices = np.ravel(action) - self._members.low
        triples = zip(indices, branches, self._members.branches, strict=True)
        return all(i in (legal if len(legal) else range(size)) for i, legal, size in triples)

    def sample(self, mask: Any, random: np.random.Generator) -> Any:
        """Every legal action is equally likely. A continuous part is the space's own sample."""
        if self._parts:
            parts = {key: part.sample(own, random) for key, part, own in self._split(mask)}
            return parts if isinstance(self._space, spaces.Dict) else tuple(parts.values())
        if not (branches := self._branches(mask)):
            self._space.seed(int(random.integers(2**31)))
            return self._space.sample()
        indices = [legal[random.integers(len(legal))] if len(legal) else 0 for legal in branches]
        action = self._members.low + indices
        return action.astype(self._members.dtype).reshape(self._members.shape)[()]

    def _split(self, mask: Any) -> list[tuple[Any, LegalMoves, Any]]:
        masks = [None] * len(self._parts) if mask is None else self._layout.split(mask)
        return list(zip(self._parts, self._parts.values(), masks, strict=True))

    def _branches(self, mask: Any) -> list[Any]:
        """The legal indices of each branch. A continuous space has no branches."""
        if self._members is None and mask is not None:
            raise ValueError("A game can't be evaluated with masks on a OneOf action space.")
        sizes = [] if self._members is None else self._members.branches
        masks = self._layout.split(mask) if sizes and mask is not None else [None] * len(sizes)
        branches = [
            range(size) if own is None else np.flatnonzero(allowed(own))
            for size, own in zip(sizes, masks, strict=True)
        ]
        if self._is_whole_action and list(map(len, branches)) == [0]:
            raise ValueError(
                "The action mask allows no action, though the game goes on. Allow at least one "
                "action, such as one that passes, or end the game."
            )
        return branches
