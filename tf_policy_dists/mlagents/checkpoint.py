"""Finds an ML-Agents 0.15 checkpoint on disk, and rebuilds its policy as a Keras model."""

import glob
import itertools
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.layers.continuous.gaussian import GaussianHead
from tf_policy_dists.layers.discrete.categorical import MultiCategoricalHead
from tf_policy_dists.layers.normalization import RunningNormalizer
from tf_policy_dists.mlagents.drop_in import branch_layer_name
from tf_policy_dists.mlagents.scaled_gaussian import ScaledGaussianHead
from tf_policy_dists.storage import PathLike, local_path

_ENCODER = "policy/main_graph_0/hidden_{}"
_NORMALIZER = ("running_mean", "running_variance", "normalization_steps")

Variables = dict[str, np.ndarray]
_PART_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")


def load_checkpoint(folder: PathLike) -> keras.Model:
    """Returns the policy of an ML-Agents 0.15.x PPO or SAC checkpoint with vector observations.

    The layers, the normaliser, the form of sigma and the squash follow from the variables. Critics
    and optimiser state are left out. `sample` is what ML-Agents sent to the game: tanh(raw) for
    SAC, and clip(raw, -3, 3) / 3 for PPO, whose log-probs and entropy are those of `raw_sample`.

    Args:
        folder: One behaviour's folder, such as models/RUN_ID/3DBall, whose newest checkpoint is
            taken. To choose another, pass its path, such as models/RUN_ID/3DBall/model-500.ckpt.

    Returns:
        A model that gives a head's dict. Call it with the observations [B, F], or for discrete
        actions with `[observations, action_mask]`, where the mask is [B, N] and 1 is allowed.

    Raises:
        ValueError: If the policy is visual or recurrent, or has a variable that 0.15 doesn't make.

    Example:
        >>> policy = tpd.mlagents.load_checkpoint("models/run/3DBall")  # doctest: +SKIP
        >>> policy(np.zeros((1, 8)))["sample"].shape  # doctest: +SKIP
        TensorShape([1, 2])
    """
    prefix = _find_checkpoint(folder)
    variables = _read_variables(prefix)
    try:
        _refuse_unsupported(variables)
        model = _policy(variables)
        if unused := sorted(name for name in variables if name.startswith("policy/")):
            raise ValueError(f"its policy has variables that 0.15's network lacks: {unused}")
    except KeyError as missing:
        raise ValueError(
            f"Can't load {prefix}: it lacks the variable {missing}, so it is not a PPO or SAC "
            "checkpoint of ML-Agents 0.15.x."
        ) from None
    except ValueError as error:
        raise ValueError(f"Can't load {prefix}: {error}.") from None
    return model


def _refuse_unsupported(variables: Variables) -> None:
    kinds = []
    if any(name.startswith("policy/main_graph_0_encoder") for name in variables):
        kinds.append("visual (it has a camera encoder)")
    if variables.get("memory_size", 0) or any(name.startswith("lstm") for name in variables):
        kinds.append("recurrent (it has an LSTM)")
    if kinds:
        raise ValueError(
            f"its policy is {' and '.join(kinds)}. Only feed-forward policies with vector "
            "observations can be loaded; retrain this policy with `train`"
        )


def _policy(variables: Variables) -> keras.Model:
    """Builds the model, and removes each variable that it uses from `variables`."""
    width = len(variables[f"{_ENCODER.format(0)}/kernel"])
    x = observation = keras.Input((width,), name="observation")
    if any(name in variables for name in _NORMALIZER):
        mean, squared_deviations, count = (variables.pop(name) for name in _NORMALIZER)
        weights = [mean, squared_deviations / (int(count) + 1), count]
        x = _apply(RunningNormalizer(name="normalizer"), weights, x)
    for index, scope in enumerate(_numbered(variables, _ENCODER.format)):
        kernel, bias = _dense_weights(variables, scope)
        layer = keras.layers.Dense(len(bias), "swish", name=f"hidden_{index}")
        x = _apply(layer, [kernel, bias], x)

    if variables["is_continuous_control"]:
        return keras.Model(observation, _continuous_output(variables, x))
    scopes = _numbered(variables, lambda branch: f"policy/{branch_layer_name(branch)}")
    kernels = [variables.pop(f"{scope}/kernel") for scope in scopes]
    branches, total = [kernel.shape[1] for kernel in kernels], variables["action_output_shape"]
    if sum(branches) != total:
        raise ValueError(f"it declares {total} actions, but has the branches {branches}")
    mask = keras.Input((sum(branches),), name="action_mask")
    head = MultiCategoricalHead(branches, use_bias=False, name="head")
    output = _apply(head, [np.concatenate(kernels, 1)], x, action_mask=mask)
    return keras.Model([observation, mask], output)


