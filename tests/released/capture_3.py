"""Records the folders in format_3/, and what they predict.

Run it on commit b2824a6 only, with Python 3.11. From the repository's root:

    git worktree add ../release b2824a6
    PYTHONPATH=../release:tests python -P -m released.capture_3
    git add --force tests/released/format_3  # each private/ folder ignores itself
"""

import contextlib
import json
import shutil
from unittest import mock

from . import cases, cases_3
from .capture import interrupted_before_the_last_round


def main():
    shutil.rmtree(cases_3.FORMAT_3, ignore_errors=True)
    expected = {}
    for name, run in cases_3.STORED.items():
        with cases.blank_pictures():
            run(folder := cases_3.FORMAT_3 / name)
        expected[name] = cases_3.outcome_of(name, folder)
    for name in cases_3.INTERRUPTED:
        with (
            mock.patch.object(cases, "FIRST_ROUNDS", cases_3.ROUNDS),
            contextlib.suppress(KeyboardInterrupt),
            interrupted_before_the_last_round(),
        ):
            cases_3.STORED[name](cases_3.FORMAT_3 / f"{name}_interrupted")
    for lock in cases_3.FORMAT_3.rglob(".lock"):
        lock.unlink()
    (cases_3.FORMAT_3 / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
