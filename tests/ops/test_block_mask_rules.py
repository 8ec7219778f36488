"""What `block_mask` means, where it may be passed, and what it refuses."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jax_attn
from jax_attn import linen, plot, reference, windowed_attention
from tests.support.layers import assert_close, normal
from tests.support.meshes import collectives, make_mesh, place
from tests.support.ragged import assert_equals_loop, examples

X = normal(2, 21, 4, 5)
CHOSEN = np.random.default_rng(0).random((2, 4, 3, 6)) < 0.5
BLOCKS = {"block_mask": CHOSEN, "block_size": (8, 4)}
PAIRS = np.kron(CHOSEN, np.ones((8, 4), bool))[..., :21, :21]


def attend(x, block_mask, block_size=(8, 4), **options):
    keys = jnp.sin(x[..., :2, :])
    return windowed_attention(
        x, keys, keys, None, block_mask=block_mask, block_size=block_size, **options
    )


@pytest.mark.parametrize("library", [jax_attn, reference], ids=["kernels", "reference"])
def test_it_is_a_mask_with_each_entry_repeated(library):
    run = functools.partial(library.windowed_attention, X, X, X, 15)
    assert_close(run(**BLOCKS), run(mask=PAIRS))
    for mask in (normal(21) > 0, normal(21, 1) > 0, normal(2, 1, 21, 21) > 0):
        assert_close(run(**BLOCKS, mask=mask), run(mask=PAIRS & mask))


def test_a_key_head_chooses_for_its_group():
    np.testing.assert_array_equal(attend(X, CHOSEN[:, :2]), attend(X, CHOSEN[:, [0, 0, 1, 1]]))


def test_a_new_choice_does_not_recompile():
    compiled = jax.jit(attend).lower(X, CHOSEN).compile()
    assert_close(compiled(X, ~CHOSEN), attend(X, None, None, mask=~PAIRS))


def test_vmap_over_the_choices_alone(backend_name):
    one = functools.partial(attend, X[0], backend=backend_name)
    assert_close(jax.jit(jax.vmap(one))(CHOSEN), np.stack([one(each) for each in CHOSEN]))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("heads", [4, 2])
def test_sharded_batch_and_heads_stay_where_they_are(kind, heads):
    def step(q, k, chosen):
        options = {"block_mask": chosen, "block_size": (8, 4)}
        out, pull_back = jax.vjp(lambda q, k: windowed_attention(q, k, k, None, **options), q, k)
        return out, pull_back(out)

    arrays, by_token = (X, X[:, :, :2], CHOSEN[:, :heads]), P("data", None, "model")
    mesh = make_mesh(kind, data=2, model=2)
    placed = place(arrays, mesh, (by_token, by_token, P("data", "model")))
    compiled = jax.jit(step).lower(*placed).compile()
    assert_close(jax.device_get(compiled(*placed)), jax.jit(step)(*arrays))
    assert not collectives(compiled)


def test_export_with_any_number_of_blocks():
    function = jax.jit(functools.partial(attend, block_size=4, backend="cpu"))
    (n,) = jax.export.symbolic_shape("n")
    shapes = jax.ShapeDtypeStruct((4 * n, 4, 5), "f4"), jax.ShapeDtypeStruct((n, n), bool)
    exported = jax.export.export(function, disabled_checks=jax_attn.export_checks())(*shapes)
    arrays = X[0, :12], CHOSEN[0, 0, :, :3]
    assert_close(exported.call(*arrays), function(*arrays))


def test_batched():
    def one(scale, x):
        block = jnp.arange((x.shape[0] + 3) // 4)
        return attend(scale * x, (block[:, None] + 2 * block[None]) % 3 > 0, 4)

    draws = [examples([(13, 4, 3), (3, 4, 3), (8, 4, 3)])]
    assert_equals_loop(
        lambda scale, x: jax_attn.batched(lambda x: one(scale, x))(x), one, 0.5, draws
    )


def test_layers():
    x = X.reshape(2, 21, 20)
    layer = jax_attn.WindowedAttention(4, 20, window=None, rngs=nnx.Rngs(0))
    assert_close(layer(x, **BLOCKS), layer(x, mask=PAIRS))
    weights = plot.attention_weights(layer, x, queries=[3, 20], **BLOCKS)
    np.testing.assert_array_equal(weights > 0, PAIRS[:, :, [3, 20]].swapaxes(1, 2))

    module = linen.WindowedAttention(4, window=None)
    apply = functools.partial(module.apply, module.init(jax.random.key(0), x), x)
    assert_close(apply(**BLOCKS), apply(mask=PAIRS))


def test_attention_fn():
    assert_close(
        jax_attn.attention_fn(**BLOCKS)(X, X, X), windowed_attention(X, X, X, None, **BLOCKS)
    )


def test_the_picture_of_a_pattern():
    from matplotlib.figure import Figure

    options = {"block_mask": CHOSEN[0, 0], "block_size": (8, 4), "ax": Figure().subplots()}
    ax = plot.pattern(windowed_attention, 21, window=None, **options)
    np.testing.assert_array_equal(ax.images[0].get_array(), PAIRS[0, 0])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"block_size": None}, ValueError, "block_mask and block_size must be given together"),
        ({"block_mask": None}, ValueError, "block_mask and block_size must be given together"),
        ({"block_size": 0}, ValueError, "block_size must be at least 1, got 0"),
        ({"block_size": (8, 4, 2)}, ValueError, r"block_size must be one value or.*\(8, 4, 2\)"),
        ({"block_size": 8.0}, TypeError, "block_size must be an int"),
        ({"block_size": 8}, ValueError, r"block_mask.*key blocks.*\(2, 4, 3, 3\).*\(2, 4, 3, 6\)"),
        ({"block_mask": CHOSEN[:, :3]}, ValueError, r"block_mask.*heads or kv_heads"),
        ({"block_mask": 1 * CHOSEN}, TypeError, "block_mask must be bool"),
        ({"query": X[:, :20]}, ValueError, "block_mask needs query_offset"),
    ],
    ids=str,
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        windowed_attention(**{"query": X, "key": X, "value": X, "window": 9, **BLOCKS, **changes})


def test_a_layer_that_decodes_refuses_it():
    layer = jax_attn.WindowedAttention(4, 20, window=3, is_causal=True, rngs=nnx.Rngs(0))
    layer.init_cache((2, 21, 20))
    with pytest.raises(ValueError, match=r"block_mask.*key_range"):
        layer(X.reshape(2, 21, 20), decode=True, **BLOCKS)


UNREADABLE = """
import ctypes, mmap, sys
import jax, numpy as np, jax_attn

