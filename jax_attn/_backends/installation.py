"""What the installer recorded about the package's files."""

import base64
import hashlib
from importlib import metadata
from pathlib import Path


def _distribution(package: Path) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name="jax_attn", path=[str(package.parent)])), None)


def is_without_kernels(package: Path) -> bool:
    """Whether it was built with JAX_ATTN_NATIVE=off."""
    distribution = _distribution(package)
    wheel = distribution.read_text("WHEEL") if distribution else None
    return "Root-Is-Purelib: true" in (wheel or "")


def differs_from_record(module: Path) -> bool:
    """Loading a truncated library kills the process, so this has to be known beforehand."""
    distribution = _distribution(module.parent)
    files = distribution.files if distribution else None
    if not files:
        return False
    entry = next((file for file in files if file.parts == module.parts[-2:]), None)
    if entry is None or entry.hash is None:
        return entry is None
    with module.open("rb") as content:
        digest = hashlib.file_digest(content, entry.hash.mode).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=") != entry.hash.value
