"""Makes TFF's own contexts start private workers, which end with the program."""

import atexit
import functools
import gc
import itertools
import os
import subprocess
import sys
import types
import warnings
from pathlib import Path
from typing import Any

import grpc

from tff_clientdp.errors import PrivacyWarning
from tff_clientdp.learning.tff.orphans import Watcher
from tff_clientdp.learning.tff.private_worker import BINARY, PrivateWorker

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
