"""Runs a product on the CUDA kernels in `cuda/local/halves/`."""

from typing import Any

from jax_attn._dispatch.backends import Native
from jax_attn._dispatch.calls import Call
from jax_attn._kernels.local import cuda as local
from jax_attn._kernels.products import native
from jax_attn._kernels.products.operands import AvtInputs

obstacle = local.broken_limit


def run(backend: Native, call: Call) -> Any:
    module, types = backend.module, call.result_types()
    call, descriptors = native.prepare(module, local.widened(call, module.dim_step))
    launch = descriptors["launch"] = local.launch_rule(module, call)
    for gpu in backend.gpus():
        module.load_half_kernels(
            gpu, getattr(module.Element, call.dtype.name), launch.exact_float32
        )
    # avt sums over queries, as a backward pass does.
    is_avt = isinstance(call.inputs, AvtInputs)
    words = local.tiled_words(module, call, has_globals=False, is_backward=is_avt)
    return local.narrowed(backend.custom_call(call, descriptors, words), types)
