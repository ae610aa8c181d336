"""Runs TFF's worker for as long as it is needed, and has TFF's contexts start private ones."""

import atexit
import contextlib
import functools
import gc
import itertools
import os
import subprocess
import sys
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import joblib
import tensorflow_federated as tff

from tff_clientdp.errors import PrivacyWarning, check_count
from tff_clientdp.learning.tff.private_worker import BINARY, PrivateWorker, Watcher

# Each worker's address, by the one that TFF takes it to have.
_addresses: dict[str, str] = {}


@functools.cache
def take_over_workers() -> None:
    """No context changes. A worker that runs already can only be made to end with the program."""
    # TFF has no hook for this, so its one module that starts workers gets our way to start them.
    starter: Any = sys.modules[
        "tensorflow_federated.python.core.impl.executor_stacks.executor_factory"
    ]
    starter.portpicker = types.SimpleNamespace(pick_unused_port=itertools.count(1).__next__)
    starter.subprocess = types.SimpleNamespace(Popen=_StartedByTff)
    starter.grpc = types.SimpleNamespace(insecure_channel=_channel)
    earlier = [each for each in gc.get_objects() if _is_stock_worker(each)]
    for worker in earlier:
        _end_with_program(worker)
    if earlier:
        warnings.warn(
            "TFF has already started a worker, which runs any graph for anyone who can reach this "
            "machine. Make the factory before the first TFF computation runs, or run that inside "
            "tff_worker().",
            PrivacyWarning,
            stacklevel=3,
        )


class _StartedByTff(PrivateWorker):
    def __init__(self, command: list[str], **options: Any) -> None:
        _, port, *flags = command
        super().__init__(flags, **options)
        _addresses[f"localhost:{port.removeprefix('--port=')}"] = self.address


def _channel(target: str, options: Any) -> grpc.Channel:
    return grpc.insecure_channel(_addresses.pop(target), options)


def _is_stock_worker(found: Any) -> bool:
    command = getattr(found, "args", None) if type(found) is subprocess.Popen else None
    is_worker = isinstance(command, list) and Path(os.fsdecode(command[0])).name == BINARY.name
    return is_worker and found.returncode is None


def _end_with_program(worker: subprocess.Popen) -> None:
    watcher = Watcher()
    watcher.watch(worker.pid)
    atexit.register(watcher.end)
    # TFF would send SIGINT and wait, for ever under a shell's `&`, where SIGINT is ignored.
    atexit.register(worker.kill)


MAX_MESSAGE_BYTES = 2_000_000_000


@contextlib.contextmanager
def tff_worker(workers: int | None = None) -> Iterator[None]:
    """Runs the TFF computations inside the block on a worker that ends with it.

    It also runs secure sums, as plain ones: it is a simulation. It opens no port, and only this
    user can reach it. Where that can't be arranged, this raises `InputError`.

    Args:
        workers: How many computations run at once. By default one for each core.
    """
    # Each further one would build a TensorFlow session of its own, and wait for a core.
    at_once = check_count("workers", joblib.cpu_count() if workers is None else workers)
    worker = PrivateWorker(
        [f"--max_concurrent_computation_calls={at_once}"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # Ctrl-C then reaches only Python, which ends the worker below.
        start_new_session=True,
    )
    options = [(f"grpc.max_{way}_message_length", MAX_MESSAGE_BYTES) for way in ("send", "receive")]
    try:
        with (
            grpc.insecure_channel(worker.address, options) as channel,
            tff.framework.get_context_stack().install(_context(channel)),
        ):
            yield
    finally:
        worker.end()
        worker.forget_address()


def _context(channel: grpc.Channel) -> tff.framework.SyncExecutionContext:
    # The stub would start a thread to poll the channel, which fails aloud if that closes under it.
    channel.subscribe = lambda callback, try_to_connect: None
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
