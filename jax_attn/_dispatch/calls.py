"""A kernel, one call of it, and what a back end must offer to run that."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import jax
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_attn._core.dtypes import sum_dtype
from jax_attn._dispatch.operands import Extents, Operand, batch_of, declared, extents_of, map_group
from jax_attn._native.partitioning import Partition

BackendName = Literal["cpu", "cuda", "xla"]
Way = Literal["forward", "backward", "tangent", "product"]

STATIC = {"static": True}


class Adapter(NamedTuple):
    """How one native module runs one kernel. Both functions take `(backend, call)`.

    Unless it `has_tangent`, that pass runs as `"xla"`.
    """

    run: Callable[..., Any]
    obstacle: Callable[..., str | None] = lambda backend, call: None
    has_tangent: bool = False


class Bilinear(NamedTuple):
    """The derivatives of a *product*: a kernel whose one result is linear in its first two inputs.

    Attributes:
        without_constant: Maps a spec to that of the same product with nothing added to its result.
        transpose: Maps `(call, position of an input, the result's cotangent)` to the call of the
            product that gives that input's gradient. Of that input it reads only the type.
    """

    without_constant: Callable[[Any], Any]
    transpose: Callable[["Call", int, Array], "Call"]


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A function from `inputs` and `data`, under a hashable spec, to two differentiable outputs.

    A `bilinear` kernel has one output, one pass and no `cotangents`.

    Attributes:
        inputs: The group that has gradients. Its first array has heads, and the whole batch.
        data: The group that has no gradients.
        results: The group that holds the two outputs, and then any residuals.
        cotangents: The outputs' cotangents, or their tangents. The second cotangent is absent if
            unused, as in most losses.
        token_axes: The axes along which examples may differ in size.
        in_jax: Maps `(inputs, data, spec)` to the outputs. It also gives all higher derivatives.
        adapters: The `Adapter` for each native back end, by name.
        has_residuals: Whether training on these inputs writes the further results.
        result_extents: Maps a call and its inputs' extents to the extents that only results have.
        encode: Maps the second output to the second result. `decode` is its inverse.
        encode_tangent: Maps the second output's tangent to a tangent of the second result.
    """

    name: str
    inputs: Any
    data: Any
    results: Any
    cotangents: Any
    token_axes: tuple[str, ...]
    in_jax: Callable[..., tuple[Array, ...]]
    adapters: Mapping[str, Adapter]
    has_residuals: Callable[[Any], bool] = lambda inputs: True
    result_extents: Callable[["Call", Extents], Extents] = lambda call, extents: {}
    encode: Callable[[Array], Array] = lambda x: x
    decode: Callable[[Array], Array] = lambda x: x
    encode_tangent: Callable[[Array], Array] = lambda x: x
    bilinear: Bilinear | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def ways(self) -> tuple[Way, ...]:
        return ("product",) if self.bilinear else ("forward", "backward", "tangent")

    def pass_name(self, way: Way) -> str:
        return f"{self.name}_attention_{way}"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """A forward pass or, with `saved` results, a backward pass or a tangent pass.

    The first of those has the outputs' `cotangents`, and the second the inputs' `tangents`, with
    None for each that is zero.

    Lowering and the backward pass may come after the caller's context, so a call keeps the settings
    they need. Until lowering its only sizes are its arrays', which may be symbolic.
    """

    inputs: Any
    data: Any
    kernel: Kernel = dataclasses.field(metadata=STATIC)
    spec: Any = dataclasses.field(metadata=STATIC)
    operation: str = dataclasses.field(metadata=STATIC)  # its public name
    backend: str | None = dataclasses.field(metadata=STATIC)
    precision: str | None = dataclasses.field(metadata=STATIC)  # `jax.default_matmul_precision`
    head_shards: int | None = dataclasses.field(default=None, metadata=STATIC)  # if types tell
    partition: Partition = dataclasses.field(default=Partition(), metadata=STATIC)
    trains: bool = dataclasses.field(default=False, metadata=STATIC)
    # The inputs that broadcast and need no gradient, by name. It would be as large as they are.
    constants: tuple[str, ...] = dataclasses.field(default=(), metadata=STATIC)
    saved: Any = None
    cotangents: Any = None
    tangents: Any = None

    replace = dataclasses.replace

    @property
    def is_backward(self) -> bool:
        return self.cotangents is not None

    @property
    def is_tangent(self) -> bool:
        return self.tangents is not None

    @property
    def way(self) -> Way:
        if self.kernel.bilinear:
            return "product"
        return "backward" if self.is_backward else "tangent" if self.is_tangent else "forward"

    @property
    def name(self) -> str:
        return self.kernel.pass_name(self.way)

    @property
    def dtype(self) -> Any:
        return self.inputs[0].dtype

    @property
    def batch(self) -> tuple[int, ...]:
        return batch_of(self.inputs)

    @property
    def extents(self) -> Extents:
        extents = extents_of(self.inputs)
        return extents | self.kernel.result_extents(self, extents)

    @property
    def has_known_sizes(self) -> bool:
        """Whether no size within an example is symbolic."""
        return not any(map(jax.export.is_symbolic_dim, jax.tree.leaves(self.extents)))

    def without_constants(self, inputs: Any) -> Any:
        return inputs._replace(**dict.fromkeys(self.constants))

    def result_types(self) -> Any:
        """Returns the types of the results, the inputs' gradients or the outputs' tangents."""

        def type_of(operand: Operand, x: Any = None) -> ShapeDtypeStruct:
            dtype = self.dtype if operand.dtype == "activation" else sum_dtype(self.dtype)
            dtype = x.dtype if operand.dtype == "cached" else dtype
            shape = x.shape if operand.broadcasts else (*self.batch, *operand.shape(extents))
            return ShapeDtypeStruct(shape, dtype)

        extents, results = self.extents, self.kernel.results
        if self.is_backward:
            return map_group(type_of, self.without_constants(self.inputs))
        if self.is_tangent:
            return self.kernel.cotangents(*map(type_of, declared(self.kernel.cotangents)))
        has_all = self.trains and self.kernel.has_residuals(self.inputs)
        return results(*map(type_of, declared(results)[: None if has_all else 2]))


class Backend(Protocol):
    name: str  # by which `backend=` asks for it
    platform: str | None  # on which `backend=None` may choose it, or None for all

    def obstacle(self, platform: str, dtype: DTypeLike, call: Call | None) -> str | None:
        """Returns why the back end cannot run `call` (or, with no call, `dtype`), or None."""

    def run(self, call: Call) -> Any:
        """Runs the call, and returns a group like `call.result_types()`."""
