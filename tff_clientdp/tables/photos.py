"""Reads JPEG and PNG files into pixels, one at a time, as a model's own preprocessing asks."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tff_clientdp.errors import InputError

PHOTO = re.compile(r"(?i)\.(jpe?g|png)$")
MAX_BYTES, MAX_PIXELS = 2**28, 150_000_000
# A JPEG is decoded at a smaller size, but at no less than this many times the one that is wanted.
_HEADROOM = 3


def photos_under(folder: Path) -> Iterator[Path]:
    """Yields them in order, but for hidden ones. It follows no link to a folder."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, n) for n in sorted(files) if PHOTO.search(n) and n[0] != ".")


def content_of(path: str) -> bytes:
    """Returns none for a file that is absent, unreadable or too large."""
    try:
        is_fit = os.path.isfile(path) and os.path.getsize(path) <= MAX_BYTES
        return Path(path).read_bytes() if is_fit else b""
    except (OSError, ValueError):
        return b""


@dataclass(frozen=True)
class Preprocessing:
    """An image is resized, cut to its centre, and then scaled.

    Attributes:
        size: The height and width after resizing, or only the shorter edge's length.
        crop: The height and width of the result.
    """

    size: tuple[int, int] | int
    crop: tuple[int, int]
    resample: int = Image.Resampling.BICUBIC
    factor: float = 1 / 255
    mean: Any = 0.0
    deviation: Any = 1.0

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Preprocessing:
        """Takes a model's `preprocessor_config.json`."""
        size, is_cut = config.get("size"), config.get("do_center_crop")
        edge = size.get("shortest_edge") if isinstance(size, Mapping) else size
        if edge and (share := config.get("crop_pct")):
            # ConvNeXT's rule, which ResNets follow too.
            size, crop = int(edge / share) if edge < 384 else (edge, edge), (edge, edge)
        elif is_cut:
            size, crop = edge or _sides(size), _sides(config.get("crop_size"))
        else:
            size = crop = _sides(size)
        scaling = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else ()
        factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        return cls(size, crop, config.get("resample", Image.Resampling.BILINEAR), factor, *scaling)

    def __call__(self, content: bytes) -> np.ndarray | None:
        """Returns height × width × 3 float32 values, or None for a broken or oversized image."""
        try:
            image: Image.Image = Image.open(io.BytesIO(content), formats=("JPEG", "PNG"))
            if image.width * image.height > MAX_PIXELS:
                return None
            image.draft("RGB", (_HEADROOM * int(np.max(self.size)),) * 2)
            image = self._resized(_as_rgb(ImageOps.exif_transpose(image)))
        except MemoryError:
            raise
        except Exception:  # A damaged file can raise nearly anything in a decoder.
            return None
        pixels = (np.asarray(image) * self.factor - np.array(self.mean)) / np.array(self.deviation)
        return pixels.astype(np.float32)

    def _resized(self, image: Image.Image) -> Image.Image:
        """It resizes only the part that is kept, so a long strip takes no more memory."""
        sides = np.array([image.height, image.width])
        whole = (
            sides * self.size // sides.min() if isinstance(self.size, int) else np.array(self.size)
        )
        start = np.maximum(whole - self.crop, 0) // 2
        (top, left), (bottom, right) = (
            np.minimum(each, whole) * sides / whole for each in (start, start + self.crop)
        )
        return image.resize(self.crop[::-1], self.resample, (left, top, right, bottom))


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, Mapping) and {"height", "width"} <= size.keys():
        return size["height"], size["width"]
    if not isinstance(size, int):
        raise InputError("The image encoder's preprocessor_config.json gives no fixed size.")
    return size, size


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would cut 16 bits off at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")
