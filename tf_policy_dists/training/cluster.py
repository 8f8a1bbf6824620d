"""Exchanges between the workers of a run. With one worker, every sum is the value itself."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.notices import without_needless_notices

_LEAVING = "leaving"
_RESTART = "Its output may say why. To go on, start all workers again with --resume."


class Cluster:
    """The workers of a `MultiWorkerMirroredStrategy`, or one process on its own.

    Each worker keeps ordinary variables, which stay equal because they start equal and receive the
    same averaged gradients. So a model needn't be built in the strategy's scope, and acting never
    goes through the strategy.

    Every worker must make the same calls in the same order. Used as a context, a worker that leaves
    tells the others why, so that they raise `ConnectionError` and don't wait for it.

    Attributes:
        size: The number of workers.
        rank: This worker's number. The chief has 0.
        is_in_step: False once the workers may be at different exchanges, so that none can follow.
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
        self.is_chief, self.is_in_step = self.rank == 0, True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.size == 1:
            return
        if isinstance(error, tf.errors.UnavailableError | tf.errors.AbortedError):
            lost = ConnectionError(f"Another worker has stopped or can't be reached. {_RESTART}")
            for note in getattr(error, "__notes__", ()):
                lost.add_note(note)
            raise lost from error
        if self.is_in_step and not isinstance(error, KeyboardInterrupt):
            reason = "Its run has ended." if error is None else f"{type(error).__name__}: {error}"
            # A worker that has gone already needs no telling.
            with contextlib.suppress(tf.errors.UnavailableError, tf.errors.AbortedError):
                self._gather(_LEAVING, reason.encode(errors="replace"))

    def sum(self, values: np.ndarray | Sequence[float]) -> np.ndarray:
        """The elementwise sum over workers, in float64. Every worker must call it."""
        values = np.asarray(values, np.float64)
        if self.size == 1:
            return values
        with without_needless_notices():
            return self._sum(tf.constant(values)).numpy()

    def exchange(self, value: Any, topic: str) -> list[Any]:
        """Each worker's `value`, in the order of their ranks. It must be JSON data."""
        if self.size == 1:
            return [value]
        return list(map(json.loads, self.exchange_bytes(json.dumps(value).encode(), topic)))

    def from_chief(self, value: Any, topic: str = "a value of the chief's") -> Any:
        """The chief's `value`, which must be JSON data."""
        return self.exchange(value if self.is_chief else None, topic)[0]

    def exchange_bytes(self, content: bytes, topic: str) -> list[bytes]:
        """Each worker's `content`. Raises on all of them unless they give the same `topic`."""
        topics, contents = zip(*self._gather(topic, content), strict=True)
        self.is_in_step = len(set(topics)) == 1
        if _LEAVING in topics:
            rank = topics.index(_LEAVING)
            raise ConnectionError(
                f"Another worker has stopped. Worker {rank} says: {contents[rank].decode()}"
            )
        if not self.is_in_step:
            raise ValueError(
                f"The workers are out of step: they have come to {list(topics)}. Start each with "
                "the same command, settings and environment."
            )
        return list(contents)

    def mean(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Averages tensors of one dtype over workers in a single exchange, inside a graph."""
        if self.size == 1:
            return tensors
        joined = self._sum(tf.concat([tf.reshape(x, [-1]) for x in tensors], 0)) / self.size
        parts = tf.split(joined, [x.shape.num_elements() for x in tensors])
        return [tf.reshape(part, x.shape) for part, x in zip(parts, tensors, strict=True)]

    def _gather(self, topic: str, content: bytes) -> list[tuple[str, bytes]]:
        """Each worker fills its own part of an array of zeros, so the sum has all their parts."""
        message = json.dumps(topic).encode() + b"\n" + content
        ends = self.sum(len(message) * (np.arange(self.size) >= self.rank)).astype(int)
        joined = np.zeros(-(-ends[-1] // 4) * 4, np.uint8)
        joined[ends[self.rank] - len(message) : ends[self.rank]] = np.frombuffer(message, np.uint8)
        # A float64 holds four bytes exactly.
        joined = self.sum(joined.view("<u4")).astype("<u4").view(np.uint8)
        parts = (part.tobytes().split(b"\n", 1) for part in np.split(joined, ends)[:-1])
        return [(json.loads(topic), content) for topic, content in parts]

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
