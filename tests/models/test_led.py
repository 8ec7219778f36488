import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_attn import plot
from jax_attn.models import LED, LEDConfig, Longformer
from jax_attn.models._generation import search, settings
from tests.support import checkpoints, generation
from tests.support.checkpoints import assert_agrees
from tests.support.errors import assert_raises_when_run

FOLDER = checkpoints.FOLDER / "led"
RECORDED = checkpoints.expected("led")
INPUTS = generation.documents()
TARGET = RECORDED["decoder_input_ids"]

run = nnx.jit(lambda model, **kwargs: model(**kwargs))


@pytest.fixture(scope="module")
def led():
    return LED.from_pretrained(FOLDER)


def test_the_logits_and_a_search_are_transformers_own(backend_name):
    model, few = LED.from_pretrained(FOLDER, backend=backend_name), slice(1, 3)
    inputs = {name: x[few] for name, x in INPUTS.items()}
    assert_agrees(run(model, **inputs, decoder_input_ids=TARGET[few]), RECORDED["logits"][few])
    ids = model.generate(**inputs, **generation.WAYS["as for news"])
    np.testing.assert_array_equal(ids, RECORDED["as for news"][few])


@pytest.mark.sampled
@pytest.mark.parametrize("way", [way for way in generation.WAYS if way != "as for news"])
def test_generate_gives_transformers_ids(led, way):
    np.testing.assert_array_equal(led.generate(**INPUTS, **generation.WAYS[way]), RECORDED[way])


def test_generate_is_one_loop_on_any_batch_axes_with_dropout_off(led):
    model = nnx.clone(led)
    model.train()
    model.generation_config = generation.WAYS["greedy"] | {"top_p": 0.5, "do_sample": False}
    inputs = {name: x.reshape(3, 2, -1) for name, x in INPUTS.items()}
    program = jax.jit(lambda inputs: model.generate(**inputs))
    assert str(program.trace(inputs).jaxpr).count(" while[") == 1
    np.testing.assert_array_equal(program(inputs).reshape(6, -1), RECORDED["greedy"])


def test_a_lengthened_bart_is_bart_within_its_window():
    model = LED.from_bart(checkpoints.FOLDER / "bart", max_length=60, window=24)
    got = run(model, **INPUTS, decoder_input_ids=TARGET)
    assert_agrees(got, checkpoints.expected("bart")["logits"])
    table = model.encoder.position.embedding[...]
    np.testing.assert_array_equal(table[24:], table[:36])
    assert model.generation_config["forced_eos_token_id"] == 2


