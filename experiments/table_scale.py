"""Times `train` on large made-up tables, from the file to the report, and takes its peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import numpy as np
import pandas as pd


def table(rows: int, numbers: int, categories: list[int], clients: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    columns = {f"x{n}": rng.normal(size=rows).round(3) for n in range(numbers)}
    risk = sum(columns.values()) / max(numbers, 1) ** 0.5
    for number, count in enumerate(categories):
        codes = rng.integers(count, size=rows)
        columns[f"c{number}"], risk = pd.Series(codes).map("v{}".format), risk + np.sin(codes) / 2
    label = (risk > rng.logistic(size=rows)).astype(int)
    return pd.DataFrame({"id": rng.integers(clients, size=rows), **columns, "y": label})


TABLES = {
    "1,000,000 rows of 20 numbers and 8 columns of 10 categories": (10**6, 20, [10] * 8, 50_000),
    "1,000,000 rows of 30 numbers, each a client": (10**6, 30, [], 10**9),
    "600,000 rows of one column of 1,000 categories": (600_000, 0, [1000], 5000),
    "1,000,000 rows of a number and 100,000 ids": (10**6, 1, [100_000], 50_000),
}


def main() -> None:
    arguments, rows = common.parse(common.parser(__doc__)), []
    for name, shape in ({"small": (5000, 2, [10], 2000)} if arguments.quick else TABLES).items():
        with tempfile.TemporaryDirectory() as folder:
            table(*shape).to_csv(path := Path(folder, "table.csv"), index=False)
            flags = f"--data {path} --client-column id --label-column y --out {folder}/run --json"
            command = [sys.executable, "-m", "tff_clientdp", "train", "--quiet", *flags.split()]
            began = time.perf_counter()
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            summary, (*_, usage) = json.load(process.stdout), os.wait4(process.pid, 0)
            seconds, gigabytes = time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9
        rows.append({"table": name, "seconds": seconds, "gb": gigabytes, "auc": summary["auc"]})
    common.save_table(pd.DataFrame(rows), arguments.results / "table_scale.csv")


if __name__ == "__main__":
    main()
