"""A rule on values raises when the program runs, with the message that it has eagerly."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_attn
from jax_attn._dispatch import selection
from jax_attn._dispatch.preconditions import Preconditions
from tests.support.errors import assert_raises_when_run
from tests.support.meshes import collectives, make_mesh, place
from tools import emulator

X = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
COUNTS = np.array([1, 2, 3, 4], np.int32)


def doubled(x, counts, **how):
    rules = Preconditions(batch_rank=counts.ndim)
    rules.require(x > 0, "x must be positive, got {:g}.", x)
    rules.require(counts < 5, "{} and {} are too many.", counts, -counts)
    return rules.guard(2 * x, **{"is_portable": False, **how})


def changed(array, at, value):
    array = array.copy()
    array[at] = value
    return array


NEGATIVE = changed(X, (2, 1), -0.25), COUNTS
FAULTS = {"x must be positive, got -0.25.": NEGATIVE, "7 and -7 are too many.": (X, COUNTS | 6)}


def total(x, counts, **how):
    return doubled(x, counts, **how).sum()


WAYS = {
    "eagerly": doubled,
    "jit": jax.jit(doubled),
    "vmap": jax.vmap(doubled),
    "the gradient alone": jax.jit(lambda x, counts: jax.grad(total)(x, counts) * x),
    "scan": lambda *arguments: jax.lax.map(lambda each: doubled(*each), arguments),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_running_raises(way):
    np.testing.assert_array_equal(WAYS[way](X, COUNTS), 2 * X)
    for message, arguments in FAULTS.items():
        assert_raises_when_run(re.escape(message), WAYS[way], *arguments)


def test_all_rules_share_one_check():
    assert jax.jit(doubled).lower(X, COUNTS).as_text().count("custom_call") == 1


def test_without_the_cpu_kernels():
    with selection.using(selection.XLA):
        function = jax.jit(functools.partial(doubled))
        np.testing.assert_array_equal(function(X, COUNTS), 2 * X)
        assert_raises_when_run("got -0.25", function, *NEGATIVE)


def test_the_cuda_handler():
    def check(verdicts):
        call = jax.ffi.ffi_call("jax_attn_cuda_preconditions", verdicts)
        return call(verdicts, messages="first\nsecond has {}", version=jax_attn.__version__)

    clean = np.int32([[0, 5, 6, 7], [0, 1, 2, 3]])
    with emulator.chip():
        np.testing.assert_array_equal(check(clean), clean)
        assert_raises_when_run("second has 1", check, changed(clean, (1, 0), 2))
        assert_raises_when_run("must name one of", check, changed(clean, (1, 0), 3))
        assert_raises_when_run(r"must be int32\[..., 4\]", check, clean[:, :3])


def test_a_portable_export_gives_nan_and_so_do_its_gradients():
    def function(x, counts):
        return doubled(x, counts, is_portable=True), jax.grad(total)(x, counts, is_portable=True)

    for result in jax.export.export(jax.jit(function))(X, COUNTS).call(*NEGATIVE):
        assert np.isnan(result).all(-1).tolist() == [False, False, True, False]
        assert np.isnan(result).sum() == 3


def test_what_cuda_and_other_platforms_get():
    def text(platform, x=X, **how):
        traced = jax.jit(functools.partial(doubled, **how)).trace(x, COUNTS)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert "@jax_attn_cuda_preconditions" in text("cuda")
    assert "@jax_attn_preconditions" in text("cpu", joins_graphs=True)
    assert "custom_call" not in text("cuda", joins_graphs=True) + text("tpu")


def test_integers_have_no_nan_and_so_keep_their_check():
    def function(x, counts):
        rules = Preconditions(batch_rank=1)
        rules.require(counts < 5, "{} is too many.", counts)
        return rules.guard((x, counts), is_portable=True, joins_graphs=True)

    exported = jax.export.export(jax.jit(function), disabled_checks=jax_attn.export_checks())
    assert_raises_when_run("7 is too many", exported(X, COUNTS).call, X, COUNTS | 6)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_devices_that_share_a_batch_stop_together(kind):
    """The others would wait for the first in the sum."""
    mesh = make_mesh(kind, data=4)
    with jax.set_mesh(mesh):
        assert jax.jit(total)(*place((X, COUNTS), mesh, P("data"))) == 2 * X.sum()
        assert_raises_when_run("got -0.25", jax.jit(total), *place(NEGATIVE, mesh, P("data")))


@pytest.mark.parametrize("check_vma", [True, False])
def test_so_do_those_of_a_shard_map(check_vma):
    @jax.jit
    @jax.shard_map(out_specs=P(), check_vma=check_vma)
    def summed(x, counts):
        return jax.lax.psum(total(x, counts), "data")

    mesh = make_mesh(data=2, unused=2)
    with jax.set_mesh(mesh):
        assert summed(*place((X, COUNTS), mesh, P("data"))) == 2 * X.sum()
        assert_raises_when_run("got -0.25", summed, *place(NEGATIVE, mesh, P("data")))


def test_no_device_waits_for_one_that_takes_another_branch():
    @jax.jit
    @jax.shard_map(out_specs=P("data"))
    def in_some(x, counts):
        return jax.lax.cond(counts[0] > 2, doubled, lambda x, counts: x, x, counts)

    mesh = make_mesh(data=4)
    with jax.set_mesh(mesh):
        compiled = in_some.lower(*place((X, COUNTS), mesh, P("data"))).compile()
    assert collectives(compiled) == []
