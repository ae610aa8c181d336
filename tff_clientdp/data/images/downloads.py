"""Fetches a public data set once, and checks its files at every use."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from tff_clientdp.data.images import idx
from tff_clientdp.errors import InputError

CACHE_VARIABLE = "TFF_CLIENTDP_DATA"


@dataclass(frozen=True)
class Download:
    """`checksums` follow idx.FILE_NAMES, and are of unpacked content, so any gzip matches."""

    name: str
    mirrors: tuple[str, ...]
    checksums: tuple[str, ...]

    def fetch(self) -> list[Path]:
        """Returns the four files, and downloads those that the cache lacks."""
        import pooch  # on import it warns in notebooks that have no widgets

        cache = Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("tff-clientdp"))
        folder, paths = cache.expanduser() / self.name, []
        for name, checksum in zip(idx.FILE_NAMES, self.checksums, strict=True):
            path = idx.find_file(folder, name) or self._download(folder, f"{name}.gz", checksum)
            if not _matches(path, checksum):
                raise InputError(
                    f"{path} is not {self.name}'s {name}: its checksum differs. Delete it to have "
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
        raise InputError(
            f"Couldn't download {self.name}:\n{failures}"
            f"Put {', '.join(idx.FILE_NAMES)}, gzipped or not, in {folder} (the environment "
            f"variable {CACHE_VARIABLE} moves {folder.parent}), or give a folder that holds "
            "them as the data. The digits data set needs no download."
        )


def _matches(path: Path, checksum: str) -> bool:
    return hashlib.sha256(idx.unpack(path)).hexdigest() == checksum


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
)
DOWNLOADS = {download.name: download for download in (MNIST, FASHION_MNIST)}
