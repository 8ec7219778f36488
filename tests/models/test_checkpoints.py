"""The forms that a transformers folder may take, and what is wrong with those that are refused."""

import json
import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from jax_attn import models
from jax_attn.models import NAT, Longformer, LongformerForMaskedLM
from tests.support import checkpoints

FOLDER = checkpoints.FOLDER / "longformer"
WEIGHTS = checkpoints.tensors("longformer")
WORDS = "longformer.embeddings.word_embeddings.weight"


def values(module):
    return [np.array(x) for x in jax.tree.leaves(nnx.state(module, nnx.Param))]


def assert_same(got, want):
    np.testing.assert_equal(values(got), values(want))


def without(part, weights=WEIGHTS):
    return {name: x for name, x in weights.items() if part not in name}


def rename(old, new):
    return {name.replace(old, new): x for name, x in WEIGHTS.items()}


@pytest.fixture(scope="module")
def original():
    return LongformerForMaskedLM.from_pretrained(FOLDER)


@pytest.fixture
def load(tmp_path):
    def run(weights=None, kind=LongformerForMaskedLM, **changes):
        return kind.from_pretrained(checkpoints.write(tmp_path, "longformer", weights, **changes))

    return run


FORMS = {
    "roberta prefix": rename("longformer.", "roberta."),
    "no prefix": rename("longformer.", ""),
    "gamma": rename("LayerNorm.weight", "LayerNorm.gamma"),
    "tied under the decoder's names": rename(WORDS, "lm_head.decoder.weight"),
    "tied weights twice": WEIGHTS
    | {"lm_head.decoder.weight": WEIGHTS[WORDS], "lm_head.decoder.bias": WEIGHTS["lm_head.bias"]},
    "buffers and a pooler": WEIGHTS
    | {
        "longformer.embeddings.position_ids": np.arange(9),
        "longformer.pooler.dense.bias": np.ones(2),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_other_names(form, load, original):
    assert_same(load(FORMS[form]), original)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bit_files(dtype, load, original):
    loaded = load({name: x.astype(dtype) for name, x in WEIGHTS.items()})
    for got, want in zip(values(loaded), values(original), strict=True):
        np.testing.assert_array_equal(got, want.astype(dtype).astype(np.float32), strict=True)


def test_an_untied_decoder(load):
    decoder = {
        "lm_head.decoder.weight": 2 * WEIGHTS[WORDS],
        "lm_head.decoder.bias": 2 * WEIGHTS["lm_head.bias"],
    }
    *arguments, logits = checkpoints.expected("longformer").values()
    model = load(WEIGHTS | decoder, tie_word_embeddings=False)
    checkpoints.assert_agrees(nnx.jit(type(model).__call__)(model, *arguments), 2 * logits)
    with pytest.raises(ValueError, match=r"lm_head.decoder.\w+ are one weight.*they differ"):
        load(WEIGHTS | decoder)


def shard(folder):
    checkpoints.write(folder, "longformer")
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(WEIGHTS)}
    for file in {*files.values()}:
        save_file({name: x for name, x in WEIGHTS.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def test_shards(tmp_path, original, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_same(LongformerForMaskedLM.from_pretrained(shard(tmp_path)), original)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no model-1\.safetensors"):
        Longformer.from_pretrained(tmp_path)
    index = {"weight_map": {"a": "../model-0.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="from weights to files beside it"):
        Longformer.from_pretrained(tmp_path)


def test_the_hub_is_asked_for_what_is_needed(tmp_path, original, monkeypatch):
    folder, asked = shard(tmp_path), []

    def download(repository, file, revision):
        if (repository, revision) != ("owner/model", "v1") or not (folder / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError("404")
        asked.append(file)
        return folder / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_same(LongformerForMaskedLM.from_pretrained("owner/model", revision="v1"), original)
    assert len(asked) == 4
    with pytest.raises(FileNotFoundError, match=r"owner/other is no folder.*no config\.json.*404"):
        Longformer.from_pretrained("owner/other")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda b: b[:-9], r"model\.safetensors is truncated"),
        ("model.safetensors", lambda b: b[:99], r"model\.safetensors is truncated"),
        ("model.safetensors", lambda b: b"", r"model\.safetensors is truncated"),
        ("model.safetensors", lambda b: b"version https://git-lfs.github.com", "git lfs pull"),
        ("config.json", lambda b: b[:-9], r"config\.json is not valid JSON"),
        ("config.json", lambda b: b"[]", "must hold a JSON object"),
    ],
)
def test_damaged_files(tmp_path, file, change, message):
    path = checkpoints.write(tmp_path, "longformer") / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        Longformer.from_pretrained(tmp_path)


def test_absent_files(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        Longformer.from_pretrained(tmp_path / "absent")
    with pytest.raises(NotADirectoryError, match="Pass the folder"):
        Longformer.from_pretrained(FOLDER / "model.safetensors")
    (checkpoints.write(tmp_path, "longformer") / "model.safetensors").rename(tmp_path / "other")
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors or"):
        Longformer.from_pretrained(tmp_path)
    (tmp_path / "other").rename(tmp_path / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"pytorch_model\.bin.*needs torch"):
        Longformer.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("weights", "changes", "message"),
    [
        (without("1.attention.self.key_global.w"), {}, r"Missing: \S+1.attention.self.key_global"),
        (without("lm_head.dense.bias"), {}, r"Missing: lm_head\.dense\.bias\.$"),
        (WEIGHTS | {"lm_head.gate": np.ones(1)}, {}, r"Unexpected: lm_head\.gate"),
        (None, {"num_hidden_layers": 1, "attention_window": 8}, r"Unexpected: encoder.* 14 more"),
        (
            None,
            {"vocab_size": 51},
            r"word_embeddings.weight is \(50, 16\) and should be \(51, 16\)",
        ),
        (None, {"hidden_act": "mish"}, r"config\.json: hidden_act must be one of.*'mish'"),
        (None, {"attention_window": [8, 7]}, "attention_window must be even, got 7"),
        (None, {"attention_window": [8]}, "attention_window must be one value or one for each"),
        (None, {"position_embedding_type": "rotary"}, "position_embedding_type must be 'absolute'"),
        (None, {"is_decoder": True}, "is_decoder must be False"),
        (None, {"hidden_size": "16"}, "hidden_size must be an integer"),
        (None, {"model_type": ["bert"]}, "model_type must be 'longformer'"),
    ],
)
def test_weights_and_configs_that_are_refused(load, weights, changes, message):
    with pytest.raises(ValueError, match=message):
        load(weights, **changes)


def test_the_config_and_changes_to_it(load):
    config = load(attention_dilation=[1, 2], max_length=20).config
    assert (config.window, config.dilation, config.max_length) == ((4, 8), (1, 2), 128)
    model = Longformer.from_pretrained(FOLDER, window=3, param_dtype=jnp.bfloat16)
    assert model.layers[1].attention.window == 3
    assert {x.dtype.name for x in values(model)} == {"bfloat16"}
    with pytest.raises(TypeError, match=r"no option attention_window.* window,"):
        Longformer.from_pretrained(FOLDER, attention_window=4)
    with pytest.raises(TypeError, match="num_labels means nothing to a Longformer"):
        Longformer.from_pretrained(FOLDER, num_labels=4)
    with pytest.raises(TypeError, match=r"dtype must be a floating-point type.*'auto'"):
        Longformer.from_pretrained(FOLDER, dtype="auto")


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (models.LongformerForSequenceClassification, "classifier.dense.bias, "),
        (models.LongformerForQuestionAnswering, "qa_outputs.bias, qa_outputs.weight are newly"),
    ],
)
def test_a_new_head_is_reported(kind, names, original):
    with pytest.warns(UserWarning, match=names) as caught:
        model = kind.from_pretrained(FOLDER)
    assert caught[0].filename == __file__
    assert_same(model.layers, original.layers)
    assert 0.01 < np.std(model.head_out.kernel[...]) < 0.04


def test_other_labels_get_a_new_classifier():
    with pytest.warns(UserWarning, match="classifier.bias, classifier.weight are newly"):
        model = NAT.from_pretrained(checkpoints.FOLDER / "dinat", num_labels=3)
    assert model.classifier.kernel.shape == (16, 3)
    assert_same(model.stages, NAT.from_pretrained(checkpoints.FOLDER / "dinat").stages)


def test_a_classifier_that_fits_is_kept_whatever_the_config_says(tmp_path):
    folder = checkpoints.write(tmp_path, "dinat", id2label=None)
    kernel = NAT.from_pretrained(folder, num_labels=7).classifier.kernel[...]
    np.testing.assert_array_equal(kernel.T, checkpoints.tensors("dinat")["classifier.weight"])
