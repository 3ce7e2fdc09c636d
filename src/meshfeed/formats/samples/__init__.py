"""Formats with a file for each sample: WebDataset archives and image folders."""
