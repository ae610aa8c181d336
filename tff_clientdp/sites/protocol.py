"""The secure sum among sites. docs/explanation/sites.md states its threat model and its proof.

In each step every site posts one signed message, and waits for those of all the others. Step 0 is
a greeting, with a fresh key for this run. Each later message holds a share under masks that cancel
only in the sum of all, and the hash of all messages so far, which is the history.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tff_clientdp.errors import InterruptionError
from tff_clientdp.privacy.mechanisms.sites import Request

# It keeps a signature or a mask from serving any other purpose or format.
_CONTEXT = b"tff_clientdp sites 1\0"
_SIGNATURE_BYTES = 64
_WORD = np.dtype("<u8")


class Fault(InterruptionError):
    """A message that no honest site and store would give. The text holds nothing of any record."""


class Message(msgspec.Struct, array_like=True, frozen=True):
    """`request` is what the sender worked out, and `payload` its masked share or its greeting."""

    step: int
    history: bytes
    request: bytes
    payload: bytes


def signed(key: Ed25519PrivateKey, message: Message) -> bytes:
    content = msgspec.msgpack.encode(message)
    return key.sign(_CONTEXT + content) + content


def opened(public: bytes, sender: str, step: int, posted: bytes) -> Message:
    """Returns a message that its sender signed for this step."""
    signature, content = posted[:_SIGNATURE_BYTES], posted[_SIGNATURE_BYTES:]
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, _CONTEXT + content)
        message: Message = msgspec.msgpack.decode(content, type=Message)
    except (InvalidSignature, msgspec.DecodeError):
        raise Fault(
            f"The message of {sender} in step {step} was changed, or isn't signed by that site."
        ) from None
    if message.step != step:
        raise Fault(
            f"The message of {sender} in step {step} is that of step {message.step}, replayed or "
            "out of order."
        )
    return message


def digest(posted: bytes) -> bytes:
    hashed = hashes.Hash(hashes.SHA256())
    hashed.update(posted)
    return hashed.finalize()


def next_history(history: bytes, digests: Iterable[bytes]) -> bytes:
    """Takes those of one step's messages, in the plan's order. The first is the plan's hash."""
    return digest(history + b"".join(digests))


class Masks:
    """One site's masks. It shares a secret with each other site, by their keys for this run."""

    def __init__(self, own: X25519PrivateKey, place: int, keys: Sequence[bytes]) -> None:
        self._place = place
        try:
            self._secrets = {
                other: own.exchange(X25519PublicKey.from_public_bytes(key))
                for other, key in enumerate(keys)
                if other != place
            }
        except ValueError:
            raise Fault("A site's greeting holds no valid key.") from None

    def applied(self, share: np.ndarray, step: int, history: bytes, request: bytes) -> bytes:
        """Of each pair of sites, the earlier one adds their mask, and the later takes it away."""
        masked, zeros = share.astype(_WORD), bytes(share.size * _WORD.itemsize)
        for other, secret in self._secrets.items():
            # Without the places, a site that copied another's key could cancel that one's mask.
            about = msgspec.msgpack.encode([*sorted((self._place, other)), step, request])
            key = HKDF(hashes.SHA256(), 32, history, _CONTEXT + about).derive(secret)
            stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(zeros)
            combine: Any = np.add if self._place < other else np.subtract
            combine(masked, np.frombuffer(stream, _WORD), out=masked)
        return masked.tobytes()


def share_in(message: Message, sender: str, history: bytes, request: bytes) -> np.ndarray:
    """Returns the masked share of a site that has seen the same run, and asks the same."""
    if message.history != history:
        raise Fault(
            f"The message of {sender} in step {message.step} follows other messages than this site "
            "saw. It is from another run, or the exchange has shown the sites different ones."
        )
    asked: Request = msgspec.msgpack.decode(request, type=Request)
    if message.request != request or len(message.payload) != asked.size * _WORD.itemsize:
        raise Fault(
            f"In step {message.step}, for {asked.label}, {sender} has worked out another request "
            "than this site. Its software, its model or its encoding differs."
        )
    return np.frombuffer(message.payload, _WORD)
