"""The options and output that the experiments share."""

import argparse
import functools
import platform
import re
import subprocess
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

import tff_clientdp as cdp

ROOT = Path(__file__).parents[1]
# These of the paper's rows take two hours, so they run only when they are named.
LONGEST = ("no-privacy", "paper-10000")
plt.switch_backend("agg")
plt.style.use("tableau-colorblind10")
plt.rcParams.update(
    {
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "figure.constrained_layout.use": True,
    }
)


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--data", default="mnist", help="mnist, or a folder of its IDX files")
    options.add_argument("--plays", default="shakespeare", help="or a folder of the plays")
    options.add_argument("--quick", action="store_true", help="a tiny form, to check that it runs")
    options.add_argument("--runs", type=Path, default=Path("runs"), help="where runs resume from")
    options.add_argument("--results", type=Path, help="default: experiments/results")
    return options


def parse(options: argparse.ArgumentParser) -> argparse.Namespace:
    provenance()  # That of the code as it is now, and not once the runs have ended.
    arguments = options.parse_args()
    if arguments.quick:
        # A trial must neither resume the real runs nor overwrite their results.
        arguments.runs /= "quick"
    usual = arguments.runs / "results" if arguments.quick else Path(__file__).parent / "results"
    arguments.results = arguments.results or usual
    arguments.results.mkdir(parents=True, exist_ok=True)
    return arguments


def natural_clients(arguments: argparse.Namespace, name: str, validation: bool = False):
    """Loads MNIST's `writers` or Shakespeare's `roles`."""
    if name == "roles":
        return cdp.load_data(arguments.plays, validation=validation)
    return cdp.load_data(arguments.data, partition="writers", validation=validation)


@functools.cache
def provenance() -> dict[str, str]:
    """Returns the commit and the processor. A "+" marks a package that differs from its commit."""

    def git(*words: str) -> str:
        found = subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True)
        return found.stdout.strip()

    is_edited = bool(git("status", "--porcelain", "tff_clientdp"))
    facts = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", facts)
    features = [each for each in ("avx2", "avx512f", "amx_tile") if each in facts]
    return {
        "commit": git("rev-parse", "--short=7", "HEAD") + "+" * is_edited,
        "processor": " ".join([name[1] if name else platform.machine(), *features]),
    }


def save_table(table: pd.DataFrame, path: Path) -> None:
    table.assign(**provenance()).to_csv(path, index=False, float_format="%.6g")
    print(f"\n{path.name}\n{table.to_string(index=False)}")


def update(path: Path, name: str, rows: pd.DataFrame) -> pd.DataFrame:
    """Replaces one run's rows in a result file, so that the runs can be made at different times."""
    old = pd.read_csv(path) if path.exists() else pd.DataFrame({"run": []})
    table = pd.concat([old[old["run"] != name], rows.assign(run=name, **provenance())])
    table.to_csv(path, index=False, float_format="%.6g")
    return table


def save_figure(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=100)
    plt.close(figure)
