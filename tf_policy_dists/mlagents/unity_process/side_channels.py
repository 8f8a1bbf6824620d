"""Sends environment parameters to a `BaseEnv`, and reads its statistics, through side channels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_policy_dists.training.envs.environment import Aggregation, Statistic
from tf_policy_dists.training.settings.parameters import (
    Constant,
    Gaussian,
    MultiRangeUniform,
    Sampler,
    Uniform,
)


class SideChannels:
    """The channels in a `BaseEnv`'s list `side_channels`, if it has one.

    An `EnvironmentParametersChannel` and a `StatsSideChannel` are recognised by their methods.
    """

    def __init__(self, env: Any) -> None:
        def find(method: str) -> Any:
            channels = getattr(env, "side_channels", ())
            return next((channel for channel in channels if hasattr(channel, method)), None)

        self._parameters, self._statistics = (
            find("set_float_parameter"),
            find("get_and_reset_stats"),
        )
        self._name = type(env).__name__
        self._samplers: Mapping[str, Sampler] = {}
        self._seed: int | None = None

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        """Sends the samplers that have changed. Sending one again would restart its draws."""
        if self._parameters is None:
            raise ValueError(
                f"environment_parameters needs a side channel, and {self._name} shows none. Put "
                "its EnvironmentParametersChannel in a list attribute `side_channels`, or train "
                "through tpd.mlagents.UnityProcess."
            )
        earlier, self._samplers = self._samplers, samplers
        for name, sampler in samplers.items():
            if self._seed is not None and sampler != earlier.get(name):
                self._send(name, sampler, self._seed)

    def restart(self, seed: int) -> None:
        """Sends every sampler, ahead of a reset with `seed`."""
        self._seed = seed
        for name, sampler in self._samplers.items():
            self._send(name, sampler, seed)

    def take_statistics(self) -> list[Statistic]:
        """What the scene has given to its `StatsRecorder` since the last call."""
        recorded = {} if self._statistics is None else self._statistics.get_and_reset_stats()
        return [
            Statistic(tag, value, Aggregation[method.name])
            for tag, entries in recorded.items()
            for value, method in entries
        ]

    def _send(self, name: str, sampler: Sampler, run_seed: int) -> None:
        channel, seed = self._parameters, sampler.seed
        if seed < 0:
            seed = int(np.random.default_rng([run_seed, *name.encode()]).integers(2**30))
        match sampler:
            case Constant(value=value):
                channel.set_float_parameter(name, value)
            case Uniform(min_value=low, max_value=high):
                channel.set_uniform_sampler_parameters(name, low, high, seed)
            case Gaussian(mean=mean, st_dev=deviation):
                channel.set_gaussian_sampler_parameters(name, mean, deviation, seed)
            case MultiRangeUniform(intervals=intervals):
                channel.set_multirangeuniform_sampler_parameters(name, intervals, seed)
