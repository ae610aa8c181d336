"""A real Ray: a head and two nodes in network namespaces, and `local` on loopback."""

import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.cluster.actor_pool import connected

NAMESPACES = Path(__file__).parents[2] / "experiments/namespaces.py"


@pytest.mark.slow
class TestByAddress:
    """The driver has to be inside the namespaces, so the checks are in on_cluster/script.py."""

    @pytest.fixture(scope="class")
    @staticmethod
    def driver():
        # pytest's own folders have names too long for Ray's sockets.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
            folder = shutil.copytree(Path(__file__).with_name("on_cluster"), Path(root, "driver"))
            launch = runpy.run_path(shutil.copy(NAMESPACES, folder))["launch"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            with launch([sys.executable, folder / "script.py"], cwd=folder, **pipes) as process:
                yield process

    @pytest.mark.parametrize(
        "check",
        [
            "a_port_that_is_not_rays_is_refused",
            "the_nodes_are_apart",
            "a_node_with_other_code_is_refused",
            "train_survives_a_lost_node",
            "sweep_survives_a_lost_node",
        ],
    )
    def test(self, driver, check):
        print(check, file=driver.stdin, flush=True)
        outcome = json.loads(driver.stdout.readline())
        if "skipped" in outcome:
            pytest.skip(outcome["skipped"])
        if "failed" in outcome:
            pytest.fail(outcome["failed"], pytrace=False)


@pytest.mark.parametrize(
    ("address", "cause"),
    [("127.0.0.1:{}", "refused"), ("127.0.0.1", "neither"), ("127.0.0.1:99999", "neither")],
)
def test_an_address_that_does_not_answer_is_refused(blobs, address, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        execution = cdp.Execution(ray=address.format(closed.getsockname()[1]))
        with pytest.raises(cdp.InputError, match=f"Can't reach Ray at .*{cause}.*ray start"):
            cdp.sweep(blobs, {"rounds": [1]}, execution=execution)


def dying_once(marker):
    """Returns a model whose first training step outside this process kills its own worker."""
    driver = os.getpid()

    def maybe_die(inputs):
        if os.getpid() != driver and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.float32(0)

    class Fragile(tf.keras.layers.Dense):
        def call(self, inputs, training=False):
            zero = 0.0
            if training:
                zero = tf.numpy_function(maybe_die, [inputs], tf.float32, stateful=False)
            return super().call(inputs + tf.reshape(zero, []))

    return lambda: tf.keras.Sequential([Fragile(3)])


def listening():
    return [
        connection.laddr.ip
        for child in psutil.Process().children(recursive=True)
        if child.name() in ("raylet", "gcs_server")
        for connection in child.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]


@pytest.mark.slow
def test_local_stays_on_loopback_and_replaces_a_worker_that_dies(population, train, tmp_path):
    data = population([0, 3, 9, 30, 5, 5, 1, 12])
    model = dying_once(tmp_path / "died")
    settings = {"model": model, "rounds": 3, "clipping": "median", "seed": 0}
    alone, alone_weights = train(data, **settings)
    with connected("local") as ray:
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert {address.endswith("127.0.0.1") for address in listening()} == {True}
        split, split_weights = train(data, execution={"ray": "local", "workers": 1}, **settings)
    assert (tmp_path / "died").exists()
    np.testing.assert_allclose(split_weights, alone_weights, atol=1e-5)
    pd.testing.assert_frame_equal(split.rounds, alone.rounds, rtol=1e-3)
