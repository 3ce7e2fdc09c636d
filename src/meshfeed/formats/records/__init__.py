"""Formats of serialized records: TFRecord, ArrayRecord and prepared TFDS folders."""