size, unreadable = 64, [int(block) for block in sys.argv[1:]]
pages = size * 256 * 4  # a block's bytes, and a multiple of any page's
keys = np.frombuffer(mmap.mmap(-1, 8 * pages), np.float32).reshape(8 * size, 1, 256)
keys[:] = query = np.random.default_rng(0).standard_normal(keys.shape, np.float32)
chosen = np.zeros((8, 8), bool)
chosen[:, [1, 4, 6]] = np.arange(24).reshape(8, 3) % 4 > 0
on_device = jax.device_put(keys).block_until_ready()
for block in unreadable:
    start = ctypes.c_void_p(keys.ctypes.data + block * pages)
    assert ctypes.CDLL(None).mprotect(start, pages, 0) == 0

@jax_attn.forward_mode()
def passes(q, k, masks):
    def attend(q, k):
        return jax_attn.windowed_attention(q, k, k, None, **masks, backend="cpu")
    out, push_forward = jax.linearize(attend, q, k)
    return push_forward(q, k), jax.linear_transpose(push_forward, q, k)(out)

pairs = np.kron(chosen, np.ones((size, size), bool))
for masks in ({"block_mask": chosen, "block_size": size}, {"mask": pairs}):
    jax.block_until_ready(jax.jit(lambda q, k: passes(q, k, masks))(query, on_device))
"""


@pytest.mark.parametrize(("unreadable", "ends_well"), [("02357", True), ("4", False)])
def test_no_pass_on_the_cpu_touches_a_block_that_is_not_chosen(unreadable, ends_well):
    done = subprocess.run([sys.executable, "-c", UNREADABLE, *unreadable], check=False)
    assert done.returncode == 0 if ends_well else done.returncode < 0
