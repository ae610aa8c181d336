"""Peak memory and time as the cohort, the population and the rounds grow."""

import multiprocessing
import resource
import statistics
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pandas as pd
from common import parse, parser, save_table

import tff_clientdp as cdp
from tff_clientdp.runs.run_spec import identify
from tff_clientdp.runs.simulation import Simulation

# Ten clients a round get so much noise that an adaptive norm would run away.
BASE = cdp.Settings(
    model="mlp", clipping="fixed", clip_norm=0.1, noise_multiplier=1.0, rounds=20, eval_every=10_000
)
# The population, and the settings that differ from BASE.
CASES = [
    (10_000, {"clients_per_round": 1000}),
    (1_000_000, {"clients_per_round": 1000}),
    (1_000_000, {"clients_per_round": 10_000}),
    (10_000, {"clients_per_round": 10, "rounds": 200}),
    (10_000, {"clients_per_round": 10, "rounds": 2000}),
]


def measure(source: str, clients: int, changes: dict) -> dict:
    data = cdp.load_data(source, clients=clients, examples_per_client=20)
    settings, quiet = replace(BASE, **changes), cdp.Execution(progress=False)
    with tempfile.TemporaryDirectory() as out:
        cdp.train(data, settings, out=out, execution=quiet)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {
        "clients": clients,
        "cohort": changes["clients_per_round"],
        "rounds": settings.rounds,
        "peak_mb": peak,
        "ms_a_round": milliseconds_a_round(data, settings),
    }


def milliseconds_a_round(data: object, settings: cdp.Settings) -> float:
    with Simulation(data, identify(data, settings), cdp.Execution()) as simulation:
        return 1000 * statistics.median(timeit.repeat(simulation.run_round, number=1, repeat=7))


if __name__ == "__main__":
    arguments, rows = parse(parser(__doc__)), []
    for case in CASES[:1] if arguments.quick else CASES:
        # A fresh process for each, so that each has a peak of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(process.submit(measure, arguments.data, *case).result())
    save_table(pd.DataFrame(rows), arguments.results / "scale.csv")
