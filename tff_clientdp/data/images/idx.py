"""Reads MNIST's file format, IDX, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from tff_clientdp.errors import InputError

MAX_BYTES = 2**31
FILE_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES_MAGIC = b"\0\0\x08"

LabelledImages = tuple[np.ndarray, np.ndarray]


def find_file(folder: Path, name: str) -> Path | None:
    """Returns the file in `folder` that is `name`, one of FILE_NAMES, in any usual spelling."""
    split, content = name.split("-")[:2]
    split = "(t10k|test)" if split == "t10k" else split
    pattern = re.compile(rf"([^.].*[-_.])?{split}[-_.]{content}([-_.](idx\d?|ubyte|gz))+", re.I)
    found = sorted(p for p in folder.glob("*") if pattern.fullmatch(p.name) and p.is_file())
    if len({path.name.removesuffix(".gz") for path in found}) > 1:
        names = ", ".join(path.name for path in found)
        raise InputError(f"{folder} holds more than one {name}: {names}. Keep one of them.")
    return found[0] if found else None


def find_files(folder: Path) -> list[Path]:
    found = {name: find_file(folder, name) for name in FILE_NAMES}
    if missing := [name for name, path in found.items() if path is None]:
        raise InputError(
            f"{folder} lacks {', '.join(missing)}. A folder of images needs all four IDX files, "
            "gzipped or not."
        )
    return [path for path in found.values() if path]


def unpack(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            gzipped = file.peek(2).startswith(_GZIP_MAGIC)
            content = (gzip.GzipFile(fileobj=file) if gzipped else file).read(MAX_BYTES + 1)
    except EOFError:
        raise InputError(f"{path} is truncated: its gzip stream ends early. Replace it.") from None
    except (OSError, zlib.error) as error:
        raise InputError(f"{path} can't be read: {error}. Replace it.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_BYTES:,} bytes.")
    return content


def read_array(path: Path, dimensions: int) -> np.ndarray:
    content, header = unpack(path), 4 + 4 * dimensions
    if len(content) < header:
        raise InputError(f"{path} is empty or truncated inside its header. Replace it.")
    if not content.startswith(_UNSIGNED_BYTES_MAGIC):
        raise InputError(f"{path} is not an IDX file of unsigned bytes. Replace it.")
    if content[3] != dimensions:
        raise InputError(
            f"{path} has {content[3]} dimensions where {dimensions} are expected. "
            "Are the images and the labels swapped?"
        )
    shape = struct.unpack_from(f">{dimensions}I", content, 4)
    promised, held = math.prod(shape), len(content) - header
    if held != promised:
        raise InputError(
            f"{path} is {'truncated' if held < promised else 'too long'}: its header promises "
            f"{promised:,} values and it holds {held:,}. Replace it."
        )
    if not promised:
        raise InputError(f"{path} holds no examples.")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def read_examples(images_path: Path, labels_path: Path) -> LabelledImages:
    images, labels = read_array(images_path, 3), read_array(labels_path, 1)
    if len(images) != len(labels):
        raise InputError(
            f"{images_path} holds {len(images):,} images, but {labels_path} holds "
            f"{len(labels):,} labels. Use files of one data set."
        )
    return np.divide(images[..., np.newaxis], 255, dtype=np.float32), labels


def read_splits(paths: list[Path]) -> tuple[LabelledImages, LabelledImages]:
    """Returns the training and the test examples, from files in the order of FILE_NAMES."""
    train, test = read_examples(*paths[:2]), read_examples(*paths[2:])
    if train[0].shape[1:] != test[0].shape[1:]:
        raise InputError(
            f"The images of {paths[0]} have the size {train[0].shape[1:3]}, but those of "
            f"{paths[2]} have {test[0].shape[1:3]}. Use files of one data set."
        )
    return train, test
