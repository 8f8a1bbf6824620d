"""The settings under `environment_parameters`: constants, samplers and curricula."""

from __future__ import annotations

import abc
import logging
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic
from pydantic import Field, PlainSerializer, PlainValidator

from tf_policy_dists.training.settings.section import (
    Integer,
    NonNegative,
    Number,
    Section,
    at_most,
)

logger = logging.getLogger(__name__)


class Sampler(Section, abc.ABC):
    """The distribution of a parameter. With a `seed` of -1, its draws follow the run's seed."""

    sampler_type: ClassVar[str]

    seed: Annotated[Integer, Field(ge=-1, lt=2**31)] = -1

    @abc.abstractmethod
    def sample(self, random: np.random.Generator) -> float:
        """Draws one value. It may call only `uniform` and `normal`: see `envs/parameters.py`."""

    def __str__(self) -> str:
        values = ", ".join(f"{key} {value}" for key, value in self if key != "seed")
        return f"{self.sampler_type} ({values})"


class Constant(Sampler):
    sampler_type = "constant"

    value: Number = 0.0

    def sample(self, random: np.random.Generator) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:g}"


class Uniform(Sampler):
    sampler_type = "uniform"
    place = "'sampler_parameters' with sampler_type uniform"

    min_value: Number = 0.0
    max_value: Number = 1.0

    @pydantic.model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_value > self.max_value:
            raise ValueError(
                f"min_value ({self.min_value}) must not exceed max_value ({self.max_value})"
            )
        return self

    def sample(self, random: np.random.Generator) -> float:
        return random.uniform(self.min_value, self.max_value)


class Gaussian(Sampler):
    sampler_type = "gaussian"
    place = "'sampler_parameters' with sampler_type gaussian"

    mean: Number = 1.0
    st_dev: NonNegative = 1.0

    def sample(self, random: np.random.Generator) -> float:
        return random.normal(self.mean, self.st_dev)


class MultiRangeUniform(Sampler):
    """Picks an interval with a probability in proportion to its length, then a point in it."""

    sampler_type = "multirangeuniform"
    place = "'sampler_parameters' with sampler_type multirangeuniform"

    intervals: list[tuple[Number, Number]] = Field(default=[(0.0, 1.0)], min_length=1)

    @pydantic.model_validator(mode="after")
    def _check_intervals(self) -> Self:
        for low, high in self.intervals:
            if low > high:
                raise ValueError(f"an interval must be [lowest, highest], not {[low, high]}")
        if all(low == high for low, high in self.intervals):
            raise ValueError("intervals are picked by their length, so one must be longer than 0")
        return self

    def sample(self, random: np.random.Generator) -> float:
        low, high = np.transpose(self.intervals)
        ends = np.cumsum(high - low)
        picked = ends[:-1].searchsorted(random.uniform(0, ends[-1]), side="right")
        return random.uniform(low[picked], high[picked])


_SAMPLERS: dict[str, type[Sampler]] = {
    kind.sampler_type: kind for kind in (Constant, Uniform, Gaussian, MultiRangeUniform)
}


class _SamplerBlock(Section):
    place = "a parameter in 'environment_parameters', or a lesson's 'value'"

    sampler_type: Literal["constant", "uniform", "gaussian", "multirangeuniform"]
    sampler_parameters: dict[str, Any] | None


def _read_sampler(given: Any) -> Sampler:
    if isinstance(given, Sampler):
        return given
    if isinstance(given, list | None):
        raise ValueError(
            "must be a number, or a block with 'sampler_type' and 'sampler_parameters', but is "
            f"{reprlib.repr(given)}. A list of lessons goes under 'curriculum'"
        )
    if not isinstance(given, Mapping):
        return Constant(value=given)
    block = _SamplerBlock.model_validate(given)
    return _SAMPLERS[block.sampler_type].model_validate(block.sampler_parameters)


def _write_sampler(sampler: Sampler) -> Any:
    if isinstance(sampler, Constant):
        return sampler.value
    parameters = sampler.model_dump(mode="json")
    return {"sampler_type": sampler.sampler_type, "sampler_parameters": parameters}


class CompletionCriteria(Section):
    """When a lesson ends. `Curriculum` applies the rule."""

    place = "a lesson's 'completion_criteria'"

    behavior: str | None = None
    measure: Literal["reward", "progress"] = "reward"
    threshold: Number = 0.0
    min_lesson_length: Annotated[Integer, Field(ge=0), at_most(10**6)] = 0
    signal_smoothing: bool = True
    require_reset: bool = False

    @pydantic.model_validator(mode="after")
    def _check_threshold(self) -> Self:
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            raise ValueError(
                "with the measure 'progress', threshold is a fraction of max_steps from 0 to 1, "
                f"but is {self.threshold}"
            )
        return self


class Lesson(Section):
    place = "a lesson in 'curriculum'"

    name: str = ""
    value: Annotated[Sampler, PlainValidator(_read_sampler), PlainSerializer(_write_sampler)]
    completion_criteria: CompletionCriteria | None = None


class EnvironmentParameter(Section):
    """A parameter's lessons. A plain constant or sampler is a curriculum of one lesson."""

    place = "a parameter in 'environment_parameters'"

    curriculum: list[Lesson] = Field(min_length=1)

    @pydantic.model_validator(mode="after")
    def _check_lessons(self) -> Self:
        *earlier, last = self.curriculum
        for number, lesson in enumerate(earlier):
            if lesson.completion_criteria is None:
                raise ValueError(
                    f"lesson {number} would never end. Give every lesson but the last its "
                    "completion_criteria"
                )
        if last.completion_criteria is not None:
            logger.warning("The completion_criteria of a last lesson are ignored: it never ends.")
        return self


def _as_curriculum(given: Any) -> Any:
    is_block = isinstance(given, Mapping)
    if isinstance(given, EnvironmentParameter) or (is_block and "curriculum" in given):
        return given
    return {"curriculum": [{"value": _read_sampler(given)}]}


EnvironmentParameters = Annotated[
    dict[str, Annotated[EnvironmentParameter, pydantic.BeforeValidator(_as_curriculum)]],
    pydantic.BeforeValidator(lambda given: {} if given is None else given),
]
