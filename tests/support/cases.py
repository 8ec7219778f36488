"""Random calls of each operation. All padding, in inputs and cotangents, holds NaN."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn
from tests.support.compiling import optimising_jit

DTYPES = ["float32", "bfloat16", "float16"]


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    operation: str
    inputs: dict  # differentiable
    data: dict  # traced, and not differentiable
    options: dict  # static
    cotangents: tuple

    @property
    def dtype(self):
        return self.cotangents[0].dtype

    def function(self, library):
        """The operation, from `jax_attn` or from its reference."""
        return getattr(library, self.operation)

    def step(self, function, **extra):
        """Gives `(inputs, data, cotangents) -> both outputs and every gradient, by name`."""

        def run(inputs, data, cotangents):
            outputs, pull_back = jax.vjp(
                lambda inputs: function(**inputs, **data, **self.options, **extra), inputs
            )
            (gradients,) = pull_back(cotangents)
            named = jax.tree.leaves_with_path(gradients)
            return {
                "output": outputs[0],
                "second output": outputs[1],
                **{f"gradient of {jax.tree_util.keystr(path)}": x for path, x in named},
            }

        return run

    @functools.cached_property
    def tangents(self):
        """For every input, with NaN in its padding."""
        rng = np.random.default_rng(1)
        return jax.tree.map(
            lambda x: np.where(np.isnan(x), np.nan, rng.standard_normal(x.shape)).astype(x.dtype),
            self.inputs,
        )

    def tangent_step(self, function, **extra):
        """Gives `(inputs, data, tangents of any of the inputs) -> both outputs' tangents`."""

        @jax_attn.forward_mode()
        def run(inputs, data, tangents):
            _, changes = jax.jvp(
                lambda moved: function(**(inputs | moved), **data, **self.options, **extra),
                [{name: inputs[name] for name in tangents}],
                [tangents],
            )
            return {"tangent of output": changes[0], "tangent of second output": changes[1]}

        return run

    def for_wgmma(self, dtype):
        """In 16 bits, and without what the wgmma kernels leave to others."""

        def narrowed(name, x):
            is_float32 = name in ("sinks", "relative_bias")
            return x if is_float32 else jax.tree.map(lambda x: x.astype(dtype), x)

        def kept(group):
            left = ("bias", "dropout_rate", "dropout_rng")
            return {name: x for name, x in group.items() if name not in left}

        options = kept(self.options)
        if options.get("scale") is not None:
            options["scale"] = abs(options["scale"]) or 1.0
        inputs = {name: narrowed(name, x) for name, x in kept(self.inputs).items()}
        cotangents = (self.cotangents[0].astype(dtype), self.cotangents[1])
        return Case(self.operation, inputs, kept(self.data), options, cotangents)

    def program(self, function, jit=jax.jit, **extra):
        is_small = sum(x.size for x in jax.tree.leaves(self.inputs)) < 200_000
        return (jit if is_small else optimising_jit)(self.step(function, **extra))

    @property
    def arguments(self):
        return self.inputs, self.data, self.cotangents


class _Draws:
    def __init__(self, seed, dtype):
        self.rng, self.dtype = np.random.default_rng(seed), jnp.dtype(dtype)

    def normal(self, *shape, real=True, scale=1.0, dtype=None):
        real = np.reshape(real, np.shape(real) + (1,) * (len(shape) - np.ndim(real)))
        values = np.where(real, scale * self.rng.standard_normal(shape), np.nan)
        return values.astype(dtype or self.dtype)

    def flags(self, value, shape):
        """`value` is the share that is true, or the flags themselves."""
        if np.ndim(value) == 0:
            return self.rng.random(shape) < value
        return np.broadcast_to(value, shape)

    @property
    def sum_dtype(self):
        return np.float64 if self.dtype == np.float64 else np.float32


def _attention(
    operation,
    draws,
    real_keys,
    real_queries,
    data,
    *,
    batch,
    bias_shape,
    heads=2,
    kv_heads=None,
    dim=11,
    value_dim=None,
    additional=None,
    additional_mask=None,
    sinks=False,
    **options,
):
    kv_heads, value_dim = kv_heads or heads, value_dim or dim

    def keys_and_values(real):
        return [draws.normal(*real.shape, kv_heads, d, real=real) for d in (dim, value_dim)]

    def qkv():
        query = draws.normal(*real_queries.shape, heads, dim, real=real_queries)
        return query, *keys_and_values(real_keys)

    inputs = dict(zip(("query", "key", "value"), qkv(), strict=True))
    if options.pop("global_qkv", False):
        inputs["global_qkv"] = qkv()
    if bias_shape:
        inputs["relative_bias"] = draws.normal(heads, *bias_shape, dtype=draws.sum_dtype)
    if additional is not None:
        real = np.ones((*batch, additional), bool)
        if additional_mask is not None:
            real = data["additional_mask"] = draws.flags(additional_mask, real.shape)
        inputs["additional_keys"], inputs["additional_values"] = keys_and_values(real)
    if sinks:
        inputs["sinks"] = draws.normal(heads, scale=2.0, dtype=draws.sum_dtype)
    if options.get("dropout_rate"):
        data["dropout_rng"] = jax.random.key(draws.rng.integers(1000))
    cotangents = (
        draws.normal(*real_queries.shape, heads, value_dim, real=real_queries),
        draws.normal(*real_queries.shape, heads, real=real_queries, dtype=draws.sum_dtype),
    )
    return Case(operation, inputs, data, {**options, "return_lse": True}, cotangents)


def windowed(
    length,
    window,
    *,
    batch=(2,),
    queries=None,
    query_offset=None,
    token_mask=None,
    global_mask=None,
    segments=None,
    key_range=None,
    mask=None,
    block_mask=None,
    bias=False,
    dense_bias=None,
    dtype="float32",
    seed=0,
    **others,
):
    """`segments` is the chance that a token starts a new one, or the ids.

    `mask` is the flags, or the shape of random ones. `dense_bias` is a shape. `block_mask` is the
    flags, or the share of each head's blocks that is chosen.
    """
    draws, shape, data = _Draws(seed, dtype), (*batch, length), {}
    real = np.ones(shape, bool)
    if token_mask is not None:
        real = data["token_mask"] = draws.flags(token_mask, shape)
    if global_mask is not None:
        data["global_mask"] = draws.flags(global_mask, shape)
    if segments is not None:
        ids = segments if np.ndim(segments) else draws.flags(segments, shape).cumsum(-1) % 3 - 1
        data["segment_ids"] = np.broadcast_to(ids, shape).astype(np.int32)

    queries = length if queries is None else queries
    if query_offset is not None:
        data["query_offset"] = np.asarray(query_offset, np.int32)
    offset = np.broadcast_to(data.get("query_offset", length - queries), batch)
    at = offset[..., None].astype(np.int64) + np.arange(queries)
    real_queries = ((at[..., None] == np.arange(length)) & real[..., None, :]).any(-1)

    if key_range is not None:
        data["key_range"] = tuple(None if x is None else np.asarray(x, np.int32) for x in key_range)
    if mask is not None:
        data["mask"] = draws.flags(0.7, mask) if isinstance(mask, tuple) else mask
    if block_mask is not None:
        blocks = -(-np.array([queries, length]) // others["block_size"])
        shape = np.shape(block_mask) or (*batch, others.get("heads", 2), *blocks)
        data["block_mask"] = draws.flags(block_mask, shape)

    reach = window if others.get("max_distance") is None else others["max_distance"]
    bias_shape = (sum(np.broadcast_to(reach, 2)) + 1,) if bias else None
    case = _attention(
        "windowed_attention",
        draws,
        real,
        real_queries,
        data,
        batch=batch,
        bias_shape=bias_shape,
        window=window,
        **others,
    )
    if dense_bias is not None:
        case.inputs["bias"] = draws.normal(*dense_bias, dtype=draws.sum_dtype)
    return case


def neighborhood(
    grid,
    kernel_size,
    *,
    batch=(2,),
    sizes=None,
    finer=None,
    token_mask=None,
    bias=False,
    dtype="float32",
    seed=0,
    **others,
):
    draws, shape, data = _Draws(seed, dtype), (*batch, *grid), {}
    real = np.ones(shape, bool)
    if token_mask is not None:
        real = data["token_mask"] = draws.flags(token_mask, shape)
    if sizes is not None:
        sizes = data["sizes"] = np.asarray(sizes, np.int32).reshape(*batch, len(grid))
        at = np.moveaxis(np.indices(grid), 0, -1)
        inside = at < sizes.reshape(*batch, *[1] * len(grid), len(grid))
        real = real & (inside | np.asarray(others.get("wrap", False))).all(-1)
    real_queries = real
    for axis, ratio in enumerate(finer or (), len(batch)):
        real_queries = real_queries.repeat(ratio, axis)
    return _attention(
        "neighborhood_attention",
        draws,
        real,
        real_queries,
        data,
        batch=batch,
        bias_shape=[2 * k - 1 for k in kernel_size] if bias else None,
        kernel_size=kernel_size,
        **others,
    )


def self_referential(
    length,
    dim,
    *,
    batch=(2,),
    heads=3,
    output_dim=None,
    state=False,
    token_mask=None,
    reset=None,
    softmaxed=False,
    dtype="float32",
    seed=0,
):
    draws, steps, data = _Draws(seed, dtype), (*batch, length), {}
    real = np.ones(steps, bool)
    if token_mask is not None:
        real = data["token_mask"] = draws.flags(token_mask, steps)
    if reset is not None:
        data["reset"] = draws.flags(reset, steps)

    output_dim = output_dim or dim
    matrix = (heads, dim, output_dim + 2 * dim + 4)
    x = draws.normal(*steps, heads, dim, real=real, dtype=np.float64)
    if softmaxed:
        x = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    inputs = {"x": x.astype(draws.dtype), "weights": draws.normal(*matrix, scale=dim**-0.5)}
    if state:
        inputs["state"] = draws.normal(*batch, *matrix, scale=dim**-0.5, dtype=draws.sum_dtype)
    cotangents = (
        draws.normal(*steps, heads, output_dim, real=real),
        draws.normal(*batch, *matrix, dtype=draws.sum_dtype),
    )
    return Case("self_referential_attention", inputs, data, {"return_state": True}, cotangents)
