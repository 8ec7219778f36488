"""Fits a checkpoint to a model that has more words, or fewer layers."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_attn.models._checkpoints.weights import as_numpy, listed


def with_more_words(
    tensors: Mapping[str, Any], axes: Mapping[str, int], saved: int, wanted: int, source: str
) -> dict[str, Any]:
    """Lengthens the tensors in `axes`, each along its axis of words.

    A new word starts as the mean of the others, as in transformers. Its logit is then the mean of
    theirs, where a random one might take most of the probability.
    """
    grown = {}
    for name in sorted(axes.keys() & tensors.keys()) if wanted > saved else ():
        x, axis = as_numpy(name, tensors[name]), axes[name]
        if x.shape[axis : axis + 1] == (saved,):  # any other is reported as misshapen
            mean = x.mean(axis, np.float64, keepdims=True).astype(x.dtype)
            grown[name] = np.concatenate([x, mean.repeat(wanted - saved, axis)], axis)
    if grown:
        warnings.warn(
            f"{source} has {saved} words, so the last {wanted - saved} of {listed([*grown])} are "
            "newly initialised. Train the model before you use those words.",
            stacklevel=4,
        )
    return {**tensors, **grown}


def with_first_layers(
    tensors: Mapping[str, Any], prefix: str, saved: int, wanted: int
) -> tuple[dict[str, Any], list[str]]:
    """Returns the tensors without those of the later layers, and the names of those layers."""
    later = [f"{prefix}.{i}" for i in range(wanted, saved)]
    starts = tuple(f"{name}." for name in later)
    return {name: x for name, x in tensors.items() if not name.startswith(starts)}, later
