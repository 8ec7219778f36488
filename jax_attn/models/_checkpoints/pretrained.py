"""The steps of `from_pretrained` that Longformer and NAT share."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from flax import nnx

from jax_attn.models._checkpoints import configs, weights
from jax_attn.models._checkpoints.files import Checkpoint

Config = TypeVar("Config")
Model = TypeVar("Model")
ReadFields = Callable[[Mapping[str, Any], Collection[str]], dict[str, Any]]

_KEYWORDS = ("dtype", "param_dtype", "backend", "rngs")


def read_config(kind: type[Config], checkpoint: Checkpoint, read_fields: ReadFields) -> Config:
    with configs.blamed_on(checkpoint.name):
        fields = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
        return kind(**read_fields(checkpoint.config, fields))


def build(kind: Callable[..., Model], saved: Any, options: Mapping[str, Any]) -> Model:
    """`options` are keywords of the constructor, and changes to the `saved` config."""
    fields = [field.name for field in dataclasses.fields(saved)]
    if unknown := [name for name in options if name not in (*_KEYWORDS, *fields)]:
        raise TypeError(
            f"there is no option {unknown[0]}. There are {', '.join(_KEYWORDS)}, and the fields of "
            f"{type(saved).__name__}: {', '.join(fields)}."
        )
    config = dataclasses.replace(saved, **{k: v for k, v in options.items() if k in fields})
    keywords = {k: v for k, v in options.items() if k in _KEYWORDS}
    return kind(config, **{"rngs": nnx.Rngs(0)} | keywords)


def load(
    model: nnx.Module,
    body: Sequence[weights.Slot],
    head: Sequence[weights.Slot],
    tensors: Mapping[str, Any],
    checkpoint: Checkpoint,
    has_other_labels: bool,
    unused: Collection[str] = (),
) -> None:
    """Fills the body, and the head too unless it is new. Then turns dropout off."""
    shapes, source = weights.shapes_of(head), checkpoint.name
    tensors = {name: x for name, x in tensors.items() if name not in unused}
    fits = [np.shape(tensors[name]) == shape for name, shape in shapes.items() if name in tensors]
    is_new = bool(head) and (not fits or (has_other_labels and not all(fits)))
    if is_new:
        tensors = {name: x for name, x in tensors.items() if name not in shapes}
    weights.fill(body if is_new else [*body, *head], tensors, source, type(model).__name__)
    model.eval()
    if left := [*checkpoint.unused, *sorted(unused)]:
        warnings.warn(
            f"{type(model).__name__} leaves these of {source} unused: {', '.join(left)}.",
            stacklevel=4,
        )
    if is_new:
        warnings.warn(
            f"{source} has no such head, so {weights.listed(sorted(shapes))} are newly "
            "initialised. Train the model before you use its predictions.",
            stacklevel=4,
        )
