"""The head whose later branches are conditioned on the earlier ones."""

import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import leading_shape
from tf_policy_dists.distributions.discrete.branches import OptionalBranches
from tf_policy_dists.distributions.discrete.dependent import DependentCategorical
from tf_policy_dists.distributions.discrete.mask_tables import table_parents, table_shapes
from tf_policy_dists.distributions.math.numerics import choose
from tf_policy_dists.distributions.math.rows import join_parts
from tf_policy_dists.layers.discrete.categorical import BranchedHead
from tf_policy_dists.layers.head import params_are_current, register_head
from tf_policy_dists.specs.numbers import positive_int


@register_head
class DependentCategoricalHead(BranchedHead):
    """K branches sampled in order, as int64 [..., K]: a piece, then a square that it can reach.

    `params` holds the N logits, the embedding's context of width H, and then the embedding's two
    weights, flattened. `log_probs`, [..., N], is conditioned on the earlier entries of `sample`.
    The output has `entropy` up to 4096 joint actions, and `entropy_estimate` past that. See
    `PolicyHead` for the call and for further arguments, and `DependentCategorical` for the maths.

    Args:
        branches: The branch sizes, in the order of choosing, such as [6, 64].
        mask_parents: For each branch, the earlier ones that index its mask table, such as
            [[], [0]]. `action_mask` is then a list of tables, here [..., 6] and [..., 6, 64], or
            those flattened and joined, [..., `mask_size`]. By default the mask is [..., N].
        embedding_size: The width H of the learned embedding through which each branch sees every
            earlier action. With None, only the masks depend on them.
        weights_in_params: False leaves the embedding's weights, up to 2 N H numbers a row, out of
            `params`, which makes an export's replies smaller. `distribution` then works only for
            a head that was loaded from a file and not trained since.
        optional_branches: As for `MultiCategoricalHead`. An earlier action that leaves such a
            branch nothing is then legal, as a pass that needs no square is.

    Example:
        >>> head = tpd.DependentCategoricalHead([2, 3], mask_parents=[[], [0]])
        >>> squares = np.array([[0, 0, 0], [0, 0, 1]])  # The first piece can't move.
        >>> head(tf.zeros([1, 8]), action_mask=[np.ones(2), squares])["sample"].numpy()
        array([[1, 2]])
    """

    def __init__(
        self,
        branches: Sequence[int],
        mask_parents: Sequence[Sequence[int]] | None = None,
        embedding_size: int | None = 32,
        weights_in_params: bool = True,
        optional_branches: OptionalBranches = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(branches, optional_branches, **kwargs)
        if len(self.branches) < 2:
            raise ValueError(
                f"`branches` must hold at least two sizes, for one to depend on another. "
                f"Received: {list(self.branches)}. For one branch, use MultiCategoricalHead."
            )
        self.mask_parents = table_parents(mask_parents, self.branches)
        self.embedding_size = (
            None if embedding_size is None else positive_int(embedding_size, "embedding_size")
        )
        self.weights_in_params = bool(weights_in_params)
        self._loaded_embedding: np.ndarray | None = None

    @property
    def projection_size(self) -> int:
        return sum(self.branches) + (self.embedding_size or 0)

    @property
    def params_size(self) -> int:
        return self.projection_size + sum(map(math.prod, self._shapes_in_params()))

    def _weight_shapes(self) -> list[tuple[int, int]]:
        """The shapes of `embeddings` and `embedding_kernel`, if the head has them."""
        size = self.embedding_size
        return [(sum(self.branches[:-1]), size), (size, sum(self.branches[1:]))] if size else []

    def _shapes_in_params(self) -> list[tuple[int, int]]:
        return self._weight_shapes() if self.weights_in_params else []

    @property
    def mask_size(self) -> int:
        return sum(map(math.prod, table_shapes(self.branches, self.mask_parents)))

    def build(self, features_shape: Any) -> None:
        super().build(features_shape)
        if self.embedding_size:
            self.embeddings = self.add_weight(
                shape=self._weight_shapes()[0],
                # At unit scale, different actions activate different hidden units from the start.
                initializer=keras.initializers.RandomNormal(stddev=1.0),
                autocast=False,
                name="embeddings",
            )
            self.embedding_kernel = self.add_weight(
                shape=self._weight_shapes()[1],
                initializer=self.kernel_initializer,
                regularizer=self.kernel_regularizer,
                autocast=False,
                name="embedding_kernel",
            )

    def compute_params(self, features: tf.Tensor) -> tf.Tensor:
        params = super().compute_params(features)
        return join_parts([params, self._flat_embedding()]) if self._shapes_in_params() else params

    def _flat_embedding(self) -> tf.Tensor:
        weights = (self.embeddings, self.embedding_kernel)
        flat = [tf.reshape(keras.ops.cast(weight, self.params_dtype), [-1]) for weight in weights]
        return tf.concat(flat, 0)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if self.built and self.embedding_size:
            self._loaded_embedding = self._flat_embedding().numpy()

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> DependentCategorical:
        embeddings, kernel = self._weights_for(params) or (None, None)
        distribution = DependentCategorical(
            params[..., : self.projection_size],
            self.branches,
            action_mask,
            self.mask_parents,
            embeddings,
            kernel,
            optional_branches=self.optional_branches,
        )
        distribution.params = params
        return distribution

    def _weights_for(self, params: tf.Tensor) -> list[tf.Tensor]:
        """The embedding's two weights as they were when `params` was computed."""
        if not self.embedding_size:
            return []
        if params_are_current():
            return [self.embeddings, self.embedding_kernel]  # Faster than a copy for each row.
        if not self.weights_in_params:
            loaded = self._loaded_embedding
            has_changed = loaded is None or tf.reduce_any(self._flat_embedding() != loaded)
            if tf.get_static_value(has_changed):
                raise ValueError(
                    "These `params` lack the embedding's weights, which may have changed since, so "
                    "they don't determine a distribution. Use `PolicyModel.distribution`; or make "
                    "a head with `weights_in_params=True`, and give it this one's `get_weights()`."
                )
            # A graph can't raise under XLA, so there the rows become invalid.
            present = map(tf.convert_to_tensor, (self.embeddings, self.embedding_kernel))
            return [choose(has_changed, math.nan, weight) for weight in present]
        shapes, rows = self._weight_shapes(), leading_shape(params)
        _, *flat = tf.split(params, [self.projection_size, *map(math.prod, shapes)], -1)
        return [tf.reshape(x, [*rows, *shape]) for x, shape in zip(flat, shapes, strict=True)]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "mask_parents": [list(parents) for parents in self.mask_parents],
            "embedding_size": self.embedding_size,
            "weights_in_params": self.weights_in_params,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # Files from before `weights_in_params` existed had no weights in `params`, and keep that.
        return super().from_config({"weights_in_params": False, **config})
