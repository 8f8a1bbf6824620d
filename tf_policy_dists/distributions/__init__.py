"""The maths: immutable values over tensors, with no Keras and no Gymnasium."""

# Importing TensorFlow registers the heads, which must not happen halfway through a module here.
import tensorflow  # noqa: F401
