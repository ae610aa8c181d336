"""Measures a round's bytes and CPU seconds on a head and two nodes, and projects them to more."""

import argparse
import socket
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from common import save_table
from namespaces import Cluster, launch
from workloads import CLIP_NORM, EXAMPLES, LEARNING_RATE, NOISE_MULTIPLIER, WORKLOADS

import tff_clientdp as cdp
from tff_clientdp.cluster.actor_pool import connected
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.runs.run_spec import identify

NODES = ("a", "b")
ROUNDS = {"paper": 6, "cross-device": 100, "CNN": 20}
IDLE_SECONDS = 4
WORKERS = (2, 4, 8, 16, 32, 64, 128)
TIMES = (1, 100)
GIGABITS = (1, 10)


def simulation(name: str, cohort: float, execution: cdp.Execution):
    from tff_clientdp.runs.simulation import Simulation

    workload = WORKLOADS[name]
    features, labels = workload.data()
    starts = np.arange(0, EXAMPLES, workload.examples)[:, None]
    partition = Partition(np.arange(EXAMPLES), starts, np.full_like(starts, workload.examples))
    classes = tuple("0123456789")
    data = FederatedData(name, features, labels, partition, features[:16], labels[:16], classes)
    settings = cdp.Settings(
        model="mlp" if workload.hidden else "cnn",
        hidden=workload.hidden or None,
        clients_per_round=cohort,
        batch_size=workload.batch_size,
        local_epochs=workload.epochs,
        client_learning_rate=LEARNING_RATE,
        clipping=cdp.FixedClipping(CLIP_NORM),
        noise_multiplier=NOISE_MULTIPLIER,
        rounds=1000,
        eval_every=1000,
        seed=0,
    )
    return Simulation(data, identify(data, settings), execution)


def cpu_seconds(process: psutil.Process) -> float:
    return sum(sum(p.cpu_times()[:4]) for p in [process, *process.children(recursive=True)])


def counters(cluster: Cluster) -> pd.Series:
    received, sent = np.mean([cluster.traffic(name) for name in NODES], axis=0)
    return pd.Series(
        {
            "to_a_node_bytes": received,
            "from_a_node_bytes": sent,
            "nodes_cpu_s": sum(cpu_seconds(psutil.Process(cluster.nodes[n].pid)) for n in NODES),
            "head_cpu_s": cpu_seconds(psutil.Process(cluster.head.pid)),
        }
    )


def cpu_a_call(function: Callable[[], object], calls: int) -> float:
    return timeit.timeit(function, timer=time.process_time, number=calls) / calls


def measure(cluster: Cluster, name: str) -> dict:
    cohort, rounds = WORKLOADS[name].cohort, ROUNDS[name]
    # With nobody in the cohort, only the noise and the server's step are left.
    with simulation(name, 1e-4, cdp.Execution(workers=1)) as run:
        run.run_round()
        server = cpu_a_call(run.run_round, rounds)
    with simulation(name, cohort, cdp.Execution(workers=1)) as alone:
        alone.run_round()
        after_one, in_one_process = alone.weights, cpu_a_call(alone.run_round, rounds)
    with simulation(name, cohort, cdp.Execution(ray=cluster.address)) as run:
        first = counters(cluster)
        run.run_round()
        warm, difference = counters(cluster), np.abs(run.weights - after_one).max()
        began, driver = time.monotonic(), cpu_a_call(run.run_round, rounds)
        seconds, done = time.monotonic() - began, counters(cluster)
        # Ray's processes also work while nothing trains, which is no cost of a round.
        time.sleep(IDLE_SECONDS)
        idle = (counters(cluster) - done) * seconds / IDLE_SECONDS
    return {
        "workload": name,
        "model_bytes": after_one.nbytes,
        "examples_bytes": alone.model.task.features.nbytes,
        "first_round_to_a_node_bytes": (warm - first)["to_a_node_bytes"],
        **(done - warm - idle).clip(lower=0) / rounds,
        "driver_cpu_s": driver,
        "server_cpu_s": server,
        "dealing_cpu_s": cpu_to_deal(alone.model.task.partition, name),
        "alone_cpu_s": in_one_process,
        "difference_after_one_round": difference,
        "difference_at_the_end": np.abs(run.weights - alone.weights).max(),
        "rounds": 1 + rounds,
    }


