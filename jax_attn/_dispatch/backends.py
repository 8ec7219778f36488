"""The two kinds of back end: plain JAX, and the handlers of a native module."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_attn._core import sharding
from jax_attn._dispatch.calls import Call
from jax_attn._dispatch.operands import AXES, Operand, entries, map_group, sum_like
from jax_attn._dispatch.reporting import report
from jax_attn._native import modules, partitioning

SYMBOLIC_WORKSPACE = "its workspace depends on the sizes within an example, and those are symbolic"


class Xla:
    """The plain JAX back end. It works in tiles and linear memory, and has all derivatives."""

    name = "xla"
    platform: str | None = None

    def obstacle(self, platform: str, dtype: DTypeLike, call: Call | None) -> None:
        return None

    def run(self, call: Call) -> Any:
        if not call.has_known_sizes:
            raise ValueError(
                "the 'xla' back end cuts tokens into tiles, so sizes within an example cannot be "
                "symbolic. Export one program for each padded length or, with batched, take "
                "derivatives outside it."
            )
        with jax.default_matmul_precision(call.precision):
            passes = {
                "forward": self._forward,
                "backward": self._backward,
                "tangent": self._tangent,
                "product": self._product,
            }
            results = passes[call.way](call)
        return sharding.vary_alike((call.inputs[0], results))[1]

    def _forward(self, call: Call) -> Any:
        kernel = call.kernel
        first, second = kernel.in_jax(call.inputs, call.data, call.spec)
        # The backward pass reads no residual, so XLA removes these zeros.
        unread = jax.tree.map(jnp.zeros_like, call.result_types()[2:])
        return kernel.results(first, kernel.encode(second), *unread)

    def _product(self, call: Call) -> Any:
        (result,) = call.result_types()
        if any(x.size == 0 for x in call.inputs[:2]) or result.size == 0:
            return call.kernel.results(jnp.zeros(result.shape, result.dtype))
        (sums,) = call.kernel.in_jax(call.inputs, call.data, call.spec)
        return call.kernel.results(sums.astype(result.dtype))

    def _backward(self, call: Call) -> Any:
        def used(inputs: Any) -> Any:
            first, second = call.kernel.in_jax(inputs, call.data, call.spec)
            return call.kernel.cotangents(first, None if call.cotangents[1] is None else second)

        return call.without_constants(jax.vjp(used, call.inputs)[1](call.cotangents)[0])

    def _tangent(self, call: Call) -> Any:
        tangents = {name: t for name, t in call.tangents._asdict().items() if t is not None}

        def outputs(moved: dict[str, Any]) -> Any:
            return call.kernel.in_jax(call.inputs._replace(**moved), call.data, call.spec)

        moving = {name: getattr(call.inputs, name) for name in tangents}
        return call.kernel.cotangents(*jax.jvp(outputs, [moving], [tangents])[1])


def has_kernels_for(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype) != jnp.float64


@dataclasses.dataclass
class Native:
    """A native back end. If it did not load, `module` is None and `failure` says what to do."""

    name: str
    platform: str | None
    module: Any
    failure: str | None = None
    gpus: Callable[[], list[int]] = list  # the ordinals of those that this process runs it on

    def __post_init__(self) -> None:
        if self.module is not None:
            self.module.report_to(report)

    @classmethod
    def installed(cls, name: str, **fields: Any) -> Self:
        """Loads the back end for the platform `name`, and keeps a failure instead of raising."""
        try:
            return cls(name, name, modules.load(name), **fields)
        except modules.UnusableError as error:
            return cls(name, name, None, f"the {name.upper()} kernels {error}", **fields)

    def target(self, handler: str) -> str:
        prefix = "jax_attn" if self.name == "cpu" else f"jax_attn_{self.name}"
        return f"{prefix}_{handler.replace('_attention', '')}"

    def architectures(self) -> list[int]:
        """Returns the architecture of each GPU's code, or raises for a GPU that the build lacks."""
        return [self.module.code_architecture(gpu) for gpu in self.gpus()]

    def obstacle(self, platform: str, dtype: DTypeLike, call: Call | None) -> str | None:
        if not has_kernels_for(dtype):
            return f"its kernels take float32, bfloat16 and float16, not {jnp.dtype(dtype)}"
        if self.failure is not None:
            return self.failure
        if platform != self.platform:
            return f"the program is being compiled for {platform}"
        try:
            self.architectures()
        except RuntimeError as error:
            return str(error)
        return None if call is None else call.kernel.adapters[self.name].obstacle(self, call)

    def run(self, call: Call) -> Any:
        adapter = call.kernel.adapters[self.name]
        if call.is_tangent and not adapter.has_tangent:
            return Xla().run(call)
        return adapter.run(self, call)

    def custom_call(
        self,
        call: Call,
        descriptors: Mapping[str, Any],
        workspace_words: int | None = None,
        types: Any = None,
        handler: str | None = None,
    ) -> Any:
        """Emits a handler's custom call, with an empty buffer for each absent array.

        A workspace of `workspace_words` for each example and group of heads is the first result.
        `types` overrides the result types, as for a gradient with more copies to sum. `handler`
        overrides the handler's name.
        """
        # Without the axes that made a grid of a sequence or image, the reshapes around the call
        # cancel. Otherwise XLA would copy every bfloat16 operand to add them.
        extents, batch = call.extents, call.batch
        grids = [sizes for name, sizes in extents.items() if name[0] == "*"]
        unit = next((a for a in range(AXES - 1) if any(g[a] != 1 for g in grids)), AXES - 1)
        grid_axes = AXES - unit

        def fit(operand: Operand, x: Any) -> Any:
            if not operand.broadcasts:
                return x
            shape = (
                call.partition.shared_batch(x.shape[: len(batch)], batch) + x.shape[len(batch) :]
            )
            is_type = isinstance(x, jax.ShapeDtypeStruct)
            return x.update(shape=shape) if is_type else jnp.broadcast_to(x, shape)

        def buffer(operand: Operand, x: Any) -> tuple[Any, int]:
            if x is None:
                return jnp.zeros((*batch, 0), jnp.float32), sharding.NO_HEADS
            shape = (*x.shape[: len(batch)], *operand.shape(operand.extents(x.shape), grid_axes))
            x = x.update(shape=shape) if isinstance(x, jax.ShapeDtypeStruct) else x.reshape(shape)
            return x, operand.head_axis(grid_axes)

        types = map_group(fit, types or call.result_types())
        given = entries(map_group(fit, call.inputs), map_group(fit, call.data))
        if call.saved is not None:
            given += [e for e in entries(call.saved) if e[0].is_saved]
            given += entries(call.cotangents if call.is_backward else map_group(fit, call.tangents))
        results = [buffer(*entry) for entry in entries(types)]
        if workspace_words is not None:
            workspace = jax.ShapeDtypeStruct((*batch, workspace_words), jnp.uint32)
            results.insert(0, (workspace, sharding.NO_HEADS))
        rule = self.module.BufferRule(grid_axes=grid_axes, has_groups=bool(call.partition.groups))
        attributes = {name: x.attributes() for name, x in {**descriptors, "buffers": rule}.items()}
        outputs = partitioning.custom_call(
            self.target(handler or call.name),
            call.partition,
            [buffer(*entry) for entry in given],
            results,
            attributes | {"version": self.module.version},
        )
        pairs = zip(outputs[-len(types) :], types, strict=True)
        arrays = types._make(None if t is None else x.reshape(t.shape) for x, t in pairs)
        return jax.tree.map(sum_like, arrays, call.result_types())
