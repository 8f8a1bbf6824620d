"""Runs a SavedModel in TensorFlow."""

from collections.abc import Sequence
from pathlib import Path

from tf_policy_dists.acting.runtime import Arrays, as_seeded, claim_tensorflow
from tf_policy_dists.extras import needing_full_install
from tf_policy_dists.specs.checksums import verify_folder
from tf_policy_dists.specs.description import (
    DESCRIPTION_FILE,
    Description,
    damaged,
    decode_description,
)


class SavedModelRuntime:
    """Runs a version folder in TensorFlow."""

    def __init__(self, folder: Path) -> None:
        self.description = description = read_description(folder)
        with needing_full_install("Acting from a SavedModel"):
            import tensorflow as tf

            from tf_policy_dists.serving.runtime.session import SignatureSession

        claim_tensorflow()
        # The signatures that TensorFlow has refused to run. `seeded` does their job instead.
        self._refused: set[str] = set()
        signatures = {
            name: description["inputs"] | description["signatures"][name]
            for name in ("serving_default", "deterministic", "seeded", "evaluate")
        }
        try:
            self._session = SignatureSession(folder, signatures)
        except (OSError, ValueError, tf.errors.OpError) as error:
            raise damaged(folder, error) from error

    def run(self, inputs: Arrays, outputs: Sequence[str], signature: str = "seeded") -> Arrays:
        claim_tensorflow()
        if signature in self._refused:
            return self._session.run(as_seeded(inputs, signature), outputs, "seeded")
        try:
            return self._session.run(inputs, outputs, signature)
        except ValueError as error:
            # After `enable_op_determinism`, TensorFlow refuses a random op that has no seed.
            if signature in ("seeded", "evaluate") or "determinism" not in str(error):
                raise
        self._refused.add(signature)
        return self.run(inputs, outputs, signature)


def read_description(folder: Path) -> Description:
    """Returns the description in a version folder, once the folder's files are known to match."""
    file = folder / DESCRIPTION_FILE
    if not file.is_file():
        return decode_description(None, folder)
    description = decode_description(file.read_bytes(), file)
    verify_folder(folder, description)
    return description
