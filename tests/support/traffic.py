"""The traffic between devices in a compiled program. Importing this does not start JAX."""

import math
import re
from typing import NamedTuple


class Collective(NamedTuple):
    kind: str
    dtype: str
    size: int  # of the result on one device

    @property
    def bytes(self):
        return self.size * int(re.sub(r"\D", "", self.dtype) or 8) // 8


def collectives(compiled):
    """One for each array that is sent."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return [
        Collective(kind, dtype, math.prod(int(n) for n in dims.split(",") if n))
        for types, kind in re.findall(rf"= (.*?) ({kinds})(?:-done)?\(", compiled.as_text())
        for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", types)
    ]
