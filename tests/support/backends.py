"""The back ends under test. A missing native module is an error here, never a skip."""

import contextlib

from jax_attn._backends import extension

NATIVE = extension.cpu()
CPU_TARGETS = [f"cpu-{name}" for name in NATIVE.instruction_sets()]
TARGETS = [*CPU_TARGETS, "xla"]


@contextlib.contextmanager
def selected(target):
    """Gives a `backend` argument. Results must be read before the block ends."""
    backend, _, instruction_set = target.partition("-")
    previous = NATIVE.active_instruction_set()
    NATIVE.use_instruction_set(instruction_set or previous)
    try:
        yield backend
    finally:
        NATIVE.use_instruction_set(previous)
