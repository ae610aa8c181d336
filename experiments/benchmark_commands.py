"""Times whole commands, from the start of Python to its end, beside those of an earlier commit.

Run it on an idle machine, in a clone with its history. The two versions take turns.
"""

import itertools
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import common
import pandas as pd
from table_sources import TABLES

EARLIER = "b2824a6"
_CALIBRATE = "import tff_clientdp as cdp; print(cdp.calibrate_noise(2, 1e-4, 100, 1e-8))"
_PLAN = (
    "import tff_clientdp as cdp; from tff_clientdp.studies.{} import grid;"
    "from tff_clientdp.studies.search import {} as Search;"
    "from tff_clientdp.privacy.accounting.selection import Selection;"
    "jobs = grid(cdp.Settings(epsilon=8), dict(clients_per_round=range(20, 320, 10)));"
    "Search.of(cdp.load_data(), jobs, Selection())"
)
_TRAIN = "train --data covid.csv --client-column client --label-column label --epsilon 2 --out run"


class Job(NamedTuple):
    """Python's arguments, and those for the earlier commit if they differ."""

    today: str
    earlier: str = ""
    repeats: int = 1


JOBS = {
    "calibrate_noise": Job(f'-c "{_CALIBRATE}"'),
    "plan a search": Job(
        f'-c "{_PLAN.format("sweeps", "PrivateSearch")}"',
        f'-c "{_PLAN.format("designs", "Search")}"',
    ),
    "train": Job(f"-m tff_clientdp {_TRAIN}", f"-m tff_clientdp {_TRAIN} --protect-everyone", 5),
    "predict": Job("-m tff_clientdp predict run --data covid.csv --out said.csv", repeats=5),
    "compare --engine tff": Job("-m tff_clientdp compare --engine tff --seed 0 --out compared"),
}


def timed(package: Path, folder: Path, arguments: str) -> tuple[float, str]:
    environment = os.environ | {"PYTHONPATH": str(package), "PYTHONDONTWRITEBYTECODE": ""}
    command, began = [sys.executable, *shlex.split(arguments)], time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - began, done.stdout


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument(
        "--only", nargs="+", choices=JOBS, default=list(JOBS), help="predict needs train"
    )
    arguments = common.parse(options)
    with tempfile.TemporaryDirectory() as scratch:
        packages = {"today": common.ROOT, "earlier": Path(scratch)}
        archive = subprocess.check_output(["git", "archive", EARLIER], cwd=common.ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=scratch, check=True)

        def folder(version: str, repeat: int) -> Path:
            if not (path := Path(scratch, f"{version}-{repeat}")).exists():
                path.mkdir()
                TABLES["covid"].read().to_csv(path / "covid.csv", index=False)
            return path

        for version, package in packages.items():
            # The first run also compiles the bytecode.
            timed(package, folder(version, 0), "-m tff_clientdp train --rounds 1 --out warm")
        for name in arguments.only:
            job, seconds = JOBS[name], {version: [] for version in packages}
            for repeat, version in itertools.product(range(job.repeats), packages):
                words = getattr(job, version) or job.today
                taken, printed = timed(packages[version], folder(version, repeat), words)
                seconds[version].append(taken)
                print(f"{name}, {version}: {taken:.1f} s", *printed.splitlines()[:1])
            row = pd.DataFrame(seconds).median().to_frame().T
            row["times_as_fast"] = row["earlier"] / row["today"]
            table = common.update(arguments.results / "commands.csv", name, row)
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()
