"""Windows: which part of each source image becomes the output, at what size and which way round.

Steps only move windows. Pixels are touched once, afterwards, which is what fuses them into the decode.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

MOST_PIXELS = 178_956_970  # in a file or a result; Pillow refuses files past the same number

# Along each axis, output pixel i of SIZE covers the source from START + i * STEP to START + (i + 1) * STEP.
# A negative STEP mirrors. The filter reads only source pixels from LOW up to HIGH.
START, STEP, SIZE, LOW, HIGH = range(5)

# By EXIF orientation: the upright axes that run backwards in the file. From 5 on, the axes also swap.
_MIRRORED = np.array([(0, 0), (0, 0), (0, 1), (1, 1), (1, 0), (0, 0), (0, 1), (1, 1), (1, 0)], bool)
FIRST_TURNED = 5


@dataclass(frozen=True)
class Windows:
    """One window an image. Every array of pairs here is (vertical, horizontal)."""

    axes: np.ndarray  # float64, (images, 2, 5)
    turned: np.ndarray  # bool: the output's rows are the source's columns

    @classmethod
    def whole(cls, sizes: np.ndarray) -> Self:
        axes = np.zeros((len(sizes), 2, 5))
        axes[..., STEP], axes[..., SIZE], axes[..., HIGH] = 1, sizes, sizes
        return cls(axes, np.zeros(len(sizes), bool))

    @property
    def sizes(self) -> np.ndarray:
        return self.axes[..., SIZE]

    def take(self, indices: np.ndarray | slice) -> Self:
        return type(self)(self.axes[indices], self.turned[indices])

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest source coordinate that the output covers."""
        start = self.axes[..., START]
        stop = start + self.axes[..., STEP] * self.sizes
        return np.minimum(start, stop), np.maximum(start, stop)

    def crop(self, corners: np.ndarray, sizes: np.ndarray | tuple[int, int]) -> None:
        self.axes[..., START] += corners * self.axes[..., STEP]
        self.axes[..., SIZE] = sizes

    def resize(self, sizes: np.ndarray | tuple[int, int]) -> None:
        """A window is resized once at most, since two filters in a row are not one filter."""
        self.axes[..., LOW], self.axes[..., HIGH] = self.edges()
        self.axes[..., STEP] *= self.sizes / sizes
        self.axes[..., SIZE] = sizes

    def mirror(self, which: np.ndarray) -> None:
        self.axes[..., START] += which * self.axes[..., STEP] * self.sizes
        self.axes[..., STEP] *= 1 - 2 * which

    def unorient(self, orientations: np.ndarray, upright_sizes: np.ndarray) -> None:
        """Turn windows on the upright images into windows on the images as they are stored."""
        axes, mirrored = self.axes, _MIRRORED[orientations]
        chosen, extents = axes[mirrored], upright_sizes[mirrored, None]
        chosen[:, [START, LOW, HIGH]] = extents - chosen[:, [START, HIGH, LOW]]
        chosen[:, STEP] *= -1
        axes[mirrored] = chosen
        self.turned[:] = orientations >= FIRST_TURNED
        axes[self.turned] = axes[self.turned, ::-1]

    def on_parts(self, corners: np.ndarray, shrinks: np.ndarray) -> Self:
        """The same windows, on parts that begin at `corners` and are `shrinks` times smaller."""
        axes = self.axes.copy()
        axes[..., [START, LOW, HIGH]] -= corners[..., None]
        axes[..., [START, STEP, LOW, HIGH]] /= shrinks[:, None, None]
        return type(self)(axes, self.turned)
