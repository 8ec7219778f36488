"""Prepares a product for either native module."""

from types import ModuleType
from typing import Any

from jax_attn._dispatch.calls import Call
from jax_attn._kernels.local import native


def prepare(module: ModuleType, call: Call) -> tuple[Call, dict[str, Any]]:
    """Returns the call as a handler takes it, and its descriptors."""
    spec, data = call.spec, call.data
    rule = module.ProductRule(scale=spec.scale, fill=spec.fill)
    call = call.replace(data=data._replace(segment_ids=native.narrowed(data.segment_ids)))
    return call, {**native.axis_rules(module, spec), "product": rule}
