"""The maths: immutable values over tensors, with no Keras and no Gymnasium."""

# Importing TensorFlow also imports every head, to register it with Keras. Doing that first means
# that no head finds a half-imported module in this folder.
import tensorflow  # noqa: F401
