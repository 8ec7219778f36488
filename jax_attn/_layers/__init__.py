"""The Flax layers.

What a layer computes is a mixin that knows neither Flax API. The NNX class beside it, and its twin
in `jax_attn.linen`, add only their own way of holding options and parameters.
"""
