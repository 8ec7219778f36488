"""Beside transformers' own models, on random weights and on RoBERTa's real ones."""

import functools
from pydoc_data.topics import topics

import numpy as np
import pytest
from flax import nnx

import jax_attn
from jax_attn import models
from tests.support import checkpoints, generation
from tests.support.checkpoints import assert_agrees
from tests.support.layers import randomize

pytestmark = pytest.mark.upstream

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


def loaded(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def assert_loads_whole(theirs, folder):
    back = loaded(type(theirs), folder)
    np.testing.assert_equal(arrays(back.state_dict()), arrays(theirs.state_dict()))
    configs = [each.config.to_dict() | {"_name_or_path": ""} for each in (theirs, back)]
    assert {key: configs[1][key] for key in configs[0]} == configs[0]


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
        ("LongformerForMaskedLM", ["logits"], {}),
        ("LongformerForTokenClassification", ["logits"], {"num_labels": 5}),
        ("LongformerForMultipleChoice", ["logits"], {}),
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
    ids = torch.stack([ids, ids.flip(0)]) if "Choice" in name else ids
    inputs = {"input_ids": ids, "attention_mask": (ids != 1).long()}
    ours = getattr(models, name.removesuffix("Model")).from_pretrained(tmp_path)
    want = np.stack([theirs(**inputs)[output].numpy() for output in outputs])
    assert_agrees(np.reshape(np.asarray(run(ours, **arrays(inputs))), want.shape), want)

    ours.save_pretrained(tmp_path / "back")
    assert_loads_whole(theirs, tmp_path / "back")
    new = randomize(type(ours)(ours.config, rngs=nnx.Rngs(0)))
    new.eval()
    new.save_pretrained(tmp_path / "new")
    options = {"add_pooling_layer": False} if name == "LongformerModel" else {}
    results = loaded(type(theirs), tmp_path / "new", **options)(**inputs)
    want = np.stack([results[output].numpy() for output in outputs])
    assert_agrees(np.reshape(np.asarray(run(new, **arrays(inputs))), want.shape), want)


def test_embeddings_positions_hidden_states_and_the_pooler(torch, transformers, tmp_path):
    config = transformers.LongformerConfig.from_pretrained(checkpoints.FOLDER / "longformer")
    theirs = generation.randomized(transformers.LongformerModel(config))
    theirs.save_pretrained(tmp_path)
    ours = models.Longformer.from_pretrained(tmp_path, add_pooling_layer=True)
    for inputs in (
        {"inputs_embeds": torch.randn(2, 32, 16)},
        {"input_ids": torch.randint(3, 50, (2, 32)), "position_ids": torch.randint(130, (2, 32))},
    ):
        want = theirs(**inputs, output_hidden_states=True)
        (_, pooled), states = ours(**arrays(inputs), return_hidden_states=True)
        assert_agrees(pooled, want.pooler_output.numpy())
        assert_agrees(np.stack(states), np.stack(want.hidden_states))


@pytest.mark.parametrize("seed", range(3))
def test_led_in_both_directions(torch, tmp_path, seed):
    theirs = generation.led(seed, activation_function=["gelu", "relu", "silu"][seed])
    theirs.save_pretrained(tmp_path)
    ours, inputs = models.LED.from_pretrained(tmp_path), generation.documents(seed + 1)
    for options in (generation.WAYS | generation.FURTHER_WAYS).values():
        want = generation.generated(theirs, inputs, options)
        np.testing.assert_array_equal(ours.generate(**inputs, **options), want, str(options))
    ours.save_pretrained(tmp_path / "back")
    assert_loads_whole(theirs, tmp_path / "back")

    new = randomize(models.LED(ours.config, rngs=nnx.Rngs(0)))
    new.eval()
    new.save_pretrained(tmp_path / "new")
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :7]
    for model, peer in ((ours, theirs), (new, loaded(type(theirs), tmp_path / "new"))):
        want = peer(**{name: torch.tensor(x) for name, x in inputs.items()}).logits
        assert_agrees(run(model, **inputs), want.numpy())


def test_the_recorded_samples_and_prompts_are_transformers_own(torch, transformers):
    folder = checkpoints.FOLDER / "led"
    recorded = np.load(folder / "continued.npz")
    theirs = transformers.LEDForConditionalGeneration.from_pretrained(folder)
    for name, want in generation.continued(theirs).items():
        np.testing.assert_allclose(recorded[name], want, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", ["longformer", "led"])
def test_a_resized_model_with_adapters_loads_merged(torch, transformers, name, tmp_path):
    kind, theirs, layers = {
        "longformer": (models.LongformerForMaskedLM, "LongformerForMaskedLM", "num_hidden_layers"),
        "led": (models.LED, "LEDForConditionalGeneration", "encoder_layers"),
    }[name]
    with pytest.warns(UserWarning, match="newly initialised|unused"):
        ours = kind.from_pretrained(checkpoints.FOLDER / name, vocab_size=99, **{layers: 1})
    ours = randomize(jax_attn.with_adapters(ours, 2, rngs=nnx.Rngs(0)))
    ours.save_pretrained(tmp_path)
    ids = np.arange(83, 99)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids[:, :5]} if name == "led" else {})
    peer = loaded(getattr(transformers, theirs), tmp_path)
    want = peer(**{name: torch.tensor(x) for name, x in inputs.items()}).logits
    assert_agrees(run(ours, **inputs), want.numpy())


def test_a_lengthened_bart_gives_barts_own_summary(transformers):
    name = "facebook/bart-large-cnn"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    article = " ".join(topics["objects"].split())
    inputs = tokenizer([article], truncation=True, max_length=400, return_tensors="pt")
    want = transformers.BartForConditionalGeneration.from_pretrained(name).generate(**inputs)[0]
    got = models.LED.from_bart(name).generate(**arrays(inputs))[0]
    assert got.tolist() == want.tolist() + [1] * (142 - len(want))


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

    models.NAT.from_pretrained(tmp_path).save_pretrained(tmp_path / "back")
    assert_loads_whole(theirs, tmp_path / "back")
    undilated = models.NATConfig(embed_dim=8, depths=(2, 1), num_heads=(1, 2), kernel_size=3)
    new = randomize(models.NAT(undilated, rngs=nnx.Rngs(0)))
    new.eval()
    new.save_pretrained(tmp_path / "new")
    want = loaded(type(theirs), tmp_path / "new")(images).logits.numpy()
    assert_agrees(run(new, images.permute(0, 2, 3, 1).numpy()), want)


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
    for name, x in jax_attn.to_torch_weights(block).items():
        assert torch.equal(torch.from_numpy(x), live[name].float())
