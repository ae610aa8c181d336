"""Reruns the experiments behind the manual. It skips those whose results are from today's package.

It takes many hours on 2 cores, and goes on where it was stopped. Run it on an idle machine. Further
flags, such as `--data FOLDER`, go to every script that takes them.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import pandas as pd
from common import LONGEST, ROOT

HERE = Path(__file__).parent
# By the first file of results: the script and its flags. Those that the README shows come first.
EXPERIMENTS = {
    "benchmark": "benchmark",
    "commands": "benchmark_commands",
    "everyone": "protect_everyone",
    "clipping": "clipping_study",
    "scatter": "beat_the_paper",
    "photos": "photos",
    "fine_tune": "fine_tune",
    "fine_tune_speed": "fine_tune --pfl",
    "sites": "sites",
    "site_times": "sites --times",
    "text_encoder": "text_encoder",
    "fair_tuning": "fair_tuning",
    "natural_clients": "natural_clients",
    "mechanisms": "mechanisms",
    "mechanism_noise": "mechanism_costs",
    "attack": "differential_attack",
    "secret": "secret",
    "audit_power": "audit_the_audit",
    "scale": "scale",
    "table_scale": "table_scale",
    "unequal": "unequal_clients",
    "cluster": "cluster",
    "schedules": "schedule_search",
    "reproduction": "reproduce",
}
_PASSED_ON = ("data", "plays", "photos", "fashion", "fedjax-python", "pfl-python", "newer-python")
# These need the extra torch, which can't be installed beside TFF.
_WITH_TORCH = ("photos", "fine_tune")


def git(*words: str) -> subprocess.CompletedProcess:
    return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True)


def is_current(name: str, script: str) -> bool:
    if not (path := HERE / "results" / f"{name}.csv").exists():
        return False
    table = pd.read_csv(path, dtype=str)
    commits = set(table["commit"][~table.get("run", table["commit"]).isin(LONGEST)])
    code = "tff_clientdp", f"experiments/{script}.py"
    return all(git("diff", "--quiet", commit, "--", *code).returncode == 0 for commit in commits)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    options.add_argument("--list", action="store_true", help="only say what is out of date")
    options.add_argument("--torch-python", default=sys.executable, help="one with the extra torch")
    for flag in _PASSED_ON:
        options.add_argument(f"--{flag}")
    arguments = options.parse_args()
    # A run of other code must not be resumed.
    runs = f"runs/{git('rev-parse', '--short', 'HEAD:tff_clientdp').stdout.strip()}"
    given = {flag: vars(arguments)[flag.replace("-", "_")] for flag in _PASSED_ON} | {"runs": runs}
    for name in arguments.only:
        script, *flags = EXPERIMENTS[name].split()
        print(f"{name}: {'current' if (done := is_current(name, script)) else 'out of date'}")
        if done or arguments.list:
            continue
        python = arguments.torch_python if script in _WITH_TORCH else sys.executable
        command = [python, str(HERE / f"{script}.py"), *flags]
        taken = subprocess.run([*command, "--help"], capture_output=True, text=True).stdout
        for flag, value in given.items():
            command += [f"--{flag}", value] if value and f"--{flag} " in taken else []
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
