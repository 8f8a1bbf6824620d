"""Writes what a head did to TensorBoard."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.layers.head import PolicyHead, current_params


def write_diagnostics(
    head: PolicyHead, output: Mapping[str, Any], step: Any = None, name: str = "policy"
) -> None:
    """Writes summaries of one of `head`'s outputs to the default `tf.summary` writer.

    Each quantity gets a scalar, its mean over the valid rows, and a histogram with the suffix
    `_histogram`. It works inside a `tf.function`, but not under XLA.

    | tag, after `name/` | for |
    |---|---|
    | `log_prob`, and `entropy` or `entropy_estimate` | every head |
    | `valid_share` (a scalar only) | every head |
    | `mu`, `log_sigma` (as clipped) | every Gaussian family |
    | `squash_correction`: what tanh and scaling add to the log-prob | those, but the clipped one |
    | `choice_entropy`, of the components' weights | the mixture of Gaussians |
    | `alpha`, `beta`; `concentration` | Beta; Dirichlet |
    | the keys of its `diagnostics` | a distribution of your own |

    Each part of a composite head has its own log-prob, entropy and the rest under its path, as in
    `policy/arm/0/mu`.

    Args:
        head: The head that made `output`.
        output: The dict that it returned.
        step: An integer or an int64 variable. By default, that of the writer's `as_default`.
        name: The first part of every tag.

    Example:
        >>> head = tpd.GaussianHead(2, tanh_squash=True)
        >>> with tf.summary.create_noop_writer().as_default():
        ...     tpd.write_diagnostics(head, head(tf.zeros([4, 8])), step=0)
    """
    if not isinstance(head, PolicyHead):
        raise TypeError(f"`head` must be a head, such as `model.layers[-1]`. Received: {head!r}.")
    needed = {"params", "raw_sample", "total_log_probs", "valid"}
    if not (isinstance(output, Mapping) and needed <= output.keys()):
        received = list(output) if isinstance(output, Mapping) else type(output).__name__
        raise TypeError(
            f"`output` must be the dict that the head returned, with the keys {sorted(needed)}. "
            f"Received: {received}."
        )
    valid = tf.convert_to_tensor(output["valid"])
    tf.summary.scalar(f"{name}/valid_share", tf.reduce_mean(tf.cast(valid, tf.float32)), step)
    for tag, values in dict(_quantities(head, output)).items():
        # The new axis lets an output with no leading shape be masked too.
        values = tf.boolean_mask(tf.expand_dims(values, 0), valid[None])
        tf.summary.scalar(f"{name}/{tag}", tf.reduce_mean(values), step)
        tf.summary.histogram(f"{name}/{tag}_histogram", values, step)


def _quantities(head: PolicyHead, output: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "log_prob", output["total_log_probs"]
    for key in output.keys() & {"entropy", "entropy_estimate"}:
        yield key, output[key]
    for key, quantity in (("part_log_probs", "log_prob"), ("part_entropies", "entropy")):
        for path, values in keras.tree.flatten_with_path(output.get(key, ())):
            yield _tag(path, quantity), values
    with current_params():
        leaves = head.distribution(output["params"]).leaves()
    raws = keras.tree.flatten_with_path(output["raw_sample"])
    for leaf, (path, raw) in zip(leaves, raws, strict=True):
        for quantity, values in leaf.diagnostics(raw).items():
            yield _tag(path, quantity), values


def _tag(path: tuple[Any, ...], quantity: str) -> str:
    return "/".join([*map(str, path), quantity])
