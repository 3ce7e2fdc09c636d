"""Pools that compute blocks: threads, processes and Ray."""
