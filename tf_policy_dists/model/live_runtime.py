"""Runs a Keras model behind `Policy`, with its current weights, just as its export would run."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_policy_dists.acting.runtime import Arrays, as_seeded, claim_tensorflow, refused_inputs
from tf_policy_dists.distributions.random.noise import SeededNoise, as_noise
from tf_policy_dists.model import graphs
from tf_policy_dists.model.adapted import check_adapted
from tf_policy_dists.model.contract import Contract
from tf_policy_dists.model.graphs import Tensors
from tf_policy_dists.model.served import ServedModel, row_control_specs


class LiveRuntime:
    """The `Runtime` of a model in memory."""

    def __init__(self, contract: Contract) -> None:
        claim_tensorflow()
        self._served = served = ServedModel(contract, is_live=True)
        signatures = {
            "serving_default": {},
            "deterministic": {},
            "seeded": row_control_specs(),
            "evaluate": served.given_action_specs,
        }
        self.description = served.describe(signatures, served.output_specs)
        self._added_inputs = signatures
        self._functions: dict[tuple[str, ...], Any] = {}

    def run(self, inputs: Arrays, outputs: Sequence[str], signature: str = "seeded") -> Arrays:
        claim_tensorflow()
        if signature in ("serving_default", "deterministic"):
            # The graph of `seeded` can do both jobs, which saves tracing the model again.
            inputs, signature = as_seeded(inputs, signature), "seeded"
        # A graph for each set of outputs lets acting skip the entropy and the value.
        key = (signature, *outputs)
        if key not in self._functions:
            self._functions[key] = self._trace(signature, outputs)
        try:
            reply = self._functions[key]({name: tf.constant(x) for name, x in inputs.items()})
        except tf.errors.InvalidArgumentError as error:
            # The message starts with the stack of the trace, and ends with the cause.
            raise refused_inputs(inputs, error.message.rpartition("\n\n")[2]) from error
        except tf.errors.FailedPreconditionError:
            check_adapted(self._served.contract.model)
            raise
        return {name: tensor.numpy() for name, tensor in reply.items()}

    def _trace(self, signature: str, outputs: Sequence[str]) -> Any:
        def run(inputs: Tensors) -> Tensors:
            if signature == "evaluate":  # Only an entropy estimate would use the noise.
                reply = self._served(inputs, as_noise(0), evaluate=True)
            else:
                reply = self._served(inputs, SeededNoise(inputs["seed"]), inputs["deterministic"])
            return {name: reply[name] for name in outputs}

        specs = self._served.input_specs | self._added_inputs[signature]
        return graphs.trace(run, specs).get_concrete_function()
