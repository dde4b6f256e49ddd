"""The maps to recover: squares of values from 0, the slowest, to 1, the fastest."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

Map = NDArray[np.float64]


class PictureError(Exception):
    """A file cannot be read as a picture. The message is one line."""


def whirlpool(size: int) -> Map:
    """Returns a two-armed spiral, with a fast and a slow disc in opposite corners."""
    y, x = np.meshgrid(*2 * [np.linspace(-1, 1, size)], indexing="ij")
    radius, angle = np.hypot(x, y), np.arctan2(y, x)
    arms = np.tanh(3 * np.sin(2 * angle + 12 * radius)) * np.clip(8 * (0.9 - radius), 0, 1)
    fast, slow = np.hypot(x - 0.8, y + 0.8) < 0.12, np.hypot(x + 0.8, y - 0.8) < 0.12
    return np.asarray(0.5 + 0.5 * (arms + fast - slow))


def from_picture(path: Path, size: int) -> Map:
    """Returns the brightness of a picture's middle square, stretched to full contrast."""
    try:
        # Pillow warns of large pictures and of odd metadata, neither of which matters here.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            image.draft("RGB", (4 * size, 4 * size))
            brightness = _brightness(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        raise PictureError(f"Cannot read {path}: it is not a picture that Pillow knows") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error for a damaged file.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise PictureError(f"Cannot read {path}: {' '.join(cause.split())}") from None
    square = ImageOps.fit(Image.fromarray(brightness), (size, size), Image.Resampling.BILINEAR)
    return _stretch(np.asarray(square, np.float64))


def _brightness(image: Image.Image) -> NDArray[np.float32]:
    """Returns values from 0 to 1. Transparency becomes black or white, whichever contrasts more."""
    if image.mode == "F" or image.mode.startswith("I"):  # Converting would clip these to 8 bits.
        values = np.asarray(image, np.float64)
        visible = np.isfinite(values) & (values != image.info.get("transparency", np.nan))
        grey, opacity = np.zeros_like(values), visible.astype(np.float32)
        if visible.any():
            grey[visible] = _stretch(values[visible])
    else:
        colours = image.getchannel("L") if image.mode == "LAB" else image
        pair = np.asarray(colours.convert("RGBA").convert("LA"), np.float32) / 255
        grey, opacity = pair[..., 0], pair[..., 1]
    backdrop = float((grey * opacity).sum() < 0.5 * opacity.sum())
    return np.asarray(grey * opacity + backdrop * (1 - opacity), np.float32)


def _stretch(values: Map) -> Map:
    """Rescales to run from 0 to 1. A uniform picture gives zeros, unlike the first guess."""
    low, high = values.min(), values.max()
    if high - low <= 1e-6 * max(abs(low), abs(high)):
        return np.zeros_like(values)
    return np.asarray((values - low) / (high - low))
