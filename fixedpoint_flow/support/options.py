"""Checking settings and keyword options against their annotations."""

import dataclasses
import functools
import inspect
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

from fixedpoint_flow.support.errors import UserError

Json = dict[str, Any]
"""A JSON object: a section of a config, a stored record, or a row of results."""

Record = TypeVar("Record")
REQUIRED = inspect.Parameter.empty


@dataclasses.dataclass(frozen=True)
class Range:
    """Limits a numeric option, as in `rate: Annotated[float, Range(0, 1)] = 0.5`.

    Attributes:
      low: the lower bound.
      high: the upper bound.
      open_low: whether `low` itself is excluded.
      open_high: whether `high` itself is excluded.
    """

    low: float = -math.inf
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def __contains__(self, value: float) -> bool:
        above = value > self.low if self.open_low else value >= self.low
        return above and (value < self.high if self.open_high else value <= self.high)

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"{'above' if self.open_low else 'at least'} {self.low}"
        if self.low == -math.inf:
            return f"{'below' if self.open_high else 'at most'} {self.high}"
        low, high = "above " * self.open_low, "below " * self.open_high
        return f"from {low}{self.low} to {high}{self.high}"


@dataclasses.dataclass(frozen=True)
class OneOf:
    """Limits a text option to some names, as in `Annotated[str, OneOf(("a", "b"))]`.

    Attributes:
      names: the allowed values.
    """

    names: tuple[str, ...]

    def __contains__(self, value: str) -> bool:
        return value in self.names

    def __str__(self) -> str:
        return f"one of {', '.join(self.names)}"


MOST, MOST_SAMPLES = 2**16, 10**6
Count = Annotated[int, Range(1, MOST)]
"""A size: of a network, a batch or a row, or the steps and calls of a sampler."""

Updates = Annotated[int, Range(1, 2**31 - 1)]
Samples = Annotated[int, Range(1, MOST_SAMPLES)]
Whole = Annotated[int, Range(0, 2**31 - 1)]
Seed = Annotated[int, Range(0, 2**31 - 1)]
Share = Annotated[float, Range(0, 1)]
Decay = Annotated[float, Range(0, 1, open_high=True)]
Positive = Annotated[float, Range(0, open_low=True)]
NonNegative = Annotated[float, Range(0)]

_PLAIN: dict[object, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a finite number",
    str: "text",
}


class Option(NamedTuple):
    """Describes one named argument of a function, or one field of a dataclass.

    Attributes:
      annotation: the argument's type annotation.
      default: the default value, or `REQUIRED` if there is none.
    """

    annotation: object
    default: object = REQUIRED

    @property
    def type(self) -> type:
        """Returns the type of a command-line flag for this option: bool, int, float or str."""
        first = _choices(self.annotation)[0]
        first = typing.get_args(first)[0] if typing.get_origin(first) is Annotated else first
        return next((t for t in (first, type(self.default)) if t in _PLAIN), float)  # type: ignore[return-value]

    @property
    def limits(self) -> Range | None:
        """Returns the `Range` in the annotation, or None if there is none."""
        found = typing.get_args(_choices(self.annotation)[0])
        return next((rule for rule in found if isinstance(rule, Range)), None)


@functools.cache
def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function, eval_str=True).parameters.values())
    except NameError:  # An annotation names what only a type checker imports.
        return list(inspect.signature(function).parameters.values())


def of(function: Callable[..., object], skip: int = 0) -> dict[str, Option]:
    """Reads the options of a function or dataclass from its signature.

    Args:
      function: a function or dataclass.
      skip: how many leading arguments to leave out.

    Returns:
      The named arguments, by name. `*args` and `**kwargs` are left out.
    """
    named = (p for p in _parameters(function)[skip:] if p.kind != p.VAR_KEYWORD)
    return {p.name: Option(p.annotation, p.default) for p in named if p.kind != p.VAR_POSITIONAL}


def takes_any(function: Callable[..., object]) -> bool:
    """Tells whether a function accepts any keyword.

    Args:
      function: a function or dataclass.

    Returns:
      True if the signature has `**kwargs`.
    """
    return any(p.kind == p.VAR_KEYWORD for p in _parameters(function))


def defaults(known: Mapping[str, Option]) -> Json:
    """Collects the default values that a config can hold.

    Args:
      known: options by name, as `of` returns them.

    Returns:
      Each default that is a bool, number, string, tuple or None, by its option's name.
    """
    plain = bool | int | float | str | tuple | None
    return {name: o.default for name, o in known.items() if isinstance(o.default, plain)}


def _choices(annotation: object) -> tuple[object, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _accepts(annotation: object, value: object) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        rules = (rule for rule in parts[1:] if isinstance(rule, Range | OneOf))
        return _accepts(parts[0], value) and all(value in rule for rule in rules)  # type: ignore[operator]
    if origin is tuple and parts[1:] == (...,):
        items = value if isinstance(value, tuple | list) else ()
        return bool(items) and all(_accepts(parts[0], item) for item in items)
    if isinstance(value, float) and not math.isfinite(value):
        return False
    if annotation is bool:
        return value in (False, True)
    if annotation is float:
        return isinstance(value, int | float)
    is_checkable = getattr(annotation, "_is_runtime_protocol", False)
    if is_checkable or annotation in (int, str, types.NoneType):
        return isinstance(value, typing.cast(type, annotation))
    return True


def wanted(annotation: object) -> str:
    """Describes the values that an annotation allows, for error messages and help.

    Args:
      annotation: a type annotation. Of a union, only the first member is described.

    Returns:
      Words that can follow "must be", such as "a whole number from 1 to 8".
    """
    first = _choices(annotation)[0]
    origin, parts = typing.get_origin(first), typing.get_args(first)
    if origin is tuple:
        return f"a tuple of one or more values, each {wanted(parts[0])}"
    if origin is Annotated and parts[0] is int:
        return f"a whole number {'of ' * str(parts[1]).startswith('at')}{parts[1]}"
    return str(parts[1]) if origin is Annotated else _PLAIN.get(first, "finite")


def check(key: str, value: object, annotation: object) -> None:
    """Checks one value against its annotation.

    A float must be finite, and a tuple must not be empty. Types other than bool, int, float, str,
    None, `tuple[T, ...]` and runtime protocols are not checked.

    Args:
      key: the option's name, for the error message.
      value: the value to check.
      annotation: a type annotation, which may carry a `Range` or a `OneOf`.

    Raises:
      UserError: if the value is not allowed.
    """
    if not any(_accepts(choice, value) for choice in _choices(annotation)):
        raise UserError(f"{key} must be {wanted(annotation)}, not {value!r}")


def check_all(prefix: str, values: Mapping[str, object], known: Mapping[str, Option]) -> None:
    """Checks the value of every known option. Values under other names are ignored.

    Args:
      prefix: text that precedes an option's name in an error message, such as "teacher.".
      values: the given values, by name.
      known: options by name, as `of` returns them.

    Raises:
      UserError: if a value is not allowed, or an option without a default is missing.
    """
    for name, option in known.items():
        if name in values:
            check(prefix + name, values[name], option.annotation)
        elif option.default is REQUIRED:
            raise UserError(f"{prefix}{name} is missing")


def record(cls: type[Record], values: Json, prefix: str = "") -> Record:
    """Builds a dataclass from a dict, after checking the values with `check_all`.

    Args:
      cls: the dataclass.
      values: values by name. Names that are not fields are ignored.
      prefix: text that precedes a field's name in an error message.

    Returns:
      An instance of `cls`.
    """
    known = of(cls)
    check_all(prefix, values, known)
    return cls(**{name: values[name] for name in known if name in values})
