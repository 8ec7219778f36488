import jax
import pytest


def assert_raises_when_run(message, function, *arguments):
    """A compiled program's error may come later than its call."""
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(function(*arguments))
