"""Measures the CPU time and peak memory of loading a CSV of 100,000 and of 1,000,000 rows."""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from tff_clientdp.data.loaders import from_table


def write_table(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    columns = {
        "client": rng.integers(0, rows // 20, rows),
        "day": np.datetime64("2020-01-01") + rng.integers(0, 1500, rows),
        "age": rng.integers(18, 90, rows),
        "income": rng.uniform(0, 90_000, rows).round(2),
        "score": rng.normal(size=rows).round(6),
        "city": rng.choice([f"city {number}" for number in range(12)], rows),
        "smoker": rng.choice(["yes", "no"], rows),
        "outcome": rng.choice(["ill", "well"], rows),
    }
    pd.DataFrame(columns).to_csv(path, index=False)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000  # Linux counts kilobytes.


def measure(path: Path) -> tuple[float, float]:
    seconds, megabytes = time.process_time(), peak_megabytes()
    from_table(path, client_column="client", label_column="outcome")
    return time.process_time() - seconds, peak_megabytes() - megabytes


def main() -> None:
    # A fresh process for each step, so that each peak is its own.
    processes = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as folder, processes:
        path = Path(folder) / "table.csv"
        for rows in (100_000, 1_000_000):
            processes.apply(write_table, (path, rows))
            seconds, megabytes = processes.apply(measure, (path,))
            print(f"{rows:>9,} rows: {seconds:4.1f} s of CPU, {megabytes:4.0f} MB above start-up")


if __name__ == "__main__":
    main()
