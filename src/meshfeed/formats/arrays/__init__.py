"""Formats of raw numbers: NumPy files, Megatron's and flat token files."""
