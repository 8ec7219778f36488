"""Dense definitions of the operations, for checking results at small sizes.

Each takes its operation's arguments, except `axis_name` and `backend`. They share argument checks
and the dropout hash with the operations, and no index arithmetic.
"""

from jax_attn.reference._halves import neighborhood_av, neighborhood_qk, windowed_av, windowed_qk
from jax_attn.reference._neighborhood import neighborhood_attention
from jax_attn.reference._self_referential import self_referential_attention
from jax_attn.reference._windowed import windowed_attention

__all__ = [
    "neighborhood_attention",
    "neighborhood_av",
    "neighborhood_qk",
    "self_referential_attention",
    "windowed_attention",
    "windowed_av",
    "windowed_qk",
]
