"""Makes the emulator the GPU of each Python process in a rehearsal of `make gpu-check`."""

import atexit
import contextlib
import os

# The build has no package to import yet, and tests choose their own chips.
if "JAX_ATTN_CUDA" not in os.environ and "JAX_ATTN_TEST_GPU" not in os.environ:
    from tools import emulator

    stack = contextlib.ExitStack()
    stack.enter_context(emulator.as_the_gpu())
    atexit.register(stack.close)
