"""Others' attention. Each imports its library when asked, since none is a dependency."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.peers.comparison import Implementation, in_jax
from benchmarks.peers.plain_jax import tiles
from benchmarks.problems import Pattern
from jax_attn._cli.bench import timing


def _in_torch(
    function: Callable[..., Any], inputs: dict[str, Array], mode: str, calls: int
) -> Implementation:
    import torch

    qkv = [torch.from_dlpack(x).clone().requires_grad_(mode == "training") for x in inputs.values()]
    cotangent = torch.from_dlpack(timing.cotangent_like(inputs["value"])).clone()
    by_name = [x for _, x in sorted(zip(inputs, qkv, strict=True))]

    def start() -> Any:
        out = function(*qkv)
        return out, *(torch.autograd.grad(out, by_name, cotangent) if mode == "training" else ())

    def results() -> list[Array]:
        return [jnp.asarray(x.detach().float().cpu().numpy()) for x in start()]

    def wait(_: Any) -> None:
        torch.get_device_module(cotangent.device).synchronize()

    if calls == 1 or not cotangent.is_cuda:
        return Implementation(start, wait, results)
    return Implementation(_as_graph(start, calls).replay, wait, results, calls)


def _as_graph(start: Callable[[], Any], calls: int) -> Any:
    """A CUDA graph, as XLA makes of our calls, so that PyTorch's dispatch is not timed either."""
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # compiling and tuning cannot be captured
            start()
    # JAX's threads may call CUDA meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        for _ in range(calls):
            start()
    return graph


def flex_attention(
    pattern: Pattern, inputs: dict[str, Array], mode: str, calls: int
) -> Implementation:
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
    return _in_torch(_flex(mask), inputs, mode, calls)


def flex_blocks(
    chosen: Array, size: int, inputs: dict[str, Array], mode: str, calls: int
) -> Implementation:
    """Lists the blocks in `chosen` as full ones, for which FlexAttention tests no pair."""
    import torch
    from torch.nn.attention.flex_attention import BlockMask

    torch.compiler.reset()
    flags = torch.from_dlpack(chosen.astype(jnp.int32))
    counts, order = flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()
    mask = BlockMask.from_kv_blocks(0 * counts, order.clone(), counts, order, BLOCK_SIZE=size)
    # Its kernels for a GPU refuse blocks that their tiles do not divide.
    tiles = dict.fromkeys((f"BLOCK_{n}" for n in ("M", "N", "M1", "N1", "M2", "N2")), size)
    options = tiles if flags.is_cuda and size < 128 else None
    return _in_torch(_flex(mask, kernel_options=options), inputs, mode, calls)


def _flex(mask: Any, **options: Any) -> Callable[..., Any]:
    import torch
    from torch.nn.attention import flex_attention as flex

    compiled = torch.compile(flex.flex_attention, dynamic=False)

    def attention(*qkv: Any) -> Any:
        by_head = (x.flatten(1, -3).transpose(1, 2) for x in qkv)
        out = compiled(*by_head, block_mask=mask, **options)
        return out.transpose(1, 2).unflatten(1, qkv[0].shape[1:-2])

    return attention


def natten(pattern: Pattern, inputs: dict[str, Array], mode: str, calls: int) -> Implementation:
    import natten.functional

    name = f"na{len(pattern.grid)}d"
    if hasattr(natten.functional, f"{name}_qk") and jax.default_backend() == "cpu":
        # Up to 0.17 it has CPU kernels of its own, for the two products alone.
        scores, mix = (getattr(natten.functional, f"{name}_{part}") for part in ("qk", "av"))

        def attention(*qkv: Any) -> Any:
            query, key, value = (x.movedim(-2, 1) for x in qkv)
            weights = scores(query * query.shape[-1] ** -0.5, key, pattern.kernel, 1).softmax(-1)
            return mix(weights, value, pattern.kernel, 1).movedim(1, -2)

        return _in_torch(attention, inputs, mode, calls)
    fused = functools.partial(getattr(natten.functional, name), kernel_size=pattern.kernel)
    return _in_torch(fused, inputs, mode, calls)


def cudnn(pattern: Pattern, inputs: dict[str, Array], mode: str, calls: int) -> Implementation:
    options = {"is_causal": True, "local_window_size": (pattern.kernel[0] - 1, 0)}
    attention = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **options)
    return in_jax(attention, inputs, mode, calls)


