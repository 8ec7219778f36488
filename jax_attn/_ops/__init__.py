"""The public operations: their signatures, documentation and argument checks."""
