"""File formats, and the storage and indexes beneath them."""
