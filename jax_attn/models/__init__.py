"""Longformer, NAT and DiNAT, and SRWM in Flax NNX. They read their PyTorch checkpoints."""

from jax_attn.models._longformer.config import LongformerConfig
from jax_attn.models._longformer.model import (
    Longformer,
    LongformerForMaskedLM,
    LongformerForQuestionAnswering,
    LongformerForSequenceClassification,
)
from jax_attn.models._nat.config import NATConfig
from jax_attn.models._nat.model import NAT
from jax_attn.models._srwm.model import SRWM, SRWMBlock

__all__ = [
    "NAT",
    "SRWM",
    "Longformer",
    "LongformerConfig",
    "LongformerForMaskedLM",
    "LongformerForQuestionAnswering",
    "LongformerForSequenceClassification",
    "NATConfig",
    "SRWMBlock",
]
