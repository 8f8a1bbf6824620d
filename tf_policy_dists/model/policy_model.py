"""`PolicyModel`: one Keras model that steers, scores, fits and acts with any model of heads."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import keras
import tensorflow as tf

from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.random.noise import Seed
from tf_policy_dists.layers.training_record import KeepsTrainingRecord
from tf_policy_dists.model import signature as signatures
from tf_policy_dists.model.adapted import (
    adapted_attributes,
    adapted_state,
    check_adapted,
    loadable_configs,
    only_exact_assets,
    restore_adapted,
    warn_of_changed_files,
)
from tf_policy_dists.model.fit.steps import TrainableModel
from tf_policy_dists.model.keras_file import save_safely
from tf_policy_dists.model.normalizers import behind_normalizers, missing_normalizers
from tf_policy_dists.model.raw_inputs import as_model_inputs, check_id_tensors
from tf_policy_dists.model.sublayers import layers_within
from tf_policy_dists.specs.numbers import python_number

# This module is imported along with Keras, to register `PolicyModel`. To keep that import quick,
# the modules below load on first use.
if TYPE_CHECKING:
    from tf_policy_dists.acting.policy import Policy
    from tf_policy_dists.model.contract import Contract


@dataclasses.dataclass
class _Knowledge:
    """What the wrapper has found out about its model.

    As attributes of the wrapper itself, such dicts and lists would be tracked by Keras.
    """

    signature: Any
    state: dict[str, str] | None
    contract: Contract | None = None
    actor: Policy | None = None
    # The normalisers that each head had been trained behind when `actor` was made.
    normalizers: dict[KeepsTrainingRecord, Any] = dataclasses.field(default_factory=dict)
    # Each layer, attribute and value that `adapt` had set by then.
    adapted: list[tuple[keras.Layer, str, Any]] = dataclasses.field(default_factory=list)


@keras.saving.register_keras_serializable(package="tf_policy_dists")
class PolicyModel(TrainableModel):
    """Wraps a Keras model that ends in heads, to steer it, `fit` it and act with it.

    The wrapper has no weights of its own: it shares those of `model`. Each input has a role:

    - A mask is an input that a head receives as its `action_mask`, or one of that name. Every
      call needs it: to allow every action, pass a mask of all Trues.
    - Recurrent state is an input `x` with an output `next_x`, or `x_in` with `x_out`, of one
      fixed shape, unless its name starts with `obs`. Episodes start from zeros.
    - Every other input is part of the observation. One that only feeds a head's `given_action`,
      `seed` or `deterministic` is dropped.

    An input's name is its dict key, or else that of its `keras.Input`. An output named `value` is
    the critic's.

    With several heads, the action is a tuple if the model returns them in a list, and otherwise a
    dict with the keys under which it returns them.

    It refuses a head inside the model's own `tf.function`, `tf.cond` or loop, which a seed can't
    reach, and a layer with `stateful=True`, whose state all episodes would share.

    Args:
        model: A functional, Sequential or subclassed model that calls at least one head.
        state: The output that feeds each recurrent input, as in `{"memory": "new_memory"}`, in
            place of the rule above.
        input_signature: For a subclassed model, `keras.Input`s or `tf.TensorSpec`s nested like its
            argument. By default they are taken from the first batch that the wrapper sees. Before
            any batch, floats are assumed, in the shapes that the model was built for.

    Call arguments:
        inputs: What `model` takes, with a batch axis; or a DataFrame with a column for each input.
        deterministic: True for the greedy action; or one bool for each row.
        seed: One integer, or one int64 for each row. A row's seed gives the action that the
            export's `seeded` signature gives.
        given_action: An action to score in place of a draw, nested like the action.

    Returns:
        The outputs of `model`. An argument left at its default changes nothing in its heads.

    Example:
        >>> model = keras.Sequential([keras.Input((4,)), tpd.MultiCategoricalHead([3])])
        >>> policy = tpd.PolicyModel(model)
        >>> observations, actions = np.ones((32, 4)), np.full(32, 2)
        >>> policy.compile(keras.optimizers.Adam(0.1))
        >>> policy.fit(observations, actions, epochs=3, verbose=0).history["accuracy"][-1]
        1.0
        >>> policy.act([1, 1, 1, 1], deterministic=True)
        array([2])
    """

    def __init__(
        self,
        model: keras.Model,
        state: Mapping[str, str] | None = None,
        *,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(f"`model` must be a keras.Model. Received: {model!r}.")
        if not isinstance(state, Mapping | None):
            raise TypeError(f"`state` must map input names to output names. Received: {state!r}.")
        if isinstance(model, PolicyModel):
            state = model._known.state if state is None else state
            input_signature = model._known.signature if input_signature is None else input_signature
            model = model.model
        # Autocasting would round a given action to half precision.
        super().__init__(**{"dtype": model.dtype_policy, **kwargs, "autocast": False})
        self.supports_masking = True
        self.model = model
        if input_signature is None:
            signature = signatures.declared_signature(model)
        else:
            signature = signatures.checked_signature(input_signature)
        self._known: _Knowledge = _Knowledge(signature, None if state is None else dict(state))
        if signature is not None:
            self._contract()

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = as_model_inputs(inputs, self._known.contract)
        # Inspect the model before Keras enters `call`. Otherwise Keras would collect the losses
        # that layers add during the inspection.
        check_id_tensors(inputs, self._contract(inputs))
        # Keras would turn a NumPy scalar into a tensor, and `call` must recognise a plain False.
        kwargs = kwargs | {
            x: python_number(kwargs[x]) for x in ("deterministic", "seed") if x in kwargs
        }
        return super().__call__(inputs, *args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def call(
        self,
        inputs: Any,
        deterministic: Any = False,
        seed: Seed = None,
        given_action: Any = None,
        training: bool | None = None,
    ) -> Any:
        overrides = {"seed": seed, "given_action": given_action}
        overrides = {name: value for name, value in overrides.items() if value is not None}
        if deterministic is not False:
            overrides["deterministic"] = deterministic
        if not overrides:
            return self.model(inputs, training=training)
        return self._contract(inputs).call(inputs, overrides, training).outputs

    @tf.autograph.experimental.do_not_convert
    def distribution(
        self, inputs: Any, given_action: Any = None, training: bool = False
    ) -> Distribution:
        """The distribution of the action for a batch of `inputs`, with the model's masks applied.

        With several heads it is a `Composite`, nested like the action: `distribution["move"]`.

        Args:
            inputs: What the model takes, with a batch axis, or a DataFrame.
            given_action: Needed only if a head's input depends on an earlier head's action. Each
                part of the result is then conditioned on the earlier parts of this action.
            training: Whether layers such as dropout behave as in training.
        """
        inputs = as_model_inputs(inputs, self._known.contract)
        contract = self._contract(inputs)
        check_id_tensors(inputs, contract)
        if given_action is None and not contract.heads.are_independent:
            raise ValueError(
                "A head of this model depends on an earlier head's action, so there is no one "
                "distribution for all actions. Pass the `given_action` to condition on."
            )
        # The greedy action is unused, but a draw would advance the heads' random state.
        overrides = {"deterministic": True, "given_action": given_action}
        return contract.call(inputs, overrides, training).distribution

    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: Any = False,
        seed: Any = None,
    ) -> Any:
        """The action for one observation or a batch, in NumPy, as `Policy.act` gives it.

        It uses the current weights, and carries recurrent state from call to call until `reset`.
        """
        return self._actor().act(observation, action_mask, deterministic, seed)

    def run(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: Any = False,
        seed: Any = None,
    ) -> dict[str, Any]:
        """Like `act`, but with every output by name, and `log_propensity`. See `Policy.run`."""
        return self._actor().run(observation, action_mask, deterministic, seed)

    def log_prob(self, observation: Any, action: Any, action_mask: Any = None) -> Any:
        """The log-prob of a logged action, or of a batch, in NumPy, as `Policy.log_prob` gives it.

        It is -1e30 for a masked or out-of-space action. It shares the recurrent state of `act`.
        """
        return self._actor().log_prob(observation, action, action_mask)

    def reset(self, rows: Any = None) -> None:
        """Forgets the recurrent state of `act`: all of it, or that of `rows`."""
        self._actor().reset(rows)

    def save(self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> None:
        """As for any Keras model, but a write that fails leaves an earlier file as it was."""
        check_adapted(self.model)  # Keras can't load a lookup that has no vocabulary.
        warn_of_changed_files(self.model)
        with only_exact_assets(self.model):
            save_safely(self, super().save, filepath, overwrite, *args, **kwargs)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """As for any Keras model, but a write that fails leaves an earlier file as it was."""
        save_safely(self, super().save_weights, filepath, overwrite, *args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """None, so that each output keeps the sequence mask that `model` gave it."""

    def get_config(self) -> dict[str, Any]:
        with loadable_configs(self.model):
            model = keras.saving.serialize_keras_object(self.model)
        config = {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "model": model,
            "state": None if self._known.state is None else list(self._known.state.items()),
        }
        if self._known.signature is not None:
            config["input_signature"] = signatures.encode_signature(self._known.signature)
        states = adapted_state(self.model)
        # A `Normalization` needs nothing from here, and earlier releases refuse the key.
        if any(state.keys() - {"build_config"} for state in states):
            config["adapted"] = json.dumps(states, default=list)  # A shape becomes a list.
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        build_config = config["model"].get("build_config")
        config = {
            key: keras.saving.deserialize_keras_object(value, custom_objects)
            for key, value in config.items()
        }
        model, states = config["model"], json.loads(config.pop("adapted", "[]"))
        is_restored = not states or restore_adapted(model, states)
        if isinstance(model, keras.Sequential) and not model.built:
            # Keras would build it only after our constructor, which needs it in its stored shape.
            model.build_from_config(build_config)
        if config["state"] is not None:
            config["state"] = dict(config["state"])
        if "input_signature" in config:
            config["input_signature"] = signatures.decode_signature(config["input_signature"])
        policy = cls(**config)  # This calls the model, which may only then make some layers.
        if not (is_restored or restore_adapted(model, states)):
            raise ValueError(
                f"{model.name!r} was saved with {len(states)} preprocessing layers, but has "
                "another number when made from its config, so their vocabularies can't be "
                "restored. Make those layers in its constructor."
            )
        return policy

    def build_from_config(self, config: Any) -> None:
        """Does nothing: the constructor has built the model from the stored signature."""

    def _contract(self, inputs: Any = None) -> Contract:
        """Inspects the model, the first time, and checks the masks among `inputs`.

        The first `inputs` also show a subclassed model's signature.
        """
        known = self._known
        if known.contract is None:
            known.contract = self._inspect(inputs, signatures.numpy_float_in(self.model))
            known.signature = known.contract.signature
            self.built = True
        if inputs is not None and known.contract.roles.masks:
            known.contract.check_masks(inputs)
        return known.contract

    def _inspect(self, inputs: Any, numpy_float: str) -> Contract:
        """Traces the model. If it declares no inputs, float64 arrays are fed as `numpy_float`."""
        from tf_policy_dists.model.contract import Contract

        model, known = self.model, self._known
        if known.signature is not None:
            return Contract(model, known.signature, known.state)
        if inputs is None:
            signature = signatures.signature_as_built(model, numpy_float)
        else:
            signature = signatures.signature_like(inputs, model, numpy_float)
        try:
            return Contract(model, signature, known.state, has_guessed_dtypes=inputs is None)
        except (TypeError, ValueError):
            if model.autocast or numpy_float == keras.config.floatx():
                raise
        # A model with `autocast=False` may be written for float32 alone.
        return self._inspect(inputs, keras.config.floatx())

    def _actor(self) -> Policy:
        """The `Policy` behind `act`. It is made again once `train` or `adapt` requires it."""
        known = self._known
        if (
            known.actor is None
            or any(_normalizers_of(head) != then for head, then in known.normalizers.items())
            or (
                known.adapted
                and any(getattr(x, name) is not then for x, name, then in known.adapted)
            )
        ):
            heads = layers_within(self.model, KeepsTrainingRecord)
            known.actor = live_policy(self)
            known.normalizers = {head: _normalizers_of(head) for head in heads}
            known.adapted = [(x, key, getattr(x, key)) for x, key in adapted_attributes(self.model)]
        return known.actor


def _normalizers_of(head: KeepsTrainingRecord) -> list[Any]:
    return list(head.training_record.normalizers.values()) if head.training_record else []


def contract_of(
    model: keras.Model, input_signature: Any = None, state: Mapping[str, str] | None = None
) -> Contract:
    """The contract of a `PolicyModel`, or of a plain model once it is wrapped in one."""
    if isinstance(model, PolicyModel):
        if input_signature is None and state is None:
            return model._contract()
    elif isinstance(model, keras.Model):
        if input_signature is not None:
            signatures.checked_signature(input_signature)
        if not model.built and not model.weights:
            raise ValueError(
                f"`model` must be built, but {model.name!r} has no weights yet. Call it once first."
            )
        # An export fixes its inputs' dtypes for good, so they are not guessed here.
        if input_signature is None and signatures.declared_signature(model) is None:
            raise ValueError(
                f"{model.name!r} does not declare its inputs, as is usual for a subclassed model. "
                'Wrap it: tpd.PolicyModel(model, input_signature=keras.Input((4,), name="x")).'
            )
    return PolicyModel(model, state, input_signature=input_signature)._contract()


def deployed_contract(
    model: keras.Model, input_signature: Any = None, state: Mapping[str, str] | None = None
) -> Contract:
    """Like `contract_of`, behind any normalisers that `train` put in front of `model`."""
    contract = contract_of(model, input_signature, state)
    if normalizers := missing_normalizers(contract):
        return contract_of(behind_normalizers(contract, normalizers), state=contract.roles.states)
    return contract


def live_policy(model: keras.Model) -> Policy:
    """A `Policy` that acts with the current weights of `model`, and has its own recurrent state."""
    from tf_policy_dists.acting.policy import Policy
    from tf_policy_dists.model.live_runtime import LiveRuntime

    policy = model if isinstance(model, PolicyModel) else PolicyModel(model)
    return Policy(LiveRuntime(deployed_contract(policy)))
