"""Joins a Ray cluster or starts one on loopback, checks its nodes, and keeps workers on them."""

import contextlib
import importlib.util
import logging
import os
import re
import site
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tff_clientdp.errors import InputError

# A difference is reported as soon as it is known. This bounds only the wait for a silent node.
_SECONDS_TO_REPORT = 60

# The version, where the package's metadata is installed, and a digest of its code.
Install = tuple[str | None, str]


def checked_nodes(ray: Any) -> list[dict[str, Any]]:
    """Returns the nodes that have a core and answer, as `ray.nodes` describes them."""
    describe = _describer()
    ours, task = describe(), ray.remote(num_cpus=0, max_retries=0)(describe)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    pending = {task.options(**pinned(ray, node["NodeID"])).remote(): node for node in nodes}
    deadline, good = time.monotonic() + _SECONDS_TO_REPORT, []
    while pending and (
        done := ray.wait(list(pending), timeout=max(0, deadline - time.monotonic()))[0]
    ):
        node = pending.pop(done[0])
        try:
            theirs = ray.get(done[0])
        except ray.exceptions.RayError:
            continue
        _compare(node["NodeManagerAddress"], theirs, ours)
        good.append(node)
    if not good:
        raise InputError(
            "No node of the Ray cluster has a core and answers. Add one with `ray start --address`."
        )
    if silent := [node["NodeManagerAddress"] for node in nodes if node not in good]:
        warnings.warn(f"Ray nodes that didn't answer are left out: {silent}", stacklevel=2)
    return sorted(good, key=lambda node: node["NodeManagerAddress"])


def pinned(ray: Any, node: str) -> dict[str, Any]:
    """Returns the options that run a task or an actor on `node` and nowhere else."""
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
    return {"scheduling_strategy": strategy}


def _compare(address: str, theirs: Install | None, ours: Install | None) -> None:
    if theirs and ours and theirs[1] == ours[1] and len({theirs[0], ours[0]} - {None}) < 2:
        return
    raise InputError(
        f"The Ray node {address} has {_named(theirs)}, but this process has {_named(ours)}. "
        "Install the same one on every node."
    )


def _named(install: Install | None) -> str:
    if install is None:
        return "no tff_clientdp"
    return f"tff_clientdp {install[0] or 'of no known version'} with code {install[1]}"


def _describer() -> Callable[[], Install | None]:
    """A nested function travels whole, so it needs nothing of the node's package."""

    def describe() -> tuple[str | None, str] | None:
        import hashlib
        import importlib.metadata
        import importlib.util
        from pathlib import Path

        importlib.invalidate_caches()
        spec = importlib.util.find_spec("tff_clientdp")
        if spec is None or spec.origin is None:
            return None
        root, digest = Path(spec.origin).parent, hashlib.sha256()
        for name in sorted(path.relative_to(root).as_posix() for path in root.rglob("[!.]*.py")):
            digest.update(repr((name, (root / name).read_bytes().splitlines())).encode())
        versions = (each.version for each in importlib.metadata.distributions(name="tff-clientdp"))
        return next(versions, None), digest.hexdigest()[:12]

    return describe


_SECONDS_TO_ANSWER = 4
SECONDS_TO_JOIN = 15
_TRIAL = "import sys, ray; ray.init(sys.argv[1], logging_level='ERROR', log_to_driver=False)"
_REMEDY = (
    "Give the HOST:PORT that `ray start --head` printed, and run this on one of the cluster's "
    "nodes. `ray start --address HOST:PORT --num-cpus 0` makes this machine one."
)


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the `ray` module, connected. A connection that is already open is used, and kept."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("This needs Ray. Install it with: pip install ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Under `uv run`, Ray would upload the working directory and rebuild the environment.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    with contextlib.ExitStack() as stack:
        ray = _start_local(stack) if address == "local" else _join(address, stack)
        yield ray


def _join(address: str, stack: contextlib.ExitStack) -> Any:
    import ray

    if not ray.is_initialized():
        if problem := _no_answer(address) or _failed_trial(address):
            raise InputError(f"Can't reach Ray at {address}: {problem.rstrip('.')}. {_REMEDY}")
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        stack.callback(ray.shutdown)
    return ray


