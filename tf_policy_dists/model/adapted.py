"""What preprocessing layers learn from `adapt`, or read from a file, and keep outside any weight.

A config leaves most of it out, and Keras restores it only after a model has been built. But a
`PolicyModel` traces its model as soon as it has one, and an export may copy a model by its config.
"""

import os
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.model.sublayers import with_sublayers

# A `TextVectorization` and a `FeatureSpace` hold these as sublayers.
LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
_ADAPTABLE = (
    *LOOKUPS,
    keras.layers.Discretization,
    keras.layers.Normalization,
    keras.utils.FeatureSpace,
)


def adapted_state(layer: keras.Layer) -> list[dict[str, Any]]:
    """JSON data for each preprocessing layer within `layer`, for `restore_adapted`."""
    return [_state_of(x) for x in _adaptable(layer)]


def restore_adapted(layer: keras.Layer, states: list[dict[str, Any]]) -> None:
    """Gives the layers within a `layer` that was made from a config the `states` of the original.

    A `Normalization` is only built: its statistics are variables.
    """
    layers = _adaptable(layer)
    if len(layers) != len(states):  # Such as layers that a model makes in its first call.
        return
    for x, state in zip(layers, states, strict=True):
        if "vocabulary" in state:
            x.set_vocabulary(state["vocabulary"], state["idf_weights"])
            if state["skips_asset"]:
                # Keras then doesn't load the layer's text asset over this vocabulary.
                x.input_vocabulary, x.input_idf_weights = state["vocabulary"], state["idf_weights"]
        elif "bin_boundaries" in state:
            x.bin_boundaries = state["bin_boundaries"]
        # A new `FeatureSpace` counts as built, but takes itself for adapted only after this.
        elif state.get("build_config") and (isinstance(x, keras.utils.FeatureSpace) or not x.built):
            x.build_from_config(state["build_config"])


def without_vocabulary_files(config: Any) -> Any:
    """`config` without the paths that Keras 3.10 leaves in it. `adapted_state` has their tokens."""
    if isinstance(config, list):
        return list(map(without_vocabulary_files, config))
    if not isinstance(config, dict):
        return config
    names_file = "vocabulary_size" in config and isinstance(config.get("vocabulary"), str)
    cleaned = {key: without_vocabulary_files(value) for key, value in config.items()}
    return cleaned | {"vocabulary": None} if names_file else cleaned


def adapted_attributes(model: keras.Model) -> Iterator[tuple[keras.Layer, str]]:
    """The attributes that `adapt` replaces. A graph that was traced before keeps the old values."""
    for layer in _adaptable(model):
        for name in ("lookup_table", "bin_boundaries", "mean"):
            if hasattr(layer, name):
                yield layer, name


def check_adapted(model: keras.Model) -> None:
    """Raises ValueError if a lookup in `model` has no vocabulary, so that calling it fails."""
    for layer in with_sublayers(model):  # Outer layers come first, and users know their names.
        is_lookup = isinstance(layer, (*LOOKUPS, keras.layers.TextVectorization))
        inner = (x for x in with_sublayers(layer) if isinstance(x, LOOKUPS))
        if is_lookup and not all(x.lookup_table.size() for x in inner):
            raise ValueError(
                f"The {type(layer).__name__} {layer.name!r} has no vocabulary. Give it one with "
                "`vocabulary=`, or call its `adapt` on your data."
            )


def has_lost_its_file(layer: keras.Layer) -> bool:
    """Whether `layer` is a lookup whose vocabulary file has since been removed or changed."""
    if not isinstance(layer, LOOKUPS):
        return False
    for found in tf.train.TrackableView(layer.lookup_table).descendants():
        if isinstance(found, tf.saved_model.Asset):
            path = os.fsdecode(found.asset_path.numpy())
            tokens = [x if isinstance(x, bytes) else b"%d" % x for x in _tokens(layer)]
            exists = tf.io.gfile.exists(path)
            return not exists or tf.io.read_file(path).numpy().splitlines() != tokens
    return False


def _adaptable(layer: keras.Layer) -> list[Any]:
    return [x for x in with_sublayers(layer) if isinstance(x, _ADAPTABLE)]


def _state_of(layer: Any) -> dict[str, Any]:
    if isinstance(layer, keras.layers.Discretization):
        return {} if layer.num_bins is None else {"bin_boundaries": layer.bin_boundaries}
    if not isinstance(layer, LOOKUPS):
        return {"build_config": layer.get_build_config()}
    if not layer.lookup_table.size():
        return {}
    plain = str if isinstance(layer, keras.layers.StringLookup) else int
    has_weights = layer.output_mode == "tf_idf"  # If so, the special tokens have weights too.
    vocabulary = list(map(plain, layer.get_vocabulary(include_special_tokens=has_weights)))
    weights = layer.idf_weights.numpy()[: len(vocabulary)].tolist() if has_weights else None
    # A .keras file has a text asset, with a token on each line, unless the layer was given a list.
    # That asset loses an empty last token, and splits one that holds a line break. Keras 3.10
    # can't read it for tf-idf.
    lines = list(map(str, vocabulary))
    is_spoiled = has_weights or "\n".join(lines).splitlines() != lines
    skips_asset = is_spoiled or layer.input_vocabulary is not None
    return {"vocabulary": vocabulary, "idf_weights": weights, "skips_asset": skips_asset}


def _tokens(layer: Any) -> list[Any]:
    """The bytes or integers in the table of a lookup, in the order of their indices."""
    tokens, indices = (x.numpy() for x in layer.lookup_table.export()[:: -1 if layer.invert else 1])
    return tokens[indices.argsort()].tolist()
