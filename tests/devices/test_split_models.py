"""The models train from inputs whose tokens are split, with one device's loss and gradients."""

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jax_attn import models
from tests.support import split_models
from tests.support.layers import assert_close, normal, randomize
from tests.support.meshes import collectives, make_mesh, place

LENGTH = 64
AT = np.broadcast_to(np.arange(LENGTH), (2, LENGTH))
REAL = (AT >= [[0], [18]]) & (AT < [[55], [64]])
IDS = np.random.default_rng(0).integers(3, 20, AT.shape).astype(np.int32)


def with_separators(*places):
    return np.where(np.stack([np.isin(AT[0], each) for each in places]), 2, IDS)


QUESTIONS, CHOICES = with_separators([3, 4], [21, 22]), with_separators([49, 50], [58, 59])
PADDED = {"input_ids": IDS, "attention_mask": REAL}
CHOSEN = PADDED | {"global_attention_mask": AT % 20 == 1}
PACKED = {"input_ids": with_separators(*[[1, 2, 26, 27, 51, 52]] * 2), "segment_ids": AT // 25}

# With the model's name, its inputs and the most global tokens.
CALLS = {
    "encoder": ("Longformer", CHOSEN, 4),
    "masked words": ("LongformerForMaskedLM", {"input_ids": IDS}, None),
    "classes": ("LongformerForSequenceClassification", PADDED, None),
    "classes with no mask": ("LongformerForSequenceClassification", {"input_ids": IDS}, None),
    "classes of tokens": ("LongformerForTokenClassification", CHOSEN, 4),
    "answers": ("LongformerForQuestionAnswering", {**PADDED, "input_ids": QUESTIONS}, 4),
    "choices": ("LongformerForMultipleChoice", {**PADDED, "input_ids": CHOICES}, 6),
    "led": ("LED", CHOSEN | {"decoder_input_ids": IDS[:, :5]}, 4),
    "led with no mask": ("LED", {"input_ids": IDS, "decoder_input_ids": IDS[:, :5]}, None),
    "nat": ("NAT", {"images": normal(2, 128, 16, 3)}, None),
}
GATHERING = {
    "packed classes": ("LongformerForSequenceClassification", PACKED, 3),
    "packed answers": ("LongformerForQuestionAnswering", PACKED, 3),
    "no bound": ("Longformer", CHOSEN, None),
    "maps that the devices do not divide": ("NAT", {"images": normal(2, 24, 16, 3)}, None),
}


def traffic_of(name, kind="Explicit", sizes=(2, 2), **options):
    """Gives the collectives, and checks the results."""
    kind_of_model, arrays, most = (CALLS | GATHERING)[name]
    model = randomize(split_models.build(kind_of_model, LENGTH, most, **options))
    want = jax.device_get(split_models.step(model)(*split_models.state(model), arrays))
    if kind == "Auto":
        model.set_attributes(axis_name="tokens")
    mesh = make_mesh(kind, data=sizes[0], tokens=sizes[1])
    with jax.set_mesh(mesh):
        arguments = (*split_models.state(model), arrays)
        placed = place(arguments, mesh, (P(), P(), split_models.specs(arrays)))
        compiled = split_models.step(model).lower(*placed).compile()
        assert_close(jax.device_get(compiled(*placed)), want)
    return collectives(compiled)


@pytest.mark.sampled
@pytest.mark.parametrize("name", CALLS)
def test_with_data_and_tokens_split(name):
    traffic = traffic_of(name)
    assert "collective-permute" in {c.kind for c in traffic}
    assert all(c.size <= 8 for c in traffic if c.kind not in ("collective-permute", "all-reduce"))


@pytest.mark.sampled
@pytest.mark.parametrize("name", GATHERING)
def test_what_cannot_be_split_gathers(name):
    assert "all-gather" in {c.kind for c in traffic_of(name, sizes=(1, 4))}


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["classes", "led", "nat"])
def test_with_remat(name):
    traffic_of(name, sizes=(1, 4), remat=True)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["classes", "answers", "nat"])
def test_on_an_auto_mesh_once_the_layers_know_the_axis(name):
    assert ("all-gather", "f32") not in {c[:2] for c in traffic_of(name, "Auto")}


@pytest.mark.parametrize("name", split_models.LONG)
def test_no_collective_grows_with_the_tokens_and_memory_falls_with_the_devices(name):
    def compiled(devices, length):
        function, arguments = split_models.long_step(name, jax.devices("cpu")[:devices], length)
        return jax.jit(function).lower(*arguments).compile()

    one, four, longer = compiled(1, 8192), compiled(4, 8192), compiled(4, 16384)
    assert sorted(collectives(four)) == sorted(collectives(longer))
    assert four.memory_analysis().temp_size_in_bytes < one.memory_analysis().temp_size_in_bytes / 3


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["classes", "no bound", "led"])
def test_in_bfloat16(name):
    kind_of_model, arrays, most = (CALLS | GATHERING)[name]
    model = split_models.build(kind_of_model, LENGTH, most, dtype=jnp.bfloat16)
    arguments, step = (*split_models.state(model), arrays), split_models.step(model)
    want = jax.flatten_util.ravel_pytree(step(*arguments)[1])[0]
    with jax.set_mesh(mesh := make_mesh(data=2, tokens=2)):
        got = jax.device_get(step(*place(arguments, mesh, (P(), P(), split_models.specs(arrays)))))
    error = jax.flatten_util.ravel_pytree(got[1])[0] - want
    assert np.linalg.norm(error) < 4 * 2**-8 * np.linalg.norm(want)  # units of rounding


def test_generating_from_a_split_document():
    model = randomize(split_models.build("LED", LENGTH, 4))
    options = {"max_new_tokens": 4, "num_beams": 2, "encoder_no_repeat_ngram_size": 2}
    want = model.generate(**CHOSEN, **options)
    with jax.set_mesh(mesh := make_mesh(data=2, tokens=2)):
        nnx.update(model, place(nnx.state(model), mesh, P()))
        got = model.generate(**place(CHOSEN, mesh, P("data", "tokens")), **options)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("name", ["Longformer", "LED"])
def test_the_bound_is_checked_and_saved(name, tmp_path):
    split_models.build(name, LENGTH, 2).save_pretrained(tmp_path)
    model = getattr(models, name).from_pretrained(tmp_path)
    more = {"decoder_input_ids": jnp.zeros((2, 1), int)} if name == "LED" else {}
    with pytest.raises(ValueError, match="has 3 global tokens, and max_global_tokens is 2"):
        model(**CHOSEN, **more)


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_ids_stay_split_outside_jit(kind):
    model = split_models.build("Longformer", LENGTH, None)
    with jax.set_mesh(mesh := make_mesh(kind, tokens=4)):
        nnx.update(model, place(nnx.state(model), mesh, P()))
        if kind == "Auto":
            model.set_attributes(axis_name="tokens")
        out = model(place(IDS, mesh, P(None, "tokens")))
    assert out.addressable_shards[0].data.shape[1] == LENGTH // 4
