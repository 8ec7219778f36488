"""Sampling, several results and prompts in `LED.generate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn.models import LED
from jax_attn.models._led import model as led_model
from tests.support import checkpoints, generation

INPUTS, KEY = generation.documents(), jax.random.key(0)
ONE = {name: x[:1] for name, x in INPUTS.items()}
RECORDED = np.load(checkpoints.FOLDER / "led" / "continued.npz")


@pytest.fixture(scope="module")
def led():
    return LED.from_pretrained(checkpoints.FOLDER / "led")


@pytest.mark.sampled
@pytest.mark.parametrize("way", generation.FURTHER_WAYS)
def test_prompts_and_several_beams_give_transformers_ids(led, way):
    got = led.generate(**INPUTS, **generation.FURTHER_WAYS[way])
    np.testing.assert_array_equal(got, RECORDED[way])


@pytest.mark.parametrize("way", generation.SAMPLING)
def test_samples_have_transformers_distribution(led, way):
    """Of the first two tokens together, so the two steps' draws must be independent."""
    options, draws = generation.SAMPLING[way], 20000
    ids = led.generate(**ONE, **options, rng=KEY, max_new_tokens=2, num_return_sequences=draws)
    want = draws * RECORDED[way].ravel()
    got = np.bincount(24 * ids[:, 1] + ids[:, 2], minlength=len(want))
    assert not got[want == 0].any()
    is_common = want > 10
    assert is_common.sum() > 8
    assert ((got - want)[is_common] ** 2 / want[is_common]).mean() < 1.6  # 1 is expected


def test_sampled_beams_end_as_transformers_do(led):
    options, draws = generation.SAMPLED_BEAMS, 4000
    inputs = {name: x.repeat(draws, 0) for name, x in ONE.items()}
    got = np.bincount(led.generate(**inputs, **options, rng=KEY)[:, 2], minlength=24) / draws
    assert abs(got - RECORDED["sampled beams"]).sum() / 2 < 0.04


def test_one_loop_serves_every_key_temperature_and_top_p(led):
    def sample(rng, temperature, top_p):
        options = {"temperature": temperature, "top_p": top_p, "max_new_tokens": 6}
        return led.generate(**INPUTS, do_sample=True, rng=rng, **options)

    first, compiled = sample(KEY, 1.0, 0.9), led_model._generate._cache_size()
    np.testing.assert_array_equal(sample(jax.random.key_data(KEY), 1.0, 0.9), first)
    assert (sample(jax.random.key(1), 1, 0.9) != first).any()
    cold, narrow = sample(KEY, 1e-6, 0.8), sample(KEY, jnp.float32(2), 0)
    assert led_model._generate._cache_size() == compiled
    for ids in (cold, narrow):
        np.testing.assert_array_equal(ids, led.generate(**INPUTS, max_new_tokens=6))
    assert str(jax.jit(sample).trace(KEY, 1.0, 0.9).jaxpr).count(" while[") == 1


def test_each_example_has_consecutive_rows_along_the_last_batch_axis(led):
    options = {"do_sample": True, "rng": KEY, "top_k": 1, "max_new_tokens": 5}
    want = np.asarray(led.generate(**INPUTS, max_new_tokens=5)).repeat(3, 0)
    nested = {name: x.reshape(3, 2, -1) for name, x in INPUTS.items()}
    got = led.generate(**nested, **options, num_return_sequences=3)
    np.testing.assert_array_equal(got, want.reshape(3, 6, 6))
    alone = {name: x[0] for name, x in INPUTS.items()}
    np.testing.assert_array_equal(
        led.generate(**alone, **options, num_return_sequences=3), want[:3]
    )


SAMPLES = {"do_sample": True, "rng": KEY}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"do_sample": True}, "and rng must come together"),
        ({"rng": KEY}, "and rng must come together"),
        ({"do_sample": 1, "rng": KEY}, "do_sample must be True or False"),
        ({"do_sample": True, "rng": 0}, "rng must be a key"),
        (SAMPLES | {"temperature": 0}, "temperature must be above 0, got 0"),
        (SAMPLES | {"temperature": jnp.ones(2)}, "temperature must have shape"),
        (SAMPLES | {"top_p": 1.5}, "top_p must be from 0 to 1, got 1.5"),
        (SAMPLES | {"top_k": -1}, "top_k must be at least 0"),
        (SAMPLES | {"min_p": 0.1}, "does not support min_p=0.1"),
        ({"num_return_sequences": 2}, "needs at least as many beams"),
        (SAMPLES | {"num_return_sequences": 3, "num_beams": 2}, "needs at least as many beams"),
        ({"decoder_input_ids": [[0, 5]] * 6}, "must begin with decoder_start_token_id=2, got 0"),
        ({"decoder_input_ids": [[2, 24]] * 6}, "decoder_input_ids must be 0 to 23, got 24"),
        ({"decoder_input_ids": [[2, 5]]}, r"decoder_input_ids must have shape .*\(6, 2\)"),
        ({"decoder_input_ids": np.zeros((6, 0), int)}, "decoder_input_ids must have shape"),
        ({"decoder_input_ids": [[2] * 4] * 6, "max_length": 4}, "max_length must be at least 5"),
        (
            {"decoder_input_ids": [[2] * 4] * 6, "max_new_tokens": 18},
            "less the 3 decoder_input_ids",
        ),
    ],
    ids=lambda x: "" if isinstance(x, dict) else x[:30],
)
def test_refusals(led, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        led.generate(**INPUTS, **options)
