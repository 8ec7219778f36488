"""A digest of a native module's sources. The build runs this file, and compiles its answer in."""

import hashlib
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def has_sources() -> bool:
    """True in a clone, and so for an editable installation."""
    return (ROOT / "common" / "descriptors.h").is_file()


def fingerprint(platform: str) -> str:
    digest = hashlib.sha256()
    for folder in ("common", platform):
        for path in sorted((ROOT / folder).rglob("[!.]*")):  # not an editor's hidden files
            if path.suffix in (".h", ".cc", ".cuh", ".cu"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


if __name__ == "__main__":
    print(fingerprint(sys.argv[1]))
