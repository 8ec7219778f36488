"""MkDocs hooks. They add a page for each public name, and the files from outside `docs/`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

import jax_attn

ROOT = Path(__file__).parents[1]


def _public(module: ModuleType) -> Iterator[tuple[str, Any]]:
    for name in module.__all__:
        value = getattr(module, name)
        yield from (
            _public(value) if inspect.ismodule(value) else [(f"{module.__name__}.{name}", value)]
        )


def _reference() -> list[str]:
    """What has two names gets one page, under the shorter."""
    names: dict[Any, str] = {}
    for name, value in sorted(_public(jax_attn), key=lambda pair: (pair[0].count("."), pair[0])):
        if not value.__doc__:
            raise PluginError(f"{name} has no docstring.")
        names.setdefault(value, name)
    return list(names.values())


def on_config(config: Any) -> None:
    pages = [{name.removeprefix("jax_attn."): f"reference/{name}.md"} for name in _reference()]
    config.nav.insert(-2, {"Reference": pages})


def on_files(files: Files, config: Any) -> None:
    for name in _reference():
        files.append(File.generated(config, f"reference/{name}.md", content=f"::: {name}"))
    others = [
        ROOT / "CHANGELOG.md",
        ROOT / "LICENSE",
        *ROOT.glob("notebooks/*"),
        *ROOT.glob("examples/*.py"),
    ]
    places = {"index.md": ROOT / "README.md"} | {str(p.relative_to(ROOT)): p for p in others}
    for place, path in places.items():
        files.append(File.generated(config, place, abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links are written for the repository, and on the site `docs/` is the top."""
    return re.sub(r"\]\((\.\./|docs/)", "](", markdown)
