"""Reads PyTorch checkpoints: their files, configurations and names of weights."""
