"""From Gymnasium spaces to heads and model inputs."""

# Importing TensorFlow registers the heads, which must not happen halfway through a module here.
import tensorflow  # noqa: F401
