"""The optional dependencies."""

import importlib.util

_PACKAGES = {"PIL": "pillow"}


def require(extra: str, *modules: str) -> None:
    missing = [_PACKAGES.get(m, m) for m in modules if importlib.util.find_spec(m) is None]
    if missing:
        raise ModuleNotFoundError(
            f'this needs jax_attn\'s {extra!r} extra. Run pip install ".[{extra}]" in a clone of '
            f"jax_attn, or pip install {' '.join(missing)}"
        )