def dense(pattern: Pattern, inputs: dict[str, Array], mode: str, calls: int) -> Implementation:
    attention = functools.partial(jax.nn.dot_product_attention, local_window_size=pattern.window)
    return in_jax(attention, inputs, mode, calls)


def _gathered_tiles(pattern: Pattern, batch: int, attend: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `attend` each tile's queries, its halo's keys and values, and an additive mask."""
    import torch

    queries, keys, sees = map(torch.tensor, tiles(pattern.grid, pattern.kernel[0], pattern.shifts))
    order = queries.flatten().argsort()
    mask = torch.where(sees.bool(), 0.0, -torch.inf)[:, None]
    mask = mask.repeat(batch, 1, 1, 1)

    def attention(*qkv: Any) -> Any:
        gathered = (
            x.flatten(1, -3).index_select(1, index.flatten()).unflatten(1, index.shape)
            for x, index in zip(qkv, (queries, keys, keys), strict=True)
        )
        by_head = (x.flatten(0, 1).transpose(1, 2) for x in gathered)
        out = attend(*by_head, mask).transpose(1, 2)
        return out.reshape(qkv[2].flatten(1, -3).shape).index_select(1, order).view(qkv[2].shape)

    return attention


def fused_tiles(
    pattern: Pattern, inputs: dict[str, Array], mode: str, calls: int
) -> Implementation:
    from torch.nn.functional import scaled_dot_product_attention as attend

    return _in_torch(_gathered_tiles(pattern, len(inputs["query"]), attend), inputs, mode, calls)


def unfused_tiles(
    pattern: Pattern, inputs: dict[str, Array], mode: str, calls: int
) -> Implementation:
    def attend(query: Any, key: Any, value: Any, mask: Any) -> Any:
        return ((query * query.shape[-1] ** -0.5) @ key.mT).add_(mask).softmax(-1) @ value

    return _in_torch(_gathered_tiles(pattern, len(inputs["query"]), attend), inputs, mode, calls)


def sliding_chunks(
    pattern: Pattern, inputs: dict[str, Array], mode: str, calls: int
) -> Implementation:
    import torch
    from transformers import LongformerConfig
    from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

    batch, length, heads, dim = inputs["query"].shape
    sizes = {"hidden_size": heads * dim, "num_attention_heads": heads}
    config = LongformerConfig(attention_window=[pattern.kernel[0] - 1], **sizes)
    layer = LongformerSelfAttention(config, layer_id=0).eval()
    del layer.query, layer.key, layer.value
    mask = torch.zeros(batch, length)

    def attention(*qkv: Any) -> Any:
        # They take the place of the layer's projections. It scales the queries in place.
        query, key, value = (x.flatten(2).transpose(0, 1) for x in qkv)
        layer.query, layer.key, layer.value = (
            lambda _: query.clone(),
            lambda _: key,
            lambda _: value,
        )
        masks = {"is_index_masked": mask < 0, "is_index_global_attn": mask > 0}
        out = layer(qkv[0].flatten(2), mask, **masks, is_global_attn=False)[0]
        return out.view(qkv[2].shape)

    return _in_torch(attention, inputs, mode, calls)


Make = Callable[[Pattern, dict[str, Array], str, int], Implementation]

# With the patterns that each can express.
_PEERS: dict[str, tuple[Make, Callable[[Pattern], bool]]] = {
    "jax.nn.dot_product_attention": (dense, lambda pattern: not pattern.shifts),
    "transformers": (sliding_chunks, lambda pattern: not (pattern.shifts or pattern.is_causal)),
    "tiles through torch's SDPA": (fused_tiles, lambda pattern: not pattern.is_causal),
    "FlexAttention": (flex_attention, lambda pattern: True),
    "NATTEN": (natten, lambda pattern: pattern.shifts),
    "cuDNN": (cudnn, lambda pattern: pattern.is_causal),  # JAX gives it no other window
}
ON_CPU = [name for name in _PEERS if name != "cuDNN"]


def can_express(name: str, pattern: Pattern) -> bool:
    return _PEERS[name][1](pattern)


def peers(
    names: list[str], pattern: Pattern, inputs: dict[str, Array], mode: str, calls: int = 1
) -> Mapping[str, Callable[[], Implementation]]:
    """Those of `names` that can express the pattern."""
    return {
        name: functools.partial(make, pattern, inputs, mode, calls)
        for name, (make, expresses) in _PEERS.items()
        if name in names and expresses(pattern)
    }
