"""Padded batches of examples of different sizes.

`batch` depends on no operation, so that the layers can take one. `lift` traces a function of one
example with symbolic sizes, and `interpreter` runs that trace on padded arrays, by the `rules`.
"""
