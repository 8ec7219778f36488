"""Imported first. Flax uses JAX's internals, and its own error does not name the versions."""

from importlib import metadata

import jax

try:
    from flax import nnx  # noqa: F401
except ModuleNotFoundError:
    raise
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"flax {metadata.version('flax')} does not import on jax {jax.__version__}, and jax_attn "
        "needs both. Upgrade flax, or install an older jax."
    ) from error
