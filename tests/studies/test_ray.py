"""A real Ray on loopback."""

import os
import signal

import numpy as np
import pandas as pd
import psutil
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.cluster import connected


@pytest.fixture(scope="module", autouse=True)
def ray():
    with connected("local") as module:
        yield module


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


def test_ray_listens_on_loopback_only(ray):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    listening = [
        connection.laddr.ip
        for child in psutil.Process().children(recursive=True)
        if child.name() in ("raylet", "gcs_server")
        for connection in child.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening
    assert all(address.endswith("127.0.0.1") for address in listening)


@pytest.mark.parametrize("clipping", ["adaptive", "median"])
def test_a_split_cohort_gives_the_same_run_though_a_worker_dies(
    population, train, tmp_path, clipping
):
    data = population([0, 3, 9, 30, 5, 5, 1, 12])
    settings = {
        "model": dying_once(tmp_path / "died"),
        "rounds": 3,
        "clipping": clipping,
        "seed": 0,
    }
    alone, alone_weights = train(data, **settings)
    split, split_weights = train(data, execution={"ray": "local"}, **settings)
    assert (tmp_path / "died").exists()
    np.testing.assert_allclose(split_weights, alone_weights, atol=1e-5)
    pd.testing.assert_frame_equal(split.rounds, alone.rounds, rtol=1e-3)


def test_a_sweep_gives_the_same_runs_though_a_worker_dies(blobs, tmp_path):
    settings = cdp.Settings(model=dying_once(tmp_path / "died"), rounds=2, seed=0)
    alone = cdp.sweep(blobs, {"epsilon": [1, 2]}, settings)
    spread = cdp.sweep(
        blobs, {"epsilon": [1, 2]}, settings, out=tmp_path, execution=cdp.Execution(ray="local")
    )
    assert (tmp_path / "died").exists()
    pd.testing.assert_frame_equal(spread.rounds, alone.rounds, rtol=1e-4)
