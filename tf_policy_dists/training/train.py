"""`train`: checks its arguments, settles the settings, and opens all that the loop needs."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.storage import PathLike, local_path
from tf_policy_dists.training.callbacks.callback import Callback
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.envs.environment import Environment
from tf_policy_dists.training.envs.opening import (
    EnvironmentSource,
    RegisteredEnv,
    checked_env_kwargs,
    is_unity,
    open_environment,
)
from tf_policy_dists.training.loop import Loop
from tf_policy_dists.training.run_record import Given, RunRecord
from tf_policy_dists.training.runs.run_folder import RunFolder, StoredRun, folder_name
from tf_policy_dists.training.settings.file import Config, checkpoint_settings_in, load_settings
from tf_policy_dists.training.settings.schema import Settings
from tf_policy_dists.training.settings.yaml_text import read_yaml
from tf_policy_dists.training.starting import Job, Options


@dataclasses.dataclass(frozen=True)
class TrainedPolicy:
    """What `train` gives for one behaviour.

    Attributes:
        model: The policy, with any observation normaliser inside. If the run is evaluated, it has
            the weights of the best evaluation.
        export_path: The SavedModel's version folder. None with `export_dir=None`, and on a worker
            that isn't the chief.
        steps: The agent steps of the whole run. Fewer than `max_steps` if it was stopped.
        returns: The returns of the last 100 training episodes, oldest first.
    """

    model: keras.Model
    export_path: Path | None
    steps: int
    returns: list[float]


def train(
    env: EnvironmentSource,
    config: Config | None = None,
    *,
    model: keras.Model | Mapping[str, keras.Model] | None = None,
    head: PolicyHead | Mapping[str, PolicyHead] | None = None,
    run_id: str | None = None,
    max_steps: int | None = None,
    num_envs: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    force: bool = False,
    results_dir: PathLike | None = None,
    export_dir: PathLike | None = "saved_models",
    progress: bool = True,
    strategy: tf.distribute.Strategy | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: EnvironmentSource | None = None,
    callbacks: Iterable[Callback] = (),
    initialize_from: str | None = None,
    subprocesses: bool | None = None,
    inference: bool | None = None,
    deterministic: bool | None = None,
) -> dict[str, TrainedPolicy]:
    """Trains with PPO, SAC or POCA, and exports a SavedModel for each behaviour.

    Checkpoints, TensorBoard events and progress.csv go to `results_dir/run_id`, and the export to
    `export_dir/run_id`. Ctrl-C saves, exports and returns. Any other ending saves a checkpoint.
    It sets the global seeds of Python, NumPy and Keras.

    Args:
        env: A Gymnasium id, environment or vector environment; a PettingZoo id, module or
            environment; a function or class that makes an environment; or an ML-Agents `BaseEnv`.
            An object is left open.
        config: A settings file in ML-Agents' YAML, or a dict of the same layout. A key that it
            leaves out takes ML-Agents' default in Unity, ours elsewhere, and the run's own value
            on resuming.
        model: Your own policy, trained in place: a model that ends in heads, or a `PolicyModel`.
            An output named `value` is PPO's critic.
        head: Your own head, on the standard network. With several behaviours, `model` and `head`
            are dicts by behaviour name, in which None is the standard network.
        run_id: The run's name. By default, the environment's.
        max_steps, num_envs, seed, results_dir, subprocesses: These override the settings. One seed
            gives one result; without any, a seed is drawn and recorded in configuration.yaml.
        resume: Whether to continue the run from its newest checkpoint, with the `env_kwargs` and
            `eval_env` that it had. What wasn't plain data, such as `model`, is asked for by name.
        force: Whether to replace a run of this name. Its earlier exports stay.
        export_dir: The folder for exports, or None to export nothing.
        progress: Whether to show a progress bar and returns.
        strategy: A `MultiWorkerMirroredStrategy`. By default one is made if TF_CONFIG is set.
        env_kwargs: Keywords for making `env`, unless it is an object.
        eval_env: The environment for evaluations, in any form that `env` takes; `env_kwargs` are
            not applied to it. Giving one turns evaluation on. By default, the setting `evaluation`
            uses a new copy of `env`. The best evaluated policy is the one exported.
        callbacks: `Callback`s to call during the run.
        initialize_from: The id of an earlier run, whose weights this run starts from at step 0.
        inference: Whether to play for `max_steps` steps without learning, and write nothing. The
            weights come from `resume`, `initialize_from`, `init_path` or `model`. From an evaluated
            run, they are the best ones.
        deterministic: Whether agents take their greedy actions. Both override the settings.

    Returns:
        The result for each behaviour, by name. A Gymnasium environment has one, named by its id.

    Raises:
        FileExistsError: If the run exists and neither `resume` nor `force` is set, or if another
            process is training it.
        FloatingPointError: If an observation, reward or loss isn't finite.
        RuntimeError: If the environment fails.

    Example:
        >>> result = tpd.train("CartPole-v1", max_steps=2000, progress=False)["CartPole-v1"]
        >>> result.export_path.as_posix()
        'saved_models/CartPole-v1/1'
    """
    given, callbacks = _given(env, env_kwargs, eval_env, model, head), _checked_callbacks(callbacks)
    if resume and force:
        raise ValueError("`resume` continues a run and `force` replaces it. Choose one.")
    with Cluster(strategy) as cluster:
        config, results_dir, run_id = _located(config, results_dir, run_id)
        stored = _read_run(results_dir, run_id, env, env_kwargs, cluster) if resume else None
        greedy = None if deterministic is None else {"deterministic": deterministic}
        settings = load_settings(
            config,
            {"max_steps": max_steps, "network_settings": greedy},
            defaults="mlagents" if is_unity(env) else "gymnasium",
            resumed=stored and stored.settings,
            env_settings={"num_envs": num_envs, "seed": seed, "subprocesses": subprocesses},
            checkpoint_settings={
                "results_dir": str(results_dir),
                "initialize_from": initialize_from,
                "inference": inference,
            },
        )
        with _opened(env, given, settings, run_id, stored, force, cluster) as job:
            exports = None if export_dir is None else local_path(export_dir)
            options = Options(head if model is None else model, callbacks, exports, progress)
            runs = Loop(job, options).run()
    return {
        run.behavior: TrainedPolicy(run.model, run.export_path, run.steps, list(run.returns))
        for run in runs
    }


def _given(env: Any, env_kwargs: Any, eval_env: Any, model: Any, head: Any) -> Given:
    """Checks the arguments that define the problem, and gathers them for the run's record."""
    is_made = hasattr(env, "step") and not isinstance(env, type)
    if model is not None and head is not None:
        raise ValueError("Give `model` or `head`, not both: a model already ends in its head.")
    if eval_env is env and is_made:
        raise ValueError(
            "`eval_env` must not be the same object as `env`: an evaluation would reset the "
            "training episodes. Make a second environment."
        )
    wrappers: list[str] | None = [] if isinstance(env, str) else None
    if isinstance(env, RegisteredEnv):
        wrappers = [getattr(wrapper, "text", "") for wrapper in env.wrappers]
    custom: Any = "model" if model is not None else "head" if head is not None else None
    return Given(checked_env_kwargs(env_kwargs), is_made, wrappers, eval_env, custom)


