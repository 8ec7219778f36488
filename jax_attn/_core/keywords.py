"""Sorts keywords, and names our equivalent of one from transformers, NATTEN, SRWM or PyTorch."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, cast

Target = TypeVar("Target", bound=Callable[..., Any])

_ONE_SIDE = "window, which counts the tokens on one side"

# Their names, and what to use in their place. Each remedy starts with one of our keywords, and the
# first whose keyword the callee has is shown.
_RENAMED: dict[str, list[str]] = {
    "attention_window": [f"{_ONE_SIDE}: attention_window=512 is window=256"],
    "sliding_window": [
        f"{_ONE_SIDE}: a causal sliding_window=4096 is window=4095, is_causal=True",
        "local_window_size: a causal sliding_window=4096 is (4095, 0)",
    ],
    "window_size": [_ONE_SIDE, "local_window_size", "kernel_size"],
    "attention_dilation": ["dilation"],
    "max_position_embeddings": [
        "max_length, which leaves out the reserved positions: Longformer's 4098 is max_length=4096"
    ],
    "max_encoder_position_embeddings": ["max_length"],
    "attention_mask": ["token_mask, which is bool and True for real tokens", "mask, which is bool"],
    "global_attention_mask": ["global_mask, which is bool"],
    "attn_mask": ["mask if it is bool, and bias if it is added to the scores"],
    "position_ids": ["positions"],
    "hidden_states": ["x"],
    "pixel_values": ["images, which are [*batch, height, width, channels]"],
    "output_hidden_states": ["return_hidden_states"],
    "gradient_checkpointing": ["remat"],
    "torch_dtype": ["dtype"],
    "s_aux": ["sinks", "use_sinks=True"],
    "attn_logit_softcapping": ["softcap"],
    "num_key_value_heads": ["num_kv_heads"],
    "rpb": ["relative_bias, in the same layout", "use_relative_bias=True"],
    "rel_pos_bias": ["use_relative_bias"],
    "qkv_bias": ["use_qkv_bias"],
    "bias": ["use_bias", "relative_bias"],
    "causal": ["is_causal"],
    "padding": ["fill"],
    "autoregressive": ["is_causal", "window=(w, 0)"],
    "is_causal": ["window=(w, 0)"],
    "attn": ["weights"],
    "use_input_softmax": ["input_softmax"],
    "get_state": ["return_state"],
    "dim_head": ["in_features, which is num_heads times that"],
    **{name: ["num_heads"] for name in ("num_attention_heads", "num_head")},
    **{name: ["in_features"] for name in ("dim", "embed_dim", "hidden_size", "in_dim")},
    **{name: ["scale"] for name in ("qk_scale", "scaling", "softmax_scale")},
    **{
        name: ["dropout_rate"]
        for name in ("attn_drop", "attention_dropout", "dropout", "dropout_p")
    },
}

# Foreign keywords for which we have none, each with its advice.
_OTHERWISE = {
    "labels": "Compute the loss from the logits, as with optax.losses",
    "output_attentions": "Use jax_attn.plot.attention_weights",
    "return_dict": "The result is the logits or the hidden states themselves",
    "proj_drop": "Put an nnx.Dropout after the layer",
    "use_ln": "SRWMBlock has the norm, and SelfReferentialAttention has none",
    "enable_gqa": "Keys may always have fewer heads than queries",
    **dict.fromkeys(
        (
            *("q_tile_shape", "kv_tile_shape", "backward_q_tile_shape", "backward_kv_tile_shape"),
            *("backward_kv_splits", "run_persistent_kernel", "kernel_schedule"),
        ),
        "The kernels choose their own tiles and schedule",
    ),
}


def refuse_foreign(callee: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raises, with advice, for the first unknown keyword that belongs to another library."""
    for name in (name for name in given if name not in known):
        ours = (
            f"Use {remedy}"
            for remedy in _RENAMED.get(name, ())
            if re.split(r"\W", remedy)[0] in known
        )
        if advice := next(ours, _OTHERWISE.get(name)):
            raise TypeError(f"{callee} takes no {name}. {advice}.")


def take(options: dict[str, Any], build: Callable[..., Any]) -> dict[str, Any]:
    """Removes from `options` the keywords that `build` has, and returns them."""
    return {n: options.pop(n) for n in inspect.signature(build).parameters if n in options}


def refuse_rest(callee: str, options: Iterable[str]) -> None:
    for name in options:
        raise TypeError(f"{callee} got an unexpected keyword argument {name!r}")


def names_our_keywords(target: Target) -> Target:
    """Makes a function, or a dataclass's constructor, answer foreign keywords with ours."""
    if inspect.isclass(target):
        target.__init__ = _checking(target.__name__, target.__init__)  # type: ignore[method-assign]
        return target
    return cast(Target, _checking(target.__qualname__.removesuffix(".__init__"), target))


def _checking(callee: str, function: Callable[..., Any]) -> Callable[..., Any]:
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        # A method may come from a mixin, whose name would tell its caller nothing.
        name = f"{type(args[0]).__name__}.__call__" if function.__name__ == "__call__" else callee
        refuse_foreign(name, keywords, known)
        return function(*args, **keywords)

    return checked
