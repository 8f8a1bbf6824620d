"""The ML-Agents parts of the command line. TensorFlow is imported only once a command runs."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

EDITOR = "editor"

_UNITY_OPTIONS = (
    click.option(
        "--unity-python",
        metavar="PYTHON",
        help="Train in Unity, through this interpreter, which has mlagents-envs. ENV is then the "
        f"path of a build, or '{EDITOR}'.",
    ),
    click.option(
        "--unity-no-graphics", is_flag=True, default=None, help="Run the build without rendering."
    ),
    click.option("--unity-time-scale", type=float, help="The game's speed.  [default: 20]"),
    click.option("--unity-port", type=int, help="[default: 5005, or 5004 for the editor]"),
    click.option("--unity-timeout", type=float, help="Seconds to wait for Unity.  [default: 60]"),
    click.option("--unity-arg", "unity_args", multiple=True, help="An argument for the build."),
)


def unity_options(train: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the --unity options to a command. With them, its `env` becomes a `UnityProcess`."""

    @functools.wraps(train)
    def with_unity(env: str, **arguments: Any) -> Any:
        unity = {name: arguments.pop(name) for name in list(arguments) if name.startswith("unity_")}
        given = {
            name.removeprefix("unity_"): value
            for name, value in unity.items()
            if value not in (None, ())
        }
        if "python" not in given:
            if given or env == EDITOR or Path(env).suffix in (".x86_64", ".exe", ".app"):
                raise click.UsageError(
                    "Training in Unity needs --unity-python: the interpreter of a second "
                    "environment, which has mlagents-envs."
                )
            return train(env=env, **arguments)

        from tf_policy_dists.mlagents.unity_process.process import UnityProcess

        with UnityProcess(None if env == EDITOR else env, **given) as process:
            return train(env=process, **arguments)

    command: Callable[..., Any] = with_unity
    for option in reversed(_UNITY_OPTIONS):
        command = option(command)
    return command


@click.command("convert-checkpoint")
@click.argument("folder")
@click.argument("output")
def convert_checkpoint(folder: str, output: str) -> None:
    """Export the policy of an ML-Agents 0.15 checkpoint.

    FOLDER is one behaviour's, such as models/RUN_ID/3DBall. OUTPUT gets a SavedModel as its next
    version or, if it ends in .onnx, is the file that Unity loads.
    """
    from tf_policy_dists.mlagents.checkpoint import load_checkpoint
    from tf_policy_dists.mlagents.unity_onnx.export import export_onnx
    from tf_policy_dists.serving.export.saved_model import export_saved_model

    export = export_onnx if output.lower().endswith(".onnx") else export_saved_model
    click.echo(export(load_checkpoint(folder), output))
