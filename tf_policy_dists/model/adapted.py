"""What preprocessing layers learn from `adapt`, or read from a file, and keep outside any weight.

A config leaves most of it out, and Keras restores it only after a model has been built. But a
`PolicyModel` traces its model as soon as it has one, and an export may copy a model by its config.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.model.sublayers import with_sublayers
from tf_policy_dists.specs.numbers import python_number

# A `TextVectorization` and a `FeatureSpace` hold these as sublayers.
LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
_ADAPTABLE = (
    *LOOKUPS,
    keras.layers.Discretization,
    keras.layers.Normalization,
    keras.utils.FeatureSpace,
)
# With this, bytes that aren't UTF-8 survive being decoded and encoded again.
_KEEP_BYTES = "surrogateescape"


def adapted_state(layer: keras.Layer) -> list[dict[str, Any]]:
    """JSON data for each preprocessing layer within `layer`, for `restore_adapted`."""
    return [_state_of(x) for x in _adaptable(layer)]


def restore_adapted(layer: keras.Layer, states: list[dict[str, Any]]) -> bool:
    """Gives the layers within a `layer` that was made from a config the `states` of the original.

    A `Normalization` is only built: its statistics are variables.

    Returns:
        False, with nothing restored, if `layer` has another number of such layers. It may make
        the rest in its first call.
    """
    layers = _adaptable(layer)
    if len(layers) != len(states):
        return False
    for x, state in zip(layers, states, strict=True):
        if "vocabulary" in state:
            _restore_lookup(x, **state)
        elif "bin_boundaries" in state:
            x.bin_boundaries = state["bin_boundaries"]
        # A new `FeatureSpace` counts as built, but takes itself for adapted only after this.
        elif state.get("build_config") and (isinstance(x, keras.utils.FeatureSpace) or not x.built):
            x.build_from_config(state["build_config"])
    return True


def loadable_configs(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Within it, the config of each lookup in `layer` has its vocabulary as a plain list, or none.

    Keras puts a vocabulary there as it was given, but can't load a path, bytes or a pandas array.
    The list stays where it can, since a user's constructor may ask a lookup for its size.
    """
    given = (x for x in _lookups(layer) if x.input_vocabulary is not None)
    return _input_vocabularies({x: _vocabulary(x) if _is_plain(x) else None for x in given})


