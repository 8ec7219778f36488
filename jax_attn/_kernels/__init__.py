"""The kernels. Each has its operands, its form in plain JAX and its adapters to native code."""

from jax_attn._kernels.local.kernel import LOCAL
from jax_attn._kernels.products.kernel import AV, AVT, QK
from jax_attn._kernels.self_referential.kernel import RECURRENCE

KERNELS = (LOCAL, QK, AV, AVT, RECURRENCE)
PASSES = [kernel.pass_name(way) for kernel in KERNELS for way in kernel.ways]
