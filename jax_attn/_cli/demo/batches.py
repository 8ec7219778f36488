"""Splits the demo's data, and draws batches of inputs and targets from each part."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Batch = tuple[np.ndarray, np.ndarray]
Sampler = Callable[[np.random.Generator], Batch]

PASSAGES, PASSAGE_LENGTH = 8, 256
CROPS, CROP_SIDE, NOISE = 4, 32, 0.1


class Split(NamedTuple):
    training: Sampler
    held_out: Sampler


def split_text(text: np.ndarray) -> Split:
    """Holds out the last tenth."""
    cut = len(text) - len(text) // 10
    length = min(PASSAGE_LENGTH, len(text) - cut - 1)

    def sampler(part: np.ndarray) -> Sampler:
        def sample(rng: np.random.Generator) -> Batch:
            starts = rng.integers(len(part) - length, size=(PASSAGES, 1))
            passages = part[starts + np.arange(length + 1)].astype(np.int32)
            return passages[:, :-1], passages[:, 1:]

        return sample

    return Split(sampler(text[:cut]), sampler(text[cut:]))


def split_image(image: np.ndarray) -> Split:
    """Holds out the right quarter."""
    cut = image.shape[1] - image.shape[1] // 4

    def sampler(part: np.ndarray) -> Sampler:
        def sample(rng: np.random.Generator) -> Batch:
            corners = rng.integers(np.subtract(part.shape[:2], CROP_SIDE - 1), size=(CROPS, 2))
            clean = np.stack([part[y : y + CROP_SIDE, x : x + CROP_SIDE] for y, x in corners])
            return clean + NOISE * rng.standard_normal(clean.shape, np.float32), clean

        return sample

    return Split(sampler(image[:, :cut]), sampler(image[:, cut:]))