def cpu_to_deal(partition: Partition, name: str) -> float:
    """Returns the part of the driver's time that grows with the cohort."""
    from tff_clientdp.backends.protocol import Cohort
    from tff_clientdp.backends.ray_trainer import Sharding

    workload, sharding, rng = WORKLOADS[name], Sharding(partition), np.random.default_rng(0)

    def draw_and_split() -> None:
        cohort = Cohort.of(partition, rng.choice(len(partition), workload.cohort, False), rng)
        sharding.split(cohort.shuffled(workload.batch_size), len(NODES))

    return cpu_a_call(draw_and_split, 50)


def speed_up(row: pd.Series, times: int, workers: int, gigabits: int) -> float:
    """Each worker is a node of one core. Nothing overlaps, and a round waits for the slowest.

    `times` multiplies the population and the cohort.
    """
    workload, rng = WORKLOADS[row.workload], np.random.default_rng(0)
    shares = np.diff(np.linspace(0, times * workload.clients, workers + 1).astype(int))
    drawn = rng.binomial(shares, workload.cohort / workload.clients, (10_000, workers))
    training = row.alone_cpu_s - row.server_cpu_s - row.dealing_cpu_s
    slowest = training * drawn.max(axis=1).mean() / workload.cohort
    at_node = max(0, row.nodes_cpu_s - training) / len(NODES)
    serial = row.server_cpu_s + times * row.dealing_cpu_s
    calls = max(0, row.head_cpu_s + row.driver_cpu_s - row.server_cpu_s - row.dealing_cpu_s)
    # What a node exchanges beyond the weights and the sum is taken to be about its clients.
    lists = max(0, row.to_a_node_bytes + row.from_a_node_bytes - 2 * row.model_bytes) * len(NODES)
    on_link = 8 * (2 * row.model_bytes * workers + times * lists) / (gigabits * 1e9)
    spread = serial + slowest + at_node + workers * calls / len(NODES) + on_link
    return (serial + times * training) / spread


def seconds_to_refuse(address: str) -> float:
    began = time.monotonic()
    try:
        cdp.train(execution=cdp.Execution(ray=address, progress=False))
    except cdp.InputError as error:
        print(f"\n{error}")
        return time.monotonic() - began
    raise AssertionError(f"{address} was accepted")


def refusals(cluster: Cluster) -> pd.DataFrame:
    seconds = {"closed port": seconds_to_refuse(f"{cluster.host}:{cluster.free_port()}")}
    with socket.create_server((cluster.host, 0)) as silent:
        seconds["silent port"] = seconds_to_refuse(f"{cluster.host}:{silent.getsockname()[1]}")
    (extra := cluster.root / "b/tff_clientdp/extra.py").touch()
    seconds["other code"] = seconds_to_refuse(cluster.address)
    extra.unlink()
    return pd.DataFrame(seconds.items(), columns=["case", "seconds"])


def drive(root: Path, results: Path) -> None:
    with Cluster(root) as cluster:
        if not cluster.is_isolated:
            sys.exit("Namespaces can't be made here, and on loopback a node's bytes can't be told.")
        for name in NODES:
            cluster.add(name)
        cluster.wait_for(*NODES)
        save_table(refusals(cluster), results / "cluster_refusals.csv")
        with connected(cluster.address):
            table = pd.DataFrame([measure(cluster, name) for name in ROUNDS])
    save_table(table, results / "cluster.csv")
    projection = [
        {"workload": row.workload, "cohort": times * WORKLOADS[row.workload].cohort}
        | {"gigabits": link, **{count: speed_up(row, times, count, link) for count in WORKERS}}
        for _, row in table.iterrows()
        for times in TIMES
        for link in GIGABITS
    ]
    save_table(pd.DataFrame(projection), results / "cluster_projection.csv")


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--results", type=Path, default=Path(__file__).parent / "results")
    options.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = options.parse_args()
    results = arguments.results.resolve()
    if arguments.inside:
        drive(arguments.inside, results)
        sys.exit()
    results.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        # Ray puts the driver's working folder on the nodes' path, so it must be the hidden one.
        (folder := Path(root, "driver")).mkdir()
        command = [sys.executable, __file__, f"--inside={root}", f"--results={results}"]
        sys.exit(launch(command, cwd=folder).wait())
