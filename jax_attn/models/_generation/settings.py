"""Honours or refuses each field of a generation config."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._core import checks
from jax_attn._core.checks import Shape
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn.models._fields import natural
from jax_attn.models._generation.sampling import Sampling

TOKEN_IDS = ("decoder_start_token_id", "eos_token_id", "pad_token_id")

# Not implemented, and so allowed only at the value at which they do nothing, or as None.
_IDLE = {
    **dict.fromkeys(("renormalize_logits", "remove_invalid_values"), False),
    **dict.fromkeys(("output_scores", "output_logits", "return_dict_in_generate"), False),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "token_healing"), False),
    **dict.fromkeys(("num_beam_groups", "guidance_scale"), 1),
    **dict.fromkeys(("diversity_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "begin_suppress_tokens"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "sequence_bias"), ()),
    "encoder_repetition_penalty": 1,
}

# The same while sampling. Otherwise they change no id.
_IDLE_IN_SAMPLING = {
    "top_h": None,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}
_FOR_SAMPLING = ("temperature", "top_k", "top_p")

# These change no id: they are for an assistant, or bookkeeping.
_IRRELEVANT = {
    *("bos_token_id", "transformers_version", "_from_model_config"),
    *("use_cache", "cache_implementation", "max_cache_len", "compile_config", "disable_compile"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "low_memory", "prefill_chunk_size"),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The checked settings of `generate`, with transformers' names and defaults."""

    decoder_start_token_id: int
    pad_token_id: int
    eos_token_id: tuple[int, ...] = ()
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    max_new_tokens: int = 20
    min_new_tokens: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    num_return_sequences: int = 1
    do_sample: bool = False
    top_k: int = 50

    @property
    def rows(self) -> int:
        """The texts that an example has at once: its beams, or else its samples."""
        return self.num_beams if self.num_beams > 1 else self.num_return_sequences


_STATIC = [field.name for field in dataclasses.fields(Settings)]
_HONOURED = [*_STATIC, "temperature", "top_p", "max_length", "min_length"]


# Those that older checkpoints keep in `config.json`.
_IN_CONFIG = {*_HONOURED, *_IDLE, "typical_p", "epsilon_cutoff", "eta_cutoff"}
_IN_CONFIG |= {"bos_token_id", "use_cache"}
_IN_CONFIG -= {"output_attentions", "output_hidden_states"}
ONLY_FOR_GENERATING = _IN_CONFIG - {*TOKEN_IDS, "bos_token_id", "use_cache"}


def within(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name in _IN_CONFIG}


