"""The trainer, and all that an algorithm, a reward signal or an environment adapter is built from.

The public names are listed in `__init__.pyi`. They load on first use, so that the command line
starts without TensorFlow.
"""

import lazy_loader

from tf_policy_dists.extras import needing_full_install as _needing_full_install

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = _needing_full_install("The trainer")(__getattr__)
