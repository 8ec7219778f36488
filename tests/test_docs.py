"""The Python examples of each page run, in order."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOPICS = ["operations", "layers", "models", "masked", "transformations", "devices"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{topic}.md" for topic in TOPICS)])
def test_examples_run(page):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})