def with_token_ids(config: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    ids = {name: getattr(config, name) for name in TOKEN_IDS if stored.get(name) is None}
    return {**stored, **ids}


def choose(
    config: Any, stored: Mapping[str, Any], options: Mapping[str, Any], prompt: int = 1
) -> Settings:
    """Returns the settings, in which `options` override `stored` and None turns a field off.

    `prompt` counts the ids that the texts begin with.
    """
    fields = _in_new_tokens(with_token_ids(config, stored) | dict(options), options, prompt)
    samples = fields.get("do_sample") is not None and checks.flag("do_sample", fields["do_sample"])
    irrelevant = _IRRELEVANT if samples else {*_IRRELEVANT, *_IDLE_IN_SAMPLING, *_FOR_SAMPLING}
    fields = {name: value for name, value in fields.items() if name not in irrelevant}
    for name, value in fields.items():
        if name not in _HONOURED and value is not None:
            _refuse_unless_idle(name, value, is_stored=name not in options)
    if samples and options.get("top_k", 0) is None:
        fields["top_k"] = 0
    chosen = Settings(
        **{
            name: _checked(name, value, config.vocab_size)
            for name, value in fields.items()
            if name in _STATIC and (value is not None or name in TOKEN_IDS[::2])
        }
    )
    if chosen.num_return_sequences > chosen.num_beams and (chosen.num_beams > 1 or not samples):
        raise ValueError(
            f"num_return_sequences={chosen.num_return_sequences} needs at least as many beams, or "
            f"do_sample=True with one beam; got num_beams={chosen.num_beams}."
        )
    positions = config.max_decoder_position_embeddings
    most = positions + 1 - prompt  # the last token is never read
    is_asked = any(options.get(name) is not None for name in ("max_new_tokens", "max_length"))
    if most < 1 or (is_asked and chosen.max_new_tokens > most):
        raise ValueError(
            f"max_new_tokens must be at most max_decoder_position_embeddings={positions}"
            + f", less the {prompt - 1} decoder_input_ids after the first" * (prompt > 1)
            + f", got {chosen.max_new_tokens}."
        )
    return dataclasses.replace(chosen, max_new_tokens=min(chosen.max_new_tokens, most))


def choose_sampling(
    chosen: Settings, fields: Mapping[str, Any], rng: Any, rules: Preconditions, batch: Shape
) -> Sampling | None:
    """Checks the settings that may be traced. `fields` are the stored ones and the options."""
    if chosen.do_sample != (rng is not None):
        raise ValueError(
            "do_sample=True, from the call or from generation_config, and rng must come together. "
            "To sample pass both, with a key from jax.random.key, and otherwise do_sample=False."
        )
    if rng is None:
        return None

    def number(name: str, holds: Callable[[Any], Any], limits: str) -> Array:
        x: Any = 1.0 if fields.get(name) is None else fields[name]
        xp: Any = jnp if isinstance(x, Array) else np
        x = checks.shaped(name, x, (), "[]") if xp is jnp else checks.number(name, x)
        each = xp.full(batch, x, np.float32)
        rules.require(holds(each), f"{name} must be {limits}, got {{:g}}.", each)
        return jnp.asarray(x, jnp.float32)

    temperature = number("temperature", lambda x: (x > 0) & (x < np.inf), "above 0")
    top_p = number("top_p", lambda x: (x >= 0) & (x <= 1), "from 0 to 1")
    keeps_all = not isinstance(fields.get("top_p"), Array) and fields.get("top_p") in (None, 1)
    return Sampling(checks.key("rng", rng), temperature, None if keeps_all else top_p)


def _in_new_tokens(
    fields: Mapping[str, Any], options: Mapping[str, Any], prompt: int
) -> dict[str, Any]:
    """Converts `max_length` and `min_length`, which count the prompt, to new tokens.

    If `fields` has both kinds of length, one from `options` wins, and else the one in new tokens.
    """
    fields = dict(fields)
    for end, least in (("max", prompt + 1), ("min", 0)):
        total, new = f"{end}_length", f"{end}_new_tokens"
        if options.get(total) is not None and options.get(new) is not None:
            raise TypeError(f"give {total} or {new}, and not both.")
        length = fields.pop(total, None)
        if length is not None and (total in options or fields.get(new) is None):
            fields[new] = max(checks.integer(total, length, least) - prompt, 0)
    return fields


def _refuse_unless_idle(name: str, value: Any, is_stored: bool) -> None:
    idle = _IDLE | _IDLE_IN_SAMPLING
    if name in idle and (tuple(value) if isinstance(value, list) else value) == idle[name]:
        return
    raise ValueError(
        f"generate does not support {name}={value!r:.60}"
        + (f", which generation_config has. Pass {name}=None to go without it" * is_stored)
        + f". It takes {', '.join(_HONOURED)}."
    )


def _checked(name: str, value: Any, vocab_size: int) -> Any:
    def token(value: Any) -> int:
        if natural(name, value) >= vocab_size:
            raise ValueError(f"{name} must be 0 to {vocab_size - 1}, got {value}.")
        return int(value)

    if name in ("decoder_start_token_id", "pad_token_id"):
        return token(value)
    if name.endswith(("_token_id", "suppress_tokens")):
        return tuple(map(token, value if checks.is_sequence(value) else [value]))
    if name in ("early_stopping", "do_sample"):
        return value if value == "never" else checks.flag(name, value)
    if name == "repetition_penalty" and checks.number(name, value) <= 0:
        raise ValueError(f"{name} must be above 0, got {value}.")
    if name.endswith("penalty"):
        return checks.number(name, value)
    is_positive = name in ("max_new_tokens", "num_beams", "num_return_sequences")
    return (checks.positive if is_positive else natural)(name, value)
