"""`Dataset.cache`: rows stored on disk, field by field, and mapped back. docs/cache.md has the format."""
