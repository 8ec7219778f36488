"""The examples in the manual's pages."""

import functools
import re
import types
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@functools.cache
def run(name):
    """Gives what the examples of a page in docs/ define."""
    defined = {}
    exec(compile(examples(ROOT / "docs" / name), name, "exec"), defined)
    return types.SimpleNamespace(**defined)
