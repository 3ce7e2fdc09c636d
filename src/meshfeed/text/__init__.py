"""Tokenizers, chat templates, packing and padding."""
