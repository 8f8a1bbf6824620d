"""Finds demonstrations at a path, and reads them for the trainer or for `PolicyModel.fit`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gymnasium
import keras
import numpy as np

from tf_policy_dists.model.policy_model import contract_of
from tf_policy_dists.spaces.description import describe_space
from tf_policy_dists.specs.action_spaces import (
    ArraySpace,
    check_action_spaces_match,
    has_open_sizes,
)
from tf_policy_dists.specs.names import leaves, tensor_name
from tf_policy_dists.storage import PathLike, local_path
from tf_policy_dists.training.demonstrations.demo_file import read_demo_files
from tf_policy_dists.training.demonstrations.matching import steps_for
from tf_policy_dists.training.demonstrations.minari_data import find_data_set, read_data_set
from tf_policy_dists.training.demonstrations.recording import Recording, refusal
from tf_policy_dists.training.envs.action_masks import without_mask
from tf_policy_dists.training.networks.policy_network import PolicyNetwork, nested_spaces


def load_demonstrations(path: PathLike, policy: keras.Model | None = None) -> tuple[Any, Any]:
    """Reads an expert's steps, for `policy.fit(*tpd.load_demonstrations(path, policy))`.

    Nothing is downloaded, and nothing in the files is run. The steps may decode to at most 8 GiB,
    which is about 100,000 colour images of 84 x 84. The trainer reads `demo_path` in the same way.

    - A .demo file needs no mlagents-envs. Unity's recorder stores each observation beside the
      action before it, so the action is taken from the next record. A file that a script wrote
      for ML-Agents' reader has them side by side, and is read that way. An empty sensor is left
      out. An uncompressed image is read as declared, though Unity may have scrambled it.
    - A Minari data set gives masks as `action_mask`, in the observation or the `info`. It must
      state its spaces, and be recorded without `NormalizeObservation`, whose statistics are lost.

    Args:
        path: An ML-Agents .demo file, or a folder of them; or the folder or the id of a local
            Minari data set.
        policy: A `PolicyModel`, or a model that ends in heads. If given, the steps are checked
            against it, and the inputs are nested as it takes them, with the recorded action masks.
            Continuous actions are clipped to its bounds. Parts of a Dict observation that it has no
            input for, such as text, are left out. Parts are matched by key, or by shape if it reads
            a single array.

    Returns:
        (inputs, actions), as arrays with one row for each step. Without `policy`, the inputs are
        the observations, and both are nested like their spaces. From a .demo file, several sensors
        are a tuple, images are float32 [T, height, width, channels] from 0 to 1, discrete actions
        are int64 [T, branches], and hybrid actions are a dict of "continuous" and "discrete".

    Raises:
        FileNotFoundError: If there are no demonstrations at `path`.
        ValueError: If a file is cut short or damaged, holds a non-finite value or an index outside
            its space, or doesn't fit `policy`.
    """
    recording = read_recording(path)
    if policy is None:
        return recording.observations, recording.actions
    contract = contract_of(policy)
    if fed_otherwise := [*contract.roles.states, *contract.control_inputs]:
        raise ValueError(
            f"Demonstrations have nothing for the inputs {fed_otherwise} of `policy`. To clone "
            "into a recurrent model, use the trainer's setting `behavioral_cloning`."
        )
    network = _connected(policy, recording)
    space = contract.action_space
    if has_open_sizes(space):  # The recording tells how many units or candidates there are.
        space = describe_space(recording.action_space)
        check_action_spaces_match(contract.action_space, space)
    steps = steps_for(recording, network, space)
    return contract.nest(steps.inputs), steps.actions


def _connected(policy: keras.Model, recording: Recording) -> PolicyNetwork:
    """Connects `policy` to the recorded observation, or to the parts of a Dict that it reads."""
    whole = without_mask(recording.observation_space)
    choices = [whole]
    if isinstance(whole, gymnasium.spaces.Dict):
        keys = {key for name in contract_of(policy).roles.observations for key in name.split("/")}
        named = {key: part for key, part in whole.items() if tensor_name([key]) in keys}
        choices += [gymnasium.spaces.Dict(named)] if named else whole.values()
    errors = []
    for space in choices:
        try:
            if any(_is_text(part) for _, part in leaves(nested_spaces(space))):
                raise ValueError(
                    f"No network reads the text in {space}. Record a Dict, and give `policy` "
                    "inputs named after the other parts."
                )
            return PolicyNetwork(policy, space, None)
        except ValueError as error:
            errors.append(error)
    raise refusal(recording.source, f"don't fit `policy`. {errors[0]}")


def _is_text(space: gymnasium.Space) -> bool:
    return isinstance(space, gymnasium.spaces.Text)


def read_recording(path: PathLike) -> Recording:
    """The steps at `path`, which is as for `load_demonstrations`."""
    source = local_path(path)
    if folder := find_data_set(source):
        recording = read_data_set(source, folder)
    elif _is_demo_file(source):
        recording = read_demo_files(source, [source])
    # macOS adds a hidden "._NAME.demo" when it copies a folder.
    elif paths := sorted(filter(_is_demo_file, source.glob("[!.]*"))):
        recording = read_demo_files(source, paths)
    else:
        raise FileNotFoundError(
            f"There are no demonstrations at {source.absolute()}. Give a .demo file or a folder of "
            "them, or the folder or id of a Minari data set that is already on this machine."
        )
    _check_values(recording, "observation", recording.observations, recording.observation_space)
    _check_values(recording, "action", recording.actions, recording.action_space)
    return recording


def _is_demo_file(path: Path) -> bool:
    return path.suffix.lower() == ".demo" and path.is_file()


def _check_values(recording: Recording, kind: str, nest: Any, space: gymnasium.Space) -> None:
    """Raises unless every part has its space's shape, and is finite or one of its indices."""
    arrays = dict(leaves(nest))
    for path, part in leaves(nested_spaces(space)):
        name, array = tensor_name((kind, *path)), arrays.get(path, np.zeros(0))
        if _is_text(part) and kind == "action":
            raise refusal(
                recording.source,
                f"have text for `{name}`, which no head gives. Record the actions as numbers.",
            )
        if _is_text(part):
            continue
        members = ArraySpace(describe_space(part))
        if array.size != recording.size * members.size or array.dtype.kind not in "biuf":
            raise refusal(
                recording.source,
                f"should have {recording.size} rows of {part} for `{name}`, but have "
                f"{array.dtype} {array.shape}. Record them again.",
            )
        rows = array.reshape(recording.size, -1)
        if isinstance(part, gymnasium.spaces.Box):
            is_valid = np.isfinite(rows)
        else:
            is_valid = (members.low <= rows) & (rows <= members.high)
        if not is_valid.all():
            step, column = np.argwhere(~is_valid)[0]
            raise refusal(
                recording.source,
                f"have the value {rows[step, column]} in `{name}` at step {step}, which is not in "
                f"{part}. Record them again.",
            )
