"""Connects to Ray: a cluster by its address, or one of our own on loopback."""

import contextlib
import importlib.util
import logging
import os
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tff_clientdp.errors import InputError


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
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"Can't reach Ray at {address}: {error}") from error
        stack.callback(ray.shutdown)
    return ray


def _start_local(stack: contextlib.ExitStack) -> Any:
    # Despite its name, this keeps Ray on loopback on Linux too. Ray reads it on import.
    with _environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
        import ray

        if ray.is_initialized():
            return ray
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
