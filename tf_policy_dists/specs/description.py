"""The JSON description that every export carries, and the rule that names its tensors."""

import json
from pathlib import Path
from typing import Any

from tf_policy_dists.specs.action_spaces import has_open_sizes, is_discrete

FORMAT_VERSION = 3
# Where each format keeps it: a file in a SavedModel, a metadata entry in LiteRT and ONNX.
DESCRIPTION_FILE = "assets.extra/policy.json"
METADATA_KEY = "tf_policy_dists"

Description = dict[str, Any]

_REQUIRED_KEYS = ("inputs", "outputs", "signatures", "action_space", "action", "valid")


def encode_description(description: Description) -> str:
    """Returns strict JSON. Keys keep their order, which is the order of a Dict space's parts."""
    description = {"format_version": _oldest_version(description), **description}
    try:
        return json.dumps(description, indent=1, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "A head's `describe_actions` must return plain lists and numbers, with None for an "
            f"infinite bound. Received: {description['action_space']}."
        ) from error


def _oldest_version(description: Description) -> int:
    """The first format that can hold `description`, so that older clients read all they can."""
    tensors = (*description.get("inputs", {}).values(), *description.get("outputs", {}).values())
    if any(entry["dtype"] == "string" for entry in tensors):
        return 3
    space = description.get("action_space")
    return 2 if space and has_open_sizes(space) else 1


def decode_description(text: str | bytes | None, source: Path) -> Description:
    """Parses the description found in `source`, or says why that export can't be used."""
    if text is None:
        raise ValueError(
            f"{source} has no policy description: it is cut short, or tf_policy_dists did not "
            "write it. Export the model with export_saved_model, export_litert or export_onnx."
        )
    try:
        description = json.loads(text)
        is_newer = description["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(source, f"its description can't be read: {error}") from error
    if is_newer:
        raise ValueError(
            f"{source} has export format version {description['format_version']}, but this release "
            f"reads up to version {FORMAT_VERSION}. Upgrade tf_policy_dists."
        )
    if missing := [key for key in _REQUIRED_KEYS if key not in description]:
        raise damaged(source, f"its description lacks {missing}")
    if "probabilities" not in description:  # For an earlier export, the action's dtypes must tell.
        kind = "mass" if is_discrete(description["action_space"]) else "density"
        description["probabilities"] = [kind] * len(description["valid"])
    return description


def damaged(source: Path, reason: object) -> ValueError:
    """Returns the error for a file of an export that can't be read."""
    return ValueError(f"{source} is truncated or damaged ({reason}). Copy or export it again.")
