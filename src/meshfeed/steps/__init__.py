"""One module a step: shuffle, map, filter, mix, batch, cache."""
