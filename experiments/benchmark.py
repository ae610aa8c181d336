"""Times whole rounds of the fast engine, stock TFF and pfl, and prints the ratios.

Run it on an idle machine. Each contender has a process of its own, and its best setting counts.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import portpicker
from workloads import (
    CLIP_NORM,
    LEARNING_RATE,
    NOISE_MULTIPLIER,
    WORKLOADS,
    Workload,
    images,
    median_seconds,
)

import tff_clientdp as cdp

HERE = Path(__file__).parent


def time_fast(workload: Workload, seconds: float) -> float:
    from tff_clientdp.runs.identity import identify
    from tff_clientdp.runs.simulation import Simulation

    features, labels = images()
    owners = np.arange(len(labels)) // workload.examples
    data = cdp.from_arrays(features, labels, owners, test=(features[:200], labels[:200]))
    settings = cdp.Settings(
        model="mlp" if workload.hidden else "cnn",
        hidden=workload.hidden,
        clipping=cdp.FixedClipping(CLIP_NORM),
        noise_multiplier=NOISE_MULTIPLIER,
        clients_per_round=workload.cohort,
        sampling="fixed",
        batch_size=workload.batch_size,
        local_epochs=workload.epochs,
        client_learning_rate=LEARNING_RATE,
        server_momentum=0,
        rounds=10_000,
        eval_every=10_000,
    )
    with Simulation(data, identify(data, settings), cdp.Execution()) as simulation:
        return median_seconds(simulation.run_round, seconds)


def time_stock(workload: Workload, seconds: float, loop: str) -> float:
    import tensorflow as tf
    import tensorflow_federated as tff

    from tff_clientdp.learning.models import cnn, mlp

    build = functools.partial(mlp, hidden=workload.hidden) if workload.hidden else cnn
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # Built before the clock starts, which favours TFF.
    datasets = [
        tf.data.Dataset.from_tensor_slices(examples)
        .batch(workload.batch_size)
        .repeat(workload.epochs)
        for examples in zip(
            *(np.split(part, workload.clients)[: workload.cohort] for part in images()), strict=True
        )
    ]
    process = tff.learning.algorithms.build_unweighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(
            build((28, 28, 1), 10), loss, datasets[0].element_spec
        ),
        tff.learning.optimizers.build_sgdm(LEARNING_RATE),
        model_aggregator=tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(
            NOISE_MULTIPLIER, workload.cohort, CLIP_NORM
        ),
        loop_implementation=tff.learning.LoopImplementation[loop],
    )
    with cdp.tff_worker():
        state = process.initialize()
        return median_seconds(lambda: process.next(state, datasets), seconds)


def peak_flops() -> float:
    import tensorflow as tf

    matrix = tf.random.normal([3000, 3000])
    return 2 * 3000**3 / min(median_seconds(lambda: matrix @ matrix, 0) for _ in range(4))


def measure(contender: str, seconds: float) -> dict[str, float]:
    if contender == "peak":
        return dict.fromkeys(WORKLOADS, peak_flops())
    timer = time_fast if contender == "fast" else functools.partial(time_stock, loop=contender)
    return {name: timer(workload, seconds) for name, workload in WORKLOADS.items()}


def printed_by(command: list, processes: int = 1) -> pd.Series:
    """Runs `command`, as several pfl workers on loopback if asked, and reads the first's result."""
    addresses = ",".join(f"127.0.0.1:{portpicker.pick_unused_port()}" for _ in range(processes))
    team = {"PFL_WORKER_ADDRESSES": addresses, "GLOO_SOCKET_IFNAME": "lo"}
    workers = [
        subprocess.Popen(
            list(map(str, command)),
            env=os.environ | (team | {"PFL_WORKER_RANK": str(rank)} if processes > 1 else {}),
            stdout=subprocess.PIPE,
        )
        for rank in range(processes)
    ]
    outputs = [worker.communicate()[0] for worker in workers]
    return pd.Series(json.loads(outputs[0].splitlines()[-1]))


def main(arguments: argparse.Namespace) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    own = [sys.executable, __file__, "--seconds", arguments.seconds, "--measure"]
    cores, cohorts = os.cpu_count() or 1, pd.Series({n: w.cohort for n, w in WORKLOADS.items()})
    peak = printed_by([*own, "peak"])
    times = {
        "fast": printed_by([*own, "fast"]),
        "TFF, reduce": printed_by([*own, "DATASET_REDUCE"]),
        "TFF, iterator": printed_by([*own, "DATASET_ITERATOR"]),
    }
    if arguments.pfl_python:
        pfl = [arguments.pfl_python, HERE / "benchmark_pfl.py"]
        times["pfl, 1 thread"] = printed_by([*pfl, 1])
        times[f"pfl, {cores} threads"] = printed_by([*pfl, cores])
        times[f"pfl, {cores} processes"] = printed_by([*pfl, 1], processes=cores)
    each = pd.DataFrame(times).div(cohorts, axis=0)
    table = (1000 * each).add_suffix(" (ms a client)")
    for rival, pattern in {"TFF": "TFF", "pfl in one process": "thread", "pfl": "pfl"}.items():
        table[f"times as fast as {rival}"] = each.filter(like=pattern).min(axis=1) / each["fast"]
    flops = pd.Series({name: workload.flops() for name, workload in WORKLOADS.items()})
    table["share of peak"], table["peak GFLOP/s"] = flops / each["fast"] / peak, peak / 1e9
    table.T.to_csv(HERE / "results" / "benchmark.csv", float_format="%.4g")
    print(table.T.to_string(float_format="%.3f"))


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--pfl-python", help="a Python that has torch and pfl")
    options.add_argument("--seconds", type=float, default=3, help="the least time a measurement")
    options.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = options.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure, arguments.seconds)))
    else:
        main(arguments)
