"""Longformer (Beltagy, Peters and Cohan, 2020)."""