def _continuous_output(variables: Variables, hidden: Any) -> Any:
    mu = _dense_weights(variables, "policy/mu")
    condition_sigma = "policy/log_std" not in variables
    if condition_sigma:
        log_sigma = _dense_weights(variables, "policy/log_std")
        weights = [np.concatenate(pair, -1) for pair in zip(mu, log_sigma, strict=True)]
    else:
        weights = [*mu, variables.pop("policy/log_std")]
    options: dict[str, Any] = {"size": len(mu[1]), "condition_sigma": condition_sigma}
    # No variable says whether tanh is used. SAC always uses it, and only SAC has `log_ent_coef`.
    if "log_ent_coef" in variables:
        head = GaussianHead(**options, tanh_squash=True, reparameterize=True, name="head")
    else:
        head = ScaledGaussianHead(**options, name="head")
    return _apply(head, weights, hidden)


def _numbered(variables: Variables, scope_of: Callable[[int], str]) -> Iterator[str]:
    scopes = map(scope_of, itertools.count())
    return itertools.takewhile(lambda scope: f"{scope}/kernel" in variables, scopes)


def _dense_weights(variables: Variables, scope: str) -> list[np.ndarray]:
    return [variables.pop(f"{scope}/kernel"), variables.pop(f"{scope}/bias")]


def _apply(layer: keras.Layer, weights: list[np.ndarray], x: Any, **arguments: Any) -> Any:
    output = layer(x, **arguments)
    layer.set_weights(weights)
    return output


def _find_checkpoint(path: PathLike) -> Path:
    """Returns a checkpoint's file prefix. For a folder, that of the newest checkpoint in it."""
    given = local_path(path)
    if given.is_dir():
        prefix = _newest(given)
    elif given.name == "checkpoint" and given.is_file():
        prefix = _newest(given.parent)
    else:
        prefix = given.with_name(_PART_SUFFIX.sub("", given.name))
    if not Path(f"{prefix}.index").is_file():
        raise FileNotFoundError(
            f"There is no checkpoint at {prefix}: its .index file is missing. Pass the folder that "
            "holds model-N.ckpt.index, or that file. A .nn, .onnx, .pb or .pt file can't be read."
        )
    return prefix


def _read_variables(prefix: Path) -> dict[str, np.ndarray]:
    """Returns the variables by name, without optimiser slots such as "policy/mu/kernel/Adam"."""
    # TensorFlow reads a path as a glob pattern and would miss a folder such as "run [2]", so the
    # files are copied to a plain path.
    with tempfile.TemporaryDirectory() as folder:
        for file in prefix.parent.glob(f"{glob.escape(prefix.name)}.*"):
            shutil.copyfile(file, Path(folder, f"model{file.suffix}"))
        try:
            reader = tf.train.load_checkpoint(str(Path(folder, "model")))
            names = reader.get_variable_to_shape_map()
            return {name: reader.get_tensor(name) for name in names if _parent(name) not in names}
        except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
            raise ValueError(
                f"Can't read the checkpoint {prefix}. Are its .index and .data files both there "
                f"and whole? TensorFlow says: {error}"
            ) from error


def _parent(name: str) -> str:
    return name.rpartition("/")[0]


def _newest(folder: Path) -> Path:
    if state := tf.train.get_checkpoint_state(str(folder)):
        # The recorded path is that of the machine that trained, which may have run Windows.
        return folder / PureWindowsPath(state.model_checkpoint_path).name
    if indexes := list(folder.glob("*.index")):
        return max(indexes, key=lambda file: _numbers(file.name)).with_suffix("")
    inner = sorted({str(file.parent) for file in folder.glob("*/*.index")})
    remedy = f"one behaviour's folder: {', '.join(inner)}" if inner else "models/RUN_ID/BEHAVIOR"
    raise FileNotFoundError(
        f"{folder} holds no TensorFlow checkpoint (model-N.ckpt.index). Pass {remedy}."
    )


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]