def _checked_callbacks(callbacks: Any) -> list[Callback]:
    members = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for member in members:
        if not isinstance(member, Callback):
            raise TypeError(
                "`callbacks` must hold instances of subclasses of tpd.Callback, as in "
                f"callbacks=[MyCallback()]. Received: {member!r}."
            )
    return members


def _located(
    config: Config | None, results_dir: PathLike | None, run_id: str | None
) -> tuple[Config | None, PathLike, str | None]:
    """The arguments, with the place of the run taken from `config` unless they give it."""
    if isinstance(config, str | Path) and (path := local_path(config)).is_fifo():
        # A pipe can't be read a second time. If it is empty, `load_settings` reports that.
        config = read_yaml(path) or config
    place = checkpoint_settings_in(config)
    return config, results_dir or place.results_dir, place.run_id if run_id is None else run_id


def _read_run(
    results: PathLike, run_id: str | None, env: Any, env_kwargs: Any, cluster: Cluster
) -> StoredRun:
    """The run to resume. The chief reads it for all workers, so they need no shared disk."""
    texts = None
    if cluster.is_chief:
        stored = _find_run(results, run_id, env, env_kwargs).read()
        texts = [stored.settings, stored.record.model_dump_json()]
    settings, record = cluster.from_chief(texts, "the run to resume")
    return StoredRun(settings, RunRecord.model_validate_json(record))


