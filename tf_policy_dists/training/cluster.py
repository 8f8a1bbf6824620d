"""Sums across the workers of a run. With one worker, every sum is the value itself."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_policy_dists.notices import without_needless_notices


class Cluster:
    """The workers of a `MultiWorkerMirroredStrategy`, or one process on its own.

    Each worker keeps ordinary variables, which stay equal because they start equal and receive the
    same averaged gradients. So a model needn't be built in the strategy's scope, and acting never
    goes through the strategy.
    """

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy | None):
            raise TypeError(
                "`strategy` must be a tf.distribute.MultiWorkerMirroredStrategy. Received: "
                f"{strategy!r}. In one process, leave it out."
            )
        self._strategy = strategy or _strategy_from_environment()
        self.size, self.rank = 1, 0
        if self._strategy is not None:
            resolver = self._strategy.cluster_resolver
            _check_trains(resolver.task_type)
            jobs = resolver.cluster_spec().as_dict()
            chiefs = len(jobs.get("chief", []))
            self.size = max(1, chiefs + len(jobs.get("worker", [])))
            self.rank = (resolver.task_id or 0) + (chiefs if resolver.task_type == "worker" else 0)
        self.is_chief = self.rank == 0

    def sum(self, values: np.ndarray | Sequence[float]) -> np.ndarray:
        """The elementwise sum over workers, in float64. Every worker must call it."""
        values = np.asarray(values, np.float64)
        if self.size == 1:
            return values
        with without_needless_notices():
            return self._sum(tf.constant(values)).numpy()

    def from_chief(self, values: np.ndarray | Sequence[float]) -> np.ndarray:
        """The chief's `values`, in float64. Every worker must call it."""
        return self.sum(values if self.is_chief else np.zeros(np.shape(values)))

    def text_from_chief(self, text: str) -> str:
        """The chief's `text`. Every worker must call it."""
        content = np.frombuffer(text.encode(), np.uint8)
        size = int(self.from_chief([len(content)])[0])
        return self.from_chief(np.resize(content, size)).astype(np.uint8).tobytes().decode()

    def mean(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Averages tensors of one dtype over workers in a single exchange, inside a graph."""
        if self.size == 1:
            return tensors
        joined = self._sum(tf.concat([tf.reshape(x, [-1]) for x in tensors], 0)) / self.size
        parts = tf.split(joined, [x.shape.num_elements() for x in tensors])
        return [tf.reshape(part, x.shape) for part, x in zip(parts, tensors, strict=True)]

    @contextlib.contextmanager
    def explaining_lost_workers(self) -> Iterator[None]:
        """Turns TensorFlow's error for a broken exchange into a `ConnectionError`."""
        try:
            yield
        except (tf.errors.UnavailableError, tf.errors.AbortedError) as error:
            if self.size == 1:
                raise
            raise ConnectionError(
                "Another worker has stopped or can't be reached. Its output may say why."
            ) from error

    def _sum(self, tensor: tf.Tensor) -> tf.Tensor:
        assert self._strategy is not None
        replicas_here = self._strategy.num_replicas_in_sync // self.size
        local = self._strategy.run(tf.identity, (tensor,))
        return self._strategy.reduce("SUM", local, axis=None) / replicas_here


@functools.cache
def _strategy_from_environment() -> tf.distribute.Strategy | None:
    """TensorFlow allows one such strategy per process, made before any other operation."""
    if not os.environ.get("TF_CONFIG"):
        return None
    _check_trains(tf.distribute.cluster_resolver.TFConfigClusterResolver().task_type)
    return tf.distribute.MultiWorkerMirroredStrategy()


def _check_trains(task_type: str | None) -> None:
    if task_type not in (None, "", "chief", "worker"):
        raise ValueError(
            f"TF_CONFIG makes this process the task {task_type!r}, but only a 'chief' or a "
            "'worker' can train. Remove that task. To evaluate during training, use the setting "
            "`evaluation`."
        )
