"""A summary of 8,192 tokens by a lengthened BART with four beams, beside transformers' LED."""

import re
import tempfile
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks import upstream
from jax_attn._cli.bench import timing
from jax_attn.models import LED

COLUMNS = ["New tokens", "jax_attn, ms", "transformers, ms", "Ratio", "Peer's versions"]
NAME, LENGTH = "facebook/bart-large-cnn", 8192


def rows(rounds: int) -> Iterator[list[str]]:
    torch, transformers = upstream.libraries()
    model = LED.from_bart(NAME)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        theirs = transformers.LEDForConditionalGeneration.from_pretrained(folder)

    # The text of notebooks/6_summaries.ipynb.
    text = re.sub(r"\n *[|+].*|[*]|[-=~]{3,}|[^\x00-\x7f]", "", topics["specialnames"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer([" ".join(text.split())], truncation=True, max_length=LENGTH)["input_ids"]
    inputs: dict[str, Any] = {
        "input_ids": np.array(ids),
        "global_attention_mask": np.eye(1, LENGTH, dtype=np.int64),
    }

    def ours() -> list[int]:
        ids = np.asarray(model.generate(**inputs)[0])
        return ids[ids != model.config.pad_token_id].tolist()

    def peer() -> list[int]:
        return theirs.generate(**{k: torch.tensor(x) for k, x in inputs.items()})[0].tolist()

    if (summary := ours()) != peer():
        raise SystemExit("The two models give other tokens.")
    times = timing.race({"ours": ours, "peer": peer}, rounds)
    yield [
        str(len(summary) - 1),
        *(f"{x:.0f}" for x in times.values()),
        f"{times['peer'].over(times['ours']):.2f}",
        upstream.versions(),
    ]
