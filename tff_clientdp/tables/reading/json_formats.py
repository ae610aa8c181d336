"""Reads JSON Lines, a JSON list of records, and LEAF's JSON, whose columns are x and y.

JSON has no header. So under `lenient`, what stands for one must be alike in every record.
"""

import json
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from tff_clientdp.errors import InputError
from tff_clientdp.tables.cells import fold
from tff_clientdp.tables.reading.source import Request, as_cells, check_size, of_clients
from tff_clientdp.tables.table import Table, listing

LEAF_LABEL = "y"
# Next characters, which a table would take for missing labels.
_SPELT_OUT = {" ": "space", "?": "question mark"}
CHARACTERS = [_SPELT_OUT.get(each, each) for each in string.printable[:95]]
_NUMBERS = {int, float, type(None)}


def read_json_table(file: IO[bytes], name: str, request: Request) -> Table:
    with request.as_text(file) as text:
        whole = text.read()
    try:
        values = list(_values(whole))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{name} can't be read as JSON: {error}.") from None
    if (
        len(values) == 1
        and isinstance(values[0], dict)
        and values[0].keys() & {"users", "user_data"}
    ):
        return _leaf(_users(values[0], name), name, request)
    records = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if not all(isinstance(record, dict) for record in records):
        raise InputError(f"{name} must hold one JSON object for each row, or be in LEAF's form.")
    holders = Counter(key for record in records for key in record)
    check_size(name, len(records), len(holders))
    partial = [k for k, n in holders.items() if n < len(records) and fold(k) not in request.named]
    if partial and request.lenient:
        raise InputError(
            f"In {name}, only some records have the key {listing(partial)}. The columns' names "
            "are public, so write null where a value is missing. Or name the column in "
            "--numeric-columns, --categorical-columns, --text-columns or --ignore-columns."
        )
    columns = [as_cells([record.get(key) for record in records]) for key in sorted(holders)]
    return Table.of(name, sorted(holders), columns, np.arange(1, len(records) + 1))


def _values(text: str) -> Iterator[Any]:
    """Yields the one value of a JSON file, or that of each of its lines."""
    decoder, start = json.JSONDecoder(), 0
    while found := _NOT_SPACE.search(text, start):
        value, start = decoder.raw_decode(text, found.start())
        is_alone = not found.pos and not _NOT_SPACE.search(text, start)
        if not is_alone and (end := text.find("\n", found.start(), start)) >= 0:
            # An unfinished line would otherwise swallow the next client's.
            raise json.JSONDecodeError("Each record must be on one line", text, end)
        yield value


_NOT_SPACE = re.compile(r"\S")


def _users(content: dict[str, Any], name: str) -> dict[str, Any]:
    try:
        listed, held = [str(user) for user in content["users"]], content["user_data"]
        if odd := set(listed).symmetric_difference(held.keys()):
            raise InputError(f"In {name}, {min(odd)!r} is in only one of users and user_data.")
        for user, own in held.items():
            x, y = own["x"], own["y"]
            if not (isinstance(x, list) and isinstance(y, list) and len(x) == len(y)):
                raise InputError(f"In {name}, x and y of {user!r} must be lists of one length.")
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"{name} is not in LEAF's form, with users, and user_data that gives each an x and a y."
        ) from None
    return {user: held[user] for user in listed}


def _leaf(users: dict[str, Any], name: str, request: Request) -> Table:
    """An x of numbers is an array, and so is a window of text. A list of texts is x0, x1, …"""
    inputs = [x for own in users.values() for x in own["x"]]
    labels = [y for own in users.values() for y in own["y"]]
    check_size(name, len(inputs))
    lengths = Counter(
        len(own["x"][0]) for own in users.values() if own["x"] and isinstance(own["x"][0], str)
    )
    length = max(lengths, key=lengths.__getitem__, default=0)

    def is_window(x: object, y: object) -> bool:
        return isinstance(x, str) and isinstance(y, str) and len(x) == length > len(y) == 1

    def is_array(x: object, _: object) -> bool:
        return isinstance(x, list) and set(map(type, x)) <= {*_NUMBERS, list}

    header, columns = ["x"], [inputs]
    has_windows = _holds_for_all(
        users, is_window, name, "a window of text, with one character as y"
    )
    if has_windows:
        codes = np.frombuffer("".join(inputs).encode("latin-1", "replace"), np.uint8)
        columns = [list(codes.reshape(len(inputs), length))]
        labels = [y if y.isascii() else None for y in labels]
    elif "x0" in request.named or not _holds_for_all(users, is_array, name, "a list of numbers"):
        widths = {len(x) if isinstance(x, list) else None for x in inputs}
        if len(widths) > 1:
            raise InputError(f"In {name}, every x must be a list of one length, or none a list.")
        if width := next(iter(widths), None):
            check_size(name, len(inputs), width)
            header, columns = (
                [f"x{n}" for n in range(width)],
                list(map(list, zip(*inputs, strict=True))),
            )
    labels = [_SPELT_OUT.get(y, y) if isinstance(y, str) else y for y in labels]
    sizes = {user: len(own["x"]) for user, own in users.items()}
    table = of_clients(name, [*header, LEAF_LABEL], list(map(as_cells, [*columns, labels])), sizes)
    return replace(table, has_windows=has_windows)


def _holds_for_all(users: dict[str, Any], fits: Callable[..., bool], name: str, what: str) -> bool:
    """What holds for most users but not all is refused, so that no one user tips the reading."""
    own = {user: all(map(fits, each["x"], each["y"])) for user, each in users.items() if each["x"]}
    if len(own) / 2 <= sum(own.values()) < len(own):
        odd = min(own, key=own.__getitem__)
        raise InputError(f"In {name}, each x is mostly {what}, but not for the user {odd!r}.")
    return bool(own) and all(own.values())
