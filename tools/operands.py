"""Writes each kernel's declared operands out as C++, or with --check tells whether that is due.

The declarations are Python's, since the package must also work with no native module.
"""

import argparse
from collections.abc import Iterator

from jax_attn._dispatch.calls import Kernel
from jax_attn._dispatch.operands import declared
from jax_attn._kernels import KERNELS
from tools import ROOT

HEADER = ROOT / "common" / "operand_lists.h"

_ELEMENTS = {
    "activation": "void",
    "cached": "void",
    "sum": "float",
    "bool": "uint8_t",
    "int32": "int32_t",
    "uint32": "uint32_t",
}


def _lists(kernel: Kernel) -> Iterator[str]:
    saved = () if kernel.bilinear else ("saved", "cotangents")
    for role in ("inputs", "data", "results", *saved):
        group = getattr(kernel, "results" if role == "saved" else role)
        owner = "product" if kernel.bilinear and role == "data" else kernel.name
        lines = [f"#define JAX_ATTN_{owner.upper()}_{role.upper()}(ARRAY)"]
        for name, operand in zip(group._fields, declared(group), strict=True):
            element, kind = operand.struct or _ELEMENTS[operand.dtype], operand.dtype.capitalize()
            presence = "kOptional" if name in group._field_defaults else "kRequired"
            presence = "kBroadcast" if operand.broadcasts else presence
            if operand.is_saved or role != "saved":
                lines.append(f'  ARRAY({element}, {name}, k{kind}, {presence}, "{operand.axes}")')
        yield " \\\n".join(lines) + "\n"


def text() -> str:
    heading = (
        "// Written by `python -m tools.operands`, from each kernel's operands.py in\n"
        "// jax_attn/_kernels/. Those say what the arrays mean.\n"
        "// clang-format off\n"
        "#pragma once\n"
    )
    return "\n".join([heading, *dict.fromkeys(each for k in KERNELS for each in _lists(k))])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.operands", description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail instead of writing")
    checks = parser.parse_args().check
    if HEADER.exists() and HEADER.read_text("utf-8") == text():
        return  # and so nothing is compiled again
    if checks:
        raise SystemExit(f"{HEADER} is out of date. Run python -m tools.operands.")
    HEADER.write_text(text(), "utf-8")


if __name__ == "__main__":
    main()
