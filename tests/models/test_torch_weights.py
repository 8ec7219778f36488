import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_attn
from tests.support import checkpoints
from tests.support.checkpoints import assert_agrees
from tests.support.layers import normal

pytestmark = pytest.mark.quick

KINDS = {"natten_2d": jax_attn.NeighborhoodAttention, "srwm": jax_attn.models.SRWMBlock}


def make(name, **options):
    return KINDS[name](**checkpoints.settings(name) | options, rngs=nnx.Rngs(0))


def values(module):
    return [np.array(x) for x in jax.tree.leaves(nnx.state(module, nnx.Param))]


@pytest.mark.parametrize("name", KINDS)
def test_the_output_is_upstreams(name, backend_name):
    module, weights = make(name, backend=backend_name), checkpoints.tensors(name)
    jax_attn.load_torch_weights(module, weights)
    for tensor in weights.values():
        tensor[...] = 0  # the module must have copies
    recorded = checkpoints.expected(name)
    assert_agrees(nnx.jit(type(module).__call__)(module, recorded["x"]), recorded["y"])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("natten_2d", {"rpb": None, "extra": np.ones(1)}, "Missing: rpb.\n  Unexpected: extra."),
        ("natten_2d", {"rpb": np.ones((2, 81))}, r"rpb is \(2, 81\) and should be \(2, 9, 9\)"),
        ("natten_2d", {"proj.bias": np.ones(16, np.int8)}, "proj.bias is int8"),
        ("srwm", {"w_b": np.ones((1, 2, 8, 1))}, r"w_b is \(1, 2, 8, 1\)"),
        ("srwm", {"layer_norm.bias": None}, "Missing: layer_norm.bias"),
        ("srwm", {"layer_norm.bias": "text"}, "layer_norm.bias must be a tensor"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(name, changes, message):
    module = make(name)
    before = values(module)
    weights = {k: x for k, x in (checkpoints.tensors(name) | changes).items() if x is not None}
    with pytest.raises((ValueError, TypeError), match=message):
        jax_attn.load_torch_weights(module, weights)
    np.testing.assert_equal(values(module), before)


def test_a_bias_table_is_never_dropped_in_silence():
    with pytest.raises(ValueError, match="Unexpected: rpb"):
        jax_attn.load_torch_weights(
            make("natten_2d", use_relative_bias=False), checkpoints.tensors("natten_2d")
        )


def test_parameters_keep_their_dtype_and_sharding():
    layer, weights = make("natten_2d", param_dtype=jnp.bfloat16), checkpoints.tensors("natten_2d")
    sharding = NamedSharding(jax.make_mesh((2,), ("heads",)), P("heads"))
    layer.relative_bias.set_value(jax.device_put(layer.relative_bias[...], sharding))
    jax_attn.load_torch_weights(layer, weights)
    bias = layer.relative_bias.get_value()
    np.testing.assert_array_equal(bias, weights["rpb"].astype(jnp.bfloat16), strict=True)
    assert bias.sharding == sharding
    assert not layer.out.kernel.get_value().committed


def test_other_arguments_are_refused():
    with pytest.raises(TypeError, match="got Linear"):
        jax_attn.load_torch_weights(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), {})
    with pytest.raises(TypeError, match="must map names to tensors, got str"):
        jax_attn.load_torch_weights(make("srwm"), "model.safetensors")


def test_a_natten_module_with_no_qkv_bias():
    layer = jax_attn.NeighborhoodAttention(
        2, 4, kernel_size=(3,), use_qkv_bias=False, rngs=nnx.Rngs(0)
    )
    tensors = {"qkv.weight": normal(12, 4), "proj.weight": normal(4, 4), "proj.bias": normal(4)}
    jax_attn.load_torch_weights(layer, tensors)
    np.testing.assert_array_equal(layer.key.kernel[...].reshape(4, 4), tensors["qkv.weight"][4:8].T)


