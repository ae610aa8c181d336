"""Fine-tunes a pretrained language model on Shakespeare's roles, at its defaults and ε = 8.

Each run is a whole command, so the time and the memory include loading and scoring. `--pfl` times a
client's step against pfl's instead. Both need the extra torch.
"""

import json
import os
import shutil
import subprocess
import sys
import time

import common
import numpy as np
import pandas as pd

import tff_clientdp as cdp

RUNS = {"ε = 8": [], "no noise": ["--noise-multiplier", "0"]}
COHORT, TOKENS = 24, 32


def whole_command(arguments, name: str) -> dict:
    shutil.rmtree(out := arguments.runs / "fine_tune" / name, ignore_errors=True)
    flags = ["--data", arguments.plays, "--pretrained", arguments.model, "--out", out, *RUNS[name]]
    flags += ["--rounds", "5"] * arguments.quick + ["--seed", "0"]
    began = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "tff_clientdp", "train", *flags])
    usage, summary = os.wait4(process.pid, 0)[2], json.loads((out / "summary.json").read_text())
    before, after = summary["before"]["log_loss"], summary["log_loss"]
    return {
        "run": name,
        "before": before,
        "after": after,
        "fall": before - after,
        "minutes": (time.monotonic() - began) / 60,
        "cpu_minutes": (usage.ru_utime + usage.ru_stime) / 60,
        "peak_gb": usage.ru_maxrss / 1e6,
    }


def our_step(model: str) -> float:
    from tff_clientdp.runs.parents import for_pretrained
    from tff_clientdp.runs.run_spec import identify
    from tff_clientdp.runs.simulation import Simulation

    texts = pd.DataFrame({"id": range(COHORT), "text": "To be, or not to be. " * 20})
    columns = {"client_column": "id", "label_column": "text", "task": "next-token"}
    settings = cdp.Settings(pretrained=model, sampling_rate=1, rounds=100, noise_multiplier=9)
    data = cdp.from_table(texts, test=texts[:1], protect_everyone=False, **columns)
    data = for_pretrained(data, [settings])
    with Simulation(data, identify(data, settings), cdp.Execution()) as run:
        ends = [(run.run_round(), time.perf_counter())[1] for _ in range(4)]
    return float(np.median(np.diff(ends))) / COHORT


def pfl_step(model: str) -> float:
    """It gets the same model, without dropout, on a thread for each core."""
    import benchmark_pfl
    import torch

    from tff_clientdp.backends.torch.lora import AdaptedModel
    from tff_clientdp.data.text import LANGUAGE_MODEL
    from tff_clientdp.tables.pretrained.pins import Pin

    class Network(benchmark_pfl.Network):
        def loss(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.cross_entropy(self(inputs)[0], labels[0])

    tokens = torch.randint(1000, (COHORT, TOKENS + 1))
    module = Network(AdaptedModel(Pin.find(model, LANGUAGE_MODEL), 8))
    workload = benchmark_pfl.Workload(cohort=COHORT, examples=1, batch_size=1)
    return benchmark_pfl.timed(module, tokens[:, :-1], tokens[:, 1:], workload) / COHORT


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--model", default="distilbert/distilgpt2")
    options.add_argument("--pfl", action="store_true", help="it must be installed")
    arguments = common.parse(options)
    if arguments.pfl:
        seconds = {"ours": our_step(arguments.model), "pfl": pfl_step(arguments.model)}
        table = pd.DataFrame([seconds | {"times_as_fast": seconds["pfl"] / seconds["ours"]}])
        return common.save_table(table, arguments.results / "fine_tune_speed.csv")
    table = pd.DataFrame(
        whole_command(arguments, name) for name in list(RUNS)[: 2 - arguments.quick]
    )
    common.save_table(table, arguments.results / "fine_tune.csv")


if __name__ == "__main__":
    main()
