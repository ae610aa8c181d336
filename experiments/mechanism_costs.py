"""The noise that each mechanism leaves in the running sum, and the time that it takes."""

import statistics
import time
import timeit
from contextlib import ExitStack
from dataclasses import replace

import common
import pandas as pd
from mechanisms import MECHANISMS

import tff_clientdp as cdp
from tff_clientdp.privacy.accounting.calibration import make_plan
from tff_clientdp.runs.run_spec import identify
from tff_clientdp.runs.simulation import Simulation

CLIENTS = 10_000
# Rounds, sampling rate and ε.
BUDGETS = [(100, 0.2, 8), (300, 0.03, 8), (1000, 0.01, 1), (1000, 0.01, 8)]
TIMED = cdp.Settings(model="mlp", epsilon=8, rounds=1000, sampling_rate=0.01, eval_every=1000)


def running_sum_noise(rounds: int, rate: float, epsilon: float) -> dict[str, float]:
    budget = {"rounds": rounds, "sampling_rate": rate, "epsilon": epsilon}
    return budget | {
        name: make_plan(clients=CLIENTS, delta=1e-5, **budget, **mechanism).running_sum_noise
        for name, mechanism in MECHANISMS.items()
    }


def milliseconds_a_round(data: object, repeats: int) -> dict[str, float]:
    """The mechanisms take their rounds in turn, so that a busy moment slows all alike."""
    with ExitStack() as stack:
        runs = {
            name: stack.enter_context(
                Simulation(data, identify(data, replace(TIMED, **mechanism)), cdp.Execution())
            )
            for name, mechanism in MECHANISMS.items()
        }
        times = [
            [timeit.timeit(run.run_round, number=1) for run in runs.values()]
            for _ in range(repeats)
        ]
    medians = map(statistics.median, zip(*times, strict=True))
    return {f"a round of {name}": 1000 * each for name, each in zip(runs, medians, strict=True)}


def milliseconds_to_optimise(rounds: int) -> float:
    start = time.perf_counter()
    cdp.BLT(rounds, rounds // 5, 5)
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    arguments = common.parse(common.parser(__doc__))
    noise = pd.DataFrame(running_sum_noise(*each) for each in BUDGETS[: arguments.quick or None])
    common.save_table(noise, arguments.results / "mechanism_noise.csv")
    data = cdp.load_data(arguments.data, clients=CLIENTS, examples_per_client=60)
    times = milliseconds_a_round(data, repeats=1 if arguments.quick else 60)
    for rounds in [1000] if arguments.quick else [1000, 100_000]:
        times[f"optimising a BLT of {rounds} rounds"] = milliseconds_to_optimise(rounds)
    table = pd.DataFrame(times.items(), columns=["job", "milliseconds"])
    common.save_table(table, arguments.results / "mechanism_times.csv")


if __name__ == "__main__":
    main()