def test_a_windowed_layer_from_separate_projections():
    options = {"head_dim": 3, "num_kv_heads": 1, "use_bias": False, "use_sinks": True}
    layer = jax_attn.WindowedAttention(2, 4, window=0, **options, rngs=nnx.Rngs(0))
    shapes = {"q": (6, 4), "k": (3, 4), "v": (3, 4), "o": (4, 6)}
    q, k, v, o = weights = [normal(*shape, seed=i) for i, shape in enumerate(shapes.values())]
    tensors = {f"{name}_proj.weight": x for name, x in zip(shapes, weights, strict=True)}
    with pytest.raises(ValueError, match="Missing: sinks"):
        jax_attn.load_torch_weights(layer, tensors)
    jax_attn.load_torch_weights(layer, tensors | {"sinks": normal(2)})

    x = normal(4)  # one token, which competes with the sink alone
    share = 1 / (1 + np.exp(normal(2) - (q @ x).reshape(2, 3) @ (k @ x) / 3**0.5))
    np.testing.assert_allclose(layer(x[None])[0], o @ np.outer(share, v @ x).ravel(), atol=1e-5)


SCHEMES = {
    "timm": ("qkv", "proj"),
    "DINOv3": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "CLIP": ("q_proj", "k_proj", "v_proj", "out_proj"),
    "EVA": ("q_proj", "k_proj", "v_proj", "proj"),
    "DINOv2": ("attention.query", "attention.key", "attention.value", "output.dense"),
}
LAYERS = {
    "neighborhood": lambda: jax_attn.NeighborhoodAttention(
        2, 6, kernel_size=(2, 3), rngs=nnx.Rngs(0)
    ),
    "windowed": lambda: jax_attn.WindowedAttention(2, 6, window=None, rngs=nnx.Rngs(0)),
}


def vit_tensors(names):
    """The same attention under any `names`."""
    tensors = {}
    for part, stacked in {"weight": normal(4, 6, 6) / 2, "bias": normal(4, 6)}.items():
        arrays = stacked if len(names) == 4 else [np.concatenate(stacked[:3]), stacked[3]]
        tensors |= {f"{name}.{part}": x for name, x in zip(names, arrays, strict=True)}
    return tensors


def test_timms_attention_with_a_class_token():
    layer, tensors, x = LAYERS["neighborhood"](), vit_tensors(SCHEMES["timm"]), normal(7, 6)
    jax_attn.load_torch_weights(layer, tensors)
    y, token = nnx.jit(lambda layer: layer(x[1:].reshape(2, 3, 6), global_tokens=x[:1]))(layer)

    q, k, v = (x @ tensors["qkv.weight"].T + tensors["qkv.bias"]).reshape(7, 3, 2, 3).swapaxes(0, 1)
    shares = np.exp(np.einsum("qhd,khd->qhk", q, k) / 3**0.5)
    want = np.einsum("qhk,khd->qhd", shares / shares.sum(-1, keepdims=True), v).reshape(7, 6)
    want = want @ tensors["proj.weight"].T + tensors["proj.bias"]
    assert_agrees(np.concatenate([token, y.reshape(6, 6)]), want)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_names_load_the_same_weights_and_come_back(kind, scheme):
    layer, names = LAYERS[kind](), SCHEMES[scheme]
    given = names if scheme == "DINOv2" else None  # the others are known
    jax_attn.load_torch_weights(layer, vit_tensors(names), names=given)
    for other in SCHEMES.values():
        np.testing.assert_equal(jax_attn.to_torch_weights(layer, names=other), vit_tensors(other))
    default = SCHEMES["timm" if kind == "neighborhood" else "DINOv3"]
    np.testing.assert_equal(jax_attn.to_torch_weights(layer), vit_tensors(default))


@pytest.mark.parametrize(
    ("changes", "names", "message"),
    [
        ({"k_proj.bias": None}, None, "Missing: k_proj.bias.$"),
        ({"qkv.weight": normal(18, 6)}, None, "Unexpected: qkv.weight.$"),
        ({}, ("qkv", "proj"), "Missing: qkv.weight"),
        ({}, "qk", "names must be two different names"),
        ({}, ("q_proj", "k_proj", "v_proj"), "names must be"),
        ({}, ("q_proj", "q_proj", "v_proj", "o_proj"), "names must be"),
    ],
)
def test_names_that_do_not_fit(changes, names, message):
    tensors = {k: x for k, x in (vit_tensors(SCHEMES["DINOv3"]) | changes).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        jax_attn.load_torch_weights(LAYERS["neighborhood"](), tensors, names=names)


def test_other_modules_refuse_names():
    with pytest.raises(ValueError, match="names is for the two attention layers, got a SRWMBlock"):
        jax_attn.to_torch_weights(make("srwm"), names=("qkv", "proj"))
