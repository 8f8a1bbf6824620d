"""Drops the warnings that TensorFlow logs about this package's inner workings."""

import contextlib
import logging
import re
from collections.abc import Iterator

# No user can act on these: a signature keeps its nested names, tf2onnx makes those old calls,
# workers exchange only a few small arrays eagerly, acting takes no gradient, and a converted
# file fills its own tables.
_NEEDLESS = re.compile(
    r"is not a valid tf\.function parameter name"
    r"|\(from tensorflow\.python\.framework\.\w+\) is deprecated"
    r"|Using CollectiveAllReduceStrategy eagerly"
    r"|with ops with unsaved custom gradients"
    r"|Please consider providing the trackable_obj"
    r"|when serializing table_initializer"
)


@contextlib.contextmanager
def without_needless_notices() -> Iterator[None]:
    """Filters TensorFlow's loggers for a while. Every other message passes."""
    import tensorflow as tf  # First, since absl must be the one to create its logger.

    def is_needed(record: logging.LogRecord) -> bool:
        return not _NEEDLESS.search(record.getMessage())

    with contextlib.ExitStack() as stack:
        for logger in (tf.get_logger(), logging.getLogger("absl")):
            logger.addFilter(is_needed)
            stack.callback(logger.removeFilter, is_needed)
        yield
