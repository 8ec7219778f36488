"""Longformer, NAT and DiNAT, and SRWM in Flax NNX. They read their PyTorch checkpoints."""

from jax_attn.models._configs import LongformerConfig, NATConfig
from jax_attn.models._longformer import (
    Longformer,
    LongformerForMaskedLM,
    LongformerForQuestionAnswering,
    LongformerForSequenceClassification,
)
from jax_attn.models._nat import NAT
from jax_attn.models._srwm import SRWM, SRWMBlock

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
