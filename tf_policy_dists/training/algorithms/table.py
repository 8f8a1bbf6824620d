"""The algorithm for each `trainer_type`."""

from tf_policy_dists.training.algorithms.algorithm import Algorithm
from tf_policy_dists.training.algorithms.off_policy import OffPolicyAlgorithm
from tf_policy_dists.training.algorithms.poca import Poca
from tf_policy_dists.training.algorithms.ppo import Ppo
from tf_policy_dists.training.algorithms.sac import Sac
from tf_policy_dists.training.settings.behavior import TRAINER_TYPES, register_trainer_type
from tf_policy_dists.training.settings.hyperparameters import (
    Hyperparameters,
    OffPolicyHyperparameters,
    PocaHyperparameters,
    PpoHyperparameters,
    SacHyperparameters,
)
from tf_policy_dists.training.settings.section import check_name, check_subclass

ALGORITHMS: dict[str, type[Algorithm]] = {}


def register_algorithm(
    name: str, algorithm: type[Algorithm], hyperparameters: type[Hyperparameters]
) -> None:
    """Makes `trainer_type: name` train with `algorithm`, in this process.

    Args:
        name: A new name, or one of your own to register anew.
        algorithm: A subclass of `Algorithm`.
        hyperparameters: `Hyperparameters` or a subclass, whose fields are the keys under
            `hyperparameters`. An `OffPolicyAlgorithm` needs those of `OffPolicyHyperparameters`.
    """
    check_name(name, ALGORITHMS)
    check_subclass("algorithm", algorithm, Algorithm)
    base = (
        OffPolicyHyperparameters if issubclass(algorithm, OffPolicyAlgorithm) else Hyperparameters
    )
    check_subclass("hyperparameters", hyperparameters, base)
    if not hasattr(algorithm, "is_on_policy"):
        raise TypeError(f"{algorithm.__name__} must set the class attribute `is_on_policy`.")
    # The settings know our own types from the start, so that checking a file needs no TensorFlow.
    known = TRAINER_TYPES.get(name)
    if known is None or known.hyperparameters_class() is not hyperparameters:
        register_trainer_type(name, hyperparameters)
    ALGORITHMS[name] = algorithm


register_algorithm("ppo", Ppo, PpoHyperparameters)
register_algorithm("sac", Sac, SacHyperparameters)
register_algorithm("poca", Poca, PocaHyperparameters)
