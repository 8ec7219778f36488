"""Compiling for one small run, where optimising would take far longer than it saves."""

import functools

import jax

from tests.support.backends import ON_GPU


@functools.cache
def _quick_options():
    options = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
    older = {**options, "xla_cpu_use_fusion_emitters": False}  # newer XLAs have no such choice
    try:
        jax.jit(lambda: 0).lower().compile(older)
    except jax.errors.JaxRuntimeError:
        return options
    return older


def quick_jit(function):
    return jax.jit(function, compiler_options=None if ON_GPU else _quick_options())
