"""The encoder under every head, and its loading from and saving for transformers."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, Shaped

from jax_attn._core import checks
from jax_attn._core.keywords import names_our_keywords
from jax_attn._dispatch.calls import BackendName
from jax_attn._layers.adapters import merge_adapters
from jax_attn.models import _windows
from jax_attn.models._checkpoints import pretrained, resizing, saving, weights
from jax_attn.models._checkpoints.files import Checkpoint, Name
from jax_attn.models._encoder_layer import EncoderLayer
from jax_attn.models._longformer.config import (
    LongformerConfig,
    longformer_fields,
    roberta_fields,
    saved_fields,
)
from jax_attn.models._longformer.inputs import Embeddings, Inputs, check_inputs
from jax_attn.models._longformer.weights import (
    IDLE_BIAS,
    LONGFORMER_HEADS,
    WORD_AXES,
    lengthened,
    longformer_encoder,
    longformer_tensors,
)
from jax_attn.models._parts import Parts, normal
from jax_attn.models._remat import run_block


class LongformerBase(nnx.Module):
    """The encoder, to which a subclass may add a head."""

    _ARCHITECTURE: ClassVar[str]  # transformers' class
    _HAS_LABELS: ClassVar[bool] = False
    _TAKES_SEGMENTS: ClassVar[bool] = True
    _DEFAULT_GLOBAL_TOKENS: ClassVar[int | None] = None  # in one document, where that is known

    @names_our_keywords
    def __init__(
        self,
        config: LongformerConfig,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        backend: BackendName | None = None,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, LongformerConfig):
            raise TypeError(f"config must be jax_attn's LongformerConfig, got {type(config)}.")
        self.config, self._is_portable = config, backend == "xla"
        self._recomputes, self._origin = checks.flag("remat", remat), saving.Origin()
        start = normal(config.initializer_range)
        parts = Parts(dtype, param_dtype, backend, rngs, start, config.layer_norm_eps)
        self.embeddings = Embeddings(config, parts)
        self.layers = nnx.List(
            [EncoderLayer(config._sizes(), *pattern, parts) for pattern in config._patterns()]
        )
        self._add_head(parts)

    @names_our_keywords
    def __call__(
        self,
        input_ids: Int[ArrayLike, "*batch length"] | None = None,
        attention_mask: Shaped[ArrayLike, "*batch length"] | None = None,
        global_attention_mask: Shaped[ArrayLike, "*batch length"] | None = None,
        *,
        token_type_ids: Int[ArrayLike, "*#batch length"] | None = None,
        inputs_embeds: Float[ArrayLike, "*batch length hidden_size"] | None = None,
        position_ids: Int[ArrayLike, "*#batch length"] | None = None,
        segment_ids: Int[ArrayLike, "*batch length"] | None = None,
        return_hidden_states: bool = False,
    ) -> Any:
        """Runs the encoder and the head on token ids, of any length up to `config.max_length`.

        Args:
            attention_mask: 1 or True for real tokens. The padding's other inputs may be anything.
            global_attention_mask: 1 or True for global tokens. Each class has its own default.
            inputs_embeds: Word embeddings, in place of `input_ids`.
            position_ids: Rows of the position embeddings. By default they count real tokens from
                `pad_token_id + 1`.
            segment_ids: Packs documents into a row. Each has its own positions and global tokens,
                sees no other, and may have `max_length` tokens.
            return_hidden_states: Also return a tuple of the embeddings and each layer's output.
        """
        if segment_ids is not None and not self._TAKES_SEGMENTS:
            raise ValueError(
                f"{type(self).__name__} takes no segment_ids, since it gives one logit for each "
                "row. Give each choice a row of its own."
            )
        inputs = check_inputs(
            self.config,
            input_ids,
            attention_mask,
            global_attention_mask,
            token_type_ids,
            inputs_embeds,
            position_ids,
            segment_ids,
        )
        tokens, most = inputs.tokens, self.config.max_global_tokens
        is_known = tokens.is_global is None and segment_ids is None
        if tokens.is_global is None:
            tokens = tokens._replace(is_global=self._default_globals(inputs))
        tokens.require_few_global(inputs.rules, most)
        most = (is_known and self._DEFAULT_GLOBAL_TOKENS) or most
        states = [self.embeddings(inputs)]
        for layer in self.layers:
            states.append(run_block(self._recomputes, layer, states[-1], tokens, most))
        result = self._apply_head(states[-1], inputs)
        if checks.flag("return_hidden_states", return_hidden_states):
            result = result, tuple(states)
        return inputs.rules.guard(result, is_portable=self._is_portable)

    @classmethod
    def from_pretrained(cls, name: Name, *, revision: str | None = None, **options: Any) -> Self:
        """Loads a Longformer that transformers or its authors' own code saved.

        Dropout is off until `.train()`. A head that the checkpoint lacks is newly initialised, with
        a warning. Another warning names the weights left unused, such as another task's head.

        Args:
            name: A folder, or an id on the Hugging Face Hub.
            revision: A branch, tag or commit on the Hub.
            **options: The constructor's keywords, and fields of the config to change, such as
                `num_labels`, `window` or `dilation`. With a larger `vocab_size` or fewer
                `num_hidden_layers`, it keeps the words and the first layers that there are.
        """
        checkpoint = Checkpoint(name, revision)
        saved = pretrained.read_config(LongformerConfig, checkpoint, longformer_fields)
        model = pretrained.build(cls, saved, _windows.cut(saved, "num_hidden_layers", options))
        tensors = longformer_tensors(checkpoint.tensors(), model.config.tie_word_embeddings)
        model._load(tensors, checkpoint, saved)
        return model

    @classmethod
    def from_roberta(
        cls,
        name: Name,
        max_length: int | None = None,
        window: int | tuple[int, ...] | None = None,
        *,
        revision: str | None = None,
        **options: Any,
    ) -> Self:
        """Loads a RoBERTa as a Longformer. The other arguments are as in `from_pretrained`.

        As in the paper, position embeddings repeat up to `max_length`, and global projections copy
        the local ones. On a text within `window`, real tokens get RoBERTa's own results.

        By default `max_length` is 4,096, or the source's own if that is more, and `window` is 256,
        or the source's own if it has an `attention_window`.
        """
        checkpoint = Checkpoint(name, revision)
        saved = pretrained.read_config(LongformerConfig, checkpoint, roberta_fields)
        options["max_length"] = max(4096, saved.max_length) if max_length is None else max_length
        options |= {} if window is None else {"window": window}
        model = pretrained.build(cls, saved, _windows.cut(saved, "num_hidden_layers", options))
        tensors = longformer_tensors(checkpoint.tensors(), model.config.tie_word_embeddings)
        tensors = lengthened(tensors, saved.pad_token_id + 1, model.config.max_length)
        model._load(tensors, checkpoint, saved)
        return model

    def save_pretrained(self, folder: Name) -> None:
        """Writes a checkpoint that `from_pretrained` and transformers' class of this name can load.

        It merges any adapters, keeps the config fields and the pooler of the checkpoint that the
        model came from, and refuses what transformers cannot express. Whenever saving is
        interrupted or fails, the folder holds one whole checkpoint, the old or the new. Other files
        there stay.
        """
        model = merge_adapters(self)

        def slots() -> list[weights.Slot]:
            body = [*longformer_encoder(model), *model._pooler_slots()]
            return [*weights.prefixed(self._prefix(), body), *model._saved_head()]

        def rebuild(stored: Mapping[str, Any]) -> Any:
            config = pretrained.config_from(LongformerConfig, stored, longformer_fields)
            return pretrained.own_class(self)(config, **self._head_options(), rngs=nnx.Rngs(0))

        saving.save(model, folder, slots, model._saved_fields(), rebuild)

    def _head_options(self) -> dict[str, Any]:
        return {}

    def _prefix(self) -> str:
        return "" if self._ARCHITECTURE == "LongformerModel" else "longformer."

    def _saved_fields(self) -> dict[str, Any]:
        fields = saved_fields(_windows.as_in(self.config, self.layers))
        return fields | {"architectures": [self._ARCHITECTURE]}

    def _load(
        self, tensors: Mapping[str, Any], source: Checkpoint, saved: LongformerConfig
    ) -> None:
        has_other_labels = self.config.num_labels != saved.num_labels
        if has_other_labels and not self._HAS_LABELS:
            raise TypeError(f"num_labels means nothing to a {type(self).__name__}.")
        words = saved.vocab_size, self.config.vocab_size
        tensors = resizing.with_more_words(tensors, WORD_AXES, *words, source.name)
        layers = saved.num_hidden_layers, self.config.num_hidden_layers
        tensors, later = resizing.with_first_layers(tensors, "encoder.layer", *layers)
        heads = [[*self._pooler_slots()], [*self._head_slots()]]
        own = weights.shapes_of(slot for head in heads for slot in head)
        width = self.config.hidden_size
        pooler = {"pooler.dense.weight": (width, width), "pooler.dense.bias": (width,)}
        spare = {
            name: tensors[name]
            for name, shape in pooler.items()
            if name not in own and np.shape(tensors.get(name, ())) == shape
        }
        idle = tensors.get(IDLE_BIAS) if "lm_head.bias" in own else None
        tensors = {name: x for name, x in tensors.items() if name not in (*spare, IDLE_BIAS)}
        unused = [name for name in tensors if name not in own and LONGFORMER_HEADS.fullmatch(name)]
        body = [*longformer_encoder(self)]
        pretrained.load(self, body, heads, tensors, source, has_other_labels, unused + later)
        spare = {self._prefix() + name: x for name, x in spare.items()}
        spare |= {} if idle is None else {"lm_head.bias": idle}
        self._origin = saving.Origin.of(source.config, spare)

    def _add_head(self, parts: Parts) -> None:
        pass

    def _default_globals(self, inputs: Inputs) -> Array | None:
        return None

    def _apply_head(self, x: Array, inputs: Inputs) -> Any:
        return x

    def _pooler_slots(self) -> Iterator[weights.Slot]:
        if hasattr(self, "pooler"):
            yield from weights.linear("pooler.dense", self.pooler)

    def _head_slots(self) -> Iterator[weights.Slot]:
        return iter(())

    def _saved_head(self) -> Iterator[weights.Slot]:
        return self._head_slots()
