"""Machines on one machine: a Ray cluster, or sites and their S3 server. They share no files.

The driver runs in one network namespace, with the head or the server, and each node or site in
another. A bridge joins them, with no route out. Where namespaces can't be made, all run on
loopback and see one disk.
"""

import asyncio
import contextlib
import importlib.util
import os
import shutil
import signal
import site
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from pyarrow import fs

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
# A site sees its own folder in place of the one that holds all the machines' folders.
_SITE = """read cable; ip link set lo up; ip address add "$1/24" dev eth0; ip link set eth0 up
mount --bind "$2/$3" "$2"; cd "$2"; shift 3; exec "$@" """
_S3 = {
    "AWS_ACCESS_KEY_ID": "trial",
    "AWS_SECRET_ACCESS_KEY": "trial",
    "AWS_EC2_METADATA_DISABLED": "true",
    "no_proxy": "*",
}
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
        self.is_isolated = _bridged()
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
            _plug_in(node, f"cable{self._added}")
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
        return _free_port(self.host)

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


class Sites(contextlib.ExitStack):
    """Make it in a process that `launch` started. It needs SeaweedFS's `weed` on the path.

    Args:
        delay: The seconds that each round trip between a site and the server takes longer.
    """

    def __init__(self, root: Path, delay: float = 0.0) -> None:
        super().__init__()
        os.environ.update(_S3)
        self.root, self.is_isolated, self._added = root, _bridged(), 0
        self._host = "10.0.0.1" if self.is_isolated else "127.0.0.1"
        parts = ("master", "volume", "filer", "s3")
        self._ports = {f"{p}.port{k}": _free_port(self._host) for p in parts for k in ("", ".grpc")}
        self._port = self._ports["s3.port"]
        self.start_server()
        self._slow_port = self._delayed(delay) if delay else self._port

    def address(self, folder: str, is_for_sites: bool = True) -> str:
        port = self._slow_port if is_for_sites else self._port
        options = f"scheme=http&region=us-east-1&endpoint_override={self._host}:{port}"
        return f"s3://exchange/{folder}?{options}"

    def start_server(self) -> None:
        (home := self.root / "server").mkdir(exist_ok=True)
        options = [f"-{name}={port}" for name, port in self._ports.items()]
        options += [f"-ip={self._host}", f"-dir={home}", "-master.telemetry=false", "-s3"]
        options += [f"-{part}.localSocket={part}.sock" for part in ("filer", "s3")]
        options += ["-master.volumeSizeLimitMB=64", "-volume.max=64", "-s3.port.iceberg=0"]
        self._server = self._start(home, ["weed", "server", *options])
        until(self._serves)

    def kill_server(self) -> None:
        _end(self._server)

    def run(self, name: str, command: list[str]) -> subprocess.Popen:
        """Starts a command on a new machine, whose only files are those in `root`/`name`."""
        self._added += 1
        if self.is_isolated:
            place = [f"10.0.0.{1 + self._added}", str(self.root), name]
            command = [*_UNSHARE, "sh", "-ec", _SITE, "-", *place, *command]
        process = self._start(self.root / name, command)
        if self.is_isolated:
            _plug_in(process, f"cable{process.pid}")
        return process

    def kill(self, process: subprocess.Popen) -> None:
        _end(process)

    def _serves(self) -> bool:
        if self._server.poll() is not None:
            raise RuntimeError((self.root / "server/log.txt").read_text()[-2000:])
        with contextlib.suppress(OSError), socket.create_connection((self._host, self._port)):
            address = self.address("ready", False) + "&allow_bucket_creation=true"
            files, path = fs.FileSystem.from_uri(address)
            files.create_dir("exchange")
            with files.open_output_stream(path) as stream:
                stream.write(b"ready" * 1000)
            return True
        return False

    def _delayed(self, seconds: float) -> int:
        """Returns the port of a relay that holds back all that it carries."""

        async def carry(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
            with contextlib.suppress(OSError):
                while chunk := await source.read(2**16):
                    loop.call_later(seconds / 2, target.write, chunk)
            loop.call_later(seconds / 2, target.close)

        async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            back, forth = await asyncio.open_connection(self._host, self._port)
            await asyncio.gather(carry(reader, forth), carry(back, writer))

        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(relay, self._host, 0))
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return server.sockets[0].getsockname()[1]

    def _start(self, home: Path, command: list[str]) -> subprocess.Popen:
        with (home / "log.txt").open("a") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, cwd=home, start_new_session=True, **streams)
        self.callback(_end, process)
        return process


def _bridged() -> bool:
    """Makes the bridge, if this process has a network of its own."""
    is_isolated = _OUTSIDE in os.environ and os.environ[_OUTSIDE] != _network()
    if is_isolated and not _succeeds(["ip", "link", "show", "hub"]):
        subprocess.run(["sh", "-ec", _BRIDGE], check=True)
    return is_isolated


def _plug_in(machine: subprocess.Popen, cable: str) -> None:
    until(lambda: _network(machine.pid) != _network())
    plug = f"ip link add {cable} type veth peer name eth0 netns {machine.pid}"
    subprocess.run(["sh", "-ec", f"{plug}; ip link set {cable} master hub up"], check=True)
    machine.stdin.write(b"\n")
    machine.stdin.close()


def _free_port(host: str) -> int:
    with socket.create_server((host, 0)) as server:
        return server.getsockname()[1]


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
