"""Hugging Face, SentencePiece and tiktoken tokenizers behind one interface, and faster engines for them."""
