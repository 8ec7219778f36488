"""Runs a product on the CUDA kernels."""

from typing import Any

from jax_attn._dispatch.backends import Native
from jax_attn._dispatch.calls import Call
from jax_attn._kernels.products import native


def obstacle(backend: Native, call: Call) -> str | None:
    return "it has no kernels for the halves of an attention"


def run(backend: Native, call: Call) -> Any:
    return backend.custom_call(*native.prepare(backend.module, call))
