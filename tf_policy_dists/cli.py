"""The `tf-policy-dists` command. Each command imports its own modules, to keep `--help` quick."""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tf_policy_dists.extras import needing_full_install
from tf_policy_dists.mlagents.commands import convert_checkpoint, unity_options

if TYPE_CHECKING:
    from tf_policy_dists.training.settings.defaults import Defaults

_FOLDER = click.Path(file_okay=False, path_type=Path)
_NEW_FILE = click.Path(dir_okay=False, path_type=Path)
_EXISTING = click.Path(exists=True, path_type=Path)


class _Commands(click.Group):
    """Shows a fault in the user's input as a message, unless `--traceback` is given."""

    def invoke(self, ctx: click.Context) -> Any:
        from tf_policy_dists.training.envs.environment import EnvironmentDiedError

        try:
            with needing_full_install("This command"):
                return super().invoke(ctx)
        except (
            ValueError,
            OSError,
            ImportError,
            FloatingPointError,
            EnvironmentDiedError,
        ) as error:
            if ctx.params["traceback"]:
                raise
            lines = [str(error), *getattr(error, "__notes__", ())]
            raise click.ClickException("\n".join(lines)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--traceback", is_flag=True, help="Show where an error came from.")
@click.version_option(package_name="tf_policy_dists")
def main(traceback: bool) -> None:
    """Train, evaluate and export reinforcement-learning policies."""
    # TensorFlow logs an absent GPU as an error. Real errors are still raised as exceptions.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logger = logging.getLogger("tf_policy_dists")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [logging.StreamHandler()], False


def _environment_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --env-kwargs and --wrapper to a command, and applies the wrappers to its `env`."""

    @click.option(
        "--env-kwargs",
        multiple=True,
        metavar="KEY=VALUE",
        help="An argument for the environment, or a dict of them. May be repeated.",
    )
    @click.option(
        "--wrapper",
        "wrappers",
        multiple=True,
        metavar="NAME",
        help="A name in gymnasium.wrappers or pettingzoo.utils.wrappers, or MODULE:NAME, with any "
        "arguments, such as 'FrameStackObservation(4)'. May be repeated: the first is innermost.",
    )
    @functools.wraps(command)
    def configured(env: Any, env_kwargs: list[str], wrappers: list[str], **options: Any) -> Any:
        from tf_policy_dists.training.envs.command_line import parse_env_kwargs, parse_wrapper
        from tf_policy_dists.training.envs.opening import RegisteredEnv

        if not isinstance(env, str) and (env_kwargs or wrappers):
            raise click.UsageError("--env-kwargs and --wrapper are not for Unity.")
        if isinstance(env, str):
            # A MODULE may be a file in the current folder. An installed package still comes first.
            sys.path.append(str(Path.cwd()))
        if wrappers:
            env = RegisteredEnv(env, list(map(parse_wrapper, wrappers)))
        return command(env=env, env_kwargs=parse_env_kwargs(env_kwargs), **options)

    return configured


@main.command()
@click.argument("env")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Settings in ML-Agents' YAML.  [default: PPO; on resuming, the run's own]",
)
@click.option("--run-id", help="The run's name.  [default: ENV]")
@click.option(
    "--max-steps", metavar="COUNT", help="Agent steps to train for, such as 20000 or 5e5."
)
@click.option("--num-envs", type=click.IntRange(1), help="Copies of the environment to step.")
@click.option(
    "--subprocesses", is_flag=True, default=None, help="Step each copy in a process of its own."
)
@click.option("--seed", type=int, help="One seed gives one result.  [default: a random one]")
@click.option("--resume", is_flag=True, help="Continue the run from its newest checkpoint.")
@click.option("--force", is_flag=True, help="Replace a run of the same name.")
@click.option("--initialize-from", metavar="RUN_ID", help="Start from that run's weights.")
@click.option(
    "--inference/--no-inference", default=None, help="Play without learning, and write nothing."
)
@click.option("--deterministic/--stochastic", default=None, help="Act greedily, or sample.")
@click.option("--results-dir", type=_FOLDER, help="For checkpoints and events.  [default: results]")
@click.option(
    "--export-dir", type=_FOLDER, default="saved_models", show_default=True, help="For exports."
)
@click.option("--no-export", is_flag=True, help="Write only checkpoints, as for a sweep.")
@unity_options
@_environment_options
def train(env: Any, no_export: bool, **options: Any) -> None:
    """Train on ENV, and export the policy as a SavedModel.

    ENV is a Gymnasium id such as CartPole-v1, or MODULE:ID to import the module that registers it.
    A PettingZoo game is an id such as classic/tictactoe_v3, a module, or MODULE:FUNCTION.
    Ctrl-C saves and exports.
    """
    from tf_policy_dists.training.train import train

    if no_export:
        options["export_dir"] = None
    for name, result in train(env, **options).items():
        if result.export_path is not None:
            click.echo(f"Exported {name} after {result.steps} steps to {result.export_path}")
        elif no_export and not options["inference"]:
            click.echo(f"Trained {name} for {result.steps} steps")


@main.command()
@click.argument("policy", type=_EXISTING)
@click.option("--env", required=True, help="A Gymnasium id or a PettingZoo game, as for `train`.")
@click.option(
    "--episodes",
    type=click.IntRange(1),
    default=10,
    show_default=True,
    help="How many to play, from each seat of a game.",
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="The first episode's."
)
@click.option(
    "--deterministic/--stochastic", default=True, show_default=True, help="Act greedily, or sample."
)
@click.option("--video", type=_NEW_FILE, help="Record the episodes in this .gif or .mp4 file.")
@click.option(
    "--max-episode-steps", type=click.IntRange(1), help="Cut each episode short at this length."
)
@click.option(
    "--opponent",
    metavar="random|POLICY",
    help="Who plays a game's other seats.  [default: POLICY plays every agent]",
)
@click.option(
    "--seat",
    "seats",
    multiple=True,
    metavar="AGENT",
    help="An agent for POLICY to play, or a pattern such as 'red_*' for a team. May be repeated.  "
    "[default: every seat in turn]",
)
@_environment_options
def evaluate(policy: Path, **options: Any) -> None:
    """Play POLICY, and print its mean return, or its wins, draws and losses in a game.

    POLICY is a SavedModel, a folder of its versions, or a .tflite, .onnx or .keras file.
    """
    from tf_policy_dists.evaluation import evaluate
    from tf_policy_dists.matches.results import Results

    returns = evaluate(policy, **options)
    if isinstance(returns, Results):
        click.echo(returns.table(with_outcomes=options["opponent"] is not None))
        if options["opponent"] is None:
            click.echo("For wins and losses, add --opponent random, or another policy.", err=True)
        return
    click.echo(
        f"Mean return: {returns.mean():.2f} "
        f"(standard deviation {returns.std():.2f}, {len(returns)} episodes)"
    )


@main.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
@click.option(
    "--unity/--no-unity",
    default=None,
    help="Whether to write the ONNX file that Unity loads.  [default: if RUN trained in Unity]",
)
def export(run: Path, output: Path, unity: bool | None) -> None:
    """Write the policy of RUN to OUTPUT: its best if it was evaluated, and otherwise its newest.

    RUN is a folder such as results/swing, or one behaviour or checkpoint inside it. An OUTPUT that
    ends in .onnx, .tflite or .keras is a file of that format. Any other is a folder, which gets
    the next SavedModel version. For Unity, a .onnx file is the one that the game loads, and a
    SavedModel has unity.onnx beside it, as after training.
    """
    from tf_policy_dists.mlagents.unity_onnx import export as unity_onnx
    from tf_policy_dists.mlagents.unity_process import adapter
    from tf_policy_dists.serving.export.checks import check_weights
    from tf_policy_dists.serving.export.litert import export_litert
    from tf_policy_dists.serving.export.onnx import export_onnx
    from tf_policy_dists.serving.export.saved_model import export_saved_model
    from tf_policy_dists.storage import replace_safely
    from tf_policy_dists.training.checkpoints.files import find_checkpoint

    checkpoint = find_checkpoint(run)
    model = checkpoint.load_policy()
    unity = checkpoint.header.is_unity if unity is None else unity
    match output.suffix.lower():
        case ".onnx" if unity:
            click.echo(f"Exported for Unity to {unity_onnx.export_onnx(model, output)}")
            return
        case ".onnx":
            export_onnx(model, output)
        case ".tflite":
            export_litert(model, output)
        case ".keras":
            check_weights(model)
            # Saved anew, because the checkpoint's file may name a loss that can't be loaded.
            replace_safely(output, model.save)
        case _:
            output = export_saved_model(model, output)
            if unity:
                adapter.write_onnx(model, output)
    click.echo(f"Exported to {output}")


@main.command()
@click.argument("export", type=click.Path(path_type=Path))
def inspect(export: Path) -> None:
    """Show the inputs, outputs, signatures and spaces of EXPORT.

    EXPORT is a SavedModel, a folder of its versions, or a .tflite, .onnx or .keras file. For a
    SavedModel, the last lines are a request for TF Serving. Only a .keras file needs TensorFlow.
    """
    from tf_policy_dists.serving.inspection import describe_export

    click.echo(describe_export(export))


_defaults_option = functools.partial(
    click.option,
    "--defaults",
    type=click.Choice(["mlagents", "gymnasium"], case_sensitive=False),
)


@main.command("check-config")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--quiet", "-q", is_flag=True, help="Don't print the resolved settings.")
@_defaults_option(
    help="Whose defaults fill a file that has no key `defaults`: a Unity run has mlagents, and "
    "any other gymnasium.  [default: the first with which the file is usable]"
)
def check_config(files: tuple[str, ...], quiet: bool, defaults: Defaults | None) -> None:
    """Check settings files, and print each one with its defaults filled in.

    No environment is needed, so whether a head's options, a path or a behaviour's name fit is found
    only when training starts. The exit status is 0 if every FILE is usable, and otherwise 1.
    """
    from tf_policy_dists.training.settings.file import load_settings, settings_as_yaml

    kinds: list[Defaults] = [defaults] if defaults else ["mlagents", "gymnasium"]
    unusable = 0
    for file in files:
        errors = []
        for kind in kinds:
            try:
                settings = load_settings(file, defaults=kind)
            except (ValueError, OSError) as error:
                errors.append(error)
                continue
            runs = "in Unity" if kind == "mlagents" else "outside Unity"
            click.echo(f"{file} is usable. It is filled in for a run {runs}.", err=True)
            if not quiet:
                click.echo(f"---\n{settings_as_yaml(settings)}", nl=False)
            break
        else:
            unusable += 1
            click.echo(f"Error: {errors[0]}", err=True)
    if unusable:
        raise click.ClickException(f"{unusable} of {len(files)} files can't be used.")


@main.command("default-config")
@_defaults_option(default="gymnasium", show_default=True, help="A Unity run has mlagents.")
def default_config(defaults: Defaults) -> None:
    """Print the settings that `train` uses without --config, as a file to start from."""
    from tf_policy_dists.training.settings.file import load_settings, settings_as_yaml

    click.echo(settings_as_yaml(load_settings(None, defaults=defaults)), nl=False)


main.add_command(convert_checkpoint)

if __name__ == "__main__":
    main()
