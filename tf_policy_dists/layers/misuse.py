"""Clear messages for the ways of using Keras that can't work with a head.

Keras doesn't tell a layer what wraps or trains it, and its own errors come from deep inside, after
the head has returned. So these checks look up the call stack for the Keras object responsible.
They raise only where Keras is certain to fail; if they can't tell, they do nothing.
"""

import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import keras

_WRAPPER_REMEDIES = {
    keras.layers.TimeDistributed: (
        "A head already takes [batch, time, features], so call it on the sequence directly, and "
        "wrap only the layers before it."
    ),
    keras.layers.SpectralNormalization: (
        "Wrap a `Dense(head.projection_size)` instead, and pass its output to a head made with "
        "`project=False`."
    ),
}


def require_tensorflow_backend() -> None:
    """Raises unless Keras runs on TensorFlow."""
    if (backend := keras.config.backend()) != "tensorflow":
        raise RuntimeError(
            f"tf_policy_dists needs Keras's TensorFlow backend, and Keras is using {backend!r}. "
            "Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported. "
            "To act beside another backend, load an exported policy with `load_policy`."
        )


def check_construction(layer_arguments: Mapping[str, Any]) -> None:
    """Raises if a head is being made on another backend, or copied by `Bidirectional`."""
    require_tensorflow_backend()
    if "go_backwards" in layer_arguments:
        raise ValueError(
            "A head is not a recurrent layer, so `Bidirectional` can't wrap it. Put the head after "
            "the recurrent layer, as in `head(Bidirectional(GRU(64))(x))`."
        )


def check_callers(head: keras.Layer) -> None:
    """Raises if `head` is running in a Keras wrapper or `fit` that can't take its dict."""
    for frame in _frames():
        if frame.f_code.co_name in ("__call__", "compute_output_shape"):
            _check_wrapper(frame.f_locals.get("self"), head)
        elif frame.f_code in (keras.Model.train_step.__code__, keras.Model.test_step.__code__):
            _check_plain_fit(frame.f_locals["self"], frame.f_locals["data"], head)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _check_wrapper(wrapper: Any, head: keras.Layer) -> None:
    remedy = _WRAPPER_REMEDIES.get(type(wrapper))
    if remedy and (wrapper.layer is head or _returns_head_output(wrapper.layer)):
        raise ValueError(
            f"`{type(wrapper).__name__}` needs a layer that returns one tensor, and "
            f"{type(head).__name__} returns a dict. {remedy}"
        )


def _check_plain_fit(model: keras.Model, batch: Any, head: keras.Layer) -> None:
    if type(model).compute_loss is not keras.Model.compute_loss or not _returns_head_output(model):
        return
    if model.loss is None:
        # A layer that runs after the head might still call `add_loss`, but a critic's Dense won't.
        last = [layer for layer in model.layers if type(layer) is not keras.layers.Dense][-1]
        fails = last is head and not model.losses
    else:
        targets = keras.utils.unpack_x_y_sample_weight(batch)[1]
        fails = not keras.tree.is_nested(model.loss) and not keras.tree.is_nested(targets)
    if fails:
        raise ValueError(
            f"This model ends in a {type(head).__name__}, which returns a dict that Keras's own "
            "`fit` and `evaluate` can't compare with actions. Wrap the model: `policy = "
            'tpd.PolicyModel(model)`, `policy.compile("adam")`, `policy.fit(inputs, actions)`.'
        )


def _returns_head_output(layer: keras.Layer) -> bool:
    """Whether `layer` is a functional or Sequential model that returns a head's whole dict."""
    if not type(layer).call.__module__.startswith("keras."):
        return False  # A `call` of the user's own may return anything.
    if isinstance(layer, keras.Sequential):
        last = layer.layers[-1]
        return hasattr(last, "make_distribution") or _returns_head_output(last)
    if not isinstance(layer, keras.Function):
        return False
    keys = {key for path, _ in keras.tree.flatten_with_path(layer.output) for key in path}
    return {"sample", "total_log_probs", "valid"} <= keys
