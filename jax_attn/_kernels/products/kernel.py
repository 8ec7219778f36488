"""The `Kernel`s that describe the products to `_dispatch`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_attn._dispatch.calls import Adapter, Bilinear, Call, Kernel
from jax_attn._kernels.products import cpu, cuda, operands, xla
from jax_attn._kernels.products.operands import AvInputs, AvtInputs, ProductSpec, QkInputs


def _without_fill(spec: ProductSpec) -> ProductSpec:
    return dataclasses.replace(spec, fill=0.0)


def _transpose(call: Call, moving: int, cotangent: Array) -> Call:
    """Returns the product that finds input `moving` from the other one and the cotangent."""
    arrays = [*call.inputs[:2], cotangent]
    by_query, by_key, by_slot = (arrays[i] for i in _PLACES[call.kernel])
    call = call.replace(spec=_without_fill(call.spec))
    if moving == _PLACES[call.kernel][0]:
        return call.replace(kernel=AV, inputs=AvInputs(by_key, by_slot))
    if moving == _PLACES[call.kernel][1]:
        outline = jnp.zeros((*by_key.shape[:-1], 0), by_key.dtype)
        return call.replace(kernel=AVT, inputs=AvtInputs(by_query, by_slot, outline))
    return call.replace(kernel=QK, inputs=QkInputs(by_query, by_key))


def _product(name: str, inputs: Any, results: Any, in_jax: Callable[..., Array]) -> Kernel:
    return Kernel(
        name,
        inputs,
        operands.ProductData,
        results,
        cotangents=None,
        token_axes=("*queries", "*keys"),
        in_jax=xla.over_batch(in_jax),
        adapters={"cpu": Adapter(cpu.run), "cuda": Adapter(cuda.run, cuda.obstacle)},
        result_extents=lambda call, _: {"slots": call.spec.slots},
        bilinear=Bilinear(_without_fill, _transpose),
    )


QK = _product("qk", QkInputs, operands.QkResults, xla.qk)
AV = _product("av", AvInputs, operands.AvResults, xla.av)
AVT = _product("avt", AvtInputs, operands.AvtResults, xla.avt)

# Where the arrays by query, by key and by slot lie among a product's two inputs and its result.
_PLACES = {QK: (0, 1, 2), AV: (2, 0, 1), AVT: (0, 2, 1)}
