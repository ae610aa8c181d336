"""Fetches a public data set once, and checks its files at every use."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tff_clientdp.data.images.idx import unpack
from tff_clientdp.errors import InputError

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
