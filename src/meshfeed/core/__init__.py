"""Blocks and columns, permutations and seeds, the step protocol, errors."""
