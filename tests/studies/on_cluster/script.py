"""A user's script, on the head of a cluster whose two nodes can't see its folder.

It runs each check that standard input names, and answers with a line of JSON.
"""

import contextlib
import json
import os
import shutil
import socket
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import pytest
import tensorflow as tf
from namespaces import Cluster, until
from parts.pausing import Pausing

import tff_clientdp as cdp
from tff_clientdp.backends.ray_trainer import RayTrainer
from tff_clientdp.cluster import actor_pool
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.runs import loop
from tff_clientdp.runs.loop import run
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.studies import sweeps

NODES = ("a", "b")
HERE = cdp.Execution(progress=False)


class Bent(tf.keras.layers.Dense):
    def call(self, inputs):
        # A graph can hold this `if` only if the node has the script's text.
        if tf.reduce_sum(inputs) > 0:
            inputs = 2 * inputs
        return super().call(inputs)


def scripted(input_shape, outputs):
    # The first layer is frozen at random, so its weights have to travel.
    layers = [tf.keras.layers.Dense(8, trainable=False), Pausing(4), Bent(outputs)]
    return tf.keras.Sequential([tf.keras.Input(input_shape), *layers])


def population(width):
    rng, sizes = np.random.default_rng(0), np.array([0, 3, 9, 30, 5, 5, 1, 12] * 4)
    features = rng.normal(size=(sizes.sum() + 20, width)).astype("float32") / width**0.5
    labels = (features[:, 0] > 0).astype("int32")
    starts = np.cumsum(sizes) - sizes
    partition = Partition(rng.permutation(sizes.sum()), starts[:, None], sizes[:, None])
    examples = features[20:], labels[20:], partition, features[:20], labels[:20]
    return FederatedData("blobs", *examples, classes=("no", "yes"))


@contextlib.contextmanager
def losing_a_node(cluster):
    """Yields a function, after whose first call the next node to take a training step is lost."""
    cluster.wait_for(*NODES)
    homes, losses = [cluster.root / name for name in NODES], []

    def lose():
        until(lambda: any((home / "paused").exists() for home in homes))
        cluster.lose(next(home.name for home in homes if (home / "paused").exists()))
        for home in homes:
            (home / "armed").unlink()

    def arm():
        if not losses:
            for home in homes:
                (home / "paused").unlink(missing_ok=True)
                (home / "armed").touch()
            losses.append(thread.submit(lose))

    with ThreadPoolExecutor(1) as thread:
        yield arm
        losses[0].result()


def the_nodes_are_apart(cluster):
    cluster.wait_for(*NODES)
    if not cluster.is_isolated:
        sockets = [s for p in psutil.Process().children(recursive=True) for s in sockets_of(p)]
        assert all(s.laddr.ip.endswith("127.0.0.1") for s in sockets if s.status == "LISTEN")
        pytest.skip("Namespaces can't be made here, so the nodes share loopback and one disk.")
    for node in cluster.nodes.values():
        assert not Path(f"/proc/{node.pid}/root{__file__}").exists()
        assert Path(f"/proc/{node.pid}/root{cluster.root}").exists()
    for process in ("self", *(node.pid for node in cluster.nodes.values())):
        routes = Path(f"/proc/{process}/net/route").read_text().splitlines()[1:]
        assert [route.split()[1:3] for route in routes] == [["0000000A", "00000000"]]


def a_port_that_is_not_rays_is_refused(cluster):
    with (
        socket.create_server((cluster.host, 0)) as silent,
        mock.patch("ray.is_initialized", lambda: False),
        mock.patch.object(actor_pool, "SECONDS_TO_JOIN", 1),
        pytest.raises(cdp.InputError, match="no cluster let this machine join"),
        actor_pool.connected(f"{cluster.host}:{silent.getsockname()[1]}"),
    ):
        pass


def a_node_with_other_code_is_refused(cluster):
    cluster.wait_for(*NODES)
    file = cluster.root / "b/tff_clientdp/privacy/secret.py"
    code = file.read_text()
    file.write_text(code + "EDITED = True\n")
    try:
        with pytest.raises(cdp.InputError, match=r"node [\d.]+ has .* Install the same"):
            cdp.sweep(population(2), {"rounds": [1]}, execution=spread(cluster))
    finally:
        file.write_text(code)


