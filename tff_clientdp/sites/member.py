"""One site's part in the protocol: it greets the others, posts its shares, and waits for theirs."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from tqdm import tqdm

from tff_clientdp.errors import InputError, InterruptionError
from tff_clientdp.privacy.mechanisms.sites import Request
from tff_clientdp.privacy.plan import EVERYONE
from tff_clientdp.report.text import without_controls
from tff_clientdp.sites.journal import Entry, Journal
from tff_clientdp.sites.keys import fingerprint
from tff_clientdp.sites.plan import SitePlan
from tff_clientdp.sites.protocol import (
    Fault,
    Masks,
    Message,
    digest,
    next_history,
    opened,
    share_in,
    signed,
)
from tff_clientdp.sites.store import Store

_MOST_HEADER_BYTES, _MOST_GREETING_BYTES = 2**12, 2**22
_SECONDS_IN_SILENCE, _LONGEST_PAUSE = 3, 2.0
_READERS = 16
_STOPPED = "Nothing more was released. Once the exchange is mended, repeat the command to go on."


class Greeting(msgspec.Struct, frozen=True):
    """All of it is public, and none of it follows from a record.

    Attributes:
        header: The table's columns, with the shape of any that holds arrays.
        key: The site's X25519 key for this run, which is also its nonce.
    """

    plan: str
    version: str
    header: dict[str, str]
    has_budget: bool
    key: bytes = b""


class Member(contextlib.AbstractContextManager):
    """Whatever it is asked or shown, it posts at most one message for each step.

    Args:
        patience: How many seconds it waits for one step, if not for ever.
    """

    def __init__(
        self,
        plan: SitePlan,
        key: Ed25519PrivateKey,
        store: Store,
        journal: Journal,
        patience: float | None = None,
    ) -> None:
        self._plan, self._key, self._store, self._journal = plan, key, store, journal
        self._keys = {name: bytes.fromhex(public) for name, public in plan.sites.items()}
        self._files = {name: fingerprint(public) for name, public in self._keys.items()}
        self._name = plan.name_of(key)
        self._file, self._patience = self._files[self._name], patience
        self._ephemeral = X25519PrivateKey.from_private_bytes(journal.secret("key"))
        self._has_posted, self._readers = False, ThreadPoolExecutor(_READERS)

    def __exit__(self, *error: object) -> None:
        self._readers.shutdown(cancel_futures=True)

    def greet(self, own: Greeting) -> None:
        """Returns once all sites have signed that they saw the same greetings, and all agree."""
        own = msgspec.structs.replace(own, key=self._ephemeral.public_key().public_bytes_raw())
        if self._journal.last(1):
            posted = msgspec.msgpack.decode(self._journal.fact("greetings"))
            self._reaching(self._resume)
        else:
            message = greeting_of(self._key, own)
            self._reaching(lambda: self._first_greeting(message))
            found = dict(self._gathered(0, "the greeting", _MOST_GREETING_BYTES, message))
            posted = [found[name] for name in self._keys]
        greetings = [self._greeting(*pair) for pair in zip(self._keys, posted, strict=True)]
        _check_agreement(own, dict(zip(self._keys, greetings, strict=True)))
        place = list(self._keys).index(self._name)
        if greetings[place].key != own.key:
            raise Fault(f"The exchange shows an older greeting of {self._name}. {_STOPPED}")
        self._masks = Masks(self._ephemeral, place, [each.key for each in greetings])
        self._journal.fact("greetings", msgspec.msgpack.encode(posted))
        self._first_history = next_history(bytes.fromhex(self._plan.hash), map(digest, posted))
        self.total(Request("the start", EVERYONE, 0.0, 0), np.zeros(0, np.uint64))

    def total(self, request: Request, share: np.ndarray) -> np.ndarray:
        """Returns the sum of all sites' shares. A request that was answered before is not again."""
        entry = self._journal.entry(request.label) or self._begun(request, share)
        if entry.request != msgspec.msgpack.encode(request):
            raise InterruptionError(
                f"This site has already answered another request for {request.label}. Go on with "
                "the software and the model that the run began with."
            )
        if entry.total is not None:
            return np.frombuffer(entry.total, np.uint64)
        assert entry.message is not None
        total, digests = np.zeros(request.size, np.uint64), {}
        most = 8 * request.size + _MOST_HEADER_BYTES
        with self._stopping_at_faults(entry):
            for name, content in self._gathered(entry.step, request.label, most, entry.message):
                message = opened(self._keys[name], name, entry.step, content)
                total += share_in(message, name, entry.history, entry.request)
                digests[name] = digest(content)
                if name == self._name and content != entry.message:
                    raise Fault(f"Step {entry.step} has a message of {name} from another folder.")
        history = next_history(entry.history, [digests[name] for name in self._keys])
        self._journal.finish(entry.step, total.tobytes(), history)
        return total

    def _begun(self, request: Request, share: np.ndarray) -> Entry:
        last = next(iter(self._journal.last(1)), None)
        step, history = (last.step + 1, last.next_history) if last else (1, self._first_history)
        if history is None:
            raise InterruptionError(f"This site was asked for {request.label} out of turn.")
        if self._journal.spent(request) > self._plan.capacity:
            raise InterruptionError(f"Answering for {request.label} would pass the plan's ε.")
        if not self._has_posted and self._file in self._reaching(lambda: self._store.names(step)):
            raise Fault(
                f"The exchange already holds a message of {self._name} for step {step}, which this "
                "folder doesn't know. If the folder is an old copy, go on only with the newest. "
                "For a new run, use an empty exchange."
            )
        asked = msgspec.msgpack.encode(request)
        masked = self._masks.applied(share, step, history, asked)
        message = signed(self._key, Message(step, history, asked, masked))
        self._has_posted = True
        return self._journal.begin(step, request, history, message)

    def _first_greeting(self, message: bytes) -> None:
        if self._file in self._store.names(1):
            raise InputError(
                f"{self._name} has already joined a run at this exchange. To resume it, give the "
                "same --out as then. For a new run, use an empty exchange."
            )
        self._store.write(0, self._file, message)

    def _resume(self) -> None:
        """Another site may still need a message that the exchange has lost, or spoilt."""
        entries, greetings = self._journal.last(2), self._journal.fact("greetings")
        self._store.delete(entries[0].step + 1, f"{self._file}.stop")
        for entry in entries:
            if entry.message is not None:
                self._store.write(entry.step, self._file, entry.message)
        if entries[0].step == 1:
            own = msgspec.msgpack.decode(greetings)[list(self._keys).index(self._name)]
            self._store.write(0, self._file, own)

    def _greeting(self, name: str, posted: bytes) -> Greeting:
        try:
            payload = opened(self._keys[name], name, 0, posted).payload
            return msgspec.msgpack.decode(payload, type=Greeting)
        except msgspec.DecodeError:
            raise InputError(f"{name} runs another version of tff_clientdp.") from None

    def _gathered(self, step: int, what: str, most: int, own: bytes) -> Iterator[tuple[str, bytes]]:
        """Posts `own`, and yields each site's message as it comes. It outlasts a store's faults."""
        missing, began, said, listed = dict(self._files), time.monotonic(), "", set()
        for attempt in itertools.count():
            try:
                if self._file not in listed:
                    self._store.write(step, self._file, own)
                listed, trouble = self._store.names(step), ""
                here = [name for name in missing if missing[name] in listed]
                for start in range(0, len(here), _READERS):
                    some = here[start : start + _READERS]
                    read = self._readers.map(
                        lambda n: self._store.read(step, self._files[n], most), some
                    )
                    for name, content in list(zip(some, read, strict=True)):
                        del missing[name]
                        yield name, content
                if not missing:
                    return
                trouble = self._noticed(step, missing, listed)
                if attempt and time.monotonic() - began > _SECONDS_IN_SILENCE:
                    self._post_lost(step - 1)
            except OSError as error:
                trouble = f" The exchange can't be reached: {str(error).partition(chr(10))[0]}"
            waited = time.monotonic() - began
            news = f"Waiting for {', '.join(missing)} in step {step}, {what}.{trouble}"
            if self._patience is not None and waited > self._patience:
                raise InterruptionError(f"{news} Gave up. Repeat the command to go on.")
            if waited > _SECONDS_IN_SILENCE and news != said:
                tqdm.write(without_controls(said := news), sys.stderr)
            time.sleep(min(0.002 + waited / 8, _LONGEST_PAUSE))

    def _post_lost(self, step: int) -> None:
        """A site that is a step behind may be waiting for this one."""
        for entry in self._journal.last(2):
            if entry.step == step and entry.message and self._file not in self._store.names(step):
                self._store.write(step, self._file, entry.message)

    def _noticed(self, step: int, missing: dict[str, str], listed: set[str]) -> str:
        """Stops once if a missing site has, and otherwise returns what else is amiss."""
        for name in (each for each in missing if f"{missing[each]}.stop" in listed):
            posted = self._store.read(step, f"{missing[name]}.stop", _MOST_HEADER_BYTES)
            cause = opened(self._keys[name], name, -step, posted).payload.decode(errors="replace")
            if not self._journal.fact(stop := f"stopped for step {step}"):
                self._journal.fact(stop, True)
                raise InterruptionError(f"{name} has stopped, and says: {cause} {_STOPPED}")
            # This site has been started again since, and that one hasn't yet.
            return f" {name} had stopped."
        strangers = sorted(listed - {*self._files.values()}) if step == 0 else []
        return (
            f" A key that isn't in the plan has tried to join: {strangers[0][:32]}."
            if strangers
            else ""
        )

    @contextlib.contextmanager
    def _stopping_at_faults(self, entry: Entry) -> Iterator[None]:
        """Tells the others why, since they may have been shown nothing wrong."""
        try:
            yield
        except Fault as fault:
            self._journal.fact(f"stopped for step {entry.step + 1}", True)
            # Its step is negative, so that it can't pass for a share.
            notice = Message(-entry.step - 1, entry.history, b"", str(fault).encode()[:1000])
            with contextlib.suppress(OSError):
                self._store.write(entry.step + 1, f"{self._file}.stop", signed(self._key, notice))
            raise Fault(f"{fault} {_STOPPED}") from None

    def _reaching(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except OSError as error:
            raise InterruptionError(
                f"Can't reach the exchange {self._store.address}: {error} Mend that, and repeat "
                "the command."
            ) from error


def greeting_of(key: Ed25519PrivateKey, greeting: Greeting) -> bytes:
    return signed(key, Message(0, b"", b"", msgspec.msgpack.encode(greeting)))


def _check_agreement(own: Greeting, greetings: dict[str, Greeting]) -> None:
    problems = []
    for name, each in greetings.items():
        if each.plan != own.plan:
            problems.append(f"{name} has the plan {each.plan[:64]}, and this site {own.plan}.")
        elif each.version != own.version:
            problems.append(
                f"{name} runs version {each.version[:20]}, and this site {own.version}."
            )
        elif each.header != own.header:
            ours, theirs = own.header, each.header
            unlike = [
                f"the column {key[:80]!r} is {theirs.get(key, 'absent')[:80]} there, and "
                f"{ours.get(key, 'absent')} here"
                for key in sorted(ours | theirs)
                if ours.get(key) != theirs.get(key)
            ]
            problems.append(f"{name} has another header: {'; '.join(unlike[:5])}.")
        if not each.has_budget:
            problems.append(f"{name} has too little left in its budget file.")
    if problems:
        raise InputError(
            "The sites don't agree, and nothing was spent.\n  " + "\n  ".join(problems) + "\n"
            "The site that mends this joins again first, and then the others do."
        )
