"""Checkpoints load into models that have more words, or fewer layers."""

import numpy as np
import pytest
from flax import nnx

from jax_attn.models import LED, Longformer, LongformerForMaskedLM
from tests.models.test_saving import assert_same
from tests.support import checkpoints, generation
from tests.support.layers import assert_close

IDS = generation.documents()["input_ids"][:2]

run = nnx.jit(lambda model, **inputs: model(**inputs))


def from_roberta(folder, **options):
    checkpoints.write_roberta(folder)
    return LongformerForMaskedLM.from_roberta(folder, 40, **options)


LOADERS = {
    "longformer": lambda _, **o: LongformerForMaskedLM.from_pretrained(
        checkpoints.FOLDER / "longformer", **o
    ),
    "roberta": from_roberta,
    "led": lambda _, **o: LED.from_pretrained(checkpoints.FOLDER / "led", **o),
    "bart": lambda _, **o: LED.from_bart(checkpoints.FOLDER / "bart", 40, **o),
}


@pytest.mark.parametrize("name", LOADERS)
def test_new_words_leave_the_others_logits_and_get_their_mean(name, tmp_path):
    whole = LOADERS[name](tmp_path)
    words = whole.config.vocab_size
    with pytest.warns(UserWarning, match=f"has {words} words, so the last 3 of .* newly init"):
        larger = LOADERS[name](tmp_path, vocab_size=words + 3)
    inputs = {"input_ids": IDS} | (
        {"decoder_input_ids": IDS[:, :3]} if isinstance(whole, LED) else {}
    )
    want = np.asarray(run(whole, **inputs))
    want = np.concatenate([want, want.mean(-1, keepdims=True).repeat(3, -1)], -1)
    assert_close(run(larger, **inputs), want)
    larger.save_pretrained(tmp_path / "saved")
    assert_same(type(larger).from_pretrained(tmp_path / "saved"), larger)
    with pytest.raises(ValueError, match="Misshapen"):
        LOADERS[name](tmp_path, vocab_size=words - 1)


@pytest.mark.parametrize("name", LOADERS)
def test_fewer_layers_are_the_first_ones_with_their_windows(name, tmp_path):
    whole = LOADERS[name](tmp_path)
    is_led = isinstance(whole, LED)
    fields = ["encoder_layers", "decoder_layers"] if is_led else ["num_hidden_layers"]
    with pytest.warns(UserWarning, match=r"unused: .*encoder\.layers?\.1\b"):
        smaller = LOADERS[name](tmp_path, **dict.fromkeys(fields, 1))
    for stack in (whole.encoder, whole.decoder) if is_led else (whole,):
        stack.layers = nnx.List([stack.layers[0]])
    assert_same(smaller, whole)
    assert smaller.config._patterns() == whole.config._patterns()[:1]
    smaller.save_pretrained(tmp_path / "saved")
    assert type(smaller).from_pretrained(tmp_path / "saved").config == smaller.config


def test_more_layers_are_refused():
    with pytest.raises(ValueError, match=r"Missing: encoder\.layer\.2"):
        Longformer.from_pretrained(checkpoints.FOLDER / "longformer", num_hidden_layers=3, window=2)
