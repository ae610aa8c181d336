"""Opens a file that may be compressed, as the ending of its name says."""

import bz2
import contextlib
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any

from tff_clientdp.data.tables.formats.request import check_size
from tff_clientdp.errors import InputError

_STREAMS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
PACKED = (*_STREAMS, ".zip")


def unpacked_name(path: PurePath) -> PurePath:
    return path.with_suffix("") if path.suffix.lower() in PACKED else path


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    """Yields the content, and the ending in lower case that says its format."""
    packing, inner = path.suffix.lower(), unpacked_name(path)
    try:
        with contextlib.ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if packing == ".zip":
                file = _only_member(stack.enter_context(zipfile.ZipFile(file)), path)
                inner = PurePath(file.name)
            elif packing in _STREAMS:
                file = _STREAMS[packing](file)
            if packing in PACKED:
                file = io.BufferedReader(_Bounded(stack.enter_context(file), str(path)))
            yield file, inner.suffix.lower()
    except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} can't be read: {reason}.") from None


def seekable(file: IO[bytes]) -> IO[bytes]:
    return file if file.seekable() else io.BytesIO(file.read())


def _only_member(archive: zipfile.ZipFile, path: Path) -> IO[bytes]:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not PurePath(member.filename).name.startswith(".")
    ]
    if len(members) != 1:
        raise InputError(
            f"{path} holds {len(members):,} files, not one. Unpack it, and give one of them, or "
            "their folder if each is a client's."
        )
    try:
        return archive.open(members[0])
    except RuntimeError:
        raise InputError(f"{path} needs a password, or another unpacker. Unpack it.") from None


class _Bounded(io.RawIOBase):
    """Refuses a stream as soon as it passes the limit."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self._name, self._count = stream, name, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read(len(buffer))
        self._count += len(chunk)
        check_size(self._name, unpacked=self._count)
        buffer[: len(chunk)] = chunk
        return len(chunk)
