"""Records what release 0.1.0 writes and computes: the folders in format_1/, and expected.json.

Run it on that release's code only, with Python 3.11 and TFF. From the repository's root:

    git worktree add ../release 77a7a35
    PYTHONPATH=../release:tests python -P -m released.capture
    git add --force tests/released/format_1  # each private/ folder ignores itself
"""

import contextlib
import itertools
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd

from . import cases

_RARE_PATIENT = "p010"  # held out, by the hash of the id
_WITH_PICTURES = "table"  # they are large, so only one folder keeps them


def write_visits():
    rows = []
    for row in range(200):
        patient, age = f"p{row // 2:03}", 18 + row * 37 % 70
        city = "Tartu" if patient == _RARE_PATIENT else ("Oslo", "Rome")[row // 2 % 3 == 0]
        seen = f"2024-{1 + row * 5 % 12:02}-{1 + row * 11 % 28:02}"
        outcome, cost = "ill" if age > 55 else "well", 2.5 * age + row % 7 + 0.25
        rows.append((patient, None if row % 23 == 10 else age, seen, city, outcome, cost))
    columns = ["patient", "age", "seen", "city", "outcome", "cost"]
    pd.DataFrame(rows, columns=columns).astype({"age": "Int64"}).to_csv(cases.VISITS, index=False)


@contextlib.contextmanager
def interrupted_before_the_last_round():
    from tff_clientdp.runs import loop

    def save_then_stop(folder, checkpoint, record, save=loop.save_run):
        save(folder, checkpoint, record)
        if checkpoint.rounds_done == cases.FIRST_ROUNDS - 1:
            raise KeyboardInterrupt

    # By this clock, a save is due after every round.
    clock = mock.Mock(monotonic=itertools.count(step=0.3).__next__)
    with (
        mock.patch.multiple(loop, save_run=save_then_stop, time=clock, _WORK_PER_SAVE=0),
        contextlib.suppress(AssertionError),  # the command's status is 130
    ):
        yield


def capture_folder(name, run):
    shutil.rmtree(folder := cases.FORMAT_1 / name, ignore_errors=True)
    with contextlib.ExitStack() as patches:
        if name in cases.INTERRUPTED:
            patches.enter_context(interrupted_before_the_last_round())
        if name != _WITH_PICTURES:
            patches.enter_context(cases.blank_pictures())
        run(folder, cases.FIRST_ROUNDS)
    for pattern in (".lock", *(() if name == _WITH_PICTURES else ("report.html", "figure.png"))):
        for path in folder.rglob(pattern):
            path.unlink()
    expected = {"stored": cases.outcome_of(name, folder)}
    for stage, rounds in (("resumed", cases.FIRST_ROUNDS), ("extended", cases.EXTENDED_ROUNDS)):
        if stage == "resumed" and name not in cases.INTERRUPTED:
            continue
        with tempfile.TemporaryDirectory() as scratch, cases.blank_pictures():
            run(copy := shutil.copytree(folder, Path(scratch, name)), rounds)
            expected[stage] = cases.outcome_of(name, copy)
    return expected


def capture():
    write_visits()
    expected = {"folders": {name: capture_folder(name, run) for name, run in cases.STORED.items()}}
    cases.command(cases.AUDIT, "--out", cases.FORMAT_1 / "audit")
    (cases.FORMAT_1 / "audit/audit.png").unlink()
    (cases.HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    capture()
