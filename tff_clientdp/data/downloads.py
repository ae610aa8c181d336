"""Fetches the public data sets once, checks their files at every use, and reads MNIST's format."""

import gzip
import hashlib
import math
import os
import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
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


CACHE_VARIABLE = "TFF_CLIENTDP_DATA"


def find_as_named(folder: Path, file: str) -> Path | None:
    """The file may have been unpacked."""
    paths = folder / file, folder / file.removesuffix(".gz")
    return next((path for path in paths if path.is_file()), None)


@dataclass(frozen=True)
class Download:
    """`checksums` are of the unpacked content, so any gzip of a file matches."""

    name: str
    mirrors: tuple[str, ...]
    checksums: tuple[str, ...]
    files: tuple[str, ...]
    find: Callable[[Path, str], Path | None] = find_as_named

    def fetch(self) -> list[Path]:
        """Returns the files, and downloads those that the cache lacks."""
        import pooch  # on import it warns in notebooks that have no widgets

        cache = Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("tff-clientdp"))
        folder, paths = cache.expanduser() / self.name, []
        for file, checksum in zip(self.files, self.checksums, strict=True):
            path = self.find(folder, file) or self._download(folder, file, checksum)
            if not _matches(path, checksum):
                raise InputError(
                    f"{path} is not {self.name}'s {file}: its checksum differs. Delete it to have "
                    "it downloaded again, or give its folder as the data to use it as it is."
                )
            paths.append(path)
        return paths

    def _download(self, folder: Path, file: str, checksum: str) -> Path:
        import pooch

        def checked(url: str, arrival: str, cache: pooch.Pooch) -> None:
            pooch.HTTPDownloader(timeout=30)(url, arrival, cache)
            if not _matches(Path(arrival), checksum):
                raise InputError("its checksum differs")

        failures = ""
        for mirror in self.mirrors:
            try:
                cache = pooch.create(folder, mirror, registry={file: None})
                return Path(cache.fetch(file, downloader=checked))
            except (OSError, InputError) as error:
                failures += f"  {mirror}{file}: {error}\n"
        files = ", ".join(self.files[:4]) + ", …" * (len(self.files) > 4)
        raise InputError(
            f"Couldn't download {self.name}:\n{failures}Put {files} in {folder} (the environment "
            f"variable {CACHE_VARIABLE} moves {folder.parent}), or give a folder that holds "
            "them as the data. The digits data set needs no download."
        )


def _matches(path: Path, checksum: str) -> bool:
    return hashlib.sha256(unpack(path)).hexdigest() == checksum


_FILES = tuple(f"{name}.gz" for name in FILE_NAMES)

MNIST = Download(
    "mnist",
    mirrors=(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
    ),
    checksums=(
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
    files=_FILES,
    find=find_file,
)
FASHION_MNIST = Download(
    "fashion-mnist",
    mirrors=(
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    ),
    checksums=(
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
    files=_FILES,
    find=find_file,
)
DOWNLOADS = {download.name: download for download in (MNIST, FASHION_MNIST)}
WRITERS = Download(
    "qmnist",
    mirrors=("https://raw.githubusercontent.com/facebookresearch/qmnist/master/",),
    checksums=(
        "bb1b6e1ec7b04fd5696f1ed50b5f58f8ef195118edd5c93c81783df9740b8ac5",
        "92d0ccb8c25f9c6534270fb4be7e1d24a1c6d315edfc8a638bfbd31c70f362dd",
    ),
    files=("qmnist-train-labels-idx2-int.gz", "qmnist-test-labels-idx2-int.gz"),
)
