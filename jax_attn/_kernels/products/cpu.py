"""Runs a product on the CPU's native kernels."""

from typing import Any

from jax_attn._dispatch.backends import Native
from jax_attn._dispatch.calls import Call
from jax_attn._kernels.products import native


def run(backend: Native, call: Call) -> Any:
    return backend.custom_call(*native.prepare(backend.module, call))
