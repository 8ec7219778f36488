"""`examples/dinov2.py`, on random weights and on DINOv2's real ones."""

import json

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from scipy.special import erf

from examples import dinov2
from tests.support.layers import assert_close, normal

FEATURES, HEADS, SIDE = 8, 2, 3


@pytest.fixture(autouse=True)
def ranks_are_promoted():
    with jax.numpy_rank_promotion("allow"):  # as in a user's program
        yield


@pytest.fixture
def weights(tmp_path):
    square, row = (FEATURES, FEATURES), (FEATURES,)
    linears = [*(f"attention.{name}" for name in dinov2.PROJECTIONS), "mlp.fc1", "mlp.fc2"]
    block = dict.fromkeys(linears, square) | {"norm1": row, "norm2": row}
    modules = {f"encoder.layer.{i}.{name}": x for i in (0, 1) for name, x in block.items()}
    modules |= {"layernorm": row, "embeddings.patch_embeddings.projection": (FEATURES, 3, 14, 14)}
    shapes = {f"{name}.weight": x for name, x in modules.items()}
    shapes |= {f"{name}.bias": row for name in modules}
    shapes |= {f"encoder.layer.{i}.layer_scale{j}.lambda1": row for i in (0, 1) for j in (1, 2)}
    shapes["embeddings.cls_token"] = (1, 1, FEATURES)
    shapes["embeddings.position_embeddings"] = (1, 1 + SIDE**2, FEATURES)
    tensors = {name: normal(*x, seed=i) / 2 for i, (name, x) in enumerate(shapes.items())}
    tensors["embeddings.patch_embeddings.projection.weight"] /= 20
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"hidden_size": FEATURES, "num_attention_heads": HEADS, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"image_size": SIDE * 14}))
    return tensors


def plain_vit(weights, pixels):
    """Returns the class token's features and then the patches', from one sequence in NumPy."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].reshape(FEATURES, -1).T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    patches = pixels.reshape(SIDE, 14, SIDE, 14, 3).transpose(0, 2, 4, 1, 3).reshape(SIDE**2, -1)
    patches = linear(np.float64(patches), "embeddings.patch_embeddings.projection")
    x = np.concatenate([weights["embeddings.cls_token"][0], patches])
    x += weights["embeddings.position_embeddings"][0]
    for at in ("encoder.layer.0", "encoder.layer.1"):
        q, k, v = (
            linear(norm(x, f"{at}.norm1"), f"{at}.attention.attention.{role}").reshape(-1, HEADS, 4)
            for role in ("query", "key", "value")
        )
        shares = np.exp(np.einsum("qhd,khd->qhk", q, k) / 2)
        y = np.einsum("qhk,khd->qhd", shares / shares.sum(-1, keepdims=True), v).reshape(x.shape)
        x += linear(y, f"{at}.attention.output.dense") * weights[f"{at}.layer_scale1.lambda1"]
        y = linear(norm(x, f"{at}.norm2"), f"{at}.mlp.fc1")
        y = linear(y * (1 + erf(y / 2**0.5)) / 2, f"{at}.mlp.fc2")
        x += y * weights[f"{at}.layer_scale2.lambda1"]
    return np.float32(norm(x, "layernorm"))


def features(folder, pixels):
    model = dinov2.Dinov2(folder, max(pixels.shape) // 14)
    patches, token = jax.jit(dinov2.Dinov2.__call__)(model, pixels)
    return np.concatenate([token, patches.reshape(-1, token.shape[-1])])


def test_a_kernel_that_covers_the_grid_gives_a_plain_vit(weights, tmp_path):
    pixels = normal(SIDE * 14, SIDE * 14, 3)
    assert_close(features(tmp_path, pixels), plain_vit(weights, pixels))


@pytest.mark.usefixtures("weights")
def test_the_table_for_a_users_picture(tmp_path, monkeypatch, capsys):
    grey = np.random.default_rng(0).integers(0, 256, (30, 50), np.uint8)
    Image.fromarray(grey).save(path := tmp_path / "picture.png")
    monkeypatch.setattr(dinov2, "download", lambda: tmp_path)
    monkeypatch.setattr("sys.argv", ["dinov2.py", str(path), "--patches", "5", "--kernels", "1"])
    dinov2.main()
    printed = capsys.readouterr().out
    whole, narrow = (line.split("│")[1:-1] for line in printed.splitlines() if "│" in line)
    assert "3 x 5 patches" in printed
    assert [whole[0].strip(), narrow[0].strip()] == ["Whole grid", "1 x 1"]
    assert float(narrow[2]) < float(whole[2]) == float(whole[3]) == 1


@pytest.mark.upstream
@pytest.mark.parametrize("patches", [16, 48])  # the position embeddings shrink, and grow
def test_the_features_are_transformers_own(patches):
    import torch
    import transformers

    folder, pixels = dinov2.download(), dinov2.read(None, patches)
    # In float32 its own rounding is larger than ours.
    theirs = transformers.AutoModel.from_pretrained(folder, dtype=torch.float64)
    with torch.no_grad():
        out = theirs(torch.tensor(np.float64(pixels)).permute(2, 0, 1)[None])
    got, want = features(folder, pixels), out.last_hidden_state[0].numpy()
    assert (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max() < 1e-4