def train_survives_a_lost_node(cluster):
    data, totals, received = population(8000), RayTrainer.totals, []
    settings = cdp.Settings(
        model=scripted, clipping="network.py:Halving", rounds=3, batch_size=4, seed=0
    )
    alone, alone_model = run(data, loop.Job("run", settings), None, HERE)

    def traffic():
        return np.array([cluster.traffic(n)[0] for n in NODES if cluster.is_isolated])

    def armed_after_a_round(*arguments):
        found = totals(*arguments)
        if not received:
            received.append(traffic() - before)
            arm()
        return found

    with (
        losing_a_node(cluster) as arm,
        mock.patch.object(RayTrainer, "totals", armed_after_a_round),
    ):
        before = traffic()
        split, split_model = run(data, loop.Job("run", settings), None, spread(cluster))
    for ours, theirs in zip(*(m.keras.weights for m in (alone_model, split_model)), strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-6)
    pd.testing.assert_frame_equal(split.rounds, alone.rounds, rtol=1e-4)
    # Half of the examples, with some test examples and the frozen weights.
    assert all(0.4 < share < 0.7 for share in received[0] / data.features.nbytes)


def sweep_survives_a_lost_node(cluster):
    data, save_run, saves = population(6), storage.save_run, {}
    settings = cdp.Settings(model="network.py:build", rounds=4, noise_multiplier=1, seed=0)
    jobs = [
        sweeps.Job("file", settings),
        sweeps.Job("script", replace(settings, model=scripted, clipping="network.py:Halving")),
        sweeps.Job("diverged", replace(settings, model="linear", server_learning_rate=1e30)),
        *sweeps.grid(settings, {"model": ["cnn", "gone.py:build"]}),
    ]

    def study(jobs, out, execution):
        return sweeps.run_jobs("sweep", lambda _: data, jobs, Path(out), execution)

    def armed_after_a_save(folder, checkpoint, record):
        save_run(folder, checkpoint, record)
        saves.setdefault(folder.name, []).append(checkpoint.rounds_done)
        if not record.summary["diverged"] and checkpoint.rounds_done < 4:
            arm()

    study([sweeps.Job("file", replace(settings, rounds=1))], "alone", HERE)
    shutil.copytree("alone", "spread")
    Path("spread/file_1/notes.txt").write_text("mine")
    alone = study(jobs, "alone", HERE)
    with (
        losing_a_node(cluster) as arm,
        mock.patch.object(storage, "save_run", armed_after_a_save),
        mock.patch.object(loop, "pause_after", lambda _: 0),
    ):
        split = study(jobs, "spread", replace(spread(cluster), tensorboard=True))

    # One run was extended and one resumed, and no round was released twice.
    assert saves == {"file_1": [2, 3, 4], "script_1": [1, 2, 3, 4], "diverged_1": [1]}
    assert split.failures == alone.failures
    assert len(split.failures) == 2
    assert Path("spread/file_1/notes.txt").read_text() == "mine"
    assert list(Path("spread/script_1/tensorboard").iterdir())
    assert not Path("spread/diverged_1/model.keras").exists()
    for ours, theirs in zip(alone.runs, split.runs, strict=True):
        pd.testing.assert_frame_equal(theirs.rounds, ours.rounds, rtol=1e-4)
        assert theirs.summary["settings"] == ours.summary["settings"]
        assert theirs.folder == Path("spread", ours.folder.name)
        assert files(theirs.folder) == files(ours.folder)
    for name in ("file_1", "script_1"):
        ours, theirs = (
            cdp.load_model(Path(out, name), {"Pausing": Pausing, "Bent": Bent})
            for out in ("alone", "spread")
        )
        found = theirs.predict_proba(data.features)
        np.testing.assert_allclose(found, ours.predict_proba(data.features), atol=1e-5)


def spread(cluster):
    return replace(HERE, ray=cluster.address)


def sockets_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.net_connections()
    return []


def files(folder):
    paths = (path for path in folder.rglob("*") if "tensorboard" not in path.parts)
    return {p.relative_to(folder): p.stat().st_mode for p in paths if p.name != "notes.txt"}


def outcome(check, cluster):
    try:
        check(cluster)
    except pytest.skip.Exception as reason:
        return {"skipped": str(reason)}
    except (Exception, pytest.fail.Exception):
        return {"failed": traceback.format_exc()}
    return {}


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # It joins before the nodes do, or on loopback it might attach to one that is then lost.
    with Cluster(Path.cwd().parent) as cluster, actor_pool.connected(cluster.address):
        for line in sys.stdin:
            for name in {*NODES} - {*cluster.nodes}:
                cluster.add(name)
            print(json.dumps(outcome(globals()[line.strip()], cluster)), file=answers, flush=True)
