"""Times whole rounds of the fast engine and its peers, and prints the ratios.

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
from common import provenance
from workloads import CLIP_NORM, LEARNING_RATE, NOISE_MULTIPLIER, WORKLOADS, median_seconds

import tff_clientdp as cdp

HERE = Path(__file__).parent


def simulation(name: str, sizes: np.ndarray | None = None, **changes: object):
    """Returns a run of the workload, in which clients may have other `sizes`."""
    from workload_models import keras_model

    from tff_clientdp.runs.run_spec import identify
    from tff_clientdp.runs.simulation import Simulation

    workload = WORKLOADS[name]
    sizes = np.full(workload.clients, workload.examples) if sizes is None else sizes
    owners, (features, labels) = np.repeat(np.arange(len(sizes)), sizes), workload.data()
    rows = np.arange(len(owners)) % len(labels)
    data = cdp.from_arrays(
        features[rows],
        labels[rows],
        owners,
        test=(features[:200], labels[:200]),
        protect_everyone=False,
    )
    settings = {
        "model": functools.partial(keras_model, name),
        "clipping": cdp.FixedClipping(CLIP_NORM),
        "noise_multiplier": NOISE_MULTIPLIER,
        "clients_per_round": workload.cohort,
        "sampling": "fixed",
        "batch_size": workload.batch_size,
        "local_epochs": workload.epochs,
        "client_learning_rate": LEARNING_RATE,
        "server_momentum": 0,
        "rounds": 1000,
        "eval_every": 1000,
    }
    return Simulation(data, identify(data, cdp.Settings(**settings | changes)), cdp.Execution())


def time_fast(name: str, seconds: float) -> float:
    with simulation(name) as run:
        return median_seconds(run.run_round, seconds)


def peak() -> float:
    """Returns one core's operations a second in a large float32 product, by the faster library."""
    import tensorflow as tf
    import threadpoolctl

    matrix = np.ones((1024, 1024), np.float32)
    tensor = tf.constant(matrix)
    with threadpoolctl.threadpool_limits(1):
        products = lambda: matrix @ matrix, lambda: tf.matmul(tensor, tensor)
        return 2 * 1024**3 / min(median_seconds(each, 0.3) for each in products)


def time_stock(name: str, seconds: float) -> float:
    import tensorflow as tf
    import tensorflow_federated as tff
    from workload_models import keras_model

    workload = WORKLOADS[name]
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    parts = (np.split(part, workload.clients)[: workload.cohort] for part in workload.data())
    # Built before the clock starts, which favours TFF.
    datasets = [
        tf.data.Dataset.from_tensor_slices((features.astype(np.float32), labels))
        .batch(workload.batch_size)
        .repeat(workload.epochs)
        for features, labels in zip(*parts, strict=True)
    ]
    process = tff.learning.algorithms.build_unweighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(
            keras_model(name), loss, datasets[0].element_spec
        ),
        tff.learning.optimizers.build_sgdm(LEARNING_RATE),
        model_aggregator=tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(
            NOISE_MULTIPLIER, workload.cohort, CLIP_NORM
        ),
        # The faster of TFF's two loops.
        loop_implementation=tff.learning.LoopImplementation.DATASET_ITERATOR,
    )
    with cdp.tff_worker():
        state = process.initialize()
        return median_seconds(lambda: process.next(state, datasets), seconds)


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
    names, seconds, cores = arguments.workloads, arguments.seconds, os.cpu_count() or 1
    own = [sys.executable, __file__, "--seconds", seconds, "--workloads", *names, "--measure"]
    made_by, contenders = provenance(), {"fast": ([*own, "fast"], 1)}
    if arguments.newer_python:
        contenders["3.13"] = [arguments.newer_python, *own[1:], "fast"], 1
    if arguments.fedjax_python:
        fedjax = [arguments.fedjax_python, HERE / "benchmark_fedjax.py"]
        contenders["FedJAX"] = [*fedjax, seconds, *names], 1
    if arguments.pfl_python:
        pfl = [arguments.pfl_python, HERE / "benchmark_pfl.py"]
        contenders[f"pfl, {cores} threads"] = [*pfl, cores, *names], 1
        contenders[f"pfl, {cores} processes"] = [*pfl, 1, *names], cores
    passes = [
        pd.DataFrame({name: printed_by(*how) for name, how in contenders.items()})
        for _ in range(arguments.passes)
    ]
    times, fastest = (
        pd.concat(passes).groupby(level=0).min(),
        max(x["fast"]["peak"] for x in passes),
    )
    if not arguments.no_tff:
        times["TFF"] = printed_by([*own, "stock"])
    each = times.loc[names].div([WORKLOADS[name].cohort for name in names], axis=0)
    table = (1000 * each).add_suffix(" (ms a client)")
    for peer in dict.fromkeys(column.partition(",")[0] for column in each.columns[1:]):
        table[f"times as fast as {peer}"] = each.filter(regex=f"^{peer}").min(axis=1) / each["fast"]
    needed = pd.Series({name: WORKLOADS[name].operations(name) for name in names})
    table["share of the peak"] = needed / each["fast"] / (cores * fastest)
    table["GFLOP/s at one core's peak"] = fastest / 1e9
    table.T.assign(**made_by).to_csv(arguments.out, float_format="%.4g")
    print(table.T.to_string(float_format="%.3f"))


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--fedjax-python", help="a Python that has fedjax")
    options.add_argument("--pfl-python", help="a Python that has torch and pfl")
    options.add_argument("--newer-python", help="a Python 3.13 that has this package")
    options.add_argument("--no-tff", action="store_true", help="leave out stock TFF, which is slow")
    options.add_argument("--workloads", nargs="+", default=list(WORKLOADS))
    options.add_argument("--seconds", type=float, default=2, help="the least time a measurement")
    options.add_argument("--passes", type=int, default=2, help="each contender's best one counts")
    options.add_argument("--out", default=HERE / "results" / "benchmark.csv")
    options.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = options.parse_args()
    if arguments.measure:
        timer = time_fast if arguments.measure == "fast" else time_stock
        found = {name: timer(name, arguments.seconds) for name in arguments.workloads}
        print(json.dumps(found | {"peak": peak()}))
    else:
        main(arguments)
