"""Finds the nodes that can take work, and refuses one whose copy of the package differs."""

import time
import warnings
from collections.abc import Callable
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
