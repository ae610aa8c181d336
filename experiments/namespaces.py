"""A Ray cluster on one machine, whose nodes share neither a network stack nor the driver's files.

The driver and the head run in one network namespace, and each node in another, joined by a bridge
with no route out. Where namespaces can't be made, all run on loopback and see one disk.
"""

import contextlib
import importlib.util
import os
import shutil
import signal
import site
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

# Ending the first process of a PID namespace ends all the others, as a power cut would.
_UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
_OUTSIDE = "CLUSTER_OUTER_NETWORK"
_PROBE = """ip link add hub type bridge; ip link add cable type veth peer name eth0
mount -t tmpfs hidden /tmp"""
_BRIDGE = """ip link set lo up; ip link add hub type bridge
ip link set hub address 02:00:00:00:00:01; ip address add 10.0.0.1/24 dev hub; ip link set hub up"""
# A node waits for its cable, and hides the driver's folder behind an empty one.
_NODE = """read cable; ip link set lo up; ip address add "$1/24" dev eth0; ip link set eth0 up
mount -t tmpfs hidden "$2"; shift 2; exec "$@" """
_RAY = [sys.executable, "-m", "ray.scripts.scripts"]
# `ray start --address` would swap 127.0.0.1 for this machine's address, and listen to all.
_RAY_ON_LOOPBACK = """import ray.scripts.scripts as cli
cli.ray_constants.ENABLE_RAY_CLUSTER = True
cli.services.get_node_ip_address = cli.ray.util.get_node_ip_address = lambda *_: "127.0.0.1"
cli.main()"""
_START = ["start", "--block", "--disable-usage-stats", "--include-log-monitor=false"]
_START += ["--object-store-memory=1000000000", "--min-worker-port=0", "--max-worker-port=0"]
# By default Ray takes up to a minute to give a node up.
_IMPATIENT = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "200",
    "RAY_health_check_timeout_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
}


def launch(command: list[str], **options: object) -> subprocess.Popen:
    """Starts a driver, in namespaces of its own if they can be made."""
    prefix = _UNSHARE + ["--map-root-user"] * bool(os.geteuid())
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    if shutil.which("unshare") and _succeeds([*prefix, "sh", "-ec", _PROBE]):
        command, environment[_OUTSIDE] = prefix + command, _network()
    else:
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps Ray on loopback.
    return subprocess.Popen(command, env=environment, **options)


class Cluster(contextlib.ExitStack):
    """Make it in a process that `launch` started. The nodes can't see `root`/driver."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root, self.nodes, self._added = root, {}, 0
        self.is_isolated = _OUTSIDE in os.environ and os.environ[_OUTSIDE] != _network()
        if self.is_isolated:
            subprocess.run(["sh", "-ec", _BRIDGE], check=True)
        self.host = "10.0.0.1" if self.is_isolated else "127.0.0.1"
        port = self.free_port()
        self.address = f"{self.host}:{port}"
        options = ["--head", f"--port={port}", "--num-cpus=0", "--include-dashboard=false"]
        options += ["--no-monitor", f"--temp-dir={root}/driver", f"--node-ip-address={self.host}"]
        options += [f"--ray-client-server-port={self.free_port()}"]
        self.head = self._start("driver", [*_RAY, *_START, *options])
        self.wait_for("driver")

    def add(self, name: str) -> None:
        """Starts a node of one core, with a copy of the package in a folder of its own."""
        package = Path(importlib.util.find_spec("tff_clientdp").origin).parent
        shutil.copytree(package, self.root / name / package.name, dirs_exist_ok=True)
        self._added += 1
        host = f"10.0.0.{1 + self._added}" if self.is_isolated else self.host
        options = [f"--address={self.address}", "--num-cpus=1", f"--node-ip-address={host}"]
        if self.is_isolated:
            ray = [*_UNSHARE, "sh", "-ec", _NODE, "-", host, f"{self.root}/driver", *_RAY]
        else:
            ray = [sys.executable, "-c", _RAY_ON_LOOPBACK]
        node = self.nodes[name] = self._start(name, [*ray, *_START, *options])
        if self.is_isolated:
            until(lambda: _network(node.pid) != _network())
            cable = f"cable{self._added}"
            plug = f"ip link add {cable} type veth peer name eth0 netns {node.pid}"
            subprocess.run(["sh", "-ec", f"{plug}; ip link set {cable} master hub up"], check=True)
            node.stdin.write(b"\n")
            node.stdin.close()
        else:
            # On one disk, nodes that start together would choose the same names for their sockets.
            self.wait_for(name)

    def wait_for(self, *names: str) -> None:
        for name in names:
            process, log = self.nodes.get(name, self.head), self.root / name / "ray.log"
            until(lambda p=process, log=log: p.poll() is not None or "--block" in log.read_text())
            if process.poll() is not None:
                raise RuntimeError(log.read_text())

    def lose(self, name: str) -> None:
        _end(self.nodes.pop(name))

    def traffic(self, name: str) -> tuple[int, int]:
        """Returns the bytes that a node has received and sent, headers and all."""
        table = Path(f"/proc/{self.nodes[name].pid}/net/dev").read_text()
        counts = table.split("eth0:")[1].split()
        return int(counts[0]), int(counts[8])

    def free_port(self) -> int:
        with socket.create_server((self.host, 0)) as server:
            return server.getsockname()[1]

    def _start(self, name: str, command: list[str]) -> subprocess.Popen:
        home = self.root / name
        home.mkdir(exist_ok=True)
        # Without this file in its home, Ray asks cloud metadata servers where it runs.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        own = {"HOME": str(home), "PYTHONPATH": str(home), "PYTHONUSERBASE": site.getuserbase()}
        with (home / "ray.log").open("w") as log:
            process = subprocess.Popen(
                command,
                cwd=home,
                env=os.environ | _IMPATIENT | own | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(_end, process)
        return process


def until(condition: Callable[[], object], seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)


def _end(process: subprocess.Popen) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _network(process: int | str = "self") -> str:
    return os.readlink(f"/proc/{process}/ns/net")


def _succeeds(command: list[str]) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0