def only_exact_assets(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Within it, Keras saves no text asset for a vocabulary that the text would change."""
    return _input_vocabularies({x: [] for x in _lookups(model) if not _is_plain(x)})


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
        if is_lookup and not all(x.lookup_table.size() for x in _lookups(layer)):
            raise ValueError(
                f"The {type(layer).__name__} {layer.name!r} has no vocabulary. Give it one with "
                "`vocabulary=`, or call its `adapt` on your data."
            )


def has_lost_its_file(layer: keras.Layer) -> bool:
    """Whether `layer` is a lookup whose vocabulary file is gone, or differs from its table."""
    if (path := _vocabulary_file(layer)) is None:
        return False
    if not tf.io.gfile.exists(path):
        return True
    lines = tf.io.read_file(path).numpy().splitlines()
    if isinstance(layer, keras.layers.IntegerLookup):
        with contextlib.suppress(ValueError):
            lines = list(map(int, lines))
    return lines != _tokens(layer)


def warn_of_changed_files(model: keras.Model) -> None:
    """Warns of each lookup whose vocabulary file now holds other tokens than its table."""
    for layer in filter(has_lost_its_file, with_sublayers(model)):
        if tf.io.gfile.exists(path := _vocabulary_file(layer)):
            warnings.warn(
                f"The vocabulary of {layer.name!r} differs from its file, {path}. What is stored "
                "is the layer's, with which the model has been running. If the layer was made "
                "after the file changed, TensorFlow gave it the old table that this process had "
                "read from that path: give each version of a vocabulary its own file name, or "
                "pass it as a list.",
                stacklevel=2,
            )


def _adaptable(layer: keras.Layer) -> list[Any]:
    return [x for x in with_sublayers(layer) if isinstance(x, _ADAPTABLE)]


def _lookups(layer: keras.Layer) -> list[Any]:
    return [x for x in with_sublayers(layer) if isinstance(x, LOOKUPS)]


def _vocabulary_file(layer: keras.Layer) -> str | None:
    if isinstance(layer, LOOKUPS):
        for found in tf.train.TrackableView(layer.lookup_table).descendants():
            if isinstance(found, tf.saved_model.Asset):
                return os.fsdecode(found.asset_path.numpy())
    return None


def _state_of(layer: Any) -> dict[str, Any]:
    if isinstance(layer, keras.layers.Discretization):
        return {} if layer.num_bins is None else {"bin_boundaries": layer.bin_boundaries}
    if not isinstance(layer, LOOKUPS):
        return {"build_config": layer.get_build_config()}
    if not layer.lookup_table.size():
        return {}
    has_weights = layer.output_mode == "tf_idf"
    return {
        "vocabulary": _vocabulary(layer),
        "idf_weights": layer.idf_weights.numpy().tolist() if has_weights else None,
        "skips_asset": layer.input_vocabulary is not None or not _is_plain(layer),
    }


def _restore_lookup(layer: Any, vocabulary: list[Any], idf_weights: Any, skips_asset: bool) -> None:
    tokens = vocabulary[_count_special(layer) :]
    exact: Any = tokens
    if isinstance(layer, keras.layers.StringLookup):
        # Keras would put a list into an array of fixed width, which drops a final NUL.
        exact = np.array([x.encode(errors=_KEEP_BYTES) for x in tokens], object)
    if idf_weights is None:
        layer.set_vocabulary(exact)
    else:
        layer.set_vocabulary(exact, np.ones(len(exact)))
        layer.load_own_variables({"idf_weights": idf_weights})  # Also the special tokens' weights.
    if skips_asset:
        # Keras then loads no text asset. The special tokens are needed only beside their weights.
        layer.input_vocabulary = tokens if idf_weights is None else vocabulary
        layer.input_idf_weights = idf_weights and idf_weights[: len(vocabulary)]


def _is_plain(layer: Any) -> bool:
    """Whether Keras gets a lookup's vocabulary back from text with a token on each line."""
    vocabulary = _vocabulary(layer)
    tokens = list(map(str, vocabulary[_count_special(layer) :]))
    if layer.output_mode == "tf_idf" or None in vocabulary or not tokens:
        return False
    text, encoding = "".join(tokens), getattr(layer, "encoding", "utf-8")
    return all(tokens) and text.isprintable() and (encoding == "utf-8" or text.isascii())


@contextlib.contextmanager
def _input_vocabularies(values: dict[Any, Any]) -> Iterator[None]:
    """Sets the `input_vocabulary` of some lookups for a while.

    Keras copies that attribute into a config. Only if it is None does Keras save a text asset, and
    load that over the layer's vocabulary.
    """
    with contextlib.ExitStack() as stack:
        for layer, value in values.items():
            stack.callback(setattr, layer, "input_vocabulary", layer.input_vocabulary)
            layer.input_vocabulary = value
        yield


def _vocabulary(layer: Any) -> list[Any]:
    """JSON data for the token of each index. `get_vocabulary` would fail on or change some."""
    masks = [layer.mask_token] * (_count_special(layer) - layer.num_oov_indices)
    tokens = [*masks, *[layer.oov_token] * layer.num_oov_indices, *_tokens(layer)]
    return [
        x.decode(errors=_KEEP_BYTES) if isinstance(x, bytes) else python_number(x) for x in tokens
    ]


def _tokens(layer: Any) -> list[Any]:
    """The bytes or integers in the table of a lookup, in the order of their indices."""
    if not layer.lookup_table.size():
        return []
    keys, values = (x.numpy() for x in layer.lookup_table.export())
    tokens, indices = (values, keys) if layer.invert else (keys, values)
    return tokens[indices.argsort()].tolist()


def _count_special(layer: Any) -> int:
    """How many indices, of the mask and of unknown tokens, come before those in the table."""
    return layer.vocabulary_size() - int(layer.lookup_table.size())
