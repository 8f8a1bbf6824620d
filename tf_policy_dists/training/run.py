"""`train`: from an environment to exported policies."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.storage import PathLike, local_path
from tf_policy_dists.training.behaviors import Behaviors
from tf_policy_dists.training.callbacks.callback import Callback
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.envs.environment import Environment
from tf_policy_dists.training.envs.opening import (
    EnvironmentSource,
    RegisteredEnv,
    is_unity,
    open_environment,
)
from tf_policy_dists.training.interrupts import StopRequest
from tf_policy_dists.training.loop import run_loop
from tf_policy_dists.training.plan import RunPlan
from tf_policy_dists.training.run_folder import RunFolder, StoredRun, folder_name
from tf_policy_dists.training.run_record import Given, RunRecord
from tf_policy_dists.training.settings.environment import EnvSettings
from tf_policy_dists.training.settings.file import Config, checkpoint_settings_in, load_settings
from tf_policy_dists.training.settings.schema import Settings
from tf_policy_dists.training.settings.yaml_text import read_yaml

_RUN_NUMBERS = itertools.count()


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
            weights come from `resume`, `initialize_from` or `model`.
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
    if resume and force:
        raise ValueError("`resume` continues a run and `force` replaces it. Choose one.")
    if model is not None and head is not None:
        raise ValueError("Give `model` or `head`, not both: a model already ends in its head.")
    if eval_env is env and _is_made(env):
        raise ValueError(
            "`eval_env` must not be the same object as `env`: an evaluation would reset the "
            "training episodes. Make a second environment."
        )
    user_callbacks = _checked_callbacks(callbacks)

    exports = None if export_dir is None else local_path(export_dir)
    cluster = Cluster(strategy)
    if isinstance(config, str | Path) and (path := local_path(config)).is_fifo():
        # The settings are read twice, which a pipe doesn't allow. An empty one is reported below.
        config = read_yaml(path) or config
    place = checkpoint_settings_in(config)
    results = results_dir or place.results_dir
    run_id = place.run_id if run_id is None else run_id
    given = _given(env, env_kwargs, eval_env, model, head)
    stored = _read_run(results, run_id, env, env_kwargs, cluster) if resume else None
    greedy = None if deterministic is None else {"deterministic": deterministic}
    settings = load_settings(
        config,
        {"max_steps": max_steps, "network_settings": greedy},
        defaults="mlagents" if is_unity(env) else "gymnasium",
        resumed=stored and stored.settings,
        env_settings={"num_envs": num_envs, "seed": seed, "subprocesses": subprocesses},
        checkpoint_settings={
            "results_dir": str(results),
            "initialize_from": initialize_from,
            "inference": inference,
        },
    )
    learns = not settings.checkpoint_settings.inference
    if not learns and (force or cluster.size > 1):
        raise ValueError(
            "`inference` plays in one process and changes no run. Remove `force`, and unset "
            "TF_CONFIG."
        )
    if stored:
        given = stored.record.complete(given, learns)
    record = RunRecord.of(given)
    with contextlib.ExitStack() as resources:
        resources.enter_context(cluster.explaining_lost_workers())
        copies = settings.env_settings
        environment = resources.enter_context(
            _configured(env, given.env_kwargs, copies, settings, evaluates=not learns)
        )
        eval_environment = None
        if given.eval_env is not None and cluster.is_chief:
            one_copy = copies.model_copy(update={"num_envs": 1, "subprocesses": False})
            eval_environment = resources.enter_context(
                _configured(given.eval_env, None, one_copy, settings, evaluates=True)
            )
        folder = RunFolder(results, folder_name(environment.name) if run_id is None else run_id)
        record = record.with_facts(environment.made_with)
        resources.callback(folder.release)
        if cluster.is_chief and learns:
            folder.reserve(resume, force)
            if stored:
                stored.record.check_same_problem(record, folder.record_path)
        plan = RunPlan(
            settings=_with_seed(settings, stored, cluster),
            environment=environment,
            eval_environment=eval_environment,
            custom=head if model is None else model,
            folder=folder,
            record=record,
            resume=resume,
            force=force,
            export_folder=exports and exports / folder.path.name,
            callbacks=user_callbacks,
            shows_progress=progress,
            cluster=cluster,
            stop=resources.enter_context(StopRequest()),
            resources=resources,
        )
        return _carry_out(plan)


def _carry_out(plan: RunPlan) -> dict[str, TrainedPolicy]:
    seed, cluster = plan.settings.env_settings.seed, plan.cluster
    if next(_RUN_NUMBERS):
        # An earlier run's graphs are reference cycles, which Python seldom collects by itself.
        gc.collect()
    keras.utils.set_random_seed(seed)
    # Every worker, and every resumption, plays different episodes.
    restarts = int(cluster.from_chief([plan.folder.times_started() if plan.resume else 0])[0])
    episode_seed = int(np.random.default_rng([seed, cluster.rank, restarts]).integers(2**30))
    behaviors = Behaviors(plan)
    try:
        run_loop(plan.environment, behaviors, episode_seed, plan.stop)
        behaviors.save_checkpoints()  # First, since the last evaluation or the export may hang.
        behaviors.end()
    except BaseException as error:
        if behaviors.save_checkpoints():
            error.add_note(f"A checkpoint is saved in {plan.folder.path}.")
        raise
    return {
        name: TrainedPolicy(run.model, run.export_path, run.steps, list(run.returns))
        for name, run in behaviors.runs.items()
    }


@contextlib.contextmanager
def _configured(
    env: Any, env_kwargs: Any, copies: EnvSettings, settings: Settings, evaluates: bool
) -> Iterator[Environment]:
    with open_environment(
        env, copies.num_envs, env_kwargs, subprocesses=copies.subprocesses, evaluates=evaluates
    ) as environment:
        environment.configure(copies, settings.engine_settings)
        environment.map_agents(settings)
        yield environment


def _checked_callbacks(callbacks: Any) -> list[Callback]:
    members = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for member in members:
        if not isinstance(member, Callback):
            raise TypeError(
                "`callbacks` must hold instances of subclasses of tpd.Callback, as in "
                f"callbacks=[MyCallback()]. Received: {member!r}."
            )
    return members


def _given(env: Any, env_kwargs: Any, eval_env: Any, model: Any, head: Any) -> Given:
    if not isinstance(env_kwargs, Mapping | None):
        raise TypeError(f"`env_kwargs` must be a dict. Received: {env_kwargs!r}.")
    wrappers: list[str] | None = [] if isinstance(env, str) else None
    if isinstance(env, RegisteredEnv):
        wrappers = [getattr(wrapper, "text", "") for wrapper in env.wrappers]
    custom: Any = "model" if model is not None else "head" if head is not None else None
    return Given(env_kwargs or {}, _is_made(env), wrappers, eval_env, custom)


def _is_made(env: Any) -> bool:
    """Whether `env` is an environment itself, and not a way to make one."""
    return hasattr(env, "step") and not isinstance(env, type)


def _read_run(
    results: PathLike, run_id: str | None, env: Any, env_kwargs: Any, cluster: Cluster
) -> StoredRun:
    """The run to resume. The chief reads it for all workers, so they need no shared disk."""
    texts = ["", ""]
    if cluster.is_chief:
        stored = _find_run(results, run_id, env, env_kwargs).read()
        texts = [stored.settings, stored.record.model_dump_json()]
    with cluster.explaining_lost_workers():
        settings, record = map(cluster.text_from_chief, texts)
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


def _with_seed(settings: Settings, stored: StoredRun | None, cluster: Cluster) -> Settings:
    """`settings` with a seed: their own, or else the resumed run's, or else a new one."""
    seed = settings.env_settings.seed
    if seed < 0 and stored:
        seed = load_settings(None, resumed=stored.settings).env_settings.seed
    seed = int(cluster.from_chief([seed if seed >= 0 else secrets.randbits(31)])[0])
    env_settings = settings.env_settings.model_copy(update={"seed": seed})
    return settings.model_copy(update={"env_settings": env_settings})
