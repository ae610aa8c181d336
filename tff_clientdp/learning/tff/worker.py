"""Runs TFF's worker process for exactly as long as it is needed."""

import contextlib
import subprocess
from collections.abc import Iterator

import grpc
import joblib
import tensorflow_federated as tff

from tff_clientdp.errors import check_count
from tff_clientdp.learning.tff.private_worker import PrivateWorker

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
