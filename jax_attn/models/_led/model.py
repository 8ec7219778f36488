"""The encoder-decoder, with the results of transformers' `LEDForConditionalGeneration`."""

import functools
import json
import math
import types
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Int32, Shaped

from jax_attn._core import checks
from jax_attn._core.keywords import names_our_keywords
from jax_attn._core.sharding import gathered, use_explicit_mesh, with_auto_axes
from jax_attn._dispatch.calls import BackendName
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._layers.adapters import merge_adapters
from jax_attn.models import _windows
from jax_attn.models._checkpoints import pretrained, resizing, saving
from jax_attn.models._checkpoints.files import Checkpoint, Name
from jax_attn.models._encoder_layer import EncoderLayer
from jax_attn.models._generation import settings
from jax_attn.models._generation.sampling import Sampling
from jax_attn.models._generation.search import search
from jax_attn.models._led.config import LEDConfig, bart_fields, led_fields, saved_fields
from jax_attn.models._led.stacks import DecoderLayer, Stack
from jax_attn.models._led.weights import (
    BIAS,
    OTHER_HEADS,
    WORD_AXES,
    led_slots,
    led_tensors,
    lengthened,
)
from jax_attn.models._parts import Parts, add_bias, normal
from jax_attn.models._tokens import Tokens, check_flags, check_ids, check_length, indices, look_up

_GENERATION = "generation_config.json"