def test_an_older_checkpoint_keeps_its_generation_fields_in_the_config(tmp_path):
    weights = {k.removeprefix("led."): x for k, x in checkpoints.tensors("led").items()}
    del weights["final_logits_bias"]
    model = LED.from_pretrained(checkpoints.write(tmp_path, "led", weights, num_beams=3))
    assert model.generation_config["num_beams"] == 3
    assert model.config.max_length == 48
    assert not model.logits_bias[...].any()
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_h": 1, "max_time": 5}))
    model = LED.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="max_time=5, which generation_config has"):
        model.generate(**INPUTS)
    with pytest.raises(TypeError, match="does not support item assignment"):
        model.generation_config["max_time"] = None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bad_words_ids": [[5]]}, "does not support bad_words_ids"),
        ({"num_beam": 2}, "does not support num_beam=2. It takes .* num_beams"),
        ({"max_new_tokens": 21}, "at most max_decoder_position_embeddings=20"),
        ({"max_new_tokens": 5, "max_length": 6}, "max_length or max_new_tokens, and not both"),
        ({"num_beams": 0}, "num_beams must be"),
        ({"eos_token_id": [2, 24]}, "eos_token_id must be 0 to 23"),
        ({"early_stopping": "always"}, "early_stopping must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be above 0"),
    ],
)
def test_options_that_are_refused(led, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        led.generate(**INPUTS, **options)


def test_options_that_change_no_id_are_accepted(led):
    idle = {"early_stopping": True, "length_penalty": 2.0, "use_cache": False, "temperature": 0.7}
    np.testing.assert_array_equal(led.generate(**INPUTS, **idle), led.generate(**INPUTS))


@pytest.mark.parametrize(
    ("stored", "options", "lengths"),
    [
        ({"max_length": 9}, {"max_new_tokens": None}, (0, 8)),
        ({"max_length": 9, "max_new_tokens": 3}, {"max_new_tokens": None}, (0, 8)),
        ({"max_length": 9, "max_new_tokens": 3}, {"max_length": None}, (0, 3)),
        ({"max_new_tokens": 3}, {"max_length": 6}, (0, 5)),
        ({"min_length": 5}, {"min_new_tokens": None}, (4, 20)),
        ({"min_new_tokens": 5}, {"min_length": None}, (5, 20)),
        ({"max_length": 99}, {}, (0, 20)),
    ],
)
def test_none_turns_off_one_length_alone(led, stored, options, lengths):
    chosen = settings.choose(led.config, stored, options)
    assert (chosen.min_new_tokens, chosen.max_new_tokens) == lengths


@pytest.mark.parametrize("beams", [1, 2])
def test_a_text_that_no_token_may_follow_ends_there(led, beams):
    others = [token for token in range(24) if token not in (5, 6, 7)]
    options = {"no_repeat_ngram_size": 1, "suppress_tokens": others, "max_new_tokens": 6}
    for row in led.generate(**INPUTS, num_beams=beams, **options).tolist():
        assert (sorted(row[1:4]), row[4:]) == ([5, 6, 7], [led.config.pad_token_id] * 3)


@pytest.mark.parametrize("filled", [1, 16, 17, 37])
def test_beams_inherit_the_slots_that_are_filled(filled):
    keys, parents = np.arange(2 * 3 * 37).reshape(2, 3, 37, 1), np.array([[1, 2, 0], [2, 2, 1]])
    got = search._inherit([keys], jnp.asarray(parents), jnp.int32(filled))[0]
    want = np.take_along_axis(keys, parents[..., None, None], 1)
    np.testing.assert_array_equal(got[:, :, :filled], want[:, :, :filled])
    np.testing.assert_array_equal(got[:, :, filled + 16 :], keys[:, :, filled + 16 :])


def test_token_ids_that_loading_is_given_reach_generate():
    model = LED.from_pretrained(FOLDER, decoder_start_token_id=0, eos_token_id=5)
    chosen = settings.choose(model.config, model.generation_config, {})
    assert (chosen.decoder_start_token_id, chosen.eos_token_id) == (0, (5,))


def test_padding_on_the_left_changes_no_logit(led):
    ids, target = np.arange(3, 13)[None], np.arange(4, 9)[None]
    padded = [np.pad(x, [(0, 0), (3, 0)], constant_values=1) for x in (ids, target)]
    masks = [x != 1 for x in padded]
    got = led(padded[0], masks[0], decoder_input_ids=padded[1], decoder_attention_mask=masks[1])
    assert_agrees(got[:, 3:], led(ids, decoder_input_ids=target))


def test_the_authors_own_checkpoint(led, tmp_path):
    """It counts one side of a window, and keeps BART's type, names and reserved positions."""
    weights = {k.replace("led.", "model."): x for k, x in checkpoints.tensors("led").items()}
    for name in (name for name in weights if "embed_positions" in name):
        weights[name] = np.pad(weights[name], [(2, 0), (0, 0)], constant_values=9)
    windows = [window for window, _ in led.config._patterns()]
    fields = {"model_type": "bart", "attention_mode": "sliding_chunks", "attention_window": windows}
    checkpoints.write(tmp_path, "led", weights, **fields)
    want = led(**INPUTS, decoder_input_ids=TARGET)
    for model in (LED.from_pretrained(tmp_path), LED.from_bart(tmp_path)):
        assert_agrees(model(**INPUTS, decoder_input_ids=TARGET), want)
    model.save_pretrained(tmp_path)
    assert LED.from_pretrained(tmp_path).config == model.config


def test_inputs_and_checkpoints_that_are_refused(led, tmp_path):
    with pytest.raises(ValueError, match="decoder_input_ids must be 0 to 23, got -100"):
        led(**INPUTS, decoder_input_ids=TARGET * 0 - 100)
    with pytest.raises(
        ValueError, match="has 21 tokens, and max_decoder_position_embeddings is 20"
    ):
        led(**INPUTS, decoder_input_ids=INPUTS["input_ids"])
    with pytest.raises(ValueError, match=r"decoder_input_ids must have shape \[\*batch, steps\]"):
        led(**INPUTS, decoder_input_ids=TARGET[:1])
    with pytest.raises(ValueError, match=r"has 49 tokens.*from_bart"):
        led.generate(np.zeros(49, int))
    generate = jax.jit(lambda ids: led.generate(ids, max_new_tokens=2))
    assert_raises_when_run("input_ids must be 0 to 23, got 30", generate, np.full(4, 30))
    with pytest.raises(ValueError, match=r"LED\.from_pretrained reads that"):
        Longformer.from_pretrained(FOLDER)
    with pytest.raises(ValueError, match="scale_embedding must be False"):
        LED.from_bart(checkpoints.write(tmp_path, "bart", scale_embedding=True))


def test_what_a_word_of_the_target_attends_to(led):
    layer = led.decoder.layers[1].cross_attention
    weights = jax.jit(
        lambda: plot.attention_weights(
            led, **INPUTS, decoder_input_ids=TARGET, layer=layer, queries=[0, 3]
        )
    )()
    assert_agrees(weights, RECORDED["cross_attention"].swapaxes(1, 2)[:, [0, 3]])


def test_training_in_bfloat16_reaches_every_parameter_but_for_padding():
    rates = dict.fromkeys(["dropout", "attention_dropout", "activation_dropout"], 0.1)
    sizes = generation.SIZES | {"encoder_layers": 1, "decoder_layers": 1}
    config = LEDConfig(**sizes, **rates, window=2, max_length=30, encoder_layerdrop=1e-9)
    model = LED(config, dtype=jnp.bfloat16, remat=True, rngs=nnx.Rngs(0))
    real = np.arange(TARGET.shape[1]) < 4 + 0 * TARGET

    @nnx.jit
    @nnx.value_and_grad
    def loss(model, target):
        logits = model(**INPUTS, decoder_input_ids=target, decoder_attention_mask=real)
        return jnp.square(logits.astype(jnp.float32)).mean()

    (first, gradients), (second, _) = (loss(model, np.where(real, TARGET, -100)) for _ in range(2))
    assert first != second
    assert "logits_bias" not in gradients
    for path, x in nnx.to_flat_state(gradients):
        assert np.isfinite(x[...]).all()
        assert x[...].any() or path[-1] == "bias", path
