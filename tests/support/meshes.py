"""Meshes of the four host devices, and the traffic between them in a compiled program."""

import functools

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tests.support.backends  # noqa: F401 (sets the number of devices)
from tests.support.traffic import collectives


def make_mesh(kind="Explicit", **sizes):
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(sizes)
    types = tuple(AxisType[kind] for kind in kinds)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))


def place(tree, mesh, specs):
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return jax.device_put(tree, shardings)


def argument_specs(case, batch=None, tokens=None, heads=None, kv_heads=None):
    """For a case with one batch axis. `tokens` splits the first token axis."""
    gap = [None] * (case.cotangents[0].ndim - 4)
    by_token = P(batch, tokens)
    queries, keys = (P(batch, tokens, *gap, names) for names in (heads, kv_heads))
    specs = {
        **dict.fromkeys(["query", "x"], queries),
        **dict.fromkeys(["key", "value"], keys),
        "global_qkv": (queries, keys, keys),
        **dict.fromkeys(["additional_keys", "additional_values"], P(batch, None, kv_heads)),
        **dict.fromkeys(["relative_bias", "sinks", "weights"], P(heads)),
        "key_range": (by_token, by_token),
        "mask": P(batch),  # by example
        "bias": P(None, heads),  # by head
        "state": P(batch, heads),
        **dict.fromkeys(["token_mask", "segment_ids", "global_mask", "reset"], by_token),
        **dict.fromkeys(["additional_mask", "sizes", "query_offset"], P(batch)),
        "dropout_rng": P(),
    }
    inputs, data = ({name: specs[name] for name in arrays} for arrays in (case.inputs, case.data))
    return inputs, data, (queries, specs["state"] if "x" in inputs else queries)


@functools.cache
def shard_map_itself_gathers(kind):
    """jax 0.10.2 gathers what enters a `shard_map` along an Explicit axis that it leaves out."""
    mesh = make_mesh(kind, a=2, b=2)
    sine = jax.shard_map(jax.numpy.sin, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    with jax.set_mesh(mesh):
        x = place(np.zeros((2, 2), np.float32), mesh, P("a", "b"))
        return bool(collectives(jax.jit(sine).lower(x).compile()))
