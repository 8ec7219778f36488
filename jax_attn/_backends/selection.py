"""Which back end serves a call, and why another cannot."""

import warnings
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_attn._backends import cuda, extension

Backend = Literal["cpu", "cuda", "xla"]


class Request(NamedTuple):
    """What the caller asked for. Lowering, and the backward pass, may come after its context."""

    operation: str  # its public name
    backend: str | None
    precision: str | None  # of `jax.default_matmul_precision`
    head_shards: int | None  # where the arguments' types tell


_warned: set[str] = set()


def check_name(backend: object) -> None:
    if backend is not None and not (isinstance(backend, str) and backend in get_args(Backend)):
        raise ValueError(
            f"backend must be 'cpu', 'cuda', 'xla' or None, got {backend!r}. "
            "None chooses the fastest for the device."
        )


def default_platform() -> str:
    """Of JAX's default device, by the name that lowering uses."""
    platform = jax.default_backend()
    return "cuda" if platform == "gpu" else platform


def has_kernels_for(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype) != jnp.float64


def obstacle(
    backend: str, dtype: DTypeLike, platform: str | None, inputs: Any = None
) -> str | None:
    """Why a native back end cannot run. Platform and shapes are final only when lowering."""
    if not has_kernels_for(dtype):
        return f"its kernels take float32, bfloat16 and float16, not {jnp.dtype(dtype)}"
    loaded = extension.load(backend)
    if loaded.failure is not None or platform is None:
        return loaded.failure
    if platform != loaded.platform:
        return f"the program is being compiled for {platform}"
    return cuda.obstacle(dtype, inputs) if backend == "cuda" else None


def require(
    backend: str, dtype: DTypeLike, platform: str | None = None, inputs: Any = None
) -> None:
    """Raises unless a native back end can run."""
    if (reason := obstacle(backend, dtype, platform, inputs)) is not None:
        raise ValueError(
            f"backend={backend!r} cannot run: {reason}. "
            "backend=None chooses one that can, and backend='xla' runs everywhere."
        )


def choose(backend: str | None, dtype: DTypeLike, platform: str, inputs: Any = None) -> str:
    """The back end that runs on `platform`. Native back ends are named after their platforms."""
    if backend == "xla":
        return backend
    if backend is not None:
        require(backend, dtype, platform, inputs)
        return backend
    if platform not in ("cpu", "cuda") or not has_kernels_for(dtype):
        return "xla"
    reason = obstacle(platform, dtype, platform, inputs)
    if reason is None:
        return platform
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"jax_attn is using its slower 'xla' back end on {platform}: {reason}. "
            "Pass backend='xla' to choose it without this warning.",
            RuntimeWarning,
            stacklevel=1,
        )
    return "xla"
