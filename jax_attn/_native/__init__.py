"""Loads the extension modules, and emits their custom calls."""
