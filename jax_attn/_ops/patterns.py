"""The static options that say which keys lie in a query's window."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

from jax import Array

from jax_attn._core import checks
from jax_attn._core.checks import UNBOUNDED, Shape
from jax_attn._dispatch.operands import AXES
from jax_attn._kernels.local.operands import Axis

Window = int | tuple[int | None, int | None] | None


class Margin(NamedTuple):
    """The number of tokens needed before a slice of an axis, and after it."""

    before: int = 0
    after: int = 0


def _reach(name: str, value: object) -> int | None:
    return None if value is None else checks.integer(name, value, minimum=0)


def check_reaches(name: str, window: Window) -> tuple[int | None, int | None]:
    left, right = checks.one_or_each(name, window, 2, "side", _reach)
    return left, right


@dataclasses.dataclass(frozen=True)
class WindowPattern:
    left: int | None
    right: int | None
    dilations: tuple[int, ...]  # by head
    is_causal: bool
    max_distance: int | None

    @classmethod
    def of(
        cls,
        heads: int,
        window: Window,
        dilation: int | Sequence[int] = 1,
        is_causal: bool = False,
        max_distance: int | None = None,
    ) -> Self:
        return cls(
            *check_reaches("window", window),
            checks.one_or_each("dilation", dilation, heads, "head", checks.positive),
            checks.flag("is_causal", is_causal),
            _reach("max_distance", max_distance),
        )

    @property
    def has_bounds(self) -> bool:
        return self.is_causal or (self.left, self.right) != (None, None)

    def bias_shape(self, has_table: bool) -> Shape | None:
        """Returns the relative bias's shape, or None if the call or the layer has no table."""
        if self.max_distance is not None and not has_table:
            raise ValueError(
                "max_distance needs relative_bias, or in a layer use_relative_bias. To hide far "
                "keys, use window."
            )
        if not has_table:
            return None
        if self.max_distance is not None:
            return len(self.dilations), 2 * self.max_distance + 1
        if self.left is None or self.right is None:
            raise ValueError(
                "relative_bias needs max_distance, or a window that is bounded on both sides; got "
                f"window={(self.left, self.right)}."
            )
        return len(self.dilations), self.left + self.right + 1

    def axes(self) -> list[Axis]:
        before, after = (
            UNBOUNDED - 1 if reach is None else min(reach, UNBOUNDED - 1)
            for reach in (self.left, self.right)
        )
        center = before if self.max_distance is None else self.max_distance
        return [Axis(before, after, bias_center=center, causal=self.is_causal)]

    def dilation_of(self, head: int) -> tuple[int, ...]:
        return (self.dilations[head],)

    def margin(self) -> Margin:
        """Returns how far the widest head's window reaches from its query."""
        (rule,), step = self.axes(), max(self.dilations)
        return Margin(rule.before * step, 0 if self.is_causal else rule.after * step)


@dataclasses.dataclass(frozen=True)
class NeighborhoodPattern:
    """The geometry of neighborhood attention. Each field has one entry for each token axis."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    is_causal: tuple[bool, ...]
    wrap: tuple[bool, ...]

    @classmethod
    def of(
        cls,
        kernel_size: tuple[int, ...],
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        is_causal: bool | Sequence[bool] = False,
        wrap: bool | Sequence[bool] = False,
    ) -> Self:
        if not checks.is_sequence(kernel_size):
            raise TypeError(
                "kernel_size must be a tuple with one size for each token axis, got "
                f"{kernel_size!r}. For example, write (7,) for a sequence and (7, 7) for an image."
            )
        axes = len(kernel_size)
        if not 1 <= axes <= AXES:
            raise ValueError(f"kernel_size must have 1 to {AXES} entries, got {kernel_size!r}.")
        sizes = tuple(checks.positive("kernel_size", size) for size in kernel_size)
        strides = checks.one_or_each("stride", stride, axes, "token axis", checks.positive)
        steps = checks.one_or_each("dilation", dilation, axes, "token axis", checks.positive)
        causal = checks.one_or_each("is_causal", is_causal, axes, "token axis", checks.flag)
        wraps = checks.one_or_each("wrap", wrap, axes, "token axis", checks.flag)
        if any(s > k for s, k in zip(strides, sizes, strict=True)):
            raise ValueError(
                f"stride must not exceed kernel_size on any axis, got stride={stride!r} and "
                f"kernel_size={kernel_size!r}."
            )
        if any(wraps[a] and (strides[a] > 1 or causal[a]) for a in range(axes)):
            raise ValueError(
                f"wrap needs stride 1 and no causality on its axes, got wrap={wrap!r}, "
                f"stride={stride!r} and is_causal={is_causal!r}. Each takes one value per axis."
            )
        return cls(sizes, strides, steps, causal, wraps)

    def bias_shape(self, heads: int) -> Shape:
        return heads, *(2 * size - 1 for size in self.kernel_size)

    def check_bias(self, table: Array, heads: int) -> Array:
        axes_text = "[heads, *(2 * kernel_size - 1)]"
        return checks.shaped("relative_bias", table, self.bias_shape(heads), axes_text)

    def axes(self) -> list[Axis]:
        sizes = (min(size, UNBOUNDED) for size in self.kernel_size)
        return [
            Axis(k // 2, (k - 1) // 2, min(s, UNBOUNDED), k - 1, shifts=True, causal=causal)
            for k, s, causal in zip(sizes, self.stride, self.is_causal, strict=True)
        ]

    def dilation_of(self, head: int) -> tuple[int, ...]:
        return self.dilation

    def margin(self, axis: int, length: int, has_sizes: bool) -> Margin:
        """Returns how far the windows of any slice of `length` tokens reach beyond that slice."""
        k, s, d = self.kernel_size[axis], self.stride[axis], self.dilation[axis]
        if self.wrap[axis]:
            return Margin(k // 2 * d, (k - 1) // 2 * d)
        furthest = (k - 1) * d
        if self.is_causal[axis]:
            return Margin(furthest, 0)
        # A slice may start or end among queries that share a window.
        slack = 0 if length % (s * d) == 0 else s - 1
        centred = (k // 2 - s // 2 + slack) * d, ((k - 1) // 2 - (s - 1) // 2 + slack) * d
        # At an edge the windows shift, and with `sizes` the far edge may be anywhere.
        before, after = (min(max(reach, k * d - length), furthest) for reach in centred)
        return Margin(furthest if has_sizes else before, after)
