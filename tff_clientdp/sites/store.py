"""The exchange: a folder or an S3 address that all sites reach. Nothing in it is trusted."""

import contextlib
import secrets
from pathlib import Path
from urllib.parse import urlsplit

from pyarrow import ArrowInvalid, fs

from tff_clientdp.errors import InputError


def checked_address(address: str | Path) -> str:
    """Returns an S3 address as it is, and a folder as an absolute path."""
    if "://" not in str(address):
        return str(Path(address).expanduser().absolute())
    parts = urlsplit(str(address))
    if parts.scheme != "s3" or not parts.netloc:
        raise InputError("The exchange is a folder, or an address such as s3://bucket/folder.")
    if "@" in parts.netloc:
        raise InputError(
            "Keep the credentials out of the exchange's address. Each site sets its own, as "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return str(address)


class Store:
    """Holds one folder for each step. Every method raises `OSError` while it can't be reached."""

    def __init__(self, address: str) -> None:
        self.address = address
        try:
            self._files, root = (
                fs.FileSystem.from_uri(address)
                if "://" in address
                else (fs.LocalFileSystem(), address)
            )
        except ArrowInvalid as error:
            raise InputError(f"The exchange's address is wrong: {error}") from None
        self._root = root.rstrip("/")

    def names(self, step: int) -> set[str]:
        try:
            found = self._files.get_file_info(
                fs.FileSelector(self._path(step), allow_not_found=True)
            )
        except FileNotFoundError:
            # Arrow raises this after all if another site makes the folder while it looks.
            return set()
        return {each.base_name for each in found if not each.base_name.startswith(".")}

    def read(self, step: int, name: str, most: int) -> bytes:
        with self._files.open_input_stream(self._path(step, name), compression=None) as stream:
            return stream.read(most)

    def write(self, step: int, name: str, content: bytes) -> None:
        """A reader sees all of it or none."""
        # S3 shows an object only once it is whole.
        is_folder = self._files.type_name == "local"
        first = self._path(step, f".{secrets.token_hex(8)}" if is_folder else name)
        if is_folder:
            self._files.create_dir(self._path(step))
        with self._files.open_output_stream(first, compression=None) as stream:
            stream.write(content)
        if is_folder:
            self._files.move(first, self._path(step, name))

    def delete(self, step: int, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.delete_file(self._path(step, name))

    def _path(self, step: int, *name: str) -> str:
        return "/".join([self._root, f"{step:06}", *name])
