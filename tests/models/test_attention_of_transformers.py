"""The patterns of docs/recipes.md, beside the attention layers within transformers' own models.

Each tiny model runs whole, and so makes its own masks and rotary embeddings.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_attn

pytestmark = pytest.mark.upstream

LENGTH, HEADS, WIDTH = 45, 4, 24
AT = np.arange(LENGTH)[None]
REAL = np.array([[LENGTH], [31]]) > AT
SIZES = {"vocab_size": 9, "hidden_size": WIDTH, "intermediate_size": 8, "pad_token_id": 0}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": HEADS, "attn_implementation": "eager"}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
LAYER_TYPES = ["sliding_attention", "full_attention"]
each_layer = pytest.mark.parametrize("index", [0, 1])


@pytest.fixture(autouse=True)
def _as_in_numpy():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def record(model, attention, **inputs):
    """Gives the layer's weights, input and output."""
    import torch

    seen = []

    def keep(module, args, kwargs, results):
        seen.extend(x.numpy() for x in (args[0] if args else kwargs["hidden_states"], results[0]))

    attention.register_forward_hook(keep, with_kwargs=True)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.3 if parameter.ndim > 1 else 1.0)
        inputs = {name: torch.tensor(x).long() for name, x in inputs.items()}
        ids = torch.randint(1, 8, REAL.shape)
        model.eval()(input_ids=ids, attention_mask=torch.tensor(REAL).long(), **inputs)
    return {name: x.numpy() for name, x in attention.state_dict().items()}, *seen


def loaded(weights, **options):
    layer = jax_attn.WindowedAttention(HEADS, WIDTH, **options, rngs=nnx.Rngs(0))
    jax_attn.load_torch_weights(layer, weights)
    return layer


def assert_agrees(layer, x, want, **call):
    got = np.asarray(layer(x, token_mask=REAL, **call))
    assert want.std() > 0.05
    np.testing.assert_allclose(got[REAL], want[REAL], rtol=0, atol=1e-4)


def rms(x, epsilon):
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + epsilon)


@each_layer
@pytest.mark.parametrize("has_yarn", [False, True])
def test_gpt_oss(transformers, index, has_yarn):
    plain = {} if has_yarn else {"rope_parameters": {"rope_type": "default", "rope_theta": 150_000}}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1}
    config = transformers.GptOssConfig(**DECODER, **experts, **plain, sliding_window=8)
    model = transformers.GptOssModel(config)
    weights, x, want = record(model, model.layers[index].self_attn)

    def yarn(query, key, positions):
        rope = model.rotary_emb
        turn = rope.attention_scaling * jnp.exp(1j * positions[..., None] * rope.inv_freq.numpy())
        turned = ((x[..., :4] + 1j * x[..., 4:]) * turn for x in (query, key))
        return [jnp.concatenate([z.real, z.imag], -1) for z in turned]

    options = {"window": [7, None][index], "is_causal": True, "use_sinks": True}
    options["qk_transform"] = yarn if has_yarn else jax_attn.rotary(150_000)
    assert_agrees(loaded(weights, head_dim=8, num_kv_heads=2, **options), x, want)


@each_layer
def test_gemma_3_with_image_blocks(transformers, index):
    text = DECODER | {"sliding_window": 8, "layer_types": LAYER_TYPES, "query_pre_attn_scalar": 5}
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 4, "patch_size": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, attn_implementation="eager"
    )
    model = transformers.Gemma3Model(config)
    is_image = np.stack([np.isin(AT[0], [*range(3, 17), *range(18, 22)]), AT[0] // 9 == 2])
    attention = model.language_model.layers[index].self_attn
    weights, x, want = record(model, attention, token_type_ids=is_image)
    gains = [1 + weights.pop(f"{name}_norm.weight") for name in "qk"]

    def transform(query, key, positions):
        normed = (rms(x, 1e-6) * gain for x, gain in zip((query, key), gains, strict=True))
        return jax_attn.rotary([10_000, 1_000_000][index])(*normed, positions)

    options = {"window": ([7, None][index], None), "scale": 5**-0.5, "qk_transform": transform}
    layer = loaded(weights, head_dim=8, num_kv_heads=2, use_bias=False, **options)
    next_word = jax.lax.cummin(jnp.where(is_image, LENGTH, AT), axis=1, reverse=True)
    assert_agrees(layer, x, want, key_range=(None, jnp.maximum(next_word, AT + 1)))


@each_layer
def test_llama_4(transformers, index):
    options = {"attention_chunk_size": 16, "no_rope_layers": [1, 0], "floor_scale": 8}
    experts = {"num_local_experts": 2, "intermediate_size_mlp": 8}
    model = transformers.Llama4TextModel(
        transformers.Llama4TextConfig(**DECODER, **options, **experts)
    )
    weights, x, want = record(model, model.layers[index].self_attn)

    def chunked(query, key, positions):
        return [
            rms(x, 1e-5) for x in jax_attn.rotary(500_000, interleaved=True)(query, key, positions)
        ]

    def whole(query, key, positions):
        return query * (1 + 0.1 * jnp.log1p((positions[..., None] + 1) // 8)), key

    options = {"window": None, "is_causal": True, "qk_transform": [chunked, whole][index]}
    layer = loaded(weights, head_dim=8, num_kv_heads=2, use_bias=False, **options)
    assert_agrees(layer, x, want, key_range=[(AT // 16 * 16, None), None][index])


@each_layer
def test_modern_bert(transformers, index):
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 8)
    config = transformers.ModernBertConfig(
        **SIZES, **ids, local_attention=12, layer_types=LAYER_TYPES
    )
    model = transformers.ModernBertModel(config)
    theirs, x, want = record(model, model.layers[index].attn)
    parts = [*np.split(theirs["Wqkv.weight"], 3), theirs["Wo.weight"]]
    weights = {f"{name}_proj.weight": part for name, part in zip("qkvo", parts, strict=True)}
    rotary = jax_attn.rotary([10_000, 160_000][index])
    layer = loaded(weights, window=[6, None][index], use_bias=False, qk_transform=rotary)
    assert_agrees(layer, x, want)


def test_t5(transformers):
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": HEADS}
    config = transformers.T5Config(vocab_size=9, **sizes, relative_attention_max_distance=20)
    model = transformers.T5EncoderModel(config)
    theirs, x, want = record(model, model.encoder.block[0].layer[0].SelfAttention)
    c = np.arange(-20, 21)
    far = 8 + 8 * np.log(np.maximum(abs(c), 8) / 8) / np.log(20 / 8)
    bucket = np.where(abs(c) < 8, abs(c), np.minimum(far, 15)).astype(int) + 16 * (c > 0)
    weights = {f"{name}_proj.weight": theirs[f"{name}.weight"] for name in "qkvo"}
    weights["relative_bias"] = theirs["relative_attention_bias.weight"][bucket].T
    options = {"window": None, "use_relative_bias": True, "max_distance": 20, "scale": 1}
    assert_agrees(loaded(weights, head_dim=8, use_bias=False, **options), x, want)


def test_the_recipes_buckets_are_t5s(transformers):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    from tests.test_docs import PAGES

    names = {"jax": jax, "jnp": jnp, "rngs": nnx.Rngs(0)}
    exec(PAGES["recipes.md"].split("# T5")[1].split("\n", 1)[1].split("out =")[0], names)
    want = T5Attention._relative_position_bucket(torch.arange(-128, 129)).numpy()
    np.testing.assert_array_equal(names["table"], names["buckets"][want].T)