class LED(nnx.Module):
    """The Longformer Encoder-Decoder, for tasks on long documents such as summarisation.

    A Longformer encodes the document, and a causal decoder attends to all of the encoder's output.
    """

    @names_our_keywords
    def __init__(
        self,
        config: LEDConfig,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        backend: BackendName | None = None,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, LEDConfig):
            raise TypeError(f"config must be jax_attn's LEDConfig, got {type(config)}.")
        self.config, self._is_portable = config, backend == "xla"
        self._recomputes = checks.flag("remat", remat)
        self._origin, self._generation = saving.Origin(), "{}"
        parts = Parts(dtype, param_dtype, backend, rngs, normal(config.init_std))
        self.words = parts.embedding(config.vocab_size, config.d_model)
        # As upstream, it is not trained.
        self.logits_bias = nnx.Variable(jnp.zeros(config.vocab_size, param_dtype))
        encoder = [EncoderLayer(config._sizes("encoder"), *p, parts) for p in config._patterns()]
        self.encoder = Stack(config, encoder, config.max_length, config.encoder_layerdrop, parts)
        decoder = [
            DecoderLayer(config._sizes("decoder"), parts) for _ in range(config.decoder_layers)
        ]
        length = config.max_decoder_position_embeddings
        self.decoder = Stack(config, decoder, length, config.decoder_layerdrop, parts)

    @property
    def generation_config(self) -> Mapping[str, Any]:
        """The defaults of `generate`, by transformers' names. To change them, assign a new dict."""
        return types.MappingProxyType(json.loads(self._generation))

    @generation_config.setter
    def generation_config(self, fields: Mapping[str, Any]) -> None:
        self._generation = json.dumps(dict(fields))

    @names_our_keywords
    def __call__(
        self,
        input_ids: Int[ArrayLike, "*batch length"],
        attention_mask: Shaped[ArrayLike, "*batch length"] | None = None,
        global_attention_mask: Shaped[ArrayLike, "*batch length"] | None = None,
        *,
        decoder_input_ids: Int[ArrayLike, "*batch steps"],
        decoder_attention_mask: Shaped[ArrayLike, "*batch steps"] | None = None,
    ) -> Float[Array, "*batch steps vocab_size"]:
        """Returns the logits of the token that follows each of `decoder_input_ids`.

        To train, pass `decoder_start_token_id` and then the target without its last token. The
        masks are as in `Longformer`, and by default no token is global.
        """
        tokens, rules = self._check(input_ids, attention_mask, global_attention_mask)
        name, most = "decoder_input_ids", self.config.max_decoder_position_embeddings
        ids = check_ids(name, decoder_input_ids)
        checks.shaped(name, ids, (*tokens.ids.shape[:-1], ids.shape[-1]), "[*batch, steps]")
        rule = f"{name} has {{}} tokens, and max_decoder_position_embeddings is {most}."
        check_length(rules, ids, most, rule)
        is_real = check_flags(rules, "decoder_attention_mask", decoder_attention_mask, ids.shape)
        ids = indices(rules, name, ids, self.config.vocab_size, is_real, self.config.pad_token_id)
        document = self._encode(tokens)
        for_layers = is_real, document, tokens.is_real
        x = self.decoder(self._recomputes, self._words(ids), is_real, *for_layers)
        return rules.guard(self._logits(x), is_portable=self._is_portable)

    def generate(
        self,
        input_ids: Int[ArrayLike, "*batch length"],
        attention_mask: Shaped[ArrayLike, "*batch length"] | None = None,
        global_attention_mask: Shaped[ArrayLike, "*batch length"] | None = None,
        *,
        decoder_input_ids: Int[ArrayLike, "*batch prompt"] | None = None,
        rng: Array | None = None,
        **options: Any,
    ) -> Int32[Array, "*rows steps"]:
        """Generates texts by greedy search, beam search or sampling, as transformers does.

        The ids begin with the start token, and are padded to the full length. The search is one
        loop with dropout off. It compiles once for each shape and set of options, but not anew for
        another `rng`, `temperature` or `top_p`.

        Args:
            decoder_input_ids: The ids to continue, which begin with the start token and have no
                padding. They are part of the result.
            rng: A key from `jax.random.key`, which `do_sample=True` needs.
            **options: Fields of transformers' generation config, which override
                `generation_config`: `max_new_tokens`, `min_new_tokens`, `max_length`, `min_length`,
                `num_beams`, `length_penalty`, `early_stopping`, `no_repeat_ngram_size`,
                `encoder_no_repeat_ngram_size`, `repetition_penalty`, `suppress_tokens`,
                `do_sample`, `temperature`, `top_k`, `top_p`, `num_return_sequences`, and the ids of
                the start, forced, end and pad tokens. Any other is refused if it would change the
                result, as `bad_words_ids` would.

        Returns:
            A row of ids for each example. With `num_return_sequences=n`, each example has `n`
            consecutive rows along the last batch axis: its samples, or its best beams.
        """
        tokens, rules = self._check(input_ids, attention_mask, global_attention_mask)
        batch, prompts = tokens.ids.shape[:-1], None
        if decoder_input_ids is not None:
            prompts = check_ids("decoder_input_ids", decoder_input_ids)
            steps = max(prompts.shape[-1], 1)
            checks.shaped("decoder_input_ids", prompts, (*batch, steps), "[*batch, prompt]")
        stored, length = self.generation_config, 1 if prompts is None else prompts.shape[-1]
        chosen = settings.choose(self.config, stored, options, length)
        sampling = settings.choose_sampling(chosen, {**stored, **options}, rng, rules, batch)
        prompts = self._check_prompts(prompts, chosen, batch, rules)
        ids = _generate(*nnx.split(self), tokens, prompts, sampling, chosen)
        ids = rules.guard(ids, is_portable=self._is_portable)
        if chosen.num_return_sequences == 1:
            return ids[..., 0, :]
        return jax.lax.collapse(ids, max(len(batch) - 1, 0), -1)

    @classmethod
    def from_pretrained(cls, name: Name, *, revision: str | None = None, **options: Any) -> Self:
        """Loads an LED that transformers or its authors saved. Dropout is off until `.train()`.

        Args:
            name: A folder, or an id on the Hugging Face Hub.
            revision: A branch, tag or commit on the Hub.
            **options: The constructor's keywords, and fields of the config to change. Token ids
                among them also go into `generation_config`. With a larger `vocab_size`, or fewer
                `encoder_layers` or `decoder_layers`, it keeps the words and the first layers that
                there are.
        """
        checkpoint = Checkpoint(name, revision)
        saved = pretrained.read_config(LEDConfig, checkpoint, led_fields)
        model = pretrained.build(cls, saved, _windows.cut(saved, "encoder_layers", options))
        tensors = led_tensors(checkpoint.tensors())
        if checkpoint.config["model_type"] == "bart":
            tensors = lengthened(tensors, saved.max_length)
        model._load(tensors, checkpoint, saved, options)
        return model

    @classmethod
    def from_bart(
        cls,
        name: Name,
        max_length: int | None = None,
        window: int | tuple[int, ...] | None = None,
        *,
        revision: str | None = None,
        **options: Any,
    ) -> Self:
        """Loads a BART as an LED, as the paper does. Other arguments are as in `from_pretrained`.

        The encoder's position embeddings are repeated up to `max_length`, and its global
        projections start as copies of the local ones. A text within `window` gets BART's results.

        By default `max_length` is 16,384, or the source's own if that is more, and `window` is 512,
        or the source's own if it has an `attention_window`.
        """
        checkpoint = Checkpoint(name, revision)
        saved = pretrained.read_config(LEDConfig, checkpoint, bart_fields)
        options["max_length"] = max(16384, saved.max_length) if max_length is None else max_length
        options |= {} if window is None else {"window": window}
        model = pretrained.build(cls, saved, _windows.cut(saved, "encoder_layers", options))
        tensors = lengthened(led_tensors(checkpoint.tensors()), model.config.max_length)
        model._load(tensors, checkpoint, saved, options)
        return model

    def save_pretrained(self, folder: Name) -> None:
        """Writes a checkpoint to `folder` that transformers and `from_pretrained` can load.

        It merges any adapters, keeps the config fields of the checkpoint that the model came from,
        and refuses what transformers cannot express. Whenever saving is interrupted or fails, the
        folder holds one whole checkpoint, the old or the new. Other files there stay.
        """

        def rebuild(stored: Mapping[str, Any]) -> LED:
            return LED(pretrained.config_from(LEDConfig, stored, led_fields), rngs=nnx.Rngs(0))

        model = merge_adapters(self)
        fields = saved_fields(_windows.as_in(self.config, self.encoder.layers))
        others = {_GENERATION: settings.with_token_ids(self.config, self.generation_config)}
        slots = functools.partial(led_slots, model)
        saving.save(model, folder, slots, fields, rebuild, others, settings.ONLY_FOR_GENERATING)

    def _load(
        self,
        tensors: Mapping[str, Any],
        source: Checkpoint,
        saved: LEDConfig,
        options: Mapping[str, Any],
    ) -> None:
        words = saved.vocab_size, self.config.vocab_size
        tensors = resizing.with_more_words(tensors, WORD_AXES, *words, source.name)
        tensors = {BIAS: np.zeros((1, self.config.vocab_size)), **tensors}
        unused = [name for name in tensors if OTHER_HEADS.fullmatch(name)]
        for side in ("encoder", "decoder"):
            layers = (getattr(config, f"{side}_layers") for config in (saved, self.config))
            tensors, later = resizing.with_first_layers(tensors, f"led.{side}.layers", *layers)
            unused += later
        pretrained.load(self, [*led_slots(self)], [], tensors, source, False, unused)
        own = source.optional(_GENERATION)
        given = {name: getattr(self.config, name) for name in settings.TOKEN_IDS if name in options}
        self.generation_config = (settings.within(source.config) if own is None else own) | given
        self._origin = saving.Origin.of(source.config)

    def _check(self, input_ids: Any, mask: Any, global_mask: Any) -> tuple[Tokens, Preconditions]:
        config, ids = self.config, check_ids("input_ids", input_ids)
        rules = Preconditions(ids.ndim - 1)
        rule = (
            f"input_ids has {{}} tokens, and the model has position embeddings for max_length="
            f"{config.max_length}. Truncate the text, or make a longer model with from_bart."
        )
        check_length(rules, ids, config.max_length, rule)
        is_real = check_flags(rules, "attention_mask", mask, ids.shape)
        is_global = check_flags(rules, "global_attention_mask", global_mask, ids.shape)
        ids = indices(rules, "input_ids", ids, config.vocab_size, is_real, config.pad_token_id)
        tokens = jax.tree.map(jnp.asarray, Tokens(ids, is_real, is_global))
        tokens.require_few_global(rules, config.max_global_tokens)
        return tokens, rules

    def _check_prompts(
        self, prompts: Any, chosen: settings.Settings, batch: checks.Shape, rules: Preconditions
    ) -> Array:
        name, start = "decoder_input_ids", chosen.decoder_start_token_id
        if prompts is None:
            return jnp.full((*batch, 1), start, jnp.int32)
        first = checks.widened(prompts)[..., 0]
        rule = f"{name} must begin with decoder_start_token_id={start}, got {{}}."
        rules.require(first == start, rule, first)
        return indices(rules, name, prompts, self.config.vocab_size, None, chosen.pad_token_id)

    def _words(self, ids: Array) -> Array:
        return look_up(self.words, ids, untrained=self.config.pad_token_id)

    def _encode(self, tokens: Tokens) -> Array:
        words, most = self._words(tokens.ids), self.config.max_global_tokens
        return self.encoder(self._recomputes, words, tokens.is_real, tokens, most)

    def _logits(self, x: Array) -> Array:
        return add_bias(self.words.attend(x), self.logits_bias)


