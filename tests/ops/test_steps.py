"""A few queries on many keys, with no gradient, have kernels of their own."""

import functools
import re

import jax
import numpy as np
import pytest

import jax_attn
from jax_attn._dispatch import selection
from tests.ops.test_isolation import is_spoiled, with_row
from tests.support import accuracy
from tests.support.backends import selected
from tests.support.cases import windowed

# For 300 keys.
EVERY_FEATURE = {
    "window": (150, 4),
    "queries": 5,
    "query_offset": [290, 3],
    "heads": 6,
    "kv_heads": 2,
    "value_dim": 19,
    "dilation": (1, 2, 1, 1, 3, 2),
    "token_mask": 0.8,
    "segments": 0.005,
    "key_range": (np.arange(5) * 40, 293),
    "mask": (2, 1, 5, 300),
    "dense_bias": (6, 1, 300),
    "bias": True,
    "sinks": True,
    "softcap": 2.0,
    "additional": 37,
    "additional_mask": 0.7,
    "dropout_rate": 0.25,
}

CASES = {
    "one query, in parts": windowed(1500, None, queries=1, heads=9, kv_heads=3, dim=64),
    "in bfloat16, on one key head": windowed(
        333, (200, 0), queries=1, heads=8, kv_heads=1, dim=256, value_dim=144, dtype="bfloat16"
    ),
    "more rows than a block has": windowed(
        150, 99, queries=7, batch=(), heads=5, kv_heads=1, dim=48, dtype="float16", is_causal=True
    ),
    "dilated, with a bias and dropout": windowed(
        700, (300, 0), queries=1, dim=16, dilation=2, bias=True, dropout_rate=0.3, sinks=True
    ),
    "a clipped table": windowed(
        400, None, queries=2, query_offset=[170, 398], heads=3, bias=True, max_distance=20
    ),
    "padding alone": windowed(40, 9, queries=1, token_mask=np.arange(40) < [[0], [40]], sinks=True),
    "all the rest": windowed(300, **EVERY_FEATURE),
}


@pytest.mark.parametrize("name", CASES)
def test_feature(name, backend):
    accuracy.check_step(CASES[name], backend)


@pytest.mark.parametrize("target", ["cpu", "cuda-default"])
@pytest.mark.parametrize(("queries", "is_step"), [(8, True), (9, False)])
def test_the_shape_chooses(target, queries, is_step):
    case = windowed(20, 3, queries=queries)
    with selected(target) as backend:
        text = accuracy.forward_program(case, backend).lower(case.inputs, case.data).as_text()
    assert ("local_step" in text, "local_forward" in text) == (is_step, not is_step)


def test_a_few_queries_with_chosen_blocks_take_the_tiled_kernels(backend):
    """A step would ask about every key, where the tiles skip the blocks that are not chosen."""
    chosen = np.array([[[False, True, True]], [[False, False, False]], [[True, False, True]]])
    blocks = {"block_mask": chosen, "block_size": (35, 32)}
    case = windowed(75, None, queries=6, query_offset=56, heads=3, additional=31, **blocks)
    run = accuracy.forward_program(case, backend)
    assert "local_step" not in run.lower(case.inputs, case.data).as_text()
    out, lse = jax.device_get(run(case.inputs, case.data))
    accuracy.assert_follows_rule(case, {"output": out, "second output": lse}, backend)


def test_a_bad_value_reaches_only_the_queries_that_see_it(backend):
    case = windowed(30, (2, 0), queries=8, batch=(), dim=16)
    run = accuracy.forward_program(case, backend)
    bad = case.inputs | {"value": with_row(case.inputs["value"], 24, np.nan)}
    got, want = (jax.device_get(run(inputs, case.data)[0]) for inputs in (bad, case.inputs))
    sees = np.isin(np.arange(22, 30), [24, 25, 26])
    np.testing.assert_array_equal(is_spoiled(got), sees)
    np.testing.assert_array_equal(got[~sees], want[~sees])


def test_an_example_does_not_depend_on_its_batch():
    inputs = CASES["one query, in parts"].inputs
    whole, alone = (
        jax_attn.windowed_attention(**jax.tree.map(lambda x, at=at: x[at], inputs), window=None)
        for at in (np.s_[:], np.s_[1:])
    )
    np.testing.assert_array_equal(whole[1:], alone)


def test_an_option_that_the_steps_do_not_list_passes_them_by(monkeypatch):
    def targets(function, backend="cpu", **options):
        jax.clear_caches()
        step = jax.jit(lambda x: function(x[:, :1], x, x, backend=backend, **options))
        return re.findall(
            r"@jax_attn_(local\w+)", step.lower(np.ones((1, 1, 1, 4), "f4")).as_text()
        )

    windowed = functools.partial(jax_attn.windowed_attention, window=2)
    cached = jax_attn.Cache.empty(1, 1, 4, window=2).attend
    assert targets(windowed, softcap=2.0) == targets(cached, softcap=2.0) == ["local_step"]
    module = selection.CPU.module
    monkeypatch.setattr(module, "step_features", module.step_features.replace("softcap", ""))
    assert targets(windowed) == ["local_step"]
    assert targets(windowed, softcap=2.0) == ["local_forward"]
    with pytest.raises(ValueError, match=r"backend='cpu' cannot run.*read a cache"):
        targets(cached, softcap=2.0)
    with pytest.warns(RuntimeWarning, match=r"slower 'xla'.*read a cache"):
        assert targets(cached, None, softcap=2.0) == []


@pytest.mark.parametrize("dtype", ["float32", "float8_e4m3fn"])
def test_a_named_back_end_runs_a_steps_gradient_and_any_cache_itself(dtype):
    cache = jax_attn.Cache.empty(1, 1, 4, window=2, dtype=dtype)
    total = jax.value_and_grad(lambda x: cache.attend(x, x, x, backend="cpu")[0].sum())
    text = jax.jit(total).lower(np.ones((1, 1, 1, 4), "f4")).as_text()
    assert re.findall(r"@jax_attn_(local\w+)", text) == ["local_forward", "local_backward"]
