"""The recorded checkpoints, and changed copies of them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

FOLDER = Path(__file__).parents[1] / "data" / "checkpoints"


def expected(name):
    with np.load(FOLDER / name / "expected.npz") as arrays:
        return dict(arrays)


def tensors(name):
    return load_file(FOLDER / name / "model.safetensors")


def settings(name):
    (path,) = (FOLDER / name).glob("*.json")
    return json.loads(path.read_text())


def write(folder, name, weights=None, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings(name) | changes))
    weights = tensors(name) if weights is None else weights
    save_file(
        {k: np.ascontiguousarray(x) for k, x in weights.items()}, folder / "model.safetensors"
    )
    return folder


def assert_agrees(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4, equal_nan=False, strict=True)


def write_roberta(folder):
    weights = {k: x for k, x in tensors("longformer").items() if "_global" not in k}
    write(folder, "longformer", weights, model_type="roberta")
