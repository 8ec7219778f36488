"""The `Kernel` that describes the recurrence to `_dispatch`, and its native adapters."""

from typing import Any

from jax_attn._dispatch.backends import SYMBOLIC_WORKSPACE, Native
from jax_attn._dispatch.calls import Adapter, Call, Kernel
from jax_attn._dispatch.operands import Extents
from jax_attn._kernels.self_referential import operands, xla


def _run(backend: Native, call: Call, workspace_words: int | None = None) -> Any:
    rule = backend.module.RecurrenceRule(output_dim=call.spec)
    return backend.custom_call(call, {"rule": rule}, workspace_words)


def _run_on_cuda(backend: Native, call: Call) -> Any:
    for gpu in backend.gpus():
        backend.module.load_recurrence_kernels(gpu)
    words = backend.module.recurrence_workspace_words(
        heads=call.partition.heads_in_group(call.extents["heads"]),
        dim=call.extents["dim"],
        output_dim=call.spec,
        is_backward=call.is_backward,
    )
    return _run(backend, call, words)


def _obstacle_on_cuda(backend: Native, call: Call) -> str | None:
    is_known = all(isinstance(size, int) for size in call.inputs.weights.shape[-3:])
    return None if is_known else SYMBOLIC_WORKSPACE


def _result_extents(call: Call, extents: Extents) -> Extents:
    """`common/self_referential.h` lays out the residuals."""
    fours = 4 * ((extents["dim"] + 3) // 4) + 2 + (call.spec + 3) // 4
    words = 3 if call.dtype.itemsize == 2 else 4
    return {"output_dim": call.spec, "residual_width": fours * words}


RECURRENCE = Kernel(
    "self_referential",
    operands.RecurrenceInputs,
    operands.RecurrenceData,
    operands.RecurrenceResults,
    operands.RecurrenceCotangents,
    token_axes=("length",),
    in_jax=xla.self_referential_attention,
    adapters={"cpu": Adapter(_run), "cuda": Adapter(_run_on_cuda, _obstacle_on_cuda)},
    result_extents=_result_extents,
)
