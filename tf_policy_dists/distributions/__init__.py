"""The maths: immutable values over tensors, with no Keras and no Gymnasium."""

# The package's `__init__` hooks the import of Keras, to import every head. Trigger that hook now,
# before any module in this folder is half imported.
import tensorflow  # noqa: F401
