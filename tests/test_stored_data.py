"""What a released version stored still loads."""

import pickle
from pathlib import Path

import numpy as np
from flax import nnx, serialization

import jax_attn
from jax_attn.models import LongformerConfig, NATConfig

FORMAT_1 = Path(__file__).parent / "data" / "format_1"


def test_pickled_configs():
    assert pickle.loads((FORMAT_1 / "configs.pickle").read_bytes()) == [
        LongformerConfig(window=64, dilation=2),
        NATConfig(kernel_size=5, qkv_bias=False),
    ]


def test_a_layer_goes_on_decoding_from_its_parameters_and_cache():
    stored = serialization.msgpack_restore((FORMAT_1 / "windowed_layer.msgpack").read_bytes())
    options = {"num_kv_heads": 1, "use_relative_bias": True, "global_projections": True}
    layer = jax_attn.WindowedAttention(2, 8, window=3, is_causal=True, **options, rngs=nnx.Rngs(1))
    layer.init_cache(stored["x"].shape)
    state = nnx.state(layer)
    assert nnx.to_pure_dict(state).keys() == stored["state"].keys()
    nnx.replace_by_pure_dict(state, stored["state"])
    nnx.update(layer, state)
    np.testing.assert_allclose(layer(stored["x"], decode=True), stored["y"], atol=1e-5)
