"""What a kernel's machine code and resources say of its speed on an H100."""

import re
from collections.abc import Iterable

INSTRUCTION_BYTES = 16

# Of one multiprocessor, whose registers are divided between four schedulers.
REGISTERS, SHARED_BYTES, WARPS, BLOCKS = 65536, 228 * 1024, 64, 32


def products(instructions: Iterable[str]) -> int:
    return sum("HMMA" in instruction for instruction in instructions)


def main_loop(code: list[str]) -> tuple[list[str], list[str]]:
    """The shortest loop with the most tensor-core products: all of it, and what every tile runs.

    The second leaves out each branch that neither multiplies nor copies, such as masking.
    """
    branches = {
        source: int(branch[1], 16) // INSTRUCTION_BYTES
        for source, instruction in enumerate(code)
        if (branch := re.search(r"\bBRA\b.*\b0x([0-9a-f]+)$", instruction))
    }
    loops = (range(target, source + 1) for source, target in branches.items())
    loop = max(loops, key=lambda span: (products(code[i] for i in span), -len(span)))
    spans = (range(source + 1, target) for source, target in branches.items() if source in loop)
    optional = {
        i
        for span in spans
        if not any(re.search("HMMA|LDGSTS", code[j]) for j in span)
        for i in span
    }
    return [code[i] for i in loop], [code[i] for i in loop if i not in optional]


def before_first_product(code: list[str], passes: float) -> tuple[int, float]:
    """Those instructions, and their share of all that a warp runs in so many passes of the loop.

    Both count every branch as taken, and so the planning that only a block's first warp does.
    """
    before = next(i for i, instruction in enumerate(code) if "HMMA" in instruction)
    loop, _ = main_loop(code)
    return before, before / (len(code) + (passes - 1) * len(loop))


def resident_warps(threads: int, registers: int, shared_bytes: int) -> int:
    """Registers come in eights, and the system keeps 1 KiB of shared memory for each block."""
    warps = threads // 32
    by_registers = 4 * (REGISTERS // 4 // (32 * (registers + -registers % 8))) // warps
    by_shared_memory = SHARED_BYTES // (shared_bytes + -shared_bytes % 128 + 1024)
    return warps * min(by_registers, by_shared_memory, WARPS // warps, BLOCKS)
