"""The protocol of a group of images whose sizes are known, and the group that is already pixels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from meshfeed.image.resample import resample
from meshfeed.image.windows import MOST_PIXELS, Windows

TRUNCATED = "The image is truncated: its data ends before its pixels do."


class BadImage(Exception):
    """One image cannot be used, and `on_error` decides what follows."""


def too_large(what: str, height: int, width: int) -> str:
    return f"{what} is {height:,} high and {width:,} wide, past the limit of {MOST_PIXELS:,} pixels."


@dataclass
class Images(ABC):
    """Some rows of a column."""

    rows: np.ndarray
    sizes: np.ndarray  # (height, width), as stored
    orientations: np.ndarray  # EXIF's, from 1 to 8

    @abstractmethod
    def draw(
        self, chosen: np.ndarray, windows: Windows, targets: np.ndarray, channels: int
    ) -> dict[int, str]:
        """Write the chosen images' windows to the addresses `targets`. Returns what went wrong, by row."""


@dataclass
class Pixels(Images):
    """Contiguous uint8 images with the right number of channels, read where they lie."""

    addresses: np.ndarray
    owner: Any  # keeps the memory alive

    @classmethod
    def of_stack(cls, stack: np.ndarray) -> Self:
        """From one array of shape (images, height, width, channels)."""
        stack = stack if stack[0].flags.c_contiguous else np.ascontiguousarray(stack)
        rows = np.arange(len(stack))
        sizes = np.full((len(stack), 2), stack.shape[1:3])
        return cls(rows, sizes, np.ones_like(rows), stack.ctypes.data + rows * stack.strides[0], stack)

    @classmethod
    def of_list(cls, rows: Sequence[int], arrays: Sequence[np.ndarray], orientations: Sequence[int]) -> Self:
        arrays = list(map(np.ascontiguousarray, arrays))
        sizes = np.array([array.shape[:2] for array in arrays])
        return cls(np.array(rows), sizes, np.array(orientations), addresses_of(arrays), arrays)

    def draw(
        self, chosen: np.ndarray, windows: Windows, targets: np.ndarray, channels: int
    ) -> dict[int, str]:
        resample(self.addresses[chosen], self.sizes[chosen], windows, targets, channels)
        return {}


def addresses_of(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([array.ctypes.data for array in arrays], np.int64)
