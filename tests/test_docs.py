"""The Python examples of each page run, in order."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/operations.md", "docs/layers.md"])
def test_examples_run(page):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})
