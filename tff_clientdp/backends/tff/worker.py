"""Runs TFF's worker for as long as it is needed, and so that only this user can reach it.

The stock binary runs any graph for anyone, on every interface, and has no flag to change that. So
a copy runs instead, which listens on a Unix socket in a folder that others can't enter.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import io
import itertools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import types
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc
import joblib
import tensorflow_federated as tff

from tff_clientdp.errors import InputError, PrivacyWarning, check_count

# It starts first, and is told the worker's id later, so that no death falls in between.
_SCRIPT = """
import os, shutil, signal, sys, time
try:
    worker = int(input())
    while os.getppid() == int(sys.argv[1]):
        os.kill(worker, 0)
        time.sleep(0.1)
    os.kill(worker, signal.SIGKILL)
finally:
    for folder in sys.argv[2:]:
        shutil.rmtree(folder)
"""


class Watcher:
    """A process of its own, as nothing in ours runs after `kill -9`.

    Linux's PR_SET_PDEATHSIG wouldn't do: it removes no folder, and fires when the thread that
    started the worker ends.
    """

    def __init__(self, *folders: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SCRIPT, str(os.getpid()), *folders],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin

    def watch(self, worker: int) -> None:
        self._pipe.write(b"%d\n" % worker)

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


BINARY = Path(tff.__file__).parent / "data" / "worker_binary"
_STARTUP_SECONDS = 120
SOCKET = "1"

# The worker appends its `--port` to this. It gets the folder as its standard input, so a path of
# any length will do, and its working folder stays the program's, for graphs that read files.
_PREFIX = b"unix:/proc/self/fd/0/"
_STORE_LENGTH = bytes.fromhex("48c78510feffff")  # movq $length, -0x1f0(%rbp), in `RunServer`
# Each offset in TFF 0.87.0's binary, what stands there, and what takes its place. The longer prefix
# runs into the text of a C++ exception, which is only ever printed.
_PATCHES = (
    (0x8EBE63, _STORE_LENGTH + bytes([len("[::]:")]), _STORE_LENGTH + bytes([len(_PREFIX)])),
    (0xBA5F188, b"[::]:\0bad optional access\0", _PREFIX),
)
_OTHER_FOLDER = (
    "Set TMPDIR to a local folder that allows Unix sockets and programs, and check that /proc is "
    "mounted."
)


class PrivateWorker(subprocess.Popen):
    """A worker that is ready for calls. It ends with the program, even after `kill -9`.

    Args:
        flags: The worker's own, without `--port`.
        options: For `subprocess.Popen`.

    Attributes:
        address: For gRPC, in this process. It names the folder by a descriptor, so nobody can put
            a socket of their own in its place once the worker is gone.
    """

    def __init__(self, flags: Sequence[str], **options: Any) -> None:
        self._program = os.getpid()
        with contextlib.ExitStack() as undo:
            try:
                self._folder = tempfile.mkdtemp(prefix="tff-clientdp-")
                undo.callback(shutil.rmtree, self._folder, ignore_errors=True)
                self._watcher = Watcher(self._folder)
                undo.callback(self._watcher.end)
                self._held = os.open(self._folder, os.O_DIRECTORY | os.O_NOFOLLOW)
                undo.callback(self.forget_address)
                self._check_folder()
                with _patched_binary(self._folder) as copy:
                    super().__init__(
                        [BINARY.name, f"--port={SOCKET}", *flags],
                        executable=f"/proc/self/fd/{copy}",
                        pass_fds=[copy],
                        stdin=self._held,
                        **options,
                    )
                    undo.callback(self.end)
                    self._watcher.watch(self.pid)
            except OSError as error:
                raise _refusal(f"{error}. {_OTHER_FOLDER}") from error
            path = f"/proc/self/fd/{self._held}/{SOCKET}"
            self._await_socket(path)
            undo.pop_all()
        self.address = f"unix:{path}"
        atexit.register(self._end_with_program)

    def end(self) -> None:
        self.kill()
        self.wait()

    def wait(self, timeout: float | None = None) -> int:
        """Also clears up, since TFF ends a worker by a signal and this call."""
        code = super().wait(timeout)
        atexit.unregister(self._end_with_program)
        self._clear_up()
        return code

    def forget_address(self) -> None:
        """Call it only when no channel is left that could connect again."""
        os.close(self._held)

    def _end_with_program(self) -> None:
        # TFF would send SIGINT and wait, for ever under a shell's `&`, where SIGINT is ignored.
        # It still sends that, so the worker is left for it to reap.
        if os.getpid() == self._program:
            self.kill()
        self._clear_up()

    def _clear_up(self) -> None:
        # A forked child must leave its parent's worker alone.
        if os.getpid() == self._program:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._watcher.end()

    def _check_folder(self) -> None:
        # Some file systems ignore the mode that is asked for.
        found = os.fstat(self._held)
        if found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise _refusal(f"others could enter {self._folder}. {_OTHER_FOLDER}")

    def _await_socket(self, path: str) -> None:
        deadline = time.monotonic() + _STARTUP_SECONDS
        while self.poll() is None and time.monotonic() < deadline:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(path) == 0:
                    return
            time.sleep(0.01)
        fate = "hung" if self.returncode is None else f"ended with status {self.returncode}"
        raise _refusal(f"it {fate} before it listened in {self._folder}. {_OTHER_FOLDER}")


@contextlib.contextmanager
def _patched_binary(folder: str) -> Iterator[int]:
    """Yields a descriptor of a copy that has no name, so none is left behind or tampered with."""
    with BINARY.open("rb") as stock:
        if any(os.pread(stock.fileno(), len(old), at) != old for at, old, _ in _PATCHES):
            raise _refusal(
                f"{BINARY} isn't the binary of the published TFF 0.87.0. Run: pip install "
                "--no-deps --force-reinstall tensorflow-federated==0.87.0"
            )
        with file_in_memory() or tempfile.TemporaryFile(dir=folder) as copy:
            os.fchmod(copy.fileno(), 0o700)
            while os.sendfile(copy.fileno(), stock.fileno(), None, 2**30):
                pass
            for at, _, new in _PATCHES:
                os.pwrite(copy.fileno(), new, at)
            # Linux runs no file that is open for writing.
            readable = os.open(f"/proc/self/fd/{copy.fileno()}", os.O_RDONLY)
    try:
        yield readable
    finally:
        os.close(readable)


def file_in_memory() -> io.BufferedWriter | None:
    """Returns None where the system runs no program from memory."""
    # Many builds of Python lack `os.memfd_create`.
    descriptor = ctypes.CDLL(None).memfd_create(BINARY.name.encode(), 1)  # MFD_CLOEXEC
    if descriptor < 0:
        return None
    if not os.access(f"/proc/self/fd/{descriptor}", os.X_OK):
        os.close(descriptor)
        return None
    return os.fdopen(descriptor, "wb")


def _refusal(reason: str) -> InputError:
    return InputError(f"TFF's worker can't be kept from other users, so it won't run: {reason}")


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
        # Each computation then runs in its own thread, and waits for no pool.
        env={"TF_NUM_INTEROP_THREADS": "-1"} | os.environ,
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
