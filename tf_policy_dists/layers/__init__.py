"""Keras heads: they own the weights, build a distribution and return its tensors."""

# Importing TensorFlow registers the heads, which must not happen halfway through a module here.
import tensorflow  # noqa: F401
