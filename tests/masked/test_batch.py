import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn import MaskedBatch
from tests.support.errors import assert_raises_when_run
from tests.support.ragged import assert_same, examples


def test_the_public_names():
    for name in jax_attn.masked.__all__:
        assert getattr(jax_attn, name) is getattr(jax_attn.masked, name)


@pytest.mark.parametrize(
    ("shapes", "options", "padded"),
    [
        ([(3,), (0,), (5,)], {}, (5,)),
        ([(3, 2), (5, 2)], {"pad_to": 9}, (9, 2)),
        ([(3, 2), (9, 2)], {"pad_to_multiple_of": 8}, (16, 2)),
        ([(2, 3, 7), (2, 5, 4)], {"ragged_axes": (1, -1), "pad_to": (6, None)}, (2, 6, 7)),
        (
            [(1, 3, 7, 2), (4, 5, 4, 2)],
            {
                "ragged_axes": (0, 1, 2),
                "pad_to": (5, None, None),
                "pad_to_multiple_of": (None, 4, 7),
            },
            (5, 8, 7, 2),
        ),
    ],
)
def test_there_and_back(shapes, options, padded):
    xs = examples(shapes)
    batch = jax.jit(lambda batch: batch)(MaskedBatch.from_list(iter(xs), **options))
    assert (batch.data.shape, len(batch)) == ((len(xs), *padded), len(xs))
    assert_same(batch.to_list(), xs)
    sizes = np.int32(shapes)[:, batch.ragged_axes]
    np.testing.assert_array_equal(batch.sizes, sizes, strict=True)
    np.testing.assert_array_equal(batch.mask.reshape(len(xs), -1).sum(1), sizes.prod(1))
    assert np.count_nonzero(batch.data) == sum(x.size for x in xs)


def test_the_mask():
    batch = MaskedBatch(np.zeros((2, 2, 5, 3)), [[1, 3], [2, 1]], ragged_axes=(0, 2))
    want = np.array([[[1, 1, 1], [0, 0, 0]], [[1, 0, 0], [1, 0, 0]]], bool)
    np.testing.assert_array_equal(batch.mask, want, strict=True)


def test_lists_of_ids_stay_integers():
    batch = MaskedBatch.from_list([[7, 8], [], [9]])
    np.testing.assert_array_equal(batch.data, np.int32([[7, 8], [0, 0], [9, 0]]), strict=True)


def test_gradients_flow_in_and_out():
    def loss(xs):
        return sum(i * x.sum() for i, x in enumerate(MaskedBatch.from_list(xs).to_list()))

    gradients = jax.grad(loss)(examples([(2, 3), (4, 3)]))
    assert_same(gradients, [np.zeros((2, 3), "f4"), np.ones((4, 3), "f4")])


def test_traced_sizes_are_checked_when_the_program_runs():
    data, message = jnp.zeros((3, 4)), r"from 0 to the padded \[4\], got 9"
    assert_raises_when_run(message, jax.jit(lambda *x: MaskedBatch(*x).mask), data, np.r_[0, 2, 9])
    batch = jax.jit(MaskedBatch)(data, np.r_[0, 2, 4])
    with pytest.raises(TypeError, match="to_list needs sizes that are known"):
        jax.jit(MaskedBatch.to_list)(batch)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([], {}, "at least one example"),
        (
            [(3, 2), (3, 4)],
            {},
            r"agree on axis 1.*\(3, 2\) for example 0 and \(3, 4\) for example 1",
        ),
        ([(3, 2), (3,)], {}, "same number of axes"),
        ([(3,), (7,)], {"pad_to": 5}, "example 1 has 7 along axis 0, which exceeds pad_to=5"),
        ([(3, 2)], {"pad_to": (4, 2)}, "pad_to must be one value or one for each ragged axis"),
        ([(3,)], {"pad_to": 4, "pad_to_multiple_of": 2}, "not both"),
        ([(3,)], {"pad_to_multiple_of": 0}, "pad_to_multiple_of must be at least 1"),
        ([(3, 2)], {"ragged_axes": (2,)}, r"example's 2 axes.*got \(2,\)"),
        ([(3, 2)], {"ragged_axes": (1, 0)}, "in increasing order"),
        ([(3, 2)], {"ragged_axes": ()}, "one or more"),
        ([()], {}, "example's 0 axes"),
    ],
)
def test_bad_examples(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        MaskedBatch.from_list(examples(shapes), **options)


def test_integers_are_never_cut():
    with pytest.raises(ValueError, match="example 1 holds integers that int32 cannot"):
        MaskedBatch.from_list([[1], [2**40]])
    with pytest.raises(ValueError, match="example 0 holds integers that float32 cannot"):
        jax_attn.pack([[2**24 + 1], [0.5]])
    with pytest.raises(ValueError, match="data holds integers that int32 cannot"):
        MaskedBatch(np.array([[2**40]]), [1])


WORKER = """
import pickle, numpy as np, jax, jax_attn
jax.config.update("jax_platforms", "none")  # so that any use of a device fails
xs = [np.ones((n, 2)) for n in (1, 3)]
batch = pickle.loads(pickle.dumps(jax_attn.MaskedBatch.from_list(xs)))
packed, ids = jax_attn.pack(batch), jax_attn.MaskedBatch([[1, 2]], [1])
arrays = jax.tree.leaves([batch, batch.mask, packed, jax_attn.unpack(packed), ids])
print({type(x).__name__ for x in arrays}, batch.data.dtype, ids.data.dtype)
"""


def test_numpy_examples_never_reach_a_device_as_a_forked_worker_needs():
    done = subprocess.run([sys.executable, "-c", WORKER], capture_output=True, text=True)
    assert done.stdout == "{'ndarray'} float32 int32\n", done.stderr
    assert isinstance(MaskedBatch.from_list([jnp.ones(2)]).data, jax.Array)


def test_an_export_that_takes_batches_is_serialised():
    xs = examples([(2, 3, 4), (2, 5, 4)])
    arguments = MaskedBatch.from_list(xs, ragged_axes=1), jax_attn.pack(xs[0])
    function = jax.jit(lambda batch, packed: (jax_attn.batched(jnp.tanh)(batch), packed))
    stored = jax.export.export(function)(*arguments).serialize()
    batch, packed = jax.export.deserialize(stored).call(*arguments)
    assert_same((batch.to_list(), jax_attn.unpack(packed)), ([*map(np.tanh, xs)], [*xs[0]]))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([2, 5], r"from 0 to the padded \[4\], got 5"),
        ([2], r"sizes must have shape.*\(2, 1\)"),
        ([2.0, 1.0], "sizes must hold integers"),
    ],
)
def test_bad_sizes(sizes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MaskedBatch(np.zeros((2, 4)), sizes)


def test_the_operations_say_what_to_do_with_one():
    batch = MaskedBatch.from_list(examples([(3, 1, 2)]))
    with pytest.raises(TypeError, match=r"query must be an array, got a MaskedBatch.*batched"):
        jax_attn.windowed_attention(batch, batch, batch, 1)
