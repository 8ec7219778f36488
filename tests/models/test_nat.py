import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jax_attn import (
    MaskedBatch,
    NeighborhoodAttention,
    batched,
    load_torch_weights,
    to_torch_weights,
)
from jax_attn.models import NAT, NATConfig
from tests.models.test_saving import assert_same
from tests.support import checkpoints
from tests.support.checkpoints import assert_agrees
from tests.support.layers import assert_close, normal, randomize

FOLDER = checkpoints.FOLDER / "dinat"
RECORDED = checkpoints.expected("dinat")
TINY = NATConfig(embed_dim=4, depths=(1, 1), num_heads=(1, 2), kernel_size=3, num_labels=5)

run = nnx.jit(lambda model, images: model(images))


def test_the_logits_are_transformers_own(backend_name):
    model = NAT.from_pretrained(FOLDER, backend=backend_name)
    assert_agrees(run(model, RECORDED["images"]), RECORDED["logits"])


def test_the_recorded_logits_depend_on_the_padding_of_small_maps():
    model = NAT.from_pretrained(FOLDER)
    model.stages[1][1].attention.__class__ = NeighborhoodAttention
    with pytest.raises(AssertionError):
        assert_agrees(run(model, RECORDED["images"]), RECORDED["logits"])


def test_a_nat_folder_has_no_dilation(tmp_path):
    weights = {k.replace("dinat.", "nat."): x for k, x in checkpoints.tensors("dinat").items()}
    folder = checkpoints.write(tmp_path, "dinat", weights, model_type="nat", dilations=None)
    got, want = NAT.from_pretrained(folder), NAT.from_pretrained(FOLDER, dilations=None)
    assert {block.attention.dilation for stage in got.stages for block in stage} == {1}
    np.testing.assert_array_equal(run(got, RECORDED["images"]), run(want, RECORDED["images"]))


def test_the_pyramid_at_any_size_and_with_no_batch():
    model = NAT(NATConfig.published("dinat-mini", depths=(1,) * 4, dilations=2), rngs=nnx.Rngs(0))
    pyramid = nnx.eval_shape(lambda model: model.features(np.zeros((97, 5, 3), "f4")), model)
    assert [x.shape for x in pyramid] == [(25, 2, 64), (13, 1, 128), (7, 1, 256), (4, 1, 512)]


@pytest.mark.parametrize(
    ("size", "millions"), [("mini", 20), ("tiny", 28), ("small", 51), ("base", 90)]
)
def test_the_published_sizes(size, millions):
    config = NATConfig.published(f"dinat-{size}")
    assert config.dilations[:2] == ((1, 8, 1), (1, 4, 1, 4))
    assert {*config.dilations[2][1::2]} == {2}
    assert NATConfig.published(f"nat-{size}").dilations is None
    model = nnx.eval_shape(lambda: NAT(config, rngs=nnx.Rngs(0)))
    count = sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert round(count / 1e6) == millions


def test_the_large_dinat():
    config = NATConfig.published("dinat-large")
    assert (config.num_heads, config.depths) == ((6, 12, 24, 48), (3, 4, 18, 5))
    model = nnx.eval_shape(lambda: NAT(config, rngs=nnx.Rngs(0)))
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param))) // 10**6 == 200


def as_the_authors_name_them(tensors):
    """Undoes the conversion to transformers' names."""
    names = {
        "dinat.embeddings.patch_embeddings.projection": "patch_embed.proj",
        "dinat.embeddings": "patch_embed",
        "dinat.encoder.": "",
        "dinat.layernorm": "norm",
        "classifier": "head",
        ".layers.": ".blocks.",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "attention.self": "attn",
        "attention.output.dense": "attn.proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
    }
    for old, new in names.items():
        tensors = {name.replace(old, new): x for name, x in tensors.items()}
    for name in [*tensors]:
        if ".query." in name:
            parts = [tensors.pop(name.replace("query", role)) for role in ("query", "key", "value")]
            tensors[name.replace("query", "qkv")] = np.concatenate(parts)
        if (block := name.removesuffix("layer_scale_parameters")) != name:
            tensors[block + "gamma1"], tensors[block + "gamma2"] = tensors.pop(name)
    return tensors


@pytest.mark.parametrize("layer_scale", [0, 0.5])
def test_the_authors_own_files(layer_scale, tmp_path):
    config = dataclasses.replace(TINY, layer_scale_init_value=layer_scale)
    source, model = randomize(NAT(config, rngs=nnx.Rngs(0))), NAT(config, rngs=nnx.Rngs(1))
    source.save_pretrained(tmp_path)
    tensors = as_the_authors_name_them(load_file(tmp_path / "model.safetensors"))
    assert ("levels.1.blocks.0.gamma2" in tensors) == bool(layer_scale)
    load_torch_weights(model, {"state_dict": {f"module.{n}": x for n, x in tensors.items()}})
    assert_same(model, source)
    np.testing.assert_equal(to_torch_weights(model), tensors)


def test_images_of_different_sizes_in_one_batch():
    model, images = NAT.from_pretrained(FOLDER), [normal(50, 13, 3), normal(9, 42, 3)]
    got = jax.jit(batched(model))(MaskedBatch.from_list(images, ragged_axes=(0, 1)))
    assert_close(got, np.stack([run(model, image) for image in images]))


def test_drop_path_takes_whole_examples():
    config = dataclasses.replace(TINY, depths=(2,), num_heads=(1,), drop_path_rate=0.5)
    model = randomize(NAT(config, rngs=nnx.Rngs(0)))
    images = np.broadcast_to(normal(12, 12, 3), (64, 12, 12, 3))
    # The second block has two branches, each kept or dropped.
    assert len(np.unique(np.round(run(model, images)[:, 0], 4))) == 4
    model.eval()
    assert_close(run(model, images)[1:], run(model, images)[:-1])


def test_bad_input():
    model = NAT(TINY, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"got shape \(2, 3, 8, 8\). They look channels-first"):
        model(normal(2, 3, 8, 8))
    with pytest.raises(TypeError, match=r"images must be float32.*uint8"):
        model(np.zeros((8, 8, 3), np.uint8))
    with pytest.raises(ValueError, match="one of nat-mini, nat-tiny"):
        NATConfig.published("nat-huge")
    with pytest.raises(ValueError, match=r"dilations\[1\] must be one value or one for each block"):
        dataclasses.replace(TINY, dilations=[[1], [1, 2]])
