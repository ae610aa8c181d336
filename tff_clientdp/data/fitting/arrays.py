"""Learns what the shapes of arrays leave open: large integers, and the form of several labels."""

from typing import Any

import numpy as np

from tff_clientdp.data.arrays import MAX_EXACT_INTEGER
from tff_clientdp.privacy.allocation import FORMS, Allocation
from tff_clientdp.privacy.statistics import ClientIndex, bins_of, poll
from tff_clientdp.privacy.sums import Noised

# The widths that a model's output may get: any small one, and then the powers of two.
_WIDTHS = np.array([*range(1, 65), *2 ** np.arange(7, 32)])
_CLEAR = 3


def learn_forms(
    integers: dict[str, np.ndarray],
    targets: dict[str, np.ndarray],
    index: ClientIndex,
    allocation: Allocation,
) -> dict[str, Any]:
    """Takes the inputs that are int64 and the labels that aren't one value an example, by name.

    Returns:
        As JSON values, the names of the `large` inputs, and for each of the `targets` the
        `kinds` that its labels are, their `width`, and whether it `pads_with_zero`.
    """
    codes = {f"large {name}": _are_large(part) for name, part in integers.items()}
    for name, labels in targets.items():
        codes |= {f"{question} {name}": each for question, each in _answers(labels).items()}
    if not codes:
        return {"large": [], "targets": {}}
    votes = {name: index.shares(each, len(_WIDTHS)).sign() for name, each in codes.items()}
    for name in targets:
        largest = np.zeros(len(index), int)
        np.maximum.at(largest, index.owners, codes[f"width {name}"])
        votes[f"width {name}"] = index.shares(largest[index.owners], len(_WIDTHS))
    found = poll(allocation.sums, FORMS.name, allocation.cost(FORMS, len(votes)), votes)
    return {
        "large": [name for name in integers if _is_seen(found[f"large {name}"], 1)],
        "targets": {name: _form(found, name, labels) for name, labels in targets.items()},
    }


def _are_large(part: np.ndarray) -> np.ndarray:
    rows = part.reshape(len(part), -1)
    return ((rows > MAX_EXACT_INTEGER) | (rows < -MAX_EXACT_INTEGER)).any(axis=1).astype(int)


def _answers(labels: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each example's answers. 1 is yes, 0 is no, and -1 abstains."""
    rows = labels.reshape(len(labels), -1)
    totals = labels.sum(axis=-1) if labels.ndim > 1 else np.zeros(len(labels))
    adds_up = np.abs(totals.reshape(len(labels), -1) - 1) < 1e-4
    zeros = rows == 0
    # 1 is a run of zeros at the end alone, 2 is one at the start alone, and 0 any other zeros.
    is_run = np.diff(zeros, axis=1).sum(axis=1) == 1
    ends = np.select([~zeros.any(axis=1), is_run & zeros[:, -1], is_run], [-1, 1, 2], 0)
    return {
        "flags": np.isin(rows, (0, 1)).all(axis=1).astype(int),
        "shares": (adds_up.all(axis=1) & (rows >= 0).all(axis=1)).astype(int),
        "whole": (rows % 1 == 0).all(axis=1).astype(int),
        "zeros": np.where((rows < 0).any(axis=1), 0, ends),
        "width": bins_of(rows.max(axis=1).astype(float), np.append(0, _WIDTHS)),
    }


def _is_seen(found: Noised, answer: int) -> bool:
    return bool(found.values[answer] > _CLEAR * found.deviation)


def _is_agreed(found: Noised) -> bool:
    return not _is_seen(found, 0) and bool(found.values[1] > found.values[0])


def _form(found: dict[str, Noised], name: str, labels: np.ndarray) -> dict[str, Any]:
    agreed = [each for each in ("shares", "flags", "whole") if _is_agreed(found[f"{each} {name}"])]
    widths, deviation = found[f"width {name}"]
    # So many bins are looked at that a stray one would often pass a lower bar.
    seen = np.flatnonzero(widths > min(4 * deviation, 0.99 * widths.max()))
    width = int(_WIDTHS[seen[-1]]) if len(seen) else 2
    ends = [_is_seen(found[f"zeros {name}"], answer) for answer in range(3)]
    are_tokens = labels.ndim == 2 and labels.dtype.kind == "i" and width > 2
    pads = are_tokens and ends in ([False, True, False], [False, False, True])
    # Public labels show their width themselves, with no need to round it up.
    return {"kinds": agreed, "width": width if deviation else 0, "pads_with_zero": pads}
