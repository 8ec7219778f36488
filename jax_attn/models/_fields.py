"""The fields of a config, each with its check. They have transformers' names and meanings."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax_attn._core import checks
from jax_attn.models._parts import ACTIVATIONS, check_rate

Check = Callable[[str, Any], Any]


def natural(name: str, value: object) -> int:
    return checks.integer(name, value, minimum=0)


def magnitude(name: str, value: object) -> float:
    if (number := checks.number(name, value)) < 0:
        raise ValueError(f"{name} must be at least 0, got {value}.")
    return number


def activation(name: str, value: object) -> object:
    if value not in [*ACTIVATIONS]:
        raise ValueError(f"{name} must be one of {', '.join(ACTIVATIONS)}; got {value!r}.")
    return value


def optional_rate(name: str, value: object) -> float | None:
    return None if value is None else check_rate(name, value)


def optional_count(name: str, value: object) -> int | None:
    return None if value is None else checks.positive(name, value)


def counts(name: str, values: Any) -> tuple[int, ...]:
    if not checks.is_sequence(values) or len(values) == 0:
        raise TypeError(f"{name} must have an integer for each stage, got {values!r}.")
    return tuple(checks.positive(name, value) for value in values)


def field(default: Any, check: Check = checks.positive) -> Any:
    return dataclasses.field(default=default, metadata={"check": check})


def anything(name: str, value: Any) -> Any:
    return checks.hashable(value)


def check_fields(config: Any) -> None:
    """Checks each field of `config`, and stores it in a hashable form."""
    for each in dataclasses.fields(config):
        value = each.metadata["check"](each.name, getattr(config, each.name))
        object.__setattr__(config, each.name, value)
