"""What every block of settings shares: the types of its values, and the check of its keys."""

from __future__ import annotations

import difflib
import logging
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

import pydantic
from pydantic import BeforeValidator, Field

logger = logging.getLogger(__name__)

# ML-Agents reads YAML 1.1, in which all of these words are booleans.
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000$")


def with_booleans(value: Any) -> Any:
    """Returns `value` with each word such as "no" turned into a bool, in dicts and lists too."""
    if isinstance(value, Mapping):
        return {key: with_booleans(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(with_booleans, value))
    return _BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value


def none_if_off(given: Any) -> Any:
    """For an optional block, `false` means the same as no block."""
    return None if with_booleans(given) is False else given


def _as_number(value: Any) -> Any:
    if isinstance(with_booleans(value), bool):
        raise ValueError("must be a number, not true or false")
    try:
        # Counts are often written "5e5", which only float() reads.
        return float(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(
            f"must be a number such as 0.5, 20000 or 5e5, not {value!r:.100}"
        ) from None


def _as_integer(value: Any) -> Any:
    if isinstance(value, str) and DOTTED_THOUSANDS.match(value):
        raise ValueError(f"{value} is ambiguous. Write {value[:-4]} or {value.replace('.', '')}")
    return _as_number(value)


def with_numbers(value: Any) -> Any:
    """Returns `value` with each number that was typed as text read, in dicts and lists too."""
    if isinstance(value, Mapping):
        return {key: with_numbers(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    if isinstance(value, str) and re.match(r"[-+\u2212]?\.?\d", value):
        return int(value) if re.fullmatch(r"[-+]?\d+", value) else _as_number(value)
    return value


def listed_spelling(value: Any, choices: Collection[str]) -> Any:
    """The one of `choices` that `value` spells, whatever its case and separators. Else `value`."""

    def letters(word: str) -> str:
        return re.sub(r"[-_ ]", "", word.casefold())

    if not isinstance(value, str) or value in choices:
        return value
    return {letters(choice): choice for choice in choices}.get(letters(value), value)


def _choices(annotation: Any) -> list[str]:
    """The words that a key of this type may hold, if they are a fixed list."""
    if get_origin(annotation) is Literal:
        return [choice for choice in get_args(annotation) if isinstance(choice, str)]
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def at_most(limit: int) -> Any:
    """An annotation for a size, which refuses values that no machine could train with."""

    def check(value: int) -> int:
        if value > limit:
            raise ValueError(f"must be at most {limit:,}, but is {value:,}")
        return value

    return pydantic.AfterValidator(check)


Integer = Annotated[int, BeforeValidator(_as_integer)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_as_number)]
Count = Annotated[Integer, Field(ge=1)]
StepCount = Annotated[Count, at_most(10**18)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Schedule = Literal["linear", "constant"]

_SECTIONS_BY_PLACE: dict[str, type[Section]] = {}


class Section(pydantic.BaseModel):
    """A block of settings. Each key that it is given is used, refused or reported as ignored."""

    model_config = pydantic.ConfigDict(frozen=True, coerce_numbers_to_str=True)

    # Where the block goes in a file, for the error about a misplaced key.
    place: ClassVar[str]
    # ML-Agents' keys that only tune how it runs.
    ignored: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "place" in vars(cls):
            _SECTIONS_BY_PLACE[cls.place] = cls

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if given is None:
            return {}
        if not isinstance(given, Mapping):
            return given
        fields = cls.model_fields
        for key, value in given.items():
            if key not in fields and key not in cls.ignored:
                raise ValueError(f"unknown key {key!r:.100}. {cls._suggestion(str(key), value)}")
            if key in cls.ignored and with_booleans(value):
                logger.warning("The setting %r has no effect here, and is ignored.", key)
        return {
            key: listed_spelling(value, _choices(fields[key].annotation))
            for key, value in given.items()
            if key in fields
        }

    @classmethod
    def _suggestion(cls, key: str, value: Any) -> str:
        """The remedy for a key that this block doesn't have."""
        if places := [x for x, block in _SECTIONS_BY_PLACE.items() if key in block.model_fields]:
            return f"It belongs under {' or '.join(places)}"
        known = [*cls.model_fields, *cls.ignored]
        if isinstance(value, Mapping):  # A block can't be meant for a key that takes a word.
            known = [name for name, x in cls.model_fields.items() if not _choices(x.annotation)]
        if nearest := difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.5):
            return f"Did you mean {nearest[0]!r}?"
        return f"The keys here are {', '.join(known)}"


def check_name(name: Any, registered: Mapping[str, type]) -> None:
    """Raises unless `name` can be a key of the settings, and isn't that of a built-in class."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise ValueError(
            f"`name` must be a letter and then letters, digits, '_' or '-'. Received: {name!r}."
        )
    if (taken := registered.get(name.lower())) and taken.__module__.startswith("tf_policy_dists."):
        raise ValueError(f"{name!r} is built in, and stored runs rely on it. Choose another name.")


def check_subclass(argument: str, given: Any, base: type) -> None:
    """Raises unless `given` is `base` or a subclass."""
    if not (isinstance(given, type) and issubclass(given, base)):
        raise TypeError(
            f"`{argument}` must be a subclass of {base.__name__}, not an instance or another "
            f"class. Received: {given!r}."
        )
