import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from matplotlib.figure import Figure

import jax_attn
from jax_attn import plot
from tests.support import checkpoints
from tests.support.layers import assert_close, normal, randomize


@pytest.fixture
def ax():
    return Figure().subplots()


def test_weights_with_grouped_heads_global_tokens_padding_and_context():
    options = {"num_kv_heads": 2, "global_projections": True, "dropout_rate": 0.5}
    layer = jax_attn.WindowedAttention(4, 8, window=2, **options, rngs=nnx.Rngs(0))
    layer, x, context = randomize(layer), normal(2, 11, 8), normal(2, 11, 8, seed=1)
    i = np.arange(11)
    masks = {"token_mask": np.tile(i != 4, (2, 1)), "global_mask": np.tile(i == 10, (2, 1))}
    got = plot.attention_weights(layer, x, context=context, **masks, queries=[5, -1, 4])

    def dense(query, project_query, project_key, sees):
        keys = jnp.concatenate([project_key(x), layer.key(context)], axis=1).repeat(2, axis=2)
        scores = jnp.einsum("bhd,bkhd->bhk", project_query(x)[:, query], keys) / 2**0.5
        return jax.nn.softmax(scores, where=np.append(sees & (i != 4), [True] * 11))[..., :11]

    near = dense(5, layer.query, layer.key, (abs(i - 5) <= 2) | (i == 10))
    everywhere = dense(10, layer.global_query, layer.global_key, True)
    assert_close(got, jnp.stack([near, everywhere, 0 * near], axis=1))
    assert (layer.deterministic, layer.rngs.count[...]) == (None, 0)


def test_weights_on_a_grid_rebuild_the_output():
    options = {"kernel_size": (3, 2), "use_relative_bias": True, "channels_first": True}
    layer = randomize(jax_attn.NeighborhoodAttention(2, 8, **options, rngs=nnx.Rngs(0)))
    x = normal(8, 5, 7)
    weights = plot.attention_weights(layer, x, queries=[(0, 6), (3, 2)])
    heads = jnp.einsum("qhyx,yxhd->qhd", weights, layer.value(x.transpose(1, 2, 0)))
    assert_close(layer.out(heads), layer(x)[:, [0, 3], [6, 2]].T)


@pytest.mark.parametrize("context_features", [None, 8])
def test_the_weights_on_context_rebuild_the_rest_of_the_output(context_features):
    options = {"kernel_size": (3, 2), "context_features": context_features, "use_sinks": True}
    layer = randomize(jax_attn.NeighborhoodAttention(2, 8, **options, rngs=nnx.Rngs(0)))
    x, context = normal(5, 7, 8), normal(3, 8)
    own, other = plot.attention_weights(
        layer, x, context=context, queries=[(4, 1)], return_context=True
    )
    values = (layer.context_value if context_features else layer.value)(context)
    heads = jnp.einsum("qhyx,yxhd->qhd", own, layer.value(x)) + jnp.einsum(
        "qhm,mhd->qhd", other, values
    )
    assert_close(layer.out(heads)[0], layer(x, context=context)[4, 1])
    with pytest.raises(ValueError, match="return_context needs"):
        plot.attention_weights(layer, x, queries=[(4, 1)], return_context=True)


def test_linen_layers():
    class Model(nn.Module):
        def setup(self):
            self.first, self.second = (
                jax_attn.linen.WindowedAttention(2, window=w) for w in (3, 1)
            )

        def __call__(self, x):
            return self.second(self.first(x))

    model, x = Model(), normal(9, 8)
    variables = model.init(jax.random.key(0), x)
    bound, twin = (
        model.bind(variables),
        jax_attn.WindowedAttention(2, 8, window=1, rngs=nnx.Rngs(0)),
    )
    nnx.update(twin, variables["params"]["second"])
    want = plot.attention_weights(twin, bound.first(x), queries=[4])
    assert_close(plot.attention_weights(model, variables, x, layer="second", queries=[4]), want)
    assert_close(plot.attention_weights(bound, x, layer=bound.second, queries=[4]), want)
    assert_close(plot.attention_weights(bound.second, bound.first(x), queries=[4]), want)
    with pytest.raises(ValueError, match=r"one of \['first', 'second'\]"):
        plot.attention_weights(bound, x, queries=[4])
    with pytest.raises(TypeError, match="must be bound, or be followed by its variables"):
        plot.attention_weights(model, x, layer="second", queries=[4])


def test_a_layer_within_a_model():
    model = jax_attn.models.LongformerForMaskedLM.from_pretrained(checkpoints.FOLDER / "longformer")
    ids, layer = np.arange(3, 40), model.layers[1].attention
    weights = plot.attention_weights(model, ids, layer=layer, queries=[20])
    assert np.flatnonzero(weights[0, 1]).tolist() == [*range(12, 29)]
    assert_close(weights.sum(-1), np.ones((1, 2), np.float32))
    assert type(layer) is jax_attn.WindowedAttention

    with pytest.raises(
        TypeError, match=r"layer must be a WindowedAttention.*got LongformerForMaskedLM"
    ):
        plot.attention_weights(model, ids, queries=[0])
    with pytest.raises(ValueError, match="one of model's own"):
        plot.attention_weights(model, ids, layer=nnx.clone(layer), queries=[0])
    with pytest.raises(ValueError, match=r"queries must lie within \(37,\), got \[37\]"):
        plot.attention_weights(model, ids, layer=layer, queries=[37])


