"""Every image that is no ordinary JPEG, through Pillow, and the conversions between numbers of channels."""

import io
from types import ModuleType
from typing import Any

import numpy as np

from meshfeed.core.errors import import_extra
from meshfeed.core.views import show
from meshfeed.image.images import TRUNCATED, BadImage, too_large
from meshfeed.image.windows import MOST_PIXELS

FORMATS = ("PNG", "WEBP", "JPEG", "BMP", "GIF", "TIFF", "PPM")  # some of Pillow's others run programs
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
ORIENTATION_TAG = 0x0112


def library() -> ModuleType:
    return import_extra("PIL.Image", extra="image", purpose="`decode_image`")


def decode(file: bytes, channels: int) -> tuple[np.ndarray, int]:
    """The first frame's pixels as they are stored, and their EXIF orientation."""
    pil = library()
    try:
        image = pil.open(io.BytesIO(file), formats=FORMATS)
    except pil.UnidentifiedImageError:
        raise BadImage(
            f"The data is truncated, or is no {', '.join(FORMATS[:-1])} or {FORMATS[-1]} image: "
            f"it has {len(file):,} bytes and begins with {show(file[:8])}."
        ) from None
    except (OSError, ValueError, pil.DecompressionBombError) as error:
        raise _unreadable(error) from error
    # Any library in the process can tell Pillow to accept truncated files.
    if image.format == "PNG" and file.rfind(b"\0\0\0\0IEND") < 0:
        raise BadImage(TRUNCATED)
    return pixels_of(image, channels)


def pixels_of(image: Any, channels: int) -> tuple[np.ndarray, int]:
    """`decode`, for an image that Pillow has opened."""
    if image.height * image.width > MOST_PIXELS:
        raise BadImage(too_large("The image", image.height, image.width))
    try:
        image.load()
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise _unreadable(error) from error
    if image.mode == "F" or not image.height * image.width:
        raise BadImage(f"The image has no 8-bit form: its mode is {image.mode} and its size {image.size}.")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
        wide = np.asarray(image).clip(0, 0xFFFF)
        pixels = with_channels(
            (wide >> 8 if wide.max() > 0xFF else wide).astype(np.uint8)[..., None], channels
        )
    else:
        # Pillow warns when a palette with transparency loses it in one step.
        direct = image.convert("RGBA") if image.mode == "P" and "transparency" in image.info else image
        pixels = np.asarray(direct if direct.mode == MODES[channels] else direct.convert(MODES[channels]))
    return pixels.reshape(image.height, image.width, channels), _orientation(image)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Convert the last axis as Pillow would, from grey, grey and alpha, RGB or RGBA."""
    found = pixels.shape[-1]
    if found == channels:
        return pixels
    out = np.empty((*pixels.shape[:-1], channels), np.uint8)
    if channels == 1 and found > 2:
        out[..., 0] = (pixels[..., :3] @ np.array([19595, 38470, 7471], np.uint32) + 0x8000) >> 16
    for channel in range(0 if channels == 1 and found > 2 else min(channels, 3)):
        out[..., channel] = pixels[..., channel if found > 2 else 0]
    if channels == 4:
        out[..., 3] = pixels[..., 1] if found == 2 else 0xFF
    return out


def _orientation(image: Any) -> int:
    try:
        orientation = image.getexif().get(ORIENTATION_TAG)
    except Exception:  # damaged metadata fails in many ways, and says nothing against the pixels
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _unreadable(error: Exception) -> BadImage:
    if isinstance(error, library().DecompressionBombError):
        return BadImage(f"The image is past the limit on pixels. {error}")
    return BadImage(f"The image is truncated or damaged ({error}).")
