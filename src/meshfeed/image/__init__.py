"""The steps that `Dataset.decode_image` fuses into the decode."""

from meshfeed.image.steps import center_crop, random_flip, random_resized_crop, resize

__all__ = ["center_crop", "random_flip", "random_resized_crop", "resize"]