def test_the_weights_of_a_map_that_nat_pads_cover_the_image_alone():
    model = jax_attn.models.NAT.from_pretrained(checkpoints.FOLDER / "dinat")
    layer = model.stages[0][1].attention  # kernel 3, dilation 3
    weights = plot.attention_weights(model, normal(12, 16, 3), layer=layer, queries=[(-1, -1)])
    np.testing.assert_array_equal(weights[0, 0] > 0, [[0] * 4, [0] * 4, [1, 0, 0, 1]])


def test_weights_take_linear_memory():
    layer = jax_attn.WindowedAttention(1, 4, window=2, rngs=nnx.Rngs(0))
    program = jax.jit(lambda x: plot.attention_weights(layer, x, queries=[7]))
    compiled = program.lower(jax.ShapeDtypeStruct((10**6, 4), "f4")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * 10**6


def test_the_pattern_of_a_sequence(ax):
    plot.pattern(
        jax_attn.windowed_attention, 4, window=(1, 0), global_mask=np.arange(4) == 3, ax=ax
    )
    want = [[1, 0, 0, 1], [1, 1, 0, 1], [0, 1, 1, 1], [1, 1, 1, 1]]
    np.testing.assert_array_equal(ax.images[0].get_array(), want)


def test_a_long_sequence_is_thinned_and_keeps_its_global_tokens(ax):
    is_global = np.arange(1000) == 502
    plot.pattern(jax_attn.windowed_attention, 1000, window=0, global_mask=is_global, ax=ax)
    want = np.eye(256, dtype=bool)
    want[128] = want[:, 128] = True
    np.testing.assert_array_equal(ax.images[0].get_array(), want)
    assert ax.get_ylim() == (999.5, -0.5)


def test_chosen_queries_label_their_rows(ax):
    plot.pattern(jax_attn.windowed_attention, 9, window=0, queries=[7, 2], ax=ax)
    assert np.argmax(ax.images[0].get_array(), axis=1).tolist() == [7, 2]
    assert ax.yaxis.get_major_formatter()(1.0, 0) == "2"


def test_the_pattern_of_an_image(ax):
    options = {"kernel_size": (2, 2), "dilation": (1, 2)}
    plot.pattern(jax_attn.neighborhood_attention, (3, 5), queries=[(0, 4)], **options, ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), [[0, 0, 1, 0, 1]] * 2 + [[0] * 5])
    assert ax.patches[0].get_xy() == (3.5, -0.5)


def test_the_patterns_of_ranges_masks_and_other_queries(ax):
    options = {"window": None, "key_range": (1, [2, 2, 3]), "mask": ~np.eye(3, dtype=bool)}
    plot.pattern(jax_attn.windowed_attention, 3, **options, ax=ax)
    plot.pattern(jax_attn.dot_product_attention, 2, query_shape=3, is_causal=True, ax=ax)
    options = {"query_shape": (4, 3), "kernel_size": (1, 2), "queries": [(3, 2)]}
    plot.pattern(jax_attn.neighborhood_attention, (2, 3), **options, ax=ax)
    assert [image.get_array().tolist() for image in ax.images] == [
        [[0, 1, 0], [0, 0, 0], [0, 1, 0]],
        [[1, 0], [1, 1], [1, 1]],
        [[0, 0, 0], [0, 1, 1]],
    ]
    assert ax.patches[0].get_bbox().bounds == (1.5, 1, 1, 0.5)


def test_text_wraps_and_is_shaded(ax):
    plot.text(["$a_", " b$\n", " c"], [0.1, 0.4, 0.2], query=-1, width=8, ax=ax)
    ax.figure.draw_without_rendering()
    *drawn, outline = ax.patches
    shades, letters = drawn[::2], drawn[1::2]
    for shade, word in zip(shades, letters, strict=True):
        assert (
            shade.get_bbox().padded(0.1).count_contains(word.get_path().get_extents().corners())
            == 4
        )
    assert [(p.get_xy(), p.get_alpha()) for p in shades] == [
        ((0, 0), 0.25),
        ((3, 0), 1),
        ((0, 1), 0.5),
    ]
    assert outline.get_xy() == (0, 1)
    with pytest.raises(ValueError, match="2 tokens and 3 weights"):
        plot.text(["a", "b"], [1, 2, 3], ax=ax)


def test_invisible_tokens_and_wrong_arguments(ax):
    plot.text(["\u200b", "", " ", "\ufe0f"], [0] * 4, ax=ax)
    assert len(ax.patches) == 4 + 3  # a box for each, and a mark for all but the space
    with pytest.raises(TypeError, match="tokens must be strings"):
        plot.text([17], [1], ax=ax)
    with pytest.raises(TypeError, match="must be windowed_attention, neighborhood_attention"):
        plot.pattern(jax_attn.self_referential_attention, 8, ax=ax)


def test_weights_are_stretched_over_an_image(ax):
    plot.image(np.zeros((20, 60, 3)), [[0, 1, 0], [0, 0, 2]], query=(1, 2), ax=ax)
    np.testing.assert_allclose(ax.images[1].get_array()[..., 3], [[0, 0.45, 0], [0, 0, 0.9]])
    assert ax.images[1].get_extent() == [0, 60, 20, 0]
    assert ax.patches[0].get_bbox().bounds == (40, 10, 20, 10)
    with pytest.raises(ValueError, match="choose or average the heads"):
        plot.image(np.zeros((4, 4)), np.ones((2, 4, 4)), ax=ax)


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install ".\[plot\]".*pip install matplotlib'):
        plot.text(["a"], [1])