def _find_run(results: PathLike, run_id: str | None, env: Any, env_kwargs: Any) -> RunFolder:
    """The folder of the run to resume. Without `run_id`, it has the environment's name."""
    if run_id is not None:
        return RunFolder(results, run_id)
    # Tried first, since the environment may not open without the arguments in the run's record.
    name = env.id if isinstance(env, RegisteredEnv) else env
    name = name.__name__ if isinstance(name, type) else name
    if isinstance(name, str) and (folder := RunFolder(results, folder_name(name))).has_run():
        return folder
    try:
        with open_environment(env, env_kwargs=env_kwargs, evaluates=True) as environment:
            return RunFolder(results, folder_name(environment.name))
    except (TypeError, ValueError) as error:
        error.add_note("To reuse the `env_kwargs` of the run that you resume, give its `run_id`.")
        raise


@contextlib.contextmanager
def _opened(
    env: EnvironmentSource,
    given: Given,
    settings: Settings,
    run_id: str | None,
    stored: StoredRun | None,
    force: bool,
    cluster: Cluster,
) -> Iterator[Job]:
    """Opens the environments and locks the run's folder. `stored` is the run to resume, if any."""
    learns, resume = not settings.checkpoint_settings.inference, stored is not None
    if not learns and (force or cluster.size > 1):
        raise ValueError(
            "`inference` plays in one process and changes no run. Remove `force`, and unset "
            "TF_CONFIG."
        )
    if stored:
        given = stored.record.complete(given, learns)
    record, copies = RunRecord.of(given), settings.env_settings
    with contextlib.ExitStack() as resources:

        def opened(source: Any, kwargs: Any, copies: Any, evaluates: bool) -> Environment:
            options = {"subprocesses": copies.subprocesses, "evaluates": evaluates}
            made = open_environment(source, copies.num_envs, kwargs, **options)
            environment = resources.enter_context(made)
            environment.configure(copies, settings.engine_settings)
            environment.map_agents(settings)
            return environment

        environment, eval_environment = opened(env, given.env_kwargs, copies, not learns), None
        if given.eval_env is not None and cluster.is_chief:
            one_copy = copies.model_copy(update={"num_envs": 1, "subprocesses": False})
            eval_environment = opened(given.eval_env, None, one_copy, evaluates=True)
        record = record.with_facts(environment.made_with)
        run_id = folder_name(environment.name) if run_id is None else run_id
        folder = RunFolder(settings.checkpoint_settings.results_dir, run_id)
        resources.callback(folder.release)
        if cluster.is_chief and learns:
            folder.reserve(resume, force)
            if stored:
                stored.record.check_same_problem(record, folder.record_path)
        settings = _with_seed(settings, stored, cluster)
        yield Job(settings, environment, eval_environment, folder, record, resume, force, cluster)


def _with_seed(settings: Settings, stored: StoredRun | None, cluster: Cluster) -> Settings:
    """`settings` with a seed: their own, or else the resumed run's, or else a new one."""
    seed = settings.env_settings.seed
    if seed < 0 and stored:
        seed = load_settings(None, resumed=stored.settings).env_settings.seed
    seed = cluster.from_chief(seed if seed >= 0 else secrets.randbits(31), "the seed")
    env_settings = settings.env_settings.model_copy(update={"seed": seed})
    return settings.model_copy(update={"env_settings": env_settings})
