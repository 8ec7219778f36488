"""Reads PyTorch checkpoints: their files, configurations and weights."""
