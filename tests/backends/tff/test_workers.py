"""TFF's worker lets nobody else in, and leaves nothing behind."""

import gc
import json
import os
import socket
import stat
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_clientdp as cdp
from tff_clientdp.backends.tff import worker as launching


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The temporary folder, with a path that is too long for a socket's address."""
    folder = tmp_path / ("long" * 30)
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def started():
    """Returns a function that lists the processes that the test has started."""
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


def folders_in(temporary):
    return list(temporary.glob("tff-clientdp-*"))


def the_worker(processes):
    (worker,) = (each for each in processes if each.cmdline()[0] == "worker_binary")
    return worker


def check_is_private(worker, temporary):
    sockets = worker.net_connections("all")
    assert {each.family for each in sockets} == {socket.AF_UNIX}
    (address,) = {each.laddr for each in sockets} - {""}
    path = Path(address.replace("/self/", f"/{worker.pid}/")).resolve()
    assert path.is_socket() and [path.parent] == folders_in(temporary)
    folder = path.parent.stat()
    assert (stat.S_IMODE(folder.st_mode), folder.st_uid) == (0o700, os.geteuid())


def check_a_round():
    factory = cdp.ClientDPFactory(0.0, 2, cdp.FixedClipping(1.0))
    process = factory.create(tff.TensorType(np.float32, [2]))
    output = process.next(process.initialize(), [[3.0, 4.0], [0.0, 0.2]])
    assert output.result == pytest.approx([0.3, 0.5], rel=1e-4)


@pytest.mark.parametrize("in_memory", [True, False], ids=["from memory", "from a file"])
def test_a_round_runs_on_a_worker_that_only_its_user_can_reach(
    temporary, started, monkeypatch, in_memory
):
    if not in_memory:
        monkeypatch.setattr(launching, "file_in_memory", lambda: None)
    with cdp.tff_worker():
        check_a_round()
        check_is_private(the_worker(started()), temporary)
    assert not started() and not folders_in(temporary)


def test_tffs_own_context_gets_a_private_worker_and_another_if_that_dies(temporary, started):
    cdp.ClientDPFactory(1, 10)
    context = tff.backends.native.create_sync_local_cpp_execution_context()
    with tff.framework.get_context_stack().install(context):
        for _ in range(2):
            check_a_round()
            check_is_private(worker := the_worker(started()), temporary)
            worker.kill()
    del context
    gc.collect()
    assert not started() and not folders_in(temporary)


def test_a_graph_reads_a_file_by_its_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("records").write_text("mine")
    with cdp.tff_worker():
        assert tff.tensorflow.computation(lambda: tf.io.read_file("records"))() == b"mine"


def test_workers_start_at_once_and_outlast_the_threads_that_started_them(temporary):
    with ThreadPoolExecutor() as pool:
        workers = list(pool.map(launching.PrivateWorker, [[], []]))
    try:
        assert len(folders_in(temporary)) == 2
        assert [worker.poll() for worker in workers] == [None, None]
    finally:
        for worker in workers:
            worker.end()
            worker.forget_address()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("another binary", "published TFF 0.87.0"),
        ("an open folder", "others could enter"),
        ("no folder", "Set TMPDIR"),
        ("no socket", "before it listened"),
    ],
)
def test_a_worker_that_cannot_be_private_is_refused(
    temporary, started, monkeypatch, fault, message
):
    make = tempfile.mkdtemp

    def faulty_folder(**options):
        folder = Path(make(**options))
        if fault == "an open folder":
            folder.chmod(0o755)
        if fault == "no socket":
            (folder / launching.SOCKET).mkdir()
        return str(folder)

    monkeypatch.setattr(tempfile, "mkdtemp", faulty_folder)
    if fault == "another binary":
        monkeypatch.setattr(launching, "BINARY", Path(sys.executable))
    if fault == "no folder":
        temporary.rmdir()
    with pytest.raises(cdp.InputError, match=message), cdp.tff_worker():
        pass
    assert not started() and not folders_in(temporary)


# It forks to pay for its imports once: the child is killed, and then the parent ends normally.
# `sleep` stands in for a worker from before the factory, which would open a port.
PROGRAM = """
import json, os, signal, subprocess, warnings
import psutil
import tensorflow_federated as tff
from tff_clientdp import ClientDPFactory, tff_worker

signal.signal(signal.SIGINT, signal.SIG_IGN)
if is_parent := os.fork():
    os.wait()
earlier = subprocess.Popen(["worker_binary", "600"], executable="sleep")
tff.backends.native.set_sync_local_cpp_execution_context(default_num_clients=3)
with warnings.catch_warnings(record=True) as warned:
    ClientDPFactory(1, 10)
assert any("already started a worker" in str(each.message) for each in warned)
count = tff.federated_computation(lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS)))
assert count() == 3
with tff_worker():
    print(json.dumps([child.pid for child in psutil.Process().children()]), flush=True)
    if not is_parent:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_no_worker_or_folder_outlives_its_program(temporary):
    # An orphan would hold the pipe open, and this would time out.
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env=os.environ | {"TMPDIR": str(temporary)},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    killed, ended = map(json.loads, done.stdout.splitlines())
    assert min(len(killed), len(ended)) >= 3
    deadline = time.monotonic() + 10
    while any(map(is_running, killed + ended)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, killed + ended)) and not folders_in(temporary)
