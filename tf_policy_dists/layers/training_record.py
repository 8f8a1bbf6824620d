"""What a head remembers of its model's training. It is saved and loaded with the weights."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import keras
import numpy as np

from tf_policy_dists.layers.normalization import RunningNormalizer

_KEY = "training_record"


@dataclasses.dataclass(frozen=True)
class TrainingRecord:
    """Says that a model has been trained.

    Attributes:
        normalizers: The normalisers that the trainer put in front of the model, by the name of the
            input. The other inputs were raw.
    """

    normalizers: dict[str, RunningNormalizer]


class KeepsTrainingRecord(keras.layers.Layer):
    """Saves a `TrainingRecord` with a head's weights.

    Heads hold the record because a head is the only layer of ours that every policy has.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.training_record: TrainingRecord | None = None

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.training_record is not None:
            statistics = {
                name: [weight.tolist() for weight in normalizer.get_weights()]
                for name, normalizer in self.training_record.normalizers.items()
            }
            store[_KEY] = np.frombuffer(json.dumps(statistics).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        arrays = {key: store[key] for key in list(store.keys())}
        stored = arrays.pop(_KEY, None)
        super().load_own_variables(arrays)
        self.training_record = None
        if stored is not None:
            statistics = json.loads(np.asarray(stored).tobytes())
            normalizers = {name: _normalizer(weights) for name, weights in statistics.items()}
            self.training_record = TrainingRecord(normalizers)


def _normalizer(weights: list[Any]) -> RunningNormalizer:
    normalizer = RunningNormalizer()
    normalizer.build((None, *np.shape(weights[0])))
    normalizer.set_weights([np.array(weight) for weight in weights])
    return normalizer
