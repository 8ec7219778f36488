from collections.abc import Callable
from typing import Any

from jax_attn._core.checks import Arguments, arguments_of


def dense_arguments(operation: Callable[..., Any], *args: Any, **options: Any) -> Arguments:
    for name in sorted(options.keys() & {"axis_name", "backend"}):
        raise TypeError(f"the reference got an unexpected keyword argument {name!r}")
    return arguments_of(operation, *args, **options)