@functools.partial(jax.jit, static_argnames=("graph", "chosen"))
def _generate(
    graph: Any,
    state: Any,
    tokens: Tokens,
    prompts: Array,
    sampling: Sampling | None,
    chosen: settings.Settings,
) -> Array:
    """Gives `[*batch, num_return_sequences, steps]`."""
    model = nnx.merge(graph, state, copy=True)
    model.eval()
    document = model._encode(tokens)
    # Every step reads the whole document, so tokens that devices split are gathered once.
    arrays = document, tokens.ids, tokens.is_real
    arrays = jax.tree.map(lambda x: gathered(x, tokens.ids.ndim - 1), arrays)
    decode = functools.partial(_decode, nnx.graphdef(model), chosen)
    with use_explicit_mesh(arrays):
        return with_auto_axes(decode, like=arrays[1])(state, (*arrays, prompts), sampling)


def _decode(
    graph: Any, chosen: settings.Settings, state: Any, arrays: Any, sampling: Sampling | None
) -> Array:
    model, batch = nnx.merge(graph, state, copy=True), arrays[1].shape[:-1]
    document, ids, is_real, prompts = jax.tree.map(
        lambda x: x.reshape(math.prod(batch), *x.shape[len(batch) :]), arrays
    )
    memories, steps = [], prompts.shape[1] - 1 + chosen.max_new_tokens
    for layer in model.decoder.layers:
        memories.append(layer.cross_attention.remember(document, is_real))
        layer.attention.init_cache(
            (len(ids), chosen.rows, steps, model.config.d_model), document.dtype
        )
    decoder_graph, caches, weights = nnx.split(model.decoder, nnx.Cache, ...)  # type: ignore[misc]

    def step(ids: Array, position: Array, caches: Any) -> tuple[Array, Any]:
        decoder = nnx.merge(decoder_graph, caches, weights, copy=True)
        x = decoder.embed(model._words(ids), position + jnp.arange(ids.shape[-1], dtype=jnp.int32))
        for layer, memory in zip(decoder.layers, memories, strict=True):
            x = layer.step(x, memory)
        return model._logits(x[:, :, -1]), nnx.state(decoder, nnx.Cache)

    texts = search(step, caches, ids, prompts, chosen, sampling)
    return texts.reshape(*batch, *texts.shape[1:])
