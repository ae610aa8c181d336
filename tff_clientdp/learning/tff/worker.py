"""Runs TFF's worker process for exactly as long as it is needed."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import grpc
import joblib
import portpicker
import tensorflow_federated as tff

from tff_clientdp.errors import check_count

MAX_MESSAGE_BYTES = 2_000_000_000
_STARTUP_SECONDS = 120

# Asks Linux (PR_SET_PDEATHSIG) to kill the worker when its parent dies, even by `kill -9`. This
# runs in a Python of its own, because `preexec_fn` can deadlock beside TensorFlow's threads.
_DIE_WITH_PARENT = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGKILL)
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


@contextlib.contextmanager
def tff_worker(workers: int | None = None) -> Iterator[None]:
    """Runs the TFF computations inside the block on a worker that ends with it.

    It also runs secure sums, as plain ones: it is a simulation. Like TFF's default worker, it
    listens on every network interface, without authentication, for as long as it runs.

    Args:
        workers: How many computations run at once. By default one for each core.
    """
    # Each further one would build a TensorFlow session of its own, and wait for a core.
    at_once = check_count("workers", joblib.cpu_count() if workers is None else workers)
    port = portpicker.pick_unused_port()
    binary = Path(tff.__file__).parent / "data" / "worker_binary"
    launcher = [sys.executable, "-I", "-S", "-c", _DIE_WITH_PARENT, str(os.getpid())]
    worker = subprocess.Popen(
        [*launcher, str(binary), f"--port={port}", f"--max_concurrent_computation_calls={at_once}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # Ctrl-C then reaches only Python, which ends the worker below.
        start_new_session=True,
    )
    try:
        with tff.framework.get_context_stack().install(_context(port)):
            yield
    finally:
        worker.kill()
        worker.wait()


def _context(port: int) -> tff.framework.SyncExecutionContext:
    options = {
        "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
        "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 200,
        "grpc.enable_http_proxy": 0,
    }
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", list(options.items()))
    grpc.channel_ready_future(channel).result(timeout=_STARTUP_SECONDS)
    stub = tff.framework.RemoteExecutorGrpcStub(channel)

    def executor(cardinalities: dict) -> tff.framework.RemoteExecutor:
        remote = tff.framework.RemoteExecutor(stub)
        remote.set_cardinalities({tff.CLIENTS: 0} | dict(cardinalities))
        return remote

    return tff.framework.SyncExecutionContext(
        tff.framework.ResourceManagingExecutorFactory(executor),
        _compiled,
        transform_args=tff.tensorflow.transform_args,
        transform_result=tff.tensorflow.transform_result,
    )


def _compiled(computation: tff.Computation) -> tff.Computation:
    plain = tff.backends.test.replace_secure_intrinsics_with_bodies(computation)
    return tff.backends.native.desugar_and_transform_to_native(plain)
