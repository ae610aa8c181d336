"""Ends the workers that TFF's own contexts start, which would otherwise outlive the program."""

import atexit
import functools
import gc
import os
import subprocess
import sys
import types
from pathlib import Path
from typing import Any

# A process of its own, as nothing in ours runs after `kill -9`. It ends when the worker does.
_WATCHER = """
import os, signal, sys, time
program, worker = map(int, sys.argv[1:])
while os.getppid() == program:
    os.kill(worker, 0)
    time.sleep(0.1)
os.kill(worker, signal.SIGKILL)
"""


@functools.cache
def end_workers_with_program() -> None:
    """Watches the workers that TFF has started, and those that it will. No context changes."""
    for known in gc.get_objects():
        if type(known) is subprocess.Popen and _is_live_worker(known):
            _watch(known)
    # TFF has no hook for this, so its one module that starts workers gets our way to start them.
    starter: Any = sys.modules[
        "tensorflow_federated.python.core.impl.executor_stacks.executor_factory"
    ]
    starter.subprocess = types.SimpleNamespace(Popen=_WatchedProcess)


class _WatchedProcess(subprocess.Popen):
    def __init__(self, command: list[str], **options: Any) -> None:
        super().__init__(command, **options)
        _watch(self)


def _is_live_worker(process: subprocess.Popen) -> bool:
    command = getattr(process, "args", None)
    is_worker = isinstance(command, list) and Path(os.fsdecode(command[0])).name == "worker_binary"
    return is_worker and process.returncode is None


def _watch(worker: subprocess.Popen) -> None:
    watcher = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WATCHER, str(os.getpid()), str(worker.pid)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )

    @atexit.register
    def end_both() -> None:
        # TFF would send SIGINT and wait, for ever under a shell's `&`, where SIGINT is ignored.
        worker.kill()
        watcher.kill()
        watcher.wait()
