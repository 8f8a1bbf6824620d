"""Everything that exists only to match Unity's ML-Agents. Its names load on first use."""

from typing import Any

import lazy_loader
import wrapt

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _adapt_base_env(env: Any) -> Any:
    from tf_policy_dists.training.envs.adapters import is_base_env

    if not is_base_env(env):
        return None
    from tf_policy_dists.mlagents.unity_process.adapter import BaseEnvAdapter

    return BaseEnvAdapter(env)


# This waits for the trainer's own import, so that a program which only uses heads loads none of it.
wrapt.register_post_import_hook(
    lambda table: table.register_adapter(_adapt_base_env), "tf_policy_dists.training.envs.adapters"
)
