"""Others' attention on a GPU. Each imports its library when asked, since none is a dependency."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.gpu.problems import Pattern
from benchmarks.gpu.rivals import Rival, in_jax


def _in_torch(function: Callable[..., Any], inputs: dict[str, Array], mode: str) -> Rival:
    import torch

    qkv = [torch.from_dlpack(x).clone().requires_grad_(mode == "training") for x in inputs.values()]
    cotangent = torch.randn_like(qkv[2])

    def start() -> Any:
        out = function(*qkv)
        return (out, torch.autograd.grad(out, qkv, cotangent)) if mode == "training" else (out,)

    return Rival(
        start,
        lambda results: torch.get_device_module(results[0].device).synchronize(),
        lambda: jnp.asarray(start()[0].detach().float().cpu().numpy()),
    )


def flex_attention(pattern: Pattern, inputs: dict[str, Array], mode: str) -> Rival:
    import torch
    from torch.nn.attention import flex_attention as flex

    def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
        seen = query >= 0
        for length, kernel in zip(pattern.grid[::-1], pattern.kernel[::-1], strict=True):
            low, at = query % length - pattern.before(kernel), key % length
            low = low.clamp(0, length - kernel) if pattern.shifts else low
            seen = seen & (low <= at) & (at < low + kernel)
            query, key = query // length, key // length
        return seen

    torch.compiler.reset()  # or past a few shapes it would run uncompiled
    tokens, device = math.prod(pattern.grid), torch.from_dlpack(inputs["query"]).device
    mask = torch.compile(flex.create_block_mask)(sees, None, None, tokens, tokens, device=device)
    compiled = torch.compile(flex.flex_attention, dynamic=False)

    def attention(*qkv: Any) -> Any:
        by_head = (x.flatten(1, -3).transpose(1, 2) for x in qkv)
        return compiled(*by_head, block_mask=mask).transpose(1, 2).unflatten(1, pattern.grid)

    return _in_torch(attention, inputs, mode)


def natten(pattern: Pattern, inputs: dict[str, Array], mode: str) -> Rival:
    if not pattern.shifts:
        raise NotImplementedError("its windows shift at the edges")
    import natten

    function = getattr(natten, f"na{len(pattern.grid)}d")
    return _in_torch(functools.partial(function, kernel_size=pattern.kernel), inputs, mode)


def cudnn(pattern: Pattern, inputs: dict[str, Array], mode: str) -> Rival:
    if not pattern.is_causal:
        raise NotImplementedError("JAX gives it causal windows alone")
    options = {"is_causal": True, "local_window_size": (pattern.kernel[0] - 1, 0)}
    attention = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **options)
    return in_jax(attention, inputs, mode)


PEERS = {"FlexAttention": flex_attention, "cuDNN": cudnn, "NATTEN": natten}
