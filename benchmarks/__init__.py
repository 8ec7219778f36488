"""Speed and memory of jax_attn on this machine. Run `python -m benchmarks --help`."""
