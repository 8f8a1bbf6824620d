"""Finds the two callers under which a draw without a seed would go wrong.

Neither Keras nor TensorFlow tells a function that it is being rematerialised or saved, so this
reads the names on the call stack.
"""

import inspect
from collections.abc import Iterator

import tensorflow as tf

_SAVERS = ("keras.src.export.", "tensorflow.python.saved_model.save")


def is_being_saved() -> bool:
    """Whether Keras's `model.export` or `tf.saved_model.save` is tracing the caller."""
    return tf.inside_function() and any(module.startswith(_SAVERS) for module, _ in _callers())


def refuse_if_recomputed() -> None:
    """Raises if `keras.remat` would draw other noise for the gradient than for the value."""
    is_in_function = False
    for _, name in _callers():
        is_in_function |= name == "trace_function"
        # The functions inside `tf.recompute_grad` nest twice for the backward pass. That pass
        # doesn't run the Python of a `tf.function` again, so such a draw is refused when traced.
        if name.startswith("recompute_grad.") and (is_in_function or name.count("<locals>") > 1):
            raise ValueError(
                "Rematerialisation runs a draw again for the gradient, and without a seed it "
                "draws a different action, so the gradient would be wrong. Rematerialise only the "
                "layers before the head; or, inside the rematerialised function, give the head a "
                "`seed` or a `given_action`."
            )


def _callers() -> Iterator[tuple[str, str]]:
    """The module and the name of each function on the call stack, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
