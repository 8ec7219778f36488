"""Beside transformers' own models, on random weights and on RoBERTa's real ones."""

import functools
from pydoc_data.topics import topics

import numpy as np
import pytest
from flax import nnx

import jax_attn
from jax_attn import models
from tests.support import checkpoints
from tests.support.checkpoints import assert_agrees

pytestmark = [pytest.mark.upstream, pytest.mark.filterwarnings("ignore:.* unused. pooler")]

ROBERTA = "FacebookAI/roberta-base"

run = nnx.jit(lambda model, *args, **kwargs: model(*args, **kwargs))


@pytest.fixture(scope="module")
def torch():
    import torch

    with torch.no_grad():
        yield torch


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


@pytest.fixture(scope="module")
def roberta(transformers):
    return transformers.RobertaForMaskedLM.from_pretrained(ROBERTA)


@pytest.fixture(scope="module")
def tokenize(transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(ROBERTA)
    return functools.partial(tokenizer, padding=True, return_tensors="pt")


@pytest.fixture(scope="module")
def long_roberta():
    return models.LongformerForMaskedLM.from_roberta(ROBERTA)


def arrays(tensors):
    return {name: x.numpy() for name, x in tensors.items()}


def test_a_short_text_gives_robertas_logits(torch, roberta, tokenize, long_roberta):
    texts = ["The capital of France is <mask>.", topics["assert"]]
    inputs = tokenize(texts, truncation=True, max_length=250)
    real = inputs["attention_mask"].numpy() == 1
    got, want = np.asarray(run(long_roberta, **arrays(inputs))), roberta(**inputs).logits.numpy()
    np.testing.assert_allclose(got[real], want[real], rtol=0, atol=1e-3, equal_nan=False)


def test_4096_tokens_give_longformers_logits(torch, transformers, roberta, tokenize, long_roberta):
    weights = {k.replace("roberta.", "longformer."): x for k, x in roberta.state_dict().items()}
    for name in [*weights]:
        for role in ("query", "key", "value"):
            weights[name.replace(f".{role}.", f".{role}_global.")] = weights[name]
    name = "longformer.embeddings.position_embeddings.weight"
    weights[name] = torch.cat([weights[name][:2], weights[name][2:].repeat(8, 1)])
    settings = {"vocab_size": 50265, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    config = transformers.LongformerConfig(max_position_embeddings=4098, **settings)
    theirs = transformers.LongformerForMaskedLM(config).eval()
    theirs.load_state_dict(weights)

    inputs = tokenize([topics["specialnames"]], truncation=True, max_length=4096)
    inputs["global_attention_mask"] = (torch.arange(4096)[None] % 1000 == 0).long()
    got, peer = np.asarray(run(long_roberta, **arrays(inputs))), theirs(**inputs).logits.numpy()
    assert got.shape == (1, 4096, 50265)

    # At an odd token, float32 puts transformers itself more than 1e-3 off. So the rule is the
    # operations': against float64, at most twice the error that the peer has.
    exact = theirs.double()(**inputs).logits.float().numpy()
    error, yardstick = np.abs(got - exact), np.abs(peer - exact)
    assert error.max() <= 2 * yardstick.max()
    assert np.square(error).mean() <= 4 * np.square(yardstick).mean()


@pytest.mark.parametrize(
    ("name", "outputs", "changes"),
    [
        ("LongformerModel", ["last_hidden_state"], {"hidden_act": "gelu_new"}),
        ("LongformerForMaskedLM", ["logits"], {"tie_word_embeddings": False, "hidden_act": "relu"}),
        ("LongformerForSequenceClassification", ["logits"], {"num_labels": 5}),
        ("LongformerForSequenceClassification", ["logits"], {"hidden_act": "silu"}),
        ("LongformerForQuestionAnswering", ["start_logits", "end_logits"], {}),
    ],
)
def test_each_head_with_its_default_global_tokens(
    torch, transformers, tmp_path, name, outputs, changes
):
    config = transformers.LongformerConfig.from_pretrained(
        checkpoints.FOLDER / "longformer", **changes
    )
    theirs = getattr(transformers, name)(config).eval()
    torch.manual_seed(0)
    for parameter in theirs.parameters():
        parameter.normal_(std=0.4)
    theirs.save_pretrained(tmp_path, max_shard_size="12KB")

    ids = torch.randint(3, 50, (2, 37))
    ids[0, [4, 5, 36]] = ids[1, [11, 12, 29]] = 2
    ids[1, 30:] = 1
    inputs = {"input_ids": ids, "attention_mask": (ids != 1).long()}
    ours = getattr(models, name.removesuffix("Model")).from_pretrained(tmp_path)
    want = np.stack([theirs(**inputs)[output].numpy() for output in outputs])
    assert_agrees(np.reshape(np.asarray(run(ours, **arrays(inputs))), want.shape), want)


def test_dinat_with_layer_scale_and_no_qkv_bias(torch, transformers, tmp_path, monkeypatch):
    """NATTEN's two kernels are stood in for by our reference, so this checks all around them."""
    from transformers.models.dinat import modeling_dinat as dinat

    def attend(self, x, *_, **__):
        shape = (*x.shape[:-1], self.num_attention_heads, -1)
        qkv = [layer(x).reshape(shape).numpy() for layer in (self.query, self.key, self.value)]
        options = {"dilation": self.dilation, "relative_bias": self.rpb.numpy()}
        out = jax_attn.reference.neighborhood_attention(*qkv, (self.kernel_size,) * 2, **options)
        return (torch.tensor(np.asarray(out)).reshape(x.shape),)

    monkeypatch.setattr(dinat, "requires_backends", lambda *_: None)
    monkeypatch.setattr(dinat.NeighborhoodAttention, "forward", attend)
    changes = {"layer_scale_init_value": 0.1, "qkv_bias": False, "layer_norm_eps": 0.1}
    config = transformers.DinatConfig.from_pretrained(checkpoints.FOLDER / "dinat", **changes)
    theirs = dinat.DinatForImageClassification(config).eval()
    torch.manual_seed(0)
    for parameter in theirs.parameters():
        parameter.normal_(std=0.4)
    theirs.save_pretrained(tmp_path)

    images = torch.randn(2, 3, 21, 45)
    got = run(models.NAT.from_pretrained(tmp_path), images.permute(0, 2, 3, 1).numpy())
    assert_agrees(got, theirs(images).logits.numpy())


class Unsafe:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_pytorchs_own_format(torch, tmp_path):
    (checkpoints.write(tmp_path, "longformer") / "model.safetensors").unlink()
    path = tmp_path / "pytorch_model.bin"
    weights = {k: torch.tensor(x) for k, x in checkpoints.tensors("longformer").items()}
    weights["lm_head.decoder.weight"] = weights["longformer.embeddings.word_embeddings.weight"]
    *arguments, logits = checkpoints.expected("longformer").values()
    for is_zip in (False, True):
        torch.save(weights, path, _use_new_zipfile_serialization=is_zip)
        assert_agrees(
            run(models.LongformerForMaskedLM.from_pretrained(tmp_path), *arguments), logits
        )

    as_lightning = {f"model._orig_mod.{name}": x for name, x in weights.items()}
    torch.save({"epoch": 2, "state_dict": as_lightning, "optimizer_states": [{}]}, path)
    assert_agrees(run(models.LongformerForMaskedLM.from_pretrained(tmp_path), *arguments), logits)

    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is truncated"):
        models.Longformer.from_pretrained(tmp_path)
    torch.save({"a": Unsafe(tmp_path / "made")}, path)
    with pytest.raises(ValueError, match="holds more than weights"):
        models.Longformer.from_pretrained(tmp_path)
    assert not (tmp_path / "made").exists()


def test_a_live_state_dict_in_bfloat16(torch):
    weights = checkpoints.tensors("srwm")
    live = {k: torch.nn.Parameter(torch.tensor(x).bfloat16()) for k, x in weights.items()}
    block = models.SRWMBlock(2, 16, rngs=nnx.Rngs(0))
    jax_attn.load_torch_weights(block, live)
    np.testing.assert_array_equal(block.norm.scale[...], live["layer_norm.weight"].float().numpy())
