"""A site's signing key. Both of its files are PEM, as OpenSSL reads them."""

import contextlib
import hashlib
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tff_clientdp.errors import InputError
from tff_clientdp.runs.storage.folder import make_folder, write_atomically
from tff_clientdp.runs.storage.records import as_path

_PEM = serialization.Encoding.PEM


def site_key(out: str | Path) -> Path:
    """Writes a site's secret key to `out`, and its public key to `out` with `.pub` added.

    The file's name becomes the site's name. Send the public key to whoever makes the plan.

    Returns:
        The path of the public key.
    """
    secret = as_path("out", out)
    public, key = secret.with_name(f"{secret.name}.pub"), Ed25519PrivateKey.generate()
    for path in filter(Path.exists, (secret, public)):
        raise InputError(f"{path} exists, and a key is never replaced. Choose another name.")
    make_folder(secret.parent)
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    write_atomically(secret, key.private_bytes(_PEM, *plain), mode=0o600)
    shared = key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    write_atomically(public, shared)
    return public


def read_secret(path: Path) -> Ed25519PrivateKey:
    content = _read(path)
    with contextlib.suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_private_key(content, None), Ed25519PrivateKey):
            return key
    raise InputError(f"{path} is no secret key. Give the file without .pub that site key wrote.")


def read_public(path: Path) -> bytes:
    content = _read(path)
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_public_key(content), Ed25519PublicKey):
            return key.public_bytes_raw()
    raise InputError(f"{path} is no public key. Give the .pub file that site key wrote.")


def fingerprint(public: bytes) -> str:
    """It is long enough for people to compare keys by."""
    return hashlib.sha256(public).hexdigest()[:32]


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"There is no key file {path}.")
    return path.read_bytes()