def _no_answer(address: str) -> str | None:
    if address == "auto" or "://" in address:
        return None
    parts = re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", address)
    if parts is None or int(parts[2]) >= 2**16:
        return "that is neither `local` nor HOST:PORT"
    try:
        socket.create_connection((parts[1], int(parts[2])), _SECONDS_TO_ANSWER).close()
    except (OSError, UnicodeError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def _failed_trial(address: str) -> str | None:
    """Joins from a child process, since Ray tries for minutes and can't be told to stop."""
    command = [sys.executable, "-P", "-c", _TRIAL, address]
    try:
        trial = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=SECONDS_TO_JOIN
        )
    except subprocess.TimeoutExpired:
        return f"no cluster let this machine join within {SECONDS_TO_JOIN} seconds"
    if trial.returncode == 0:
        return None
    # What follows the last traceback's frames, such as Ray's account of differing versions.
    error = re.search(r".*^(\w[\w.]*Error\b.*)", trial.stderr, re.DOTALL | re.MULTILINE)
    return " ".join(error[1].split()) if error else "Ray failed to join it"


def _start_local(stack: contextlib.ExitStack) -> Any:
    # Despite its name, this keeps Ray on loopback on Linux too. Ray reads it on import.
    with _environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
        import ray

        if ray.is_initialized():
            return ray
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # if it was imported before
        # Even with telemetry off, Ray asks cloud metadata servers where it runs, unless it finds
        # this file in its home folder.
        home = stack.enter_context(tempfile.TemporaryDirectory())
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with _environment(HOME=home, PYTHONUSERBASE=site.getuserbase()):
            ray.init(
                "local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False
            )
    stack.callback(ray.shutdown)
    return ray


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


_MOST_RESTARTS = 3


class WorkerLostError(Exception):
    """A worker's process or node is gone, so its work may succeed elsewhere."""


@dataclass(eq=False)
class Worker:
    """`restarts` counts the deaths in this place since work last succeeded there."""

    actor: Any
    node: str
    restarts: int = 0


class ActorPool:
    def __init__(self, ray: Any, kind: type, nodes: list[str]) -> None:
        self.ray, self._kind = ray, ray.remote(num_cpus=1)(kind)
        self.workers = [self._start(node) for node in nodes]

    def result(self, pending: Any) -> Any:
        """Waits for a worker's answer, and raises what it raised."""
        errors = self.ray.exceptions
        try:
            return self.ray.get(pending)
        except errors.RayTaskError as error:
            raise error.cause from error
        except errors.RayError as error:
            raise WorkerLostError(str(error)) from error

    def replace(self, lost: Worker) -> None:
        """Starts another worker in the same place, or else goes on with one fewer."""
        self.ray.kill(lost.actor)
        place = self.workers.index(lost)
        is_alive = any(node["Alive"] and node["NodeID"] == lost.node for node in self.ray.nodes())
        if is_alive and lost.restarts < _MOST_RESTARTS:
            self.workers[place] = self._start(lost.node, lost.restarts + 1)
        else:
            del self.workers[place]
        if not self.workers:
            raise InputError(
                "Every Ray worker was lost: their nodes are gone, or they keep dying, as for lack "
                "of memory. What was saved is intact; mend that, and run the same command to go on."
            )

    def _start(self, node: str, restarts: int = 0) -> Worker:
        return Worker(self._kind.options(**pinned(self.ray, node)).remote(), node, restarts)


@contextlib.contextmanager
def actors_at(address: str, kind: type, most: int) -> Iterator[ActorPool]:
    """Yields up to `most` actors of class `kind`. One beyond the cores would never start."""
    with connected(address) as ray:
        cores = sorted(
            (core, turn, node["NodeID"])
            for turn, node in enumerate(checked_nodes(ray))
            for core in range(int(node["Resources"]["CPU"]))
        )
        actors = ActorPool(ray, kind, [node for *_, node in cores[:most]])
        try:
            yield actors
        finally:
            for worker in actors.workers:
                ray.kill(worker.actor)
