"""The operations' keywords, for their overloads. mypy holds these to the real signatures."""

from collections.abc import Hashable, Sequence
from typing import TypedDict

from jax import Array
from jax.typing import ArrayLike

from jax_attn._dispatch.calls import BackendName
from jax_attn._ops.sequences import BlockSize, KeyRange


class _Shared(TypedDict, total=False):
    token_mask: ArrayLike | None
    relative_bias: ArrayLike | None
    sinks: ArrayLike | None
    scale: float | None
    softcap: float | None
    additional_keys: ArrayLike | None
    additional_values: ArrayLike | None
    additional_mask: ArrayLike | None
    dropout_rate: float
    dropout_rng: Array | None
    backend: BackendName | None


class CacheKeywords(_Shared, total=False):
    key_range: KeyRange | None
    max_distance: int | None


class WindowedKeywords(CacheKeywords, total=False):
    dilation: int | Sequence[int]
    is_causal: bool
    segment_ids: ArrayLike | None
    mask: ArrayLike | None
    block_mask: ArrayLike | None
    block_size: BlockSize | None
    bias: ArrayLike | None
    global_mask: ArrayLike | None
    max_global_tokens: int | None
    global_qkv: tuple[ArrayLike, ArrayLike, ArrayLike] | None
    query_offset: ArrayLike | None
    axis_name: Hashable


class NeighborhoodKeywords(_Shared, total=False):
    stride: int | Sequence[int]
    dilation: int | Sequence[int]
    is_causal: bool | Sequence[bool]
    wrap: bool | Sequence[bool]
    sizes: ArrayLike | None
    axis_name: Hashable
